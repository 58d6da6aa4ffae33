"""Choosing the back end of an operation."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from maxtrn.errors import InputError, suggest
from maxtrn.hardware.runtime import Device, StandIn, chip_of
from maxtrn.kernels import compute, trial
from maxtrn.kernels.operation import Backend, Call, Operation
from maxtrn.registry import KERNELS, Part


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end that a call got, and what became of the others."""

    call: Call
    name: str
    refusals: dict[str, str]
    verdicts: dict[str, trial.Verdict]

    def __str__(self) -> str:
        failed = [name for name, verdict in self.verdicts.items() if verdict.fault]
        return self.name + "".join(f" ({name} failed its trial)" for name in failed)


@dataclasses.dataclass
class Choices:
    """With `trying_all`, every back end that can take a call is tried anew, whichever was asked for."""

    trying_all: bool = False
    made: dict[Call, Choice] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(sorted({f"{call.operation.name}={choice}" for call, choice in self.made.items()}))


_choices: contextvars.ContextVar[Choices | None] = contextvars.ContextVar("choices", default=None)


def register_kernel(
    operation: str, name: str, refusal: Callable[..., str | None] = Backend.refusal
) -> Callable[[Part], Part]:
    """A decorator that makes a function the back end `name` of `operation`, and the first that `auto` tries.

    It takes one device's arrays, as `docs/kernels.md` lists them. `refusal` takes their shapes, and returns why
    it cannot run, or None.
    """
    if operation not in KERNELS:
        raise InputError(f"There is no dispatched operation named {operation!r}. {suggest(str(operation), KERNELS)}")
    if name in ("auto", "xla"):
        raise InputError(f"Give the kernel another name: {name!r} is taken, and xla is what kernels are checked by.")

    def add(function: Part) -> Part:
        KERNELS[operation].register(name)(Backend(function, refusal))
        return function

    return add


def choose(operation: Operation, *arrays: Any, needs: str | None = None, **options: Any) -> Any:
    """The back end that was asked for, or for `auto` the best that takes `arrays` and passes its trial.

    `arrays` are one device's, or their shapes. `needs` names the setting, if any, that calls for separate passes.
    """
    shapes = tuple(None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    call, choices = Call(operation, shapes, tuple(options.items())), _choices.get() or Choices()
    backends = KERNELS[operation.name]
    if call not in choices.made:
        choices.made[call] = _decide(call, needs, choices.trying_all)
    return backends.get(choices.made[call].name)


def is_unsupported(name: str, device: Device) -> bool:
    """Whether the back end `name` is one of the built-in NKI kernels, and `device` a trn1."""
    chip = chip_of(device)
    return name in ("nki", "nkilib") and chip is not None and chip.target == "trn1"


def _decide(call: Call, needs: str | None, trying_all: bool) -> Choice:
    operation = call.operation.name
    wanted, backends = getattr(compute.current().kernels, operation), KERNELS[operation]
    refusals, verdicts, able = {}, {}, []
    for name in reversed(list(backends)) if wanted == "auto" or trying_all else [wanted]:
        backend: Backend = backends.get(name)
        lacks = needs and not backend.passes and f"{needs} needs a kernel with separate forward and backward passes"
        unasked = name != wanted and is_unsupported(name, compute.device()) and "AWS no longer supports NKI on trn1"
        if reason := backend.refusal(*call.shapes, **dict(call.options)) or lacks or unasked:
            refusals[name] = reason
            continue
        can_try = not (backend.needs_its_device and isinstance(compute.device(), StandIn))
        if name != "xla" and can_try and (wanted == "auto" or trying_all):
            verdicts[name] = trial.fresh(call, name) if trying_all else trial.remembered(call, name)
        if name == wanted or (wanted == "auto" and not (name in verdicts and verdicts[name].fault)):
            able.append(name)
            if not trying_all:
                break
    if not able:
        raise InputError(f"kernels.{operation}={wanted} cannot run here: {refusals[wanted]}. Or set it to auto.")
    return Choice(call, able[0], refusals, verdicts)


@contextlib.contextmanager
def recording_choices(trying_all: bool = False) -> Iterator[Choices]:
    """Collect the choices made for code traced in this block."""
    token = _choices.set(choices := Choices(trying_all))
    try:
        yield choices
    finally:
        _choices.reset(token)
