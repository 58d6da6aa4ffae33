"""The most memory that a run holds at once, and the words that refuse one for which there is no room."""

import dataclasses
import math

import jax

from maxtrn.config.schema import MEMORY_KEYS, Config
from maxtrn.errors import TrainingError
from maxtrn.hardware import runtime
from maxtrn.hardware.chips import MACHINES, Machine
from maxtrn.models.teacher import without_teacher
from maxtrn.models.tuned import REFERENCE
from maxtrn.parallel.room import Room, device_bytes
from maxtrn.planning import sampling
from maxtrn.planning.choices import choices, follows_micro_batch, open_keys, overrides_between
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.tables import advice, memory_table, size_text
from maxtrn.planning.workload import Subject, Workload
from maxtrn.registry import Rows
from maxtrn.training.setup import Setup

_OVERRULE = "If there is more memory than that, say how much with mesh.memory_gib."


class Needs:
    """What a run needs in one `Room`: on one accelerator, or on all the virtual devices of one process.

    Attributes:
        machine: What the planner takes the devices for, or None for a CPU.
        work: The step as it is configured.
        state_bytes: One device's weights, frozen arrays and optimizer's state.
        save_bytes: The copy that a save makes in one process's host memory.
    """

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        layout = setup.layout
        self.machine = _machine_of(layout.device)
        subject = Subject(config, setup.model)
        chip = self.machine.chip if self.machine else None
        self.work = Workload(config, subject, dict(layout.mesh.shape), setup.compute.precision, chip, layout)
        self._is_on_cpu = layout.device.platform == "cpu"
        self._memory = memory_by_kind(self.work)
        self.state_bytes = sum(self._memory[kind] for kind in STATE)
        self.save_bytes = _saved_bytes(setup) // jax.process_count()
        self._sampler = sampling.Memory(0, 0)
        if config.train.needs.rows is Rows.PROMPTS:
            self._sampler = sampling.memory(self.work, device_bytes(layout), self._memory["parameters"])

    def estimate(self, work: Workload) -> int:
        """Returns the planner's bytes for the temporaries of the step `work`, on one device."""
        return sum(size for kind, size in memory_by_kind(work).items() if kind not in STATE)

    @property
    def gradient_bytes(self) -> float:
        """One device's gradients, which no step can do without."""
        return self.work.weights.stored * self.work.state_bytes

    def peak(self, temporaries: float, room: Room, *, saves_in_background: bool = False) -> float:
        """Returns the most bytes that are in `room` at once, with a step that takes `temporaries` on each device."""
        lasting = room.devices * (self.state_bytes + self._sampler.cache_bytes)
        # The sampler's copy of the weights is gone before the step starts.
        working = room.devices * max(temporaries, self._sampler.weight_bytes)
        copy = self.save_bytes if self._is_on_cpu else 0
        return lasting + (working + copy if saves_in_background else max(working, copy))

    def state_error(self, room: Room) -> TrainingError:
        """Returns the refusal of a run that no micro-batch or remat can help."""
        sizes = {kind: self._memory[kind] for kind in STATE} | {"gradients": round(self.gradient_bytes)}
        if self._sampler.cache_bytes:
            sizes["cache"] = self._sampler.cache_bytes
        copy = f"A save copies {size_text(self.save_bytes)}, in the gradients' place. " if self._is_on_cpu else ""
        return TrainingError(
            f"The run would be out of memory, whatever its micro-batch and remat. Its state needs "
            f"{against(self.peak(self.gradient_bytes, room), room)}.\n{_each_device(room)} would hold:\n"
            f"{memory_table(sizes)}\n{copy}{advice(self.work, sizes, only_state=True)} {_OVERRULE}"
        )

    def step_error(self, work: Workload, scale: float, room: Room, is_compiled: bool) -> TrainingError:
        """Returns the refusal of the step `work`, with any micro-batch and remat that would fit.

        Args:
            work: The smallest step that the run was free to take.
            scale: The true size of a step's temporaries, as a multiple of the planner's.
            room: What it has to fit in.
            is_compiled: Whether `scale` is by XLA's analysis.
        """
        config = self.work.config
        by_whom = "by XLA's analysis" if is_compiled else "by estimate"
        settings = " ".join(f"{key}={work.config.value(key)}" for key in MEMORY_KEYS)
        needed = against(self.peak(scale * self.estimate(work), room), room)
        problem = f"The run would be out of memory. With {settings} it needs, {by_whom}, {needed}."
        others = choices(self.work, self.machine, MEMORY_KEYS)
        fitting = [one.config for one in others if self.peak(scale * self.estimate(one), room) <= room.size]
        if fitting:
            by_user = [key for key in MEMORY_KEYS if key not in open_keys(config)]
            best = min(fitting, key=lambda other: sum(other.value(key) != config.value(key) for key in by_user))
            kept = " A value that you have set is never changed." if by_user else ""
            note = changed_result(config, best)
            return TrainingError(f"{problem}{kept}{note} To fit, add: {' '.join(overrides_between(config, best))}")
        return TrainingError(f"{problem} No micro-batch or remat fits.\n{self.explanation(others, room)} {_OVERRULE}")

    def explanation(self, works: list[Workload], room: Room | None = None) -> str:
        """Returns the planner's table for the smallest of `works`, and what to change."""
        work = min(works, key=self.estimate)
        memory = memory_by_kind(work)
        if self._sampler.cache_bytes:
            memory["cache"] = self._sampler.cache_bytes
        devices = _each_device(room).lower() if room else "each device"
        return f"By the plan, {devices} needs:\n{memory_table(memory)}\n{advice(work, memory)}"


def against(needed: float, room: Room) -> str:
    """As in "9.10 GiB, of the 7.20 GiB free on each device"."""
    return f"{size_text(needed)}, of the {size_text(max(0, room.size))} {room.where}"


def changed_result(config: Config, other: Config) -> str:
    """Returns a sentence, after a space, if the micro-batch of `other` gives other numbers than that of `config`."""
    what = follows_micro_batch(config)
    if not what or config.data.micro_batch_size == other.data.micro_batch_size:
        return ""
    return f" The losses will differ a little from another micro-batch's, since {what} follow it."


def _each_device(room: Room) -> str:
    return "Each device" if room.devices == 1 else f"Each of the {room.devices} devices that share it"


def _machine_of(device: runtime.Device) -> Machine | None:
    """Returns the machine that `device` is in, or else one like it. For a CPU it returns None."""
    if machine := runtime.machine_of(device):
        return machine
    chip = runtime.chip_of(device)
    similar = [machine for machine in MACHINES.values() if machine.chip.platform == device.platform]
    best = max(similar, key=lambda machine: (machine.chip == chip, machine.devices), default=None)
    return best and dataclasses.replace(best, chip=chip or best.chip)


def _saved_bytes(setup: Setup) -> int:
    """Returns a checkpoint's bytes. It leaves out a teacher, and a base or a reference that another model holds."""
    config = setup.config
    state = setup.abstract_state()

    def is_saved(name: str) -> bool:
        return not (config.model.init_from and (config.lora.rank or name.startswith(REFERENCE)))

    frozen = [state.frozen[name] for name in without_teacher(setup.model).frozen if is_saved(name)]
    arrays = jax.tree.leaves((state.params, state.opt_state, frozen))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
