"""Explains a lack of memory with the planner's table, and with what to change."""

import contextlib
from collections.abc import Iterator

from maxtrn.errors import TrainingError, is_out_of_memory
from maxtrn.hardware import host, runtime
from maxtrn.hardware.chips import CHIPS
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.tables import advice, memory_table, size_text
from maxtrn.planning.workload import Subject, Workload
from maxtrn.training.setup import Setup


def check_host_memory(setup: Setup) -> None:
    """Refuses a run on a CPU that cannot fit. No allocation would fail there: the system would kill the process."""
    if setup.layout.device.platform != "cpu":
        return
    memory = memory_by_kind(_workload(setup))
    devices = len(setup.layout.mesh.local_devices)
    # The size of the state is exact. The rest is an estimate, so only half of it is counted.
    least = devices * sum(size if kind in STATE else size / 2 for kind, size in memory.items())
    available = host.memory_bytes()
    if least > available:
        shared = f", shared by {devices} devices" if devices > 1 else ""
        raise _error(setup, f"The run would be out of memory: this machine has {size_text(available)}{shared}.")


@contextlib.contextmanager
def explaining_memory(setup: Setup) -> Iterator[None]:
    """Turns a device's out-of-memory error in this block into a `TrainingError` with advice."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:160]
        raise _error(setup, f"A device ran out of memory ({reason})") from None


def _workload(setup: Setup) -> Workload:
    device = setup.layout.device
    # An accelerator that the table lacks is planned as the first chip of its platform.
    similar = (chip for chip in CHIPS.values() if chip.platform == device.platform)
    chip = runtime.chip_of(device) or next(similar, None)
    subject = Subject(setup.config, setup.model)
    return Workload(setup.config, subject, dict(setup.layout.mesh.shape), setup.compute.precision, chip)


def _error(setup: Setup, problem: str) -> TrainingError:
    work = _workload(setup)
    memory = memory_by_kind(work)
    return TrainingError(
        f"{problem}\nBy the plan, each device needs:\n{memory_table(memory)}\n{advice(work, memory)} "
        "`maxtrn plan CONFIG --hardware NAME --search` finds settings that fit."
    )
