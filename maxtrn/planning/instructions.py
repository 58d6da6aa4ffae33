"""How many instructions a Trainium's compiler would make of a step."""

from maxtrn.planning.workload import Workload

# Users have met limits between these (NCC_EVRF007, NCC_EBVF030). AWS publishes none.
LOWEST_LIMIT = 5_000_000
HIGHEST_LIMIT = 15_000_000
_NEAR = 0.8
_TILE_FLOPS = 2 * 128 * 128 * 512  # Of the largest product that one instruction of the tensor engine does.
# For each such tile's worth of arithmetic, as counted in our attention kernels: the softmax and its copies come too.
ATTENTION_INSTRUCTIONS = 2.8


def instructions_per_core(work: Workload) -> int:
    """In the program for one pass, which is the step's largest, with its loops unrolled.

    It counts the products and attention, and so is a lower bound.
    """
    assert work.chip
    flops = work.flops()
    tiles = (flops.linear + flops.head + ATTENTION_INSTRUCTIONS * flops.attention) / _TILE_FLOPS
    return round(tiles / work.split.accumulation / work.chip.cores)


def size_risk(count: int) -> str | None:
    """Returns what a program of `count` instructions risks, if it is near the compiler's limit or past it."""
    if count < _NEAR * LOWEST_LIMIT:
        return None
    place = "above" if count > HIGHEST_LIMIT else "within" if count > LOWEST_LIMIT else "near"
    return (
        f"By estimate one pass is at least {count / 1e6:,.1f} million instructions a core, {place} the limits of "
        f"{LOWEST_LIMIT / 1e6:g} to {HIGHEST_LIMIT / 1e6:g} million that users report. The compiler reuses repeated "
        "layers, so it may still compile."
    )
