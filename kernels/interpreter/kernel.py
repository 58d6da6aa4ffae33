"""`nki.jit`, and the ways to run a kernel: with data, or dry."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.allocation import storage_from_array
from maxtrn.kernels.interpreter.chips import current_chip, target
from maxtrn.kernels.interpreter.constants import SHARED_HBM, TRN1
from maxtrn.kernels.interpreter.core import Core, running
from maxtrn.kernels.interpreter.dtypes import NUMPY
from maxtrn.kernels.interpreter.errors import Site, kernel_error
from maxtrn.kernels.interpreter.language.loops import check_trips
from maxtrn.kernels.interpreter.lockstep import MeetRanks, run_cores, run_ranks
from maxtrn.kernels.interpreter.memory import contents, describe_unwritten
from maxtrn.kernels.interpreter.races import check_races
from maxtrn.kernels.interpreter.report import Output, Report, summarize
from maxtrn.kernels.interpreter.storage import Storage
from maxtrn.kernels.interpreter.tensor import NkiTensor


class Kernel:
    """A function under `@nki.jit`. `kernel[2]` is the same function on both physical cores."""

    __name__ = "kernel"

    def __init__(self, function: Callable[..., Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.lnc = lnc

    def __getitem__(self, lnc: int | tuple[int]) -> "Kernel":
        if isinstance(lnc, tuple) and len(lnc) == 1:
            (lnc,) = lnc
        if not isinstance(lnc, (int, np.integer)) or lnc not in (1, 2):
            raise kernel_error(
                f"{self.__name__}[{lnc}]",
                "launch grids are gone from NKI; the brackets hold the number of physical cores. "
                "Use 1 or 2, and loop over the rest inside the kernel.",
            )
        return Kernel(self.function, int(lnc))

    def with_schedule(self, edges: object) -> "Kernel":
        """Returns the same kernel. A schedule orders independent instructions, which changes no result."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and (self.function, self.lnc) == (other.function, other.lnc)

    def __hash__(self) -> int:
        return hash((self.function, self.lnc))

    def __repr__(self) -> str:
        cores = f"[{self.lnc}]" if self.lnc else ""
        return f"<NKI kernel {self.__name__}{cores}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.get():
            return self.function(*args, **kwargs)
        arrays = [value for value in (*args, *kwargs.values()) if _is_array(value)]
        if os.environ.get("NKI_SIMULATOR") == "1" and all(isinstance(array, np.ndarray) for array in arrays):
            return simulate(self)(*args, **kwargs)
        raise kernel_error(
            self.__name__,
            "calling a kernel needs AWS's nki package and a Trainium, and this is maxtrn's interpreter. "
            "Use nki.simulate(kernel)(...) for NumPy arrays, or maxtrn.kernels.launch.launch for JAX arrays.",
        )


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a function a `Kernel`. This is `nki.jit`, whose other options steer the compiler and change no result."""
    if "platform_target" in options:
        raise kernel_error("nki.jit", "platform_target is gone from NKI. Set NEURON_PLATFORM_TARGET_OVERRIDE.")
    if fn is None:  # As in `@nki.jit(option=...)`.
        return jit
    return fn if isinstance(fn, Kernel) else Kernel(fn)


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return `kernel` as a function of NumPy arrays. This is `nki.simulate`."""
    return lambda *args, **kwargs: profile(kernel, *args, **kwargs)[0]


def profile(kernel: Callable[..., Any], /, *args: Any, **static: Any) -> tuple[Any, Report]:
    """Run `kernel` on NumPy arrays, and count its work.

    Args:
        kernel: a function decorated with `@nki.jit`. `kernel[2]` runs it on both physical cores.
        args: its arguments. A kernel that writes to an argument changes the caller's array.
        static: its keyword arguments.

    Returns:
        The kernel's result, and a `Report`.

    Raises:
        KernelError: if the kernel breaks a rule.
    """
    return _launch(jit(kernel), args, static, dry=False)


def simulate_ranks(kernel: Callable[..., Any], arguments: Sequence[Sequence[Any]], /, **static: Any) -> list[Any]:
    """Run a kernel that uses `nki.collectives` on several simulated devices, and return each one's result.

    Args:
        kernel: a function decorated with `@nki.jit`.
        arguments: a tuple of arguments for each device, in the order of their ranks.
        static: the keyword arguments, which are the same on every device.
    """
    if not arguments or not all(isinstance(args, (tuple, list)) for args in arguments):
        raise kernel_error("simulate_ranks", "it takes a tuple of arguments for each rank. Pass [(x0,), (x1,), ...].")

    def run(rank: int, meet_ranks: MeetRanks) -> Any:
        return _launch(jit(kernel), tuple(arguments[rank]), static, False, rank, meet_ranks)[0]

    return run_ranks(len(arguments), run)


def measure(kernel: Callable[..., Any], /, *args: Any, **static: Any) -> Report:
    """Check the rules and count the work of `kernel` in a dry run, which holds no data.

    The arguments are as for `profile`, but an array can be anything with a `shape` and a `dtype`. Rules that depend on
    values are skipped.

    Example:
        >>> with target("trn2"):
        ...     report = measure(my_kernel[2], jax.ShapeDtypeStruct((8192, 4096), "bfloat16"))
        >>> print(report.estimate)
    """
    return _launch(jit(kernel), args, static, dry=True)[1]


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, (np.generic, type))


def _map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to `value`, or to everything inside a plain tuple or list."""
    return (
        type(value)(_map_nested(function, item) for item in value) if type(value) in (tuple, list) else function(value)
    )


def _launch(
    kernel: Kernel, args: tuple, kwargs: dict[str, Any], dry: bool, rank: int = 0, meet_ranks: MeetRanks | None = None
) -> tuple[Any, Report]:
    """Put the arguments in HBM, run the kernel on its cores, and check and return what it leaves."""
    if not dry and os.environ.get("NKI_PRECISE_FP") == "0":
        raise kernel_error("nki.simulate", "the interpreter always rounds as the chip does. Unset NKI_PRECISE_FP.")
    chip = current_chip()
    name = kernel.__name__
    if kernel.lnc == 2 and chip.version is TRN1:
        raise kernel_error(f"{name}[2]", "trn1 has one physical core to a device. Launch with [1], or target trn2.")
    inputs: list[tuple[Any, Storage]] = []

    def to_hbm(label: str, value: Any) -> Any:
        if not _is_array(value):
            return value
        if not dry and not isinstance(value, np.ndarray):
            raise kernel_error(name, f"{label} is not a NumPy array. For JAX arrays use maxtrn.kernels.launch.launch.")
        storage = storage_from_array(value, name, label, dry)
        storage.accesses = {} if kernel.lnc == 2 else None
        storage.is_argument = True
        inputs.append((value, storage))
        return NkiTensor.of(storage)

    args = tuple(_map_nested(functools.partial(to_hbm, f"argument {n}"), value) for n, value in enumerate(args))
    kwargs = {key: _map_nested(functools.partial(to_hbm, key), value) for key, value in kwargs.items()}
    shared: list[Storage] = []
    cores = [Core(chip, index, kernel.lnc, dry, shared) for index in range(kernel.lnc or 1)]
    for core in cores:
        core.rank = rank
        core.meet_ranks = meet_ranks
    with target(chip.name):
        result, *others = run_cores(cores, lambda: kernel.function(*args, **kwargs))
    code = getattr(inspect.unwrap(kernel.function), "__code__", None)
    where = (code.co_filename, code.co_firstlineno) if code else None
    if any(_map_nested(_identity, other) != _map_nested(_identity, result) for other in others):
        raise kernel_error(
            name, "the two cores return different tensors. Return the same shared_hbm ones from both.", where
        )
    check_trips(cores[0], cores[-1])
    for storage in (*shared, *(storage for _, storage in inputs)):
        check_races(storage)
    report = summarize(cores, _map_nested(lambda value: _output(value, name, where), result))
    if dry:
        return None, report
    for array, storage in inputs:
        if storage.written_bytes and array.flags.writeable:  # As AWS's simulator does.
            array[...] = contents(NkiTensor.of(storage))
    return _map_nested(lambda value: None if value is None else contents(value).copy(), result), report


def _identity(value: object) -> tuple[Storage, int, tuple[int, ...]] | None:
    """Return what must be equal for both cores to have returned the same tensor."""
    if isinstance(value, NkiTensor) and value.buffer is SHARED_HBM:
        return value.storage, value.offset, value.shape
    return None


def _output(value: object, name: str, where: Site | None) -> Output | None:
    """Check that the kernel may return `value`, and return its shape and dtype."""
    if value is None:
        return None
    if not isinstance(value, NkiTensor) or value.buffer is not SHARED_HBM or value.indirection:
        raise kernel_error(name, f"it returns {value!r}, but outputs must be in nl.shared_hbm. Copy it there.", where)
    if access := value.storage.scalar_access:
        raise kernel_error(access[0], "it cannot use a tensor that the kernel returns. Go through a tile.", access[1])
    if gap := describe_unwritten(value):
        raise kernel_error(name, f"it returns {value.storage} with {gap}. Write all of it.", value.storage.site)
    return Output(value.shape, NUMPY[value.dtype])
