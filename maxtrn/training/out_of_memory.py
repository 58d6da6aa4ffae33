"""Holds a compiled step against the memory that is left, and explains a lack of memory that a device reports."""

import contextlib
from collections.abc import Iterable, Iterator

import jax

from maxtrn.errors import TrainingError, is_out_of_memory
from maxtrn.hardware import processes
from maxtrn.parallel.room import free_room
from maxtrn.training.memory_needs import Needs
from maxtrn.training.setup import Setup


def temporary_bytes(programs: Iterable[jax.stages.Compiled], state_bytes: int) -> int:
    """Returns the most that any of `programs` takes on a device beyond the state, or 0 if the compiler does not say."""
    sizes = [0]
    for program in programs:
        if memory := program.memory_analysis():
            # The state is both an argument and a result, in the same memory.
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            sizes.append(memory.temp_size_in_bytes + results + max(0, memory.argument_size_in_bytes - state_bytes))
    return max(sizes)


def check_compiled(setup: Setup, state_bytes: int, programs: Iterable[jax.stages.Compiled]) -> None:
    """Refuses a step that does not fit beside what the devices hold now. Every process must call it.

    The run was fitted to memory as it was made. Since then other programs may have taken some, and a model of the
    user's own may need many times what the planner thought.
    """
    size = processes.most(temporary_bytes(programs, state_bytes))
    left = free_room(setup.layout, state_bytes, keeps_reserve=False)
    if size * left.devices > left.size:
        needs = Needs(setup)
        room = left._replace(size=left.size + left.devices * state_bytes)
        raise needs.step_error(needs.work, size / needs.estimate(needs.work), room, is_compiled=True)


@contextlib.contextmanager
def explaining_memory(setup: Setup) -> Iterator[None]:
    """Turns a device's out-of-memory error in this block into a `TrainingError` with advice."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:160]
        needs = Needs(setup)
        raise TrainingError(
            f"A device ran out of memory ({reason})\n{needs.explanation([needs.work])} "
            "`maxtrn plan CONFIG --hardware NAME --search` finds settings that fit."
        ) from None
