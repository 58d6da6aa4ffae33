"""The state of one physical core during a run, and the decorator that makes a function an instruction."""

import collections
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.chips import Chip
from maxtrn.kernels.interpreter.constants import TRN1, Engine, MemoryRegion, NcVersion
from maxtrn.kernels.interpreter.errors import KernelError, Site, kernel_error
from maxtrn.kernels.interpreter.objects import NkiInstruction
from maxtrn.kernels.interpreter.storage import Lifetime, Storage
from maxtrn.kernels.interpreter.timing.formulas import Formula


class Core:
    """One physical core while it runs a kernel: its memory, the instruction that it is at, and its counts so far.

    Args:
        chip: the chip that is simulated.
        index: 0 or 1, as `nl.program_id(0)` gives it.
        lnc: the number of cores in the launch, as in `kernel[lnc]`. None if the launch had no brackets.
        dry: whether tensors hold no data.
        shared: the allocations in shared HBM, in order. Both cores hold the same list.
    """

    # `meet(place, value)` waits for the other core to reach the same call, and returns that core's value.
    meet: Callable[[str, Any], Any]
    # The same among devices, returning every rank's value. It is None in a run on one device.
    meet_ranks: Callable[[str, Any], list[Any]] | None = None
    rank = 0

    def __init__(self, chip: Chip, index: int, lnc: int | None, dry: bool, shared: list[Storage]) -> None:
        self.chip = chip
        self.version = chip.version
        self.index = index
        self.lnc = lnc
        self.dry = dry

        self.shared = shared
        self.shared_count = 0  # How many of those this core has allocated so far.
        self.tiles: list[Lifetime] = []
        self.arenas: dict[MemoryRegion, np.ndarray] = {}  # The bytes behind tiles placed by address.
        self.accumulators: dict[Engine, np.ndarray] = {}  # fp32 [128, 1]; absent while undefined.
        self.random_states: dict[Engine, np.ndarray] = {}  # uint32 [128, words]; absent until first used.

        self.instruction = ""  # The name of the current one, for errors.
        self.clock = 0  # It advances by one for each instruction, and is not a time.
        self.loops: list[tuple[int, int]] = []  # The clock at the start and end of each dynamic loop.
        self.trips: list[tuple[int, Site]] = []  # How often each dynamic loop ran, where that is known.
        self.in_no_reorder = False
        self.is_counting = True  # False while a dynamic loop repeats its body, which the program holds only once.
        # How many executions the current instruction stands for. A dry run lets one pass of a dynamic loop stand for
        # many, and the body of a loop that never runs is checked with 0.
        self.executions = 1

        self.counts: dict[str, int] = collections.defaultdict(int)
        # For each line, instruction and formula: how often it ran, and the cycles that took.
        self.costs: dict[tuple[Site, str, Formula], list[int]] = collections.defaultdict(lambda: [0, 0])
        self.hbm_bytes = 0
        self.dma_bytes = 0
        self.matmul_flops = 0
        self.transpose_flops = 0

    def error(self, problem: str) -> KernelError:
        """Make the error for a rule that the current instruction breaks."""
        return kernel_error(self.instruction, problem)

    def require(self, version: NcVersion, feature: str, otherwise: str = "Test nisa.get_nc_version() first.") -> None:
        """Raise an error if the chip is older than `version`. `otherwise` is the fix to suggest."""
        if self.version < version:
            raise self.error(f"{feature} needs trn{version - 1} or later, not {self.chip.name}. {otherwise}")


running: contextvars.ContextVar[Core | None] = contextvars.ContextVar("nki_core", default=None)


def current(what: str) -> Core:
    """Return the running core. Outside a kernel, raise an error that blames the call `what`."""
    if core := running.get():
        return core
    raise kernel_error(what, "this works only inside a kernel. Run the kernel with nki.simulate(kernel)(...).")


def explain_arguments(function: Callable[..., Any], what: str, args: tuple, kwargs: dict[str, Any]) -> None:
    """Raise a `KernelError` if the arguments do not fit `function`. Call this after it has raised a `TypeError`."""
    if "mask" in kwargs:
        raise kernel_error(what, "mask= is gone from NKI. Slice the operands to the part that is wanted.") from None
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(name for name in signature.parameters if name != "core")
        raise kernel_error(what, f"{error}. It takes ({names}).") from None


_HANDLE = NkiInstruction()


def instruction(since: NcVersion = TRN1, label: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a function an instruction: each call is counted, and gets the running core first.

    Args:
        since: the oldest chip that has the instruction.
        label: its name in errors and counts, if it is not in `nki.isa`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        key = label or function.__name__
        what = label or f"nisa.{key}"

        @functools.wraps(function)
        def issue(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
            core = current(what)
            core.instruction = what
            core.clock += 1
            core.counts[key] += int(core.is_counting)
            if core.version < since:
                core.require(since, "this instruction")
            try:
                result = function(core, *args, **kwargs)
            except TypeError:
                explain_arguments(function, what, (core, *args), kwargs)
                raise
            return _HANDLE if result is None else result

        return issue

    return decorate
