"""Fits a run to its devices' memory before anything is allocated: picks the micro-batch and the remat, or refuses.

The planner's estimate finds a choice. Unless that plainly fits, its step is compiled from shapes, and XLA's analysis
has the last word. The run then takes that very program. Every process has the same figures, and so picks the same.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from maxtrn.config.layouts import split_batch
from maxtrn.config.model.counting import count_parameters
from maxtrn.config.schema import Config
from maxtrn.errors import TrainingError, is_out_of_memory
from maxtrn.hardware import processes
from maxtrn.kernels.dispatch import Choices, recording_choices
from maxtrn.logs import log
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.room import Room, free_host_bytes, free_room
from maxtrn.planning.choices import choices, follows_micro_batch, open_keys, overrides_between
from maxtrn.planning.tables import size_text
from maxtrn.planning.workload import Workload
from maxtrn.registry import Rows
from maxtrn.training.memory_needs import Needs, against, changed_result
from maxtrn.training.out_of_memory import temporary_bytes
from maxtrn.training.setup import GradientHook, Setup
from maxtrn.training.step import TrainStep, programs_of
from maxtrn.training.stopping import abstract_step_arguments

_PLAIN_MARGIN = 4  # A step plainly fits if it would with this many times the estimate of its temporaries.
# A step is worth compiling if it would fit with this share of the estimate, before and after XLA has corrected that.
_DOUBT = 0.5
_CORRECTED_DOUBT = 0.75
_MOST_IMPROVEMENTS = 2  # The further steps that are compiled in the hope of a faster one, once one is known to fit.
_LEAST_VOCABULARY = 256
_MOST_BYTES_PER_WEIGHT = 48  # More than the state, the gradients and a save's copy take with any built-in optimizer.


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a run fits in memory.

    Attributes:
        setup: The run's parts, with what was picked in its config.
        needs: Its sizes, for the step as it was configured.
        picks: What was picked and why, in words, if anything was.
        warning: Says how the picks change the result, if they do.
        saves_in_background: Whether there is room for a save's copy beside a step.
        step: The step for a whole batch, if it had to be compiled.
        kernels: The back ends that `step` was given.
    """

    setup: Setup
    needs: Needs
    picks: str = ""
    warning: str = ""
    saves_in_background: bool = True
    step: TrainStep | None = None
    kernels: Choices | None = None

    @property
    def summary(self) -> str:
        """All that was done to fit, in words, if anything was."""
        waits = "" if self.saves_in_background else "training waits for each save, whose copy has no room beside a step"
        return "; ".join(filter(None, [self.picks, waits]))


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One choice, with the bytes of its temporaries on a device. They are XLA's if `is_measured`."""

    work: Workload
    setup: Setup
    temporaries: float
    is_measured: bool = False
    step: TrainStep | None = None
    kernels: Choices | None = None


def check_state_early(config: Config, layout: Layout) -> None:
    """Refuses a state that cannot fit, before any time is spent on the data. Unknown sizes count as tiny."""
    if config.train.pick or not config.data.train:  # The model is still to be sized, or there is no file to wait for.
        return
    config = config.replace("model", vocab_size=config.model.vocab_size or _LEAST_VOCABULARY)
    if config.awaits_seq_len:  # The stand-in's length would count in a sampler's cache.
        config = config.replace("data", seq_len=2 * layout.mesh.size)
    if config.train.needs.rows is Rows.LABELLED and not config.model.labels:
        config = config.replace("model", labels=("0", "1"))
    room = free_room(layout)
    if room.devices * _MOST_BYTES_PER_WEIGHT * sum(map(count_parameters, config.models)) > room.size:
        _check_state(Needs(Setup(config, layout)), room)


def fit_to_memory(
    config: Config, layout: Layout, hooks: Sequence[GradientHook] = (), before: Mapping[str, object] | None = None
) -> Fit:
    """Returns the fastest way to run `config` that fits. Every process must call it.

    Args:
        config: A resolved config. Of `MEMORY_KEYS`, only those that the user has not set are changed.
        layout: From `make_layout`.
        hooks: Those that the run's step will have.
        before: The values of `MEMORY_KEYS` when the run was last saved.

    Raises:
        TrainingError: If nothing that the run may pick fits.
    """
    setup = Setup(config, layout)
    needs = Needs(setup)
    room = free_room(layout)
    _check_state(needs, room)
    is_on_cpu = layout.device.platform == "cpu"
    if not (is_on_cpu or layout.options.memory_gib):
        _check_save(needs)

    search = _Search(setup, needs, room, hooks)
    estimate = needs.estimate(needs.work)
    keeps_earlier_size = bool(before and follows_micro_batch(config))
    if search.fits(_PLAIN_MARGIN * estimate) and not keeps_earlier_size:
        trial = _Trial(needs.work, setup, estimate)
    else:
        trial = search.best_of(choices(needs.work, needs.machine, open_keys(config), before))

    picked = trial.setup.config
    earlier = config.replace("data", micro_batch_size=before["data.micro_batch_size"]) if before else config
    warning = changed_result(earlier, picked) if picked.data != config.data else ""
    return Fit(
        trial.setup,
        needs,
        search.describe(trial),
        warning and f"data.micro_batch_size={picked.data.micro_batch_size} was picked to fit in memory.{warning}",
        not is_on_cpu or needs.peak(trial.temporaries, room, saves_in_background=True) <= room.size,
        trial.step,
        trial.kernels,
    )


def _check_state(needs: Needs, room: Room) -> None:
    if needs.peak(needs.gradient_bytes, room) > room.size:
        raise needs.state_error(room)


def _check_save(needs: Needs) -> None:
    """Refuses a run on accelerators whose hosts could not hold a save's copy of the state."""
    free = free_host_bytes()
    if needs.save_bytes > free:
        raise TrainingError(
            f"The run would be out of memory at its first save, which copies {size_text(needs.save_bytes)} to the host "
            f"in each process, where {size_text(free)} is free. Give the job more host memory or more hosts, or set "
            "lora.rank or train.precision=bf16_sr."
        )


class _Search:
    """Tries choices in turn, and corrects the planner's estimate by each step that it compiles."""

    def __init__(self, setup: Setup, needs: Needs, room: Room, hooks: Sequence[GradientHook]) -> None:
        self._setup = setup
        self._needs = needs
        self._room = room
        self._hooks = hooks
        self._estimate = functools.cache(needs.estimate)
        self._scale = 1.0  # XLA's figure over the planner's, for the last step that was compiled.
        self._measured: dict[Workload, float] = {}

    def fits(self, temporaries: float) -> bool:
        return self._needs.peak(temporaries, self._room) <= self._room.size

    def best_of(self, works: list[Workload]) -> _Trial:
        """Returns the first of `works` that fits, as far as a few compiles can tell."""
        trial = self._first_to_fit(works)
        # On an accelerator the run is to take the step that `maxtrn plan` describes, unless that does not fit.
        for _ in range(_MOST_IMPROVEMENTS if trial.is_measured and not self._needs.machine else 0):
            preferred = works[: works.index(trial.work)]
            # The step as it is configured gets the benefit of the doubt.
            better = self._promising(preferred[:1], _CORRECTED_DOUBT) or self._promising(preferred)
            if not better:
                break
            other = self._try(better)
            trial = other if self.fits(other.temporaries) else trial
        return trial

    def describe(self, trial: _Trial) -> str:
        """Returns what `trial` changes and why, or nothing if it is the step as configured."""
        start = self._needs.work
        if trial.work is start:
            return ""
        picks = " ".join(overrides_between(start.config, trial.work.config))
        unchanged = self._bytes(start)
        if self.fits(unchanged):  # It was passed over before the estimate was corrected, or not for its size.
            unchanged = self._estimate(start)
        if self.fits(unchanged):
            return f"picked {picks}, to go on as the run did, since {follows_micro_batch(start.config)} follow it"
        needed, instead = (self._needs.peak(size, self._room) for size in (trial.temporaries, unchanged))
        return (
            f"picked {picks}, since the run would need about {against(instead, self._room)}; "
            f"now it needs {size_text(needed)}"
        )

    def _first_to_fit(self, works: list[Workload]) -> _Trial:
        smallest = min(works, key=self._estimate)
        gradients = self._needs.gradient_bytes
        while True:
            work = self._promising(works)
            if not work:
                doubt = _CORRECTED_DOUBT if self._measured else _DOUBT
                if smallest in self._measured or not self.fits(max(gradients, doubt * self._bytes(smallest))):
                    scale = self._bytes(smallest) / self._estimate(smallest)
                    raise self._needs.step_error(smallest, scale, self._room, smallest in self._measured)
                work = smallest
            trial = self._try(work)
            # With no analysis to go by, the device decides. Unlike a host, it reports a lack of memory as an error.
            if self.fits(trial.temporaries) or not trial.is_measured:
                return trial

    def _promising(self, works: list[Workload], share: float = 1) -> Workload | None:
        """Returns the first of `works` that is still to be tried, and would fit with `share` of its estimate."""
        untried = (work for work in works if work not in self._measured)
        return next((work for work in untried if self.fits(share * self._bytes(work))), None)

    def _bytes(self, work: Workload) -> float:
        return self._measured.get(work, self._scale * self._estimate(work))

    def _try(self, work: Workload) -> _Trial:
        setup = self._setup_for(work)
        if not self._measured and self.fits(_PLAIN_MARGIN * self._estimate(work)):
            return _Trial(work, setup, self._estimate(work))
        log.info("Compiling the step, to see that it fits in memory")
        step = setup.make_step(self._hooks)
        extras = {"learning_rate": np.float32(0), **abstract_step_arguments(setup.layout)}
        state, batch = setup.abstract_inputs()
        with recording_choices() as kernels:
            traced = [program.trace() for program in programs_of(step, state, batch, **extras).values()]
        try:
            size = temporary_bytes([one.lower().compile() for one in traced], self._needs.state_bytes)
        except (RuntimeError, ValueError) as error:
            if not (self._needs.machine and is_out_of_memory(error)):
                raise
            size = round(self._room.size)  # An accelerator's compiler may refuse such a step, and give no figure.
        size = processes.most(size)
        if not size:
            return _Trial(work, setup, self._estimate(work), False, step, kernels)
        self._measured[work] = size
        self._scale = size / self._estimate(work)
        return _Trial(work, setup, size, True, step, kernels)

    def _setup_for(self, work: Workload) -> Setup:
        start = self._setup
        if work is self._needs.work:
            return start
        layout = start.layout
        options = dataclasses.replace(layout.options, microbatches=split_batch(work.config, work.sizes).microbatches)
        config = dataclasses.replace(work.config, given=start.config.given)
        return Setup(config, dataclasses.replace(layout, options=options))
