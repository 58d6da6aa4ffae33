"""AWS's published clocks, DMA rates and cost formulas, each with its source.

In a formula, N is the number of elements in each partition. Where AWS gives no cost, the formula is our assumption.
"""

from typing import NamedTuple

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma")

# The sources are in the repository aws-neuron/aws-neuron-sdk, at commit 81ce03ae unless another is named.
ISA_COSTS = "general/nki/api/nki/isa/__init__.py at 49ee15c5"
ISA_REFERENCE = "nki/api/nki/isa/__init__.py"
ENGINE_SELECTION = "nki/api/nki.api.shared.rst"
TRN1_GUIDE = "nki/guides/architecture/trainium_inferentia2_arch.rst"
TRN2_GUIDE = "nki/guides/architecture/trainium2_arch.rst"
TRN3_GUIDE = "nki/guides/architecture/trainium3_arch.rst"
DMA_GUIDE = "nki/get-started/about/nki-dma-overview.rst"

# What an engine gets through in a nanosecond: cycles, from each chip's guide, or bytes of one DMA engine (DMA_GUIDE).
RATES = {
    "trn1": {"tensor": 2.8, "vector": 1.12, "scalar": 1.4, "gpsimd": 1.4, "dma": 17.0},
    "trn2": {"tensor": 2.4, "vector": 0.96, "scalar": 1.2, "gpsimd": 1.2, "dma": 23.0},
    "trn3": {"tensor": 2.4, "vector": 1.2, "scalar": 1.2, "gpsimd": 1.2, "dma": 33.0},
}
DMA_ENGINES = 16
PARTITIONS_PER_DMA_ENGINE = 8
FULL_RATE_BYTES = 2048  # The contiguous bytes in a partition from which a transfer comes near the peak rate.
MIN_INTERVAL = 64  # The fewest cycles between the starts of two instructions. AWS calls it MIN_II.
GPSIMD_START = 150
DYNAMIC_INTERVAL = 600


class Formula(NamedTuple):
    """An instruction takes `max(least, per_element * N) + extra` cycles, or for DMA that many bytes' time."""

    engine: str
    text: str
    source: str | None  # None marks an assumption.
    per_element: float = 1
    least: int = MIN_INTERVAL
    extra: int = 0

    def assumed(self, reason: str) -> "Formula":
        """Returns the same cost, for a case that its source does not cover."""
        return self._replace(text=f"{self.text}, {reason}", source=None)


def _gpsimd(text: str, source: str | None, per_element: float = 1) -> Formula:
    return Formula("gpsimd", text, source, per_element, least=0, extra=GPSIMD_START)


def _dma(text: str, source: str | None, share_of_peak: float = 1) -> Formula:
    return Formula("dma", text, source, 1 / share_of_peak, least=0)


MATMUL = Formula("tensor", "max(min(64, stationary N), moving N)", ISA_COSTS, least=0)
MATMUL_FP32 = Formula("tensor", f"4 x {MATMUL.text}", ISA_COSTS, 4, least=0)
MATMUL_MX = Formula("tensor", f"{MATMUL.text}, with four values to an element", TRN3_GUIDE, least=0)
TRANSPOSE_FP32 = Formula("tensor", f"2 x {MATMUL.text}", TRN2_GUIDE, 2, least=0)

VECTOR = Formula("vector", "max(64, N)", ISA_COSTS)
VECTOR_TWO_INPUTS = Formula("vector", "max(64, 2N)", ISA_COSTS, 2)
VECTOR_BF16 = Formula("vector", "max(64, N/2)", ISA_COSTS, 1 / 2)
VECTOR_WITH_RESULT = Formula("vector", "max(64, N) + 64", ISA_COSTS, extra=MIN_INTERVAL)
VECTOR_DYNAMIC = Formula("vector", "max(600, N)", ISA_COSTS, least=DYNAMIC_INTERVAL)
VECTOR_SEARCH = Formula("vector", "N", ISA_COSTS, least=0)
RECIPROCAL = Formula("vector", "max(64, 8N)", ISA_COSTS, 8)
BN_AGGR = Formula("vector", "max(64, 13N/3)", ISA_COSTS, 13 / 3)
# From trn2 the vector engine has performance modes for 16-bit floats, given as multiples of trn1's throughput.
VECTOR_2X = Formula("vector", "max(64, N/2)", TRN2_GUIDE, 1 / 2)
VECTOR_4X = Formula("vector", "max(64, N/4)", TRN2_GUIDE, 1 / 4)
VECTOR_TWO_INPUTS_2X = Formula("vector", "max(64, N)", TRN2_GUIDE)
VECTOR_FOUR_A_CYCLE = Formula("vector", "max(64, N/4)", TRN3_GUIDE, 1 / 4)
VECTOR_UNPUBLISHED = VECTOR.assumed("as for other instructions with one input")
VECTOR_WRAPPER = VECTOR.assumed("for each input, though AWS's wrapper may take several instructions")
# ISA_COSTS gives 2N here, but the later ISA_REFERENCE says that it takes about as long as tensor_tensor.
SCALAR_TENSOR_TENSOR_PSUM = VECTOR.assumed("as for tensor_tensor with an input in PSUM")
SELECT_PSUM = VECTOR.assumed("as for tensor_copy_predicated")
SELECT_SBUF = VECTOR_TWO_INPUTS.assumed("as for tensor_copy_predicated")
MATCH_REPLACE = VECTOR.assumed("since AWS's min(64, N) could not read every element")

SCALAR = Formula("scalar", "max(64, N)", ISA_COSTS)
SCALAR_WITH_RESULT = Formula("scalar", "max(64, N) + 64", ISA_COSTS, extra=MIN_INTERVAL)
SCALAR_DYNAMIC = Formula("scalar", "max(600, N)", ISA_COSTS, least=DYNAMIC_INTERVAL)
SCALAR_2X = Formula("scalar", "max(64, N/2)", TRN3_GUIDE, 1 / 2)

GPSIMD = _gpsimd("150 + N", ISA_COSTS)
GPSIMD_COPY = Formula("gpsimd", "max(64, N)", ISA_COSTS)
GPSIMD_RSQRT = Formula("gpsimd", "max(64, 4N)", ENGINE_SELECTION, 4)
LOCAL_GATHER = _gpsimd("150 + indices x elements / C", ISA_COSTS)
TOPK = Formula("gpsimd", "4n + k", ISA_REFERENCE, least=0)
GPSIMD_UNPUBLISHED = GPSIMD.assumed("for each input, as for iota")

DMA_COPY = _dma("bytes at the peak rate", DMA_GUIDE)
DMA_SHORT_COPY = DMA_COPY.assumed("though runs under 2 KiB are slower")
DMA_UNPUBLISHED = DMA_COPY.assumed("as for a plain copy")
DMA_TRANSPOSE_HBM = _dma("bytes at 90% of the peak rate", TRN2_GUIDE, 0.9)
DMA_TRANSPOSE_SBUF = _dma("bytes at 50% of the peak rate", TRN2_GUIDE, 0.5)

# These run on an engine's sequencer, or wait for another core.
CONTROL = Formula("none", "no time, since AWS publishes none", None, 0, least=0)
