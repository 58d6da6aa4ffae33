"""The DMA engines: moves between HBM and SBUF, and between the two cores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.constants import (
    HBM,
    PRIVATE_HBM,
    SBUF,
    SHARED_HBM,
    TRN2,
    TRN3,
    DgeMode,
    DmaEngine,
    Engine,
    OobMode,
)
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import ITEMSIZE, NUMPY, PACKED, fp32
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import Values, at_index, read, resolve_index, write
from maxtrn.kernels.interpreter.operators import Operator, apply
from maxtrn.kernels.interpreter.races import check_races
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_SPACES = (SBUF, *HBM)
_DGE_MODES = tuple(DgeMode)
_OOB_MODES = tuple(OobMode)
_ORDERS = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_UNPACKED = tuple(dtype for dtype in NUMPY if dtype not in PACKED)
_TWO_BYTES = tuple(dtype for dtype in _UNPACKED if ITEMSIZE[dtype] == 2)
_TRANSPOSABLE = tuple(dtype for dtype in _UNPACKED if ITEMSIZE[dtype] > 1)


def _nbytes(view: NkiTensor) -> int:
    return view.size * ITEMSIZE[view.dtype]


def count_transfer(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    """Add a transfer's bytes to the core's counts."""
    hbm = (0 if dst.buffer is SBUF else _nbytes(dst)) + (0 if src.buffer is SBUF else _nbytes(src))
    core.hbm_bytes += hbm * core.executions
    core.dma_bytes += (hbm or _nbytes(dst)) * core.executions


def _by_row(view: NkiTensor) -> bool:
    """Returns whether each row of `view` has its own run-time index."""
    return view.indirection is not None and view.indirection.per_row


def _check_transfer(core: Core, dst: NkiTensor, src: NkiTensor, oob_mode: OobMode) -> None:
    checks.tensor(core, "dst", dst, _SPACES)
    checks.tensor(core, "src", src, _SPACES)
    checks.choice(core, "oob_mode", oob_mode, _OOB_MODES)
    if dst.size != src.size:
        raise core.error(f"dst is {dst} and src is {src}. Slice them to the same number of elements.")
    if dst.dtype != src.dtype and (dst.dtype in PACKED or src.dtype in PACKED):
        raise core.error(f"DMA cannot cast {src.dtype} to {dst.dtype}. View the source as the packed type first.")


def _check_modes(core: Core, dst: NkiTensor, src: NkiTensor, priority: int | None, dge_mode: DgeMode) -> None:
    if priority is not None:
        core.require(TRN3, "priority", "Leave it out.")
        if priority not in range(4):
            raise core.error(f"{priority!r} is no priority. Use 0 to 3.")
    if dge_mode is DgeMode.unknown:
        return
    checks.choice(core, "dge_mode", dge_mode, _DGE_MODES)
    if dst.indirection or src.indirection:
        dynamic = (DgeMode.unknown, DgeMode.swdge, DgeMode.hwdge)
        checks.choice(core, "dge_mode", dge_mode, dynamic[:2] if _by_row(dst) or _by_row(src) else dynamic)
    if dge_mode is DgeMode.hwdge:
        core.require(TRN2, "hwdge", "Leave dge_mode unset.")
        checks.dtype(core, "dst under hwdge, which cannot cast,", dst, (src.dtype,))


def _indices(core: Core, view: NkiTensor) -> list[int] | None:
    """Return the run-time index of each row of `view`, or None in a dry run."""
    assert view.indirection
    index = view.indirection.source
    assert isinstance(index, NkiTensor)
    if index.size < view.shape[0]:
        raise core.error(f"the indices are {index}, for {view.shape[0]} rows. Give one index a row.")
    values = read(core, index)
    return None if values is None else values.reshape(len(values), -1).T.ravel()[: view.shape[0]].tolist()


def _pieces(core: Core, views: Sequence[NkiTensor], oob_mode: OobMode) -> Iterator[list[NkiTensor]]:
    """Split a transfer into transfers between static views, leaving out those that `oob_mode` skips."""
    if not any(view.indirection for view in views):
        yield list(views)
        return
    skip = oob_mode is OobMode.skip
    whole: list[Any] = [resolve_index(core, view, skip) for view in views]
    if None in whole:
        return
    indices: dict[int, Values] = {n: _indices(core, view) for n, view in enumerate(whole) if _by_row(view)}
    if indices and len({view.shape[0] for view in whole}) > 1:
        raise core.error(f"the operands {whole} differ in rows. Give each one row for every index.")
    if not indices or core.dry:
        yield whole
        return
    for row in range(whole[0].shape[0]):
        piece: list[Any] = [
            at_index(core, view, indices[n][row], skip) if n in indices else view[row : row + 1]
            for n, view in enumerate(whole)
        ]
        if None not in piece:
            yield piece


@instruction()
def dma_copy(
    core: Core,
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: OobMode = OobMode.error,
    dge_mode: DgeMode = DgeMode.unknown,
    engine: Engine = Engine.unknown,
) -> None:
    _check_transfer(core, dst, src, oob_mode)
    _check_modes(core, dst, src, priority, dge_mode)
    if engine is not Engine.unknown:
        checks.choice(core, "engine", engine, (Engine.sync, Engine.scalar))
        checks.choice(core, "dge_mode", dge_mode, (DgeMode.hwdge,))
    costs.dma_copy(core, dst, src)
    for to, source in _pieces(core, (dst, src), oob_mode):
        write(core, to, read(core, source))
        count_transfer(core, to, source)


@instruction()
def dma_compute(
    core: Core,
    dst: NkiTensor,
    srcs: Sequence[NkiTensor],
    reduce_op: Operator,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: OobMode = OobMode.error,
) -> None:
    checks.operator(core, "reduce_op", reduce_op, ("add",))
    checks.in_range(core, "the number of sources", len(srcs), 16)
    for src in srcs:
        _check_transfer(core, dst, src, oob_mode)
    checks.dtype(core, "dst", dst, _UNPACKED)
    if scales is not None and list(scales) != [1.0] * len(srcs):
        raise core.error("NKI takes only scales of 1.0, one for each source. Scale with nisa.tensor_scalar.")
    if any(map(_by_row, (dst, *srcs))) and (len(srcs) != 2 or not any(src.storage is dst.storage for src in srcs)):
        raise core.error("an indirect sum updates dst in place. Give two sources, of which dst is one.")
    indices = (_indices(core, dst) or []) if _by_row(dst) else []
    targets = [index for index in indices if at_index(core, dst, index, skip=True)]
    if not unique_indices or len(set(targets)) < len(targets):
        raise core.error("the indices of a scattered sum must be unique. Add the repeats in separate instructions.")
    costs.dma_unpublished(core, dst, *srcs)
    for to, *sources in _pieces(core, (dst, *srcs), oob_mode):
        terms = [read(core, source) for source in sources]
        write(core, to, None if core.dry else sum(fp32(term).ravel() for term in terms))
        hbm = sum(_nbytes(view) for view in (to, *sources) if view.buffer in HBM)
        core.hbm_bytes += hbm * core.executions
        core.dma_bytes += (hbm or sum(map(_nbytes, sources))) * core.executions


def _check_gather_transpose(core: Core, src: NkiTensor) -> None:
    assert src.indirection
    index = src.indirection.source
    assert isinstance(index, NkiTensor)
    checks.dtype(core, "src of an indirect transpose", src, _TWO_BYTES)
    checks.dtype(core, "the indices", index, ("uint32",))
    if src.shape[0] % 16 or (src.ndim == 4 and 1 not in src.shape[1:3]):
        raise core.error(f"src is {src}. Gather a multiple of 16 rows, and in four axes keep a middle one at size 1.")
    if index.ndim != 2 or index.shape[0] % (16 if index.shape[1] == 1 else 128):
        raise core.error(f"the indices are {index}. Make them [16 * n, 1] or [128, n].")


@instruction(since=TRN2)
def dma_transpose(
    core: Core,
    dst: NkiTensor,
    src: NkiTensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: DgeMode = DgeMode.unknown,
    oob_mode: OobMode = OobMode.error,
) -> None:
    checks.tensor(core, "dst", dst, (SBUF,))
    _check_transfer(core, dst, src, oob_mode)
    _check_modes(core, dst, src, priority, dge_mode)
    checks.dtype(core, "src", src, _TRANSPOSABLE)
    checks.dtype(core, "dst", dst, (src.dtype,))
    order = _ORDERS.get(src.ndim)
    if order is None or (axes is not None and tuple(axes) != order):
        raise core.error(f"{src} cannot take the order {axes}. Use one of {list(_ORDERS.values())}.")
    if dst.shape != (shape := tuple([src.shape[axis] for axis in order])):
        raise core.error(f"dst is {dst}, but src transposed has the shape {shape}. Give dst exactly that shape.")
    if not src.indirection:
        checks.choice(core, "oob_mode", oob_mode, (OobMode.error,))
    if _by_row(src):
        _check_gather_transpose(core, src)
    else:
        checks.choice(core, "dge_mode", dge_mode, (DgeMode.unknown, DgeMode.hwdge))
    if dge_mode is DgeMode.hwdge:
        checks.dtype(core, "src under hwdge", src, _TWO_BYTES)
        rows = src.shape[0]
        if 16 % rows or (rows * src.shape[-2] if src.ndim > 2 else rows) % 16:
            raise core.error(f"hwdge transposes 16 rows at a time, which {src} does not give. Leave dge_mode unset.")
    costs.dma_transpose(core, dst, src)
    if not _by_row(src):
        for to, source in _pieces(core, (dst, src), oob_mode):
            values = read(core, source)
            write(core, to, None if core.dry else values.transpose(order))
            count_transfer(core, to, source)
        return
    if (indices := _indices(core, src)) is None:
        write(core, dst, read(core, src))
        count_transfer(core, dst, src)
    for row, index in enumerate(indices or ()):
        if gathered := at_index(core, src, index, oob_mode is OobMode.skip):
            write(core, dst[..., row : row + 1], read(core, gathered).transpose(order))
            count_transfer(core, dst[..., row : row + 1], gathered)


def _two_cores(core: Core) -> None:
    if core.lnc != 2:
        raise core.error("this needs both cores. Launch with kernel[2], or test nl.num_programs(0) first.")


@instruction(since=TRN2)
def core_barrier(core: Core, data: NkiTensor, cores: Sequence[int], engine: Engine = Engine.gpsimd) -> None:
    _two_cores(core)
    checks.tensor(core, "data", data, (SHARED_HBM,))
    checks.choice(core, "engine", engine, list(Engine))
    if tuple(cores) != (0, 1):
        raise core.error(f"a barrier cannot join the cores {cores}. Pass (0, 1).")
    costs.charge(core, formulas.CONTROL)
    if core.executions:
        core.meet(f"a core_barrier on {data.storage}", None)
        if core.index == 0:  # It resumes first, while core 1 still stands at the barrier.
            check_races(data.storage)


@instruction(since=TRN2)
def sendrecv(
    core: Core,
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: DmaEngine = DmaEngine.dma,
) -> None:
    _two_cores(core)
    checks.tensor(core, "src", src, (SBUF,))
    checks.tile_of_size(core, "dst", dst, src.shape[0], checks.free_size(src), (SBUF,))
    checks.dtype(core, "dst", dst, (src.dtype,))
    checks.choice(core, "dma_engine", dma_engine, list(DmaEngine))
    if dma_engine is DmaEngine.gpsimd_dma:
        checks.in_range(core, "the free size under gpsimd_dma", checks.free_size(src), 256)
    write(core, dst, _exchange_with_peer(core, src, send_to_rank, recv_from_rank, f"on pipe {pipe_id}")[1])
    count_transfer(core, dst, src)
    costs.dma_unpublished(core, dst, src)


def _exchange_with_peer(
    core: Core, src: NkiTensor, send_to_rank: int, recv_from_rank: int, detail: str
) -> tuple[Values, Values]:
    """Return the values of this core's `src` and of the one that it receives. The cores must agree on `detail`."""
    if send_to_rank != recv_from_rank or send_to_rank not in (0, 1):
        raise core.error("with two cores, each sends to the one it receives from. Pass 1 - nl.program_id(0) for both.")
    own = None if (values := read(core, src)) is None else np.array(values)
    if send_to_rank == core.index or not core.executions:
        return own, own
    call = core.instruction.removeprefix("nisa.")
    return own, core.meet(f"a {call} of {src.dtype}{[src.shape[0], checks.free_size(src)]} {detail}", own)


@instruction(since=TRN2)
def sendrecv_compute(
    core: Core, src: NkiTensor, dst: NkiTensor, send_to_rank: int, recv_from_rank: int, reduce_op: Operator
) -> None:
    _two_cores(core)
    checks.tensor(core, "src", src, (SBUF, PRIVATE_HBM))
    checks.tensor(core, "dst", dst, (src.buffer,))
    checks.dtype(core, "src", src, _UNPACKED)
    checks.dtype(core, "dst", dst, (src.dtype,))
    if dst.shape != src.shape:
        raise core.error(f"dst is {dst} and src is {src}. Give them the same shape.")
    name = checks.operator(core, "reduce_op", reduce_op, ("add", "maximum", "minimum"))
    own, theirs = _exchange_with_peer(core, src, send_to_rank, recv_from_rank, f"by nl.{name}")
    write(core, dst, None if core.dry else apply(name, fp32(own), fp32(theirs).reshape(own.shape)))
    count_transfer(core, dst, src)
    costs.dma_unpublished(core, dst, src, src)
