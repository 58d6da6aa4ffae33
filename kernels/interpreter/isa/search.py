"""Gathers, shuffles and searches within tiles."""

from collections.abc import Sequence

import numpy as np
from maxtrn.kernels.interpreter.constants import SBUF, TRN2
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import NUMPY
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import Values, compute, read, read_rows, write
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

_INDEX_TYPES = ("uint16", "uint32")
_GROUP = 16  # Partitions to a GpSimd core.


def _gather(core: Core, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    if indices.max() >= values.shape[1]:
        raise core.error(f"the index {indices.max()} is out of bounds. Keep indices below {values.shape[1]}.")
    return np.take_along_axis(values, indices, 1)


@instruction()
def nc_n_gather(core: Core, dst: NkiTensor, data: NkiTensor, indices: NkiTensor) -> None:
    checks.elementwise(core, dst, (SBUF,), indices=indices)
    checks.tile(core, "data", data, (SBUF,))
    checks.tile_of_size(core, "data", data, dst.shape[0], checks.free_size(data))
    checks.dtype(core, "dst", dst, (data.dtype,))
    checks.dtype(core, "indices", indices, ("uint32",))
    compute(core, dst, lambda x, at: _gather(core, x, at), data, indices, raw=True)
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED, 2 * checks.free_size(dst))


@instruction()
def local_gather(
    core: Core,
    dst: NkiTensor,
    src_buffer: NkiTensor,
    index: NkiTensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
) -> None:
    checks.tile(core, "src_buffer", src_buffer, (SBUF,))
    checks.tile(core, "index", index, (SBUF,))
    checks.dtype(core, "index", index, ("uint16",))
    partitions = src_buffer.shape[0]
    listed = _GROUP * checks.free_size(index)
    if partitions % _GROUP or index.shape[0] != partitions or num_elem_per_idx not in (1, 2, 4, 8, 16, 32):
        raise core.error("give src_buffer and index the same multiple of 16 partitions, and take 1, 2, 4 ... 32 each.")
    count = listed if num_valid_indices is None else num_valid_indices
    checks.in_range(core, "the number of indices", count, min(listed, 4096))
    checks.tile_of_size(core, "dst", dst, partitions, count * num_elem_per_idx, (SBUF,))
    checks.dtype(core, "dst", dst, (src_buffer.dtype,))

    def gather(x: np.ndarray, at: np.ndarray) -> np.ndarray:
        starts = at.reshape(-1, _GROUP, at.shape[1]).swapaxes(1, 2).reshape(-1, listed)[:, :count]
        columns = (starts[..., None] + np.arange(num_elem_per_idx)).reshape(len(starts), -1)
        return _gather(core, x, columns.repeat(_GROUP, 0))

    compute(core, dst, gather, src_buffer, index, raw=True)
    costs.local_gather(core, dst.dtype, count, num_elem_per_idx)


@instruction()
def nc_stream_shuffle(core: Core, dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int]) -> None:
    checks.tile(core, "src", src)
    checks.tile(core, "dst", dst)
    checks.tile_of_size(core, "dst", dst, dst.shape[0], checks.free_size(src))
    checks.dtype(core, "dst", dst, (src.dtype,))
    if len(shuffle_mask) != 32 or not all(0 <= lane < 32 or lane == 255 for lane in shuffle_mask):
        raise core.error("shuffle_mask has one entry for each partition of a quadrant. Give 32, each 0 to 31 or 255.")
    moves = {row: row // 32 * 32 + lane for row in range(dst.shape[0]) if (lane := shuffle_mask[row % 32]) != 255}
    if max(moves.values(), default=0) >= src.shape[0]:
        raise core.error(f"shuffle_mask reads partition {max(moves.values())}, outside {src}. Widen src or use 255.")
    costs.charge(core, formulas.VECTOR, src)
    if core.dry:
        write(core, dst, read(core, src))
        return
    # Row by row, since the partitions that the mask passes over need not have been written.
    sources = {row: read(core, src[row]).copy() for row in set(moves.values())}
    for row, source in moves.items():
        write(core, dst[row], sources[source])


def _check_search_input(core: Core, role: str, data: NkiTensor) -> int:
    checks.tile(core, role, data)
    checks.in_range(core, f"the free size of {role}", checks.free_size(data), 16384, 8)
    checks.in_range(core, f"the number of axes of {role}", data.ndim, 3)
    return data.shape[0]


def _matches(data: np.ndarray, values: np.ndarray, order: range) -> np.ndarray:
    """[P, 8]: where each value first occurs, or -1. Values take their turns in `order`, and no place is used twice."""
    places = np.full(values.shape, -1)
    taken = np.zeros(data.shape, bool)
    for n in order:
        hits = (data == values[:, n, None]) & ~taken
        found = np.flatnonzero(hits.any(1))
        places[found, n] = hits[found].argmax(1)
        taken[found, places[found, n]] = True
    return places


@instruction()
def max8(core: Core, dst: NkiTensor, src: NkiTensor) -> None:
    checks.tile_of_size(core, "dst", dst, _check_search_input(core, "src", src), 8)
    compute(core, dst, lambda x: np.sort(x)[:, :-9:-1], src)
    costs.charge(core, formulas.VECTOR_SEARCH, src)


@instruction()
def nc_find_index8(core: Core, dst: NkiTensor, data: NkiTensor, vals: NkiTensor) -> None:
    checks.tile_of_size(core, "vals", vals, _check_search_input(core, "data", data), 8)
    checks.tile_of_size(core, "dst", dst, data.shape[0], 8)
    checks.dtype(core, "dst", dst, _INDEX_TYPES)
    compute(core, dst, lambda x, wanted: _matches(x, wanted, range(8)).astype(NUMPY[dst.dtype]), data, vals)
    costs.charge(core, formulas.VECTOR_SEARCH, data)


@instruction()
def nc_match_replace8(
    core: Core, dst: NkiTensor, data: NkiTensor, vals: NkiTensor, imm: float, dst_idx: NkiTensor | None = None
) -> None:
    checks.tile_of_size(core, "vals", vals, _check_search_input(core, "data", data), 8)
    checks.elementwise(core, dst, data=data)
    checks.constant(core, "imm", imm)
    values = read_rows(core, data)
    wanted = read_rows(core, vals)
    places: Values = None
    if not core.dry:
        places = _matches(values, wanted, range(7, -1, -1))
        values = values.copy()
        values[np.nonzero(places >= 0)[0], places[places >= 0]] = imm
    write(core, dst, values)
    costs.charge(core, formulas.MATCH_REPLACE, data)
    if dst_idx is not None:
        checks.tile_of_size(core, "dst_idx", dst_idx, data.shape[0], 8)
        checks.dtype(core, "dst_idx", dst_idx, _INDEX_TYPES)
        compute(core, dst_idx, lambda: places.astype(NUMPY[dst_idx.dtype]))


@instruction()
def sequence_bounds(core: Core, dst: NkiTensor, segment_ids: NkiTensor) -> None:
    """dst [1, 2, n]: where each element's segment starts and ends. Segment 0 is padding, and gets n and -1."""
    checks.tile(core, "segment_ids", segment_ids, (SBUF,))
    checks.in_range(core, "the number of partitions", segment_ids.shape[0], 1)
    checks.tile_of_size(core, "dst", dst, 1, 2 * segment_ids.size, (SBUF,))
    checks.dtype(core, "segment_ids", segment_ids, ("float32", "int32"))
    checks.dtype(core, "dst", dst, ("float32", "int32"))

    def bounds(row: np.ndarray) -> np.ndarray:
        ids = row[0]
        edges = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1], True])
        return np.where(ids == 0, [[len(ids)], [-1]], np.repeat([edges[:-1], edges[1:]], np.diff(edges), 1))

    compute(core, dst, bounds, segment_ids, raw=True)
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED, segment_ids)


@instruction(since=TRN2)
def nonzero_with_count(
    core: Core, dst: NkiTensor, src: NkiTensor, index_offset: int = 0, padding_val: int = -1
) -> None:
    """In every 16th partition: the places of the nonzero elements, then padding, then how many there were."""
    checks.tile(core, "src", src, (SBUF,))
    checks.tile_of_size(core, "dst", dst, src.shape[0], checks.free_size(src) + 1, (SBUF,))
    checks.dtype(core, "src", src, ("float32", "int32"))
    checks.dtype(core, "dst", dst, ("int32",))

    def listed(x: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(x)
        return np.r_[places + index_offset, np.full(x.size - len(places), padding_val), len(places)].astype(np.int32)

    for row in range(0, src.shape[0], _GROUP):
        compute(core, dst[row], listed, src[row], raw=True)
    costs.charge(core, formulas.GPSIMD_UNPUBLISHED, src)


def _read_by_columns(core: Core, src: NkiTensor, n: int) -> Values:
    """fp32 `[groups, n]`, read down the columns of each 16 partitions; or None in a dry run."""
    whole, rest = divmod(n, _GROUP)
    found = []
    for top in range(0, src.shape[0], _GROUP):
        parts = [src[top : top + _GROUP, :whole]] if whole else []
        parts += [src[top : top + rest, whole : whole + 1]] if rest else []
        found.append([read_rows(core, part) for part in parts])
    return None if core.dry else np.stack([np.concatenate([part.T.ravel() for part in parts]) for parts in found])


@instruction()
def topk(core: Core, val_dst: NkiTensor, idx_dst: NkiTensor, src: NkiTensor, n: int, sorted: bool = False) -> None:
    """The k largest of `n` values in each 16 partitions, where k is the free size of `val_dst`.

    Value j, of the source and of the results, is in partition j % 16 and column j // 16. Unless `sorted`, the chip's
    order is unspecified. Here it then ascends, so that a kernel that needs `sorted` shows it.
    """
    checks.tile(core, "src", src, (SBUF,))
    checks.tile(core, "val_dst", val_dst, (SBUF,))
    partitions = src.shape[0]
    k = checks.free_size(val_dst)
    for role, tile, dtype in (
        ("src", src, "bfloat16"),
        ("val_dst", val_dst, "bfloat16"),
        ("idx_dst", idx_dst, "uint32"),
    ):
        checks.tile_of_size(core, role, tile, partitions, checks.free_size(src) if role == "src" else k, (SBUF,))
        checks.dtype(core, role, tile, (dtype,))
    checks.constant(core, "n", n, whole=True)
    checks.in_range(core, "n", n, min(65535, _GROUP * checks.free_size(src)), 8)
    checks.in_range(core, "k, the free size of val_dst,", k, min(n, 8192 if sorted else 32767))
    if partitions % _GROUP:
        raise core.error(f"src is {src}, but is searched in groups of {_GROUP} partitions. Give a multiple of that.")
    values = _read_by_columns(core, src.reshape((partitions, -1)), n)
    columns = -(-k // _GROUP)
    largest = places = None
    if not core.dry:
        if np.isnan(values).any():
            raise core.error("src holds NaN, for which the result is undefined. Replace it first.")
        places = np.argsort(-values, 1, kind="stable")[:, :k]
        if not sorted:
            places = places[:, ::-1]
        largest = np.take_along_axis(values, places, 1)
        places = places.astype(np.uint32)
    # The rest of the last column holds unspecified data on the chip, and later columns are never written.
    for tile, found, filler in ((val_dst, largest, np.nan), (idx_dst, places, 2**32 - 1)):
        if found is not None:
            found = np.pad(found, ((0, 0), (0, -k % _GROUP)), constant_values=filler)
            found = found.reshape(-1, columns, _GROUP).swapaxes(1, 2)
        write(core, tile.reshape((partitions, k))[:, :columns], found)
    costs.charge(core, formulas.TOPK, 4 * n + k)
