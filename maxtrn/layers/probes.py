"""Named activations, for `Trainer.activations()`. They cost nothing while no one is looking."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

# Where activations go, and the prefix of their names.
_collector: contextvars.ContextVar[tuple[dict[str, jax.Array], str] | None] = contextvars.ContextVar(
    "collector", default=None
)


def probe(name: str, x: jax.Array) -> jax.Array:
    """Return `x`, and make it visible under `name`."""
    if collector := _collector.get():
        found, prefix = collector
        found[prefix + name] = x
    return x


@contextlib.contextmanager
def _set(collector: tuple[dict[str, jax.Array], str] | None) -> Iterator[None]:
    token = _collector.set(collector)
    try:
        yield
    finally:
        _collector.reset(token)


def collecting(found: dict[str, jax.Array]) -> contextlib.AbstractContextManager[None]:
    """Put what is probed in this block into `found`. Layers must run unrolled and without remat."""
    return _set((found, ""))


def scope(name: str) -> contextlib.AbstractContextManager[None]:
    """Put `name.` before the names probed in this block."""
    collector = _collector.get()
    return _set(collector and (collector[0], f"{collector[1]}{name}."))
