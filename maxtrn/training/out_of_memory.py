"""Running out of memory, told as the plan's table and what to change."""

import contextlib
from collections.abc import Iterator

from maxtrn.errors import TrainingError, is_out_of_memory
from maxtrn.hardware import host, runtime
from maxtrn.hardware.chips import CHIPS
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.tables import advice, memory_table, size_text
from maxtrn.planning.workload import Subject, Workload
from maxtrn.training.setup import Setup


def _planned(setup: Setup) -> tuple[Workload, dict[str, int]]:
    subject, sizes = Subject(setup.config, setup.model), dict(setup.layout.mesh.shape)
    device = setup.layout.device
    # An accelerator that the table lacks is taken for the first of its platform there.
    alike = (chip for chip in CHIPS.values() if chip.platform == device.platform)
    work = Workload(setup.config, subject, sizes, setup.compute.precision, runtime.chip_of(device) or next(alike, None))
    return work, memory_by_kind(work)


def _error(setup: Setup, what: str) -> TrainingError:
    work, memory = _planned(setup)
    return TrainingError(
        f"{what}\nBy the plan, each device needs:\n{memory_table(memory)}\n{advice(work, memory)} "
        "`maxtrn plan CONFIG --hardware NAME --search` finds settings that fit."
    )


def check_host_memory(setup: Setup) -> None:
    """On a CPU no allocation fails: the operating system kills the process. So a hopeless run does not start."""
    if setup.layout.device.platform == "cpu":
        memory, devices = _planned(setup)[1], len(setup.layout.mesh.local_devices)
        # The state is exact. The rest is an estimate, and gets the benefit of a large doubt.
        least = devices * sum(count if kind in STATE else count / 2 for kind, count in memory.items())
        if least > (available := host.memory_bytes()):
            shared = f", shared by {devices} devices" * (devices > 1)
            raise _error(setup, f"The run would be out of memory: this machine has {size_text(available)}{shared}.")


@contextlib.contextmanager
def explaining_memory(setup: Setup) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:160]
        raise _error(setup, f"A device ran out of memory ({reason})") from None
