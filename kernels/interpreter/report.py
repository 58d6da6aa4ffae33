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
from maxtrn.kernels.interpreter.errors import Site, broken
from maxtrn.kernels.interpreter.timing.estimate import Estimate, estimate


@dataclasses.dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Report:
    outputs: Any  # An Output, or a tuple of them, as the kernel returned.
    instructions: int  # On the busier core. Static loops are unrolled; a dynamic loop's body counts once.
    by_instruction: dict[str, int]  # On the same core.
    sbuf_bytes: int  # Peak, per partition, on the fuller core.
    psum_bytes: int  # Likewise, in whole banks.
    sbuf_capacity: int  # Usable bytes per partition.
    psum_capacity: int
    estimate: Estimate  # Each engine's busy time, on the core that would finish last.
    # The rest are summed over the cores and over the iterations of dynamic loops.
    hbm_bytes: int  # Read plus written.
    dma_bytes: int  # hbm_bytes plus copies from SBUF to SBUF.
    matmul_flops: int
    transpose_flops: int


def _peak(core: Core, buffer: MemoryRegion) -> int:
    """The most bytes of a partition in use at once. A tile is live from its first use to its last."""
    unit = BANK_BYTES if buffer is PSUM else 1
    used = [tile for tile in core.tiles if tile.buffer is buffer and tile.first]
    top = max((tile.start + tile.row_bytes for tile in used if tile.start is not None), default=0)
    placed = -(-top // unit) * unit
    tiles = [tile for tile in used if tile.start is None]
    if not tiles:
        return placed
    born, first, last, size = np.array([(tile.born, tile.first, tile.last, tile.row_bytes) for tile in tiles]).T
    size = -(-size // unit) * unit
    for start, end in core.loops:
        # The next iteration may need a tile from outside the loop, so it is live throughout.
        held = (born < start) & (first <= end) & (last >= start)
        first, last = np.where(held, np.minimum(first, start), first), np.where(held, np.maximum(last, end), last)
    length = core.clock + 2
    live = np.cumsum(np.bincount(first, size, length) - np.bincount(last + 1, size, length))
    moment, room = live.argmax(), capacity(core, buffer)
    if live[moment] > room:
        culprits = np.flatnonzero((first <= moment) & (moment <= last))
        by_site: collections.Counter[Site] = collections.Counter()
        for index in culprits:
            by_site[tiles[index].site] += int(size[index])
        largest = ", ".join(f"{total:,} from line {line}" for (_, line), total in by_site.most_common(3))
        raise broken(
            "nl.ndarray",
            f"{len(culprits)} {buffer.name.upper()} tiles that are live together take {int(live[moment]):,} bytes of "
            f"a partition{' in whole banks' * (buffer is PSUM)} ({largest}), but {core.chip.name} has {room:,} usable. "
            "Use smaller tiles, or finish with some before starting others.",
            by_site.most_common(1)[0][0],
        )
    return max(placed, int(live[moment]))


def summarize(cores: Sequence[Core], outputs: Any) -> Report:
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
