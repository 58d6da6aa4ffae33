"""Choosing the back end of an operation."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.registry import KERNELS

_choices: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("choices", default=None)


@dataclasses.dataclass(frozen=True)
class Backend:
    """One form of an operation. Both functions take the arrays that one device holds."""

    run: Callable[..., Any]
    refusal: Callable[..., str | None] = lambda *arrays: None  # Why it cannot run, or None if it can.

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)


def dispatch(operation: str, *arguments: Any) -> Any:
    """Run `operation` with the back end that `choose` gives."""
    return choose(operation, *arguments)(*arguments)


def choose(operation: str, *arguments: Any) -> Any:
    """The back end that was asked for, or for `auto` the best that can take `arguments`."""
    wanted = getattr(compute.current().kernels, operation)
    backends = KERNELS[operation]
    refusals = []
    for name in reversed(list(backends)) if wanted == "auto" else [wanted]:
        backend: Backend = backends.get(name)
        if reason := backend.refusal(*arguments):
            refusals.append(f"not {name}: {reason}")
            continue
        if (choices := _choices.get()) is not None:
            choices[operation] = name + "".join(f" ({refusal})" for refusal in refusals)
        return backend
    raise InputError(f"kernels.{operation}={wanted} cannot run here ({'; '.join(refusals)}). Set it to auto.")


@contextlib.contextmanager
def recording_choices() -> Iterator[dict[str, str]]:
    """Collect, for code traced in this block, each operation's back end and why others were passed over."""
    choices: dict[str, str] = {}
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)
