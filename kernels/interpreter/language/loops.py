"""Loops that run on the chip, whose bodies are compiled once."""

import contextlib
from collections.abc import Callable, Iterator

from maxtrn.kernels.interpreter.core import Core, current
from maxtrn.kernels.interpreter.errors import call_site, kernel_error
from maxtrn.kernels.interpreter.isa.registers import scalar_value
from maxtrn.kernels.interpreter.objects import Scalar, VirtualRegister


def _enter(what: str) -> Core:
    core = current(what)
    core.instruction = what
    if core.in_no_reorder:
        raise core.error("a dynamic loop cannot be inside nl.no_reorder. Put the block inside the loop.")
    return core


@contextlib.contextmanager
def _looping(core: Core) -> Iterator[None]:
    """Enclose a whole dynamic loop, and record when it began and ended."""
    core.clock += 1
    start = core.clock
    yield
    core.loops.append((start, core.clock))


@contextlib.contextmanager
def _iteration(core: Core, first: bool, repeats: int = 1) -> Iterator[None]:
    """Enclose one pass over a body, standing for `repeats` executions. With 0 it is only checked and counted."""
    before = (core.is_counting, core.executions, core.dry)
    earlier_tiles = len(core.tiles)
    core.is_counting = core.is_counting and first
    core.executions = core.executions * repeats
    core.dry = core.dry or not repeats
    try:
        yield
    finally:
        core.is_counting, core.executions, core.dry = before
        for tile in core.tiles[earlier_tiles:]:
            tile.expired = True


def _indices(what: str, lower: Scalar, upper: Scalar, step: int) -> Iterator[VirtualRegister]:
    core = _enter(what)
    if not isinstance(step, int) or step < 1:
        raise core.error(f"the step is {step!r}. Make it a positive constant.")
    start = scalar_value(core, "the lower bound", lower)
    stop = scalar_value(core, "the upper bound", upper)
    passes: list[tuple[int | None, int]]  # The index, and the executions that the pass stands for.
    if start is None or stop is None:
        passes = [(None, 1)]
    elif not (values := range(start, stop, step)):
        passes = [(None, 0)]
    elif core.dry and len(values) > 2:
        passes = [(values[0], len(values) - 1), (values[-1], 1)]  # An offset that is in range at both ends always is.
    else:
        passes = [(value, 1) for value in values]
    if start is not None and stop is not None:
        core.trips.append((len(range(start, stop, step)), call_site()))
    with _looping(core):
        for n, (value, repeats) in enumerate(passes):
            with _iteration(core, n == 0, repeats):
                yield VirtualRegister(value, frozen=True)


def dynamic_range(start: Scalar, stop: Scalar | None = None, step: int = 1) -> Iterator[VirtualRegister]:
    lower, upper = (0, start) if stop is None else (start, stop)
    return _indices("nl.dynamic_range", lower, upper, step)


def fori_loop(lower: Scalar, upper: Scalar, body_fun: Callable[[VirtualRegister], object], step: int = 1) -> None:
    for index in _indices("nl.fori_loop", lower, upper, step):
        if body_fun(index) is not None:
            raise kernel_error(
                "nl.fori_loop", "the body cannot return a value. Keep state in a tile made before the loop."
            )


def while_loop(init: VirtualRegister, body_fun: Callable[[VirtualRegister], VirtualRegister]) -> None:
    core = _enter("nl.while_loop")

    def tested(condition: object) -> int | None:
        if not isinstance(condition, VirtualRegister):
            raise kernel_error("nl.while_loop", f"the condition is {condition!r}. Pass a register, and return one.")
        return scalar_value(core, "the condition", condition)

    value = tested(init)
    trips = int(value != 0)
    with _looping(core):
        with _iteration(core, True, trips):
            following = tested(body_fun(VirtualRegister(value)))
        while value and following and not core.dry:
            with _iteration(core, False):
                following = tested(body_fun(VirtualRegister(following)))
            trips += 1
    if not core.dry:
        core.trips.append((trips, call_site()))


def check_trips(first: Core, second: Core) -> None:
    """Check that both cores ran each dynamic loop equally often."""
    for (ours, where), (theirs, _) in zip(first.trips, second.trips, strict=False):
        if ours != theirs:
            problem = f"core 0 runs it {ours} times and core 1 runs it {theirs}. Give both cores the same bounds."
            raise kernel_error("dynamic loop", problem, where)


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    core = current("nl.no_reorder")
    before = core.in_no_reorder
    core.in_no_reorder = True
    try:
        yield
    finally:
        core.in_no_reorder = before
