"""What dispatch deals in: operations, their back ends, and calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class Passes(NamedTuple):
    """An operation's two directions by themselves. Its module gives their signatures."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Backend:
    """One form of an operation. `run` takes the arrays that one device holds, and `refusal` their shapes."""

    run: Callable[..., Any]
    refusal: Callable[..., str | None] = lambda *shapes, **options: None  # Why it cannot run, or None if it can.
    passes: Passes | None = None
    earlier_passes: Passes | None = None  # Of attention: quicker ones for keys that all come before the queries.
    needs_its_device: bool = False  # No CPU can try it for a device that is not here, so there it is taken on trust.

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        return self.run(*arrays, **options)


class Operation(NamedTuple):
    """`axes` has a word for each axis of each argument. `example(random, *shapes)` gives values to try a kernel on.

    `to_try(backend)` is the function that a trial compares with XLA's. `use` tells apart operations of one name.
    """

    name: str
    axes: tuple[str, ...]
    example: Callable[..., Any]
    to_try: Callable[[Backend], Callable[..., Any]] = lambda backend: backend.run
    use: str = ""


class Call(NamedTuple):
    """One use of an operation: one device's shapes, and the keyword arguments as pairs."""

    operation: Operation
    shapes: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        arrays = [f"{shape.dtype}{list(shape.shape)}" for shape in self.shapes if shape is not None]
        return " ".join([*arrays, *(f"{name}={value}" for name, value in self.options), self.operation.use]).strip()
