"""A jitted function together with its arguments, so that it can be traced, checked or compiled without being run."""

from typing import NamedTuple

import jax


class Program(NamedTuple):
    """A jitted function with its arguments, which may be only shapes with their shardings."""

    function: jax.stages.Wrapped
    arguments: tuple[object, ...]
    keywords: dict[str, object]

    def trace(self) -> jax.stages.Traced:
        return self.function.trace(*self.arguments, **self.keywords)
