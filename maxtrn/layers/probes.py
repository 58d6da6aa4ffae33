"""Named activations, for `Trainer.activations()`. A probe costs nothing unless activations are being collected."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax


class _Collector(NamedTuple):
    activations: dict[str, jax.Array]
    prefix: str  # What is put before each name.


_collector: contextvars.ContextVar[_Collector | None] = contextvars.ContextVar("collector", default=None)


def probe(name: str, x: jax.Array) -> jax.Array:
    """Returns `x` unchanged, and makes it one of `Trainer.activations()`, under `name`."""
    collector = _collector.get()
    if collector is not None:
        collector.activations[collector.prefix + name] = x
    return x


@contextlib.contextmanager
def _using(collector: _Collector | None) -> Iterator[None]:
    token = _collector.set(collector)
    try:
        yield
    finally:
        _collector.reset(token)


def collecting(activations: dict[str, jax.Array]) -> contextlib.AbstractContextManager[None]:
    """Puts what is probed inside the `with` block into `activations`. Layers must run unrolled and without remat."""
    return _using(_Collector(activations, ""))


def scope(name: str) -> contextlib.AbstractContextManager[None]:
    """Puts `name` and a dot before the names that are probed inside the `with` block."""
    collector = _collector.get()
    if collector is not None:
        collector = collector._replace(prefix=f"{collector.prefix}{name}.")
    return _using(collector)
