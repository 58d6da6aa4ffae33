"""The `nki` package as kernels see it: which names it has, and what to say about those that it lacks."""

import importlib.machinery
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

from maxtrn.kernels.interpreter import allocation, dtypes, kernel
from maxtrn.kernels.interpreter.chips import TileSize, current_chip
from maxtrn.kernels.interpreter.constants import ENUMS, HBM, ON_CHIP, PRIVATE_HBM, PSUM, SBUF, Engine, MemoryRegion
from maxtrn.kernels.interpreter.core import explain_arguments
from maxtrn.kernels.interpreter.errors import KernelError, MissingName, kernel_error, with_location
from maxtrn.kernels.interpreter.grids import making, views
from maxtrn.kernels.interpreter.isa import (
    activations,
    collectives,
    dma,
    elementwise,
    matmul,
    mx,
    random_numbers,
    reduction,
    registers,
    search,
    selection,
)
from maxtrn.kernels.interpreter.language import arithmetic, loops, tensors
from maxtrn.kernels.interpreter.objects import NkiInstruction, NKIObject, VirtualRegister
from maxtrn.kernels.interpreter.operators import Operator
from maxtrn.kernels.interpreter.tensor import NkiTensor

from maxtrn.errors import nearest

_REPLACEMENTS = {
    "nki.simulate_kernel": "Use nki.simulate(kernel)(...).",
    "nki.baremetal": "Use @nki.jit, and nki.simulate(kernel)(...) without a chip.",
    "nki.benchmark": "Use @nki.jit, and maxtrn.kernels.interpreter.measure for counts.",
    "nl.mgrid": "Index with slices, nl.ds or .ap(...).",
    "nl.arange": "Index with slices, nl.ds or .ap(...), and make index values with nisa.iota.",
    "nl.par_dim": "Axis 0 is always the partition axis, so give a plain integer.",
    "nl.nc": "Launch with kernel[2].",
    "nl.spmd_dim": "Launch with kernel[2].",
    "nisa.tensor_copy_dynamic_src": "Use nisa.tensor_copy with .ap(..., scalar_offset=...).",
    "nisa.tensor_copy_dynamic_dst": "Use nisa.tensor_copy with .ap(..., scalar_offset=...).",
}
_RING_ORDER = "the runtime picks the order of the ring, which AWS does not document. Use collective_permute"
# Names that NKI has and the interpreter refuses, each with the reason and what to do.
_REFUSED = {
    "nisa.scalar_alu": "the interpreter has only NkiScalar's operators. Use +, -, * and comparisons",
    **{
        f"nki.collectives.collective_permute_implicit{ending}": _RING_ORDER
        for ending in ("", "_reduce", "_current_processing_rank_id")
    },
    **{
        f"nki.collectives.{name}_{half}": f"the interpreter does not split a collective in two. Use {name}"
        for name in ("all_gather_v", "all_to_all_v")
        for half in ("prepare", "trigger")
    },
}
_LANGUAGE = (
    "copy full zeros ones zeros_like shared_constant shared_identity_matrix load store load_transpose2d "
    "transpose matmul broadcast_to expand_dims gather_flattened device_print program_id num_programs program_ndim "
    "rand random_seed dropout"
)

_lock = threading.Lock()


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise kernel_error(what, f"{_REFUSED[what]}.")

    return refuse


def _explaining_arguments(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            explain_arguments(function, f"nl.{name}", args, kwargs)
            raise

    return call


def _module(name: str, short: str, **members: object) -> types.ModuleType:
    """Make the module `name`, which errors call `short`. Asking it for a name that it lacks gives an explanation."""

    def missing(attribute: str) -> NoReturn:
        what = f"{short}.{attribute}"
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if what in _REPLACEMENTS:
            raise MissingName(with_location(what, f"this is gone from NKI. {_REPLACEMENTS[what]}"))
        close = nearest(attribute, members)
        raise MissingName(with_location(what, "NKI has no such name." + (f" Did you mean {close}?" if close else "")))

    members |= {what.rpartition(".")[2]: _refusal(what) for what in _REFUSED if what.rpartition(".")[0] == short}
    module = types.ModuleType(name, "maxtrn's NKI interpreter.")
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __getattr__=missing, __spec__=spec, __path__=[], __package__=name)
    return module


def _language() -> types.ModuleType:
    functions = {
        **arithmetic.FUNCTIONS,
        **{name: getattr(tensors, name) for name in _LANGUAGE.split()},
        **{name: getattr(making, name) for name in ("tiles", "blocks", "alloc_tiles", "alloc_blocks", "empty_like")},
        **{name: getattr(loops, name) for name in ("dynamic_range", "fori_loop", "while_loop", "no_reorder")},
    }
    return _module(
        "nki.language",
        "nl",
        **{name: Operator(name, _explaining_arguments(name, function)) for name, function in functions.items()},
        **{name: Operator(name) for name in ("average", "prelu", "bypass")},
        **{name: name for name in (*dtypes.INTEGERS, *dtypes.FLOATS, *dtypes.MX)},
        **dict.fromkeys(("affine_range", "sequential_range", "static_range"), tensors.static_range),
        **MemoryRegion.__members__,
        ndarray=allocation.ndarray,
        ds=tensors.ds,
        hbm=PRIVATE_HBM,
        bool_="bool",
        int64="int64",
        DType=str,
        dtype=str,
        tile_size=TileSize(),
        is_hbm=lambda buffer: buffer in HBM,
        is_on_chip=lambda buffer: buffer in ON_CHIP,
        is_sbuf=lambda buffer: buffer is SBUF,
        is_psum=lambda buffer: buffer is PSUM,
        MemoryRegion=MemoryRegion,
        NKIObject=NKIObject,
        NkiTensor=NkiTensor,
        NkiGrid=views.NkiGrid,
        NkiTileGrid=views.NkiTileGrid,
        NkiBlockGrid=views.NkiBlockGrid,
    )


def _isa() -> types.ModuleType:
    kinds = (activations, dma, elementwise, matmul, mx, random_numbers, reduction, registers, search, selection)
    members = [member for kind in kinds for member in vars(kind).values() if inspect.isfunction(member)]
    # Of their functions, the instructions are those that `@instruction` has wrapped.
    return _module(
        "nki.isa",
        "nisa",
        **{member.__name__: member for member in members if hasattr(member, "__wrapped__")},
        **{f"{engine.name}_engine": engine for engine in Engine if engine not in (Engine.dma, Engine.sync)},
        **ENUMS,
        constants=_module("nki.isa.constants", "nisa.constants", **ENUMS),
        register_alloc=registers.register_alloc,
        get_nc_version=lambda: current_chip().version,
        get_nc_sub_version=lambda: 0,
        NkiInstruction=NkiInstruction,
        NkiScalar=registers.NkiScalar,
        NkiValidationError=KernelError,
        VirtualRegister=VirtualRegister,
    )


class _Annotation:
    """`nki.typing.tensor`, which appears only in annotations."""

    def __class_getitem__(cls, shape: object) -> type:
        return cls


def is_installed() -> bool:
    """Returns whether `import nki` gives the interpreter."""
    return getattr(sys.modules.get("nki"), "jit", None) is kernel.jit


def install() -> None:
    """Make `import nki` give the interpreter in this process, from now on.

    Call it before importing a kernel. Kernels that have already imported AWS's package keep that.
    """
    with _lock:
        if is_installed():
            return
        isa = _isa()
        children = {
            "language": _language(),
            "isa": isa,
            "typing": _module("nki.typing", "nki.typing", tensor=_Annotation),
            "collectives": _module("nki.collectives", "nki.collectives", **collectives.MEMBERS),
        }
        root = _module("nki", "nki", jit=kernel.jit, simulate=kernel.simulate, dtype=str, **children)
        sys.modules.update({module.__name__: module for module in (*children.values(), isa.constants, root)})
