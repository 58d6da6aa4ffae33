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
from maxtrn.kernels.interpreter.errors import KernelError, Site, broken
from maxtrn.kernels.interpreter.objects import NkiInstruction
from maxtrn.kernels.interpreter.storage import Lifetime, Storage
from maxtrn.kernels.interpreter.timing.formulas import Formula


class Core:
    # Waits for the other core to reach the same call, and trades a value with it.
    meet: Callable[[str, Any], Any]
    # Likewise among devices, giving every rank's value. None unless the run is of several.
    meet_ranks: Callable[[str, Any], list[Any]] | None = None
    rank = 0

    def __init__(self, chip: Chip, index: int, lnc: int | None, dry: bool, shared: list[Storage]) -> None:
        self.chip, self.version, self.index, self.dry = chip, chip.version, index, dry
        self.lnc = lnc  # None if the launch had no brackets.
        self.shared = shared  # Allocations in shared HBM, in order. Both cores hold the one list.
        self.shared_count = 0
        self.tiles: list[Lifetime] = []
        self.arenas: dict[MemoryRegion, np.ndarray] = {}  # The bytes behind tiles placed by address.
        self.accumulators: dict[Engine, np.ndarray] = {}  # fp32 [128, 1]; absent while undefined.
        self.random_states: dict[Engine, np.ndarray] = {}  # uint32 [128, words]; absent until first used.
        self.instruction = ""
        self.clock = 0
        self.loops: list[tuple[int, int]] = []  # The clock at the start and end of each dynamic loop.
        self.trips: list[tuple[int, Site]] = []  # How often each dynamic loop ran, where that is known.
        self.ordered = False  # Inside nl.no_reorder.
        self.counted = 1  # 0 while a dynamic loop repeats its body.
        self.weight = 1  # How many executions the current instruction stands for.
        self.counts: dict[str, int] = collections.defaultdict(int)
        # For each line, instruction and formula: how often it ran, and the cycles that took.
        self.costs: dict[tuple[Site, str, Formula], list[int]] = collections.defaultdict(lambda: [0, 0])
        self.hbm_bytes = self.dma_bytes = self.matmul_flops = self.transpose_flops = 0

    def error(self, problem: str) -> KernelError:
        return broken(self.instruction, problem)

    def needs(self, version: NcVersion, feature: str, otherwise: str = "Test nisa.get_nc_version() first.") -> None:
        if self.version < version:
            raise self.error(f"{feature} needs trn{version - 1} or later, not {self.chip.name}. {otherwise}")


running: contextvars.ContextVar[Core | None] = contextvars.ContextVar("nki_core", default=None)


def current(what: str) -> Core:
    if core := running.get():
        return core
    raise broken(what, "this works only inside a kernel. Run the kernel with nki.simulate(kernel)(...).")


def explain_arguments(function: Callable[..., Any], what: str, args: tuple, kwargs: dict[str, Any]) -> None:
    """After a TypeError: raise a KernelError if the call itself was at fault."""
    if "mask" in kwargs:
        raise broken(what, "mask= is gone from NKI. Slice the operands to the part that is wanted.") from None
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(name for name in signature.parameters if name != "core")
        raise broken(what, f"{error}. It takes ({names}).") from None


_HANDLE = NkiInstruction()


def instruction(since: NcVersion = TRN1, label: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Counts each call, and passes the running core as the first argument."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        key = label or function.__name__
        what = label or f"nisa.{key}"

        @functools.wraps(function)
        def issue(*args: Any, name: str | None = None, **kwargs: Any) -> Any:
            core = running.get() or current(what)
            core.instruction = what
            core.clock += 1
            core.counts[key] += core.counted
            if core.version < since:
                core.needs(since, "this instruction")
            try:
                result = function(core, *args, **kwargs)
            except TypeError:
                explain_arguments(function, what, (core, *args), kwargs)
                raise
            return _HANDLE if result is None else result

        return issue

    return decorate
