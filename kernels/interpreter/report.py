"""What a run cost, and whether its tiles fit on the chip together."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.allocation import capacity
from maxtrn.kernels.interpreter.chips import BANK_BYTES
from maxtrn.kernels.interpreter.constants import PSUM, SBUF, MemoryRegion
from maxtrn.kernels.interpreter.core import Core
from maxtrn.kernels.interpreter.errors import Site, kernel_error
from maxtrn.kernels.interpreter.timing.estimate import Estimate, estimate


@dataclasses.dataclass(frozen=True)
class Output:
    """The shape and dtype of one of a kernel's results."""

    shape: tuple[int, ...]
    dtype: np.dtype


Outputs = Any  # An `Output`, or a tuple or list of them, nested as the kernel's result is.


@dataclasses.dataclass(frozen=True)
class Report:
    """What one run of a kernel cost. Bytes moved and FLOPs are summed over the cores and over dynamic loops.

    Attributes:
        outputs: the `shape` and `dtype` of each result, arranged as the kernel returned them.
        instructions: the number on the busier core. Static loops are unrolled, and a dynamic loop's body counts once.
        by_instruction: the same count, by name.
        sbuf_bytes: the most bytes of one partition of SBUF that are in use at once, on the fuller core.
        psum_bytes: the same for PSUM, in whole banks.
        sbuf_capacity: the usable bytes in one partition of SBUF.
        psum_capacity: the same for PSUM.
        estimate: each engine's estimated busy time, on the core that would finish last.
        hbm_bytes: the bytes read from and written to HBM.
        dma_bytes: those, and also copies from SBUF to SBUF.
        matmul_flops: the tensor engine's work on matrix products.
        transpose_flops: its work on transposes.
    """

    outputs: Outputs
    instructions: int
    by_instruction: dict[str, int]
    sbuf_bytes: int
    psum_bytes: int
    sbuf_capacity: int
    psum_capacity: int
    estimate: Estimate
    hbm_bytes: int
    dma_bytes: int
    matmul_flops: int
    transpose_flops: int


def _peak(core: Core, buffer: MemoryRegion) -> int:
    """Return the most bytes of a partition that are in use at once, or raise an error if they do not fit.

    A tile is live from its first use to its last. Tiles that the kernel placed by address are counted apart.
    """
    unit = BANK_BYTES if buffer is PSUM else 1
    used = [tile for tile in core.tiles if tile.buffer is buffer and tile.first]
    top = max((tile.start + tile.row_bytes for tile in used if tile.start is not None), default=0)
    placed = -(-top // unit) * unit
    tiles = [tile for tile in used if tile.start is None]
    if not tiles:
        return placed
    allocated, first, last, size = np.array(
        [(tile.allocated, tile.first, tile.last, tile.row_bytes) for tile in tiles]
    ).T
    size = -(-size // unit) * unit
    for start, end in core.loops:
        # The next iteration may need a tile from outside the loop, so it is live throughout.
        held = (allocated < start) & (first <= end) & (last >= start)
        first = np.where(held, np.minimum(first, start), first)
        last = np.where(held, np.maximum(last, end), last)
    # A tile adds its size at its first use, and takes it away after its last.
    length = core.clock + 2
    live = np.cumsum(np.bincount(first, size, length) - np.bincount(last + 1, size, length))
    moment = live.argmax()
    room = capacity(core, buffer)
    if live[moment] > room:
        culprits = np.flatnonzero((first <= moment) & (moment <= last))
        by_site: collections.Counter[Site] = collections.Counter()
        for index in culprits:
            by_site[tiles[index].site] += int(size[index])
        largest = ", ".join(f"{total:,} from line {line}" for (_, line), total in by_site.most_common(3))
        in_banks = " in whole banks" if buffer is PSUM else ""
        raise kernel_error(
            "nl.ndarray",
            f"{len(culprits)} {buffer.name.upper()} tiles that are live together take {int(live[moment]):,} bytes of "
            f"a partition{in_banks} ({largest}), but {core.chip.name} has {room:,} usable. "
            "Use smaller tiles, or finish with some before starting others.",
            by_site.most_common(1)[0][0],
        )
    return max(placed, int(live[moment]))


def summarize(cores: Sequence[Core], outputs: Outputs) -> Report:
    """Combine the counts of the cores that ran a kernel."""
    counts = max((core.counts for core in cores), key=lambda counts: sum(counts.values()))
    return Report(
        outputs=outputs,
        instructions=sum(counts.values()),
        by_instruction=dict(sorted(counts.items())),
        sbuf_bytes=max(_peak(core, SBUF) for core in cores),
        psum_bytes=max(_peak(core, PSUM) for core in cores),
        sbuf_capacity=capacity(cores[0], SBUF),
        psum_capacity=capacity(cores[0], PSUM),
        estimate=estimate(cores),
        hbm_bytes=sum(core.hbm_bytes for core in cores),
        dma_bytes=sum(core.dma_bytes for core in cores),
        matmul_flops=sum(core.matmul_flops for core in cores),
        transpose_flops=sum(core.transpose_flops for core in cores),
    )
