"""NKI's enumerations, under its own names."""

import enum


class MemoryRegion(enum.Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


SBUF, PSUM, PRIVATE_HBM, SHARED_HBM = MemoryRegion
ON_CHIP = (SBUF, PSUM)
HBM = (SHARED_HBM, PRIVATE_HBM)


class Engine(enum.Enum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class ReduceCmd(enum.Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class DgeMode(enum.Enum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class OobMode(enum.Enum):
    error = 0
    skip = 1


class MatmulPerfMode(enum.Enum):
    none = "none"
    double_row = "double_row"


class DmaEngine(enum.Enum):
    dma = 1
    gpsimd_dma = 2


class NcVersion(enum.IntEnum):
    gen2 = 2
    gen3 = 3
    gen4 = 4


TRN1, TRN2, TRN3 = NcVersion

ENUMS = {
    "engine": Engine,
    "reduce_cmd": ReduceCmd,
    "dge_mode": DgeMode,
    "oob_mode": OobMode,
    "matmul_perf_mode": MatmulPerfMode,
    "dma_engine": DmaEngine,
    "nc_version": NcVersion,
}
