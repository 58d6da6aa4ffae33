"""The chips that can be simulated, and which one is the target."""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator

from maxtrn.kernels.interpreter.constants import TRN1, TRN2, TRN3, NcVersion

from maxtrn.errors import InputError, suggest

PARTITIONS = 128
BANK_BYTES = 2048
PSUM_BYTES = 8 * BANK_BYTES
# AWS does not publish the usable size. Its kernel library leaves this much of each partition to the compiler.
RESERVED_SBUF_BYTES = 16 * 1024


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    version: NcVersion
    partition_bytes: int  # The size of one partition of SBUF.

    @property
    def usable_sbuf_bytes(self) -> int:
        return self.partition_bytes - RESERVED_SBUF_BYTES


CHIPS = {
    chip.name: chip
    for chip in (Chip("trn1", TRN1, 192 * 1024), Chip("trn2", TRN2, 224 * 1024), Chip("trn3", TRN3, 256 * 1024))
}
_ALIASES = {"inf2": "trn1", "trn1n": "trn1", "gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}

_target: contextvars.ContextVar[Chip | None] = contextvars.ContextVar("nki_target", default=None)


def _named(name: str, source: str) -> Chip:
    if chip := CHIPS.get(_ALIASES.get(name, name)):
        return chip
    raise InputError(f"{source} names no chip that the NKI interpreter knows: {name!r}. {suggest(str(name), CHIPS)}")


def current_chip() -> Chip:
    """Return the chip of the enclosing `target` block, or else the one that the environment names, or else a trn3."""
    variable = "NEURON_PLATFORM_TARGET_OVERRIDE"
    return _target.get() or _named(os.environ.get(variable) or "trn3", variable)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Simulate the chip `name` in this block and this thread, whatever the environment says.

    Args:
        name: `trn1`, `trn2` or `trn3`.
    """
    token = _target.set(_named(name, "target()"))
    try:
        yield
    finally:
        _target.reset(token)


class TileSize:
    """`nl.tile_size`. Sizes are per partition, except `sbuf_size_bytes`."""

    pmax = gemm_stationary_fmax = PARTITIONS
    psum_fmax = psum_bank_fmax = gemm_moving_fmax = bn_stats_fmax = 512
    psum_bank_fmax_bytes = BANK_BYTES
    psum_num_banks = PSUM_BYTES // BANK_BYTES
    psum_min_align = 4
    sbuf_min_align = 1

    @property
    def sbuf_size_bytes(self) -> int:
        return PARTITIONS * current_chip().partition_bytes

    @property
    def sbuf_fmax_bytes(self) -> int:
        return current_chip().usable_sbuf_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    total_available_sbuf_size = sbuf_fmax_bytes
