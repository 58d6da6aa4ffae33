"""How fast a GPU is assumed to be. `plan` and `check --compile` both price work by this, and none of it is measured."""

import dataclasses

from maxtrn.hardware.chips import Machine

# An H100's figures, which other GPUs are taken to reach in proportion to their own peaks.
_PRODUCT_SHARE = 750 / 989  # TFLOP/s
_MEMORY_SHARE = 2800 / 3352  # GB/s
_LINK_SHARE = 370 / 450  # GB/s
# Flash attention runs at half the rate of a large product, and at half that again when it reads a mask.
_FLASH_SHARE = 0.5
_MASK_SHARE = 0.5


@dataclasses.dataclass(frozen=True)
class GpuSpeeds:
    """The rates of one GPU of `machine`, in FLOP/s and bytes a second."""

    machine: Machine

    def product(self, operand_bytes: int) -> float:
        chip = self.machine.chip
        peak = {1: chip.fp8_tflops, 2: chip.bf16_tflops, 4: chip.fp32_tflops}[operand_bytes]
        return _PRODUCT_SHARE * peak * 1e12

    def flash_attention(self, reads_mask: bool) -> float:
        return self.product(2) * _FLASH_SHARE * (_MASK_SHARE if reads_mask else 1)

    @property
    def memory(self) -> float:
        return _MEMORY_SHARE * (self.machine.chip.memory_gbytes or 0) * 1e9

    @property
    def link(self) -> float:
        return _LINK_SHARE * self.machine.link_gbytes * 1e9

    @property
    def network(self) -> float:
        return _LINK_SHARE * self.machine.network_gbytes * 1e9

    def __str__(self) -> str:
        products = [f"{self.product(size) / 1e12:,.0f} in {name}" for size, name in ((1, "FP8"), (4, "fp32"))]
        return (
            f"Products run at {self.product(2) / 1e12:,.0f} TFLOP/s in bf16 ({', '.join(products)}), and cuDNN's "
            f"attention at {self.flash_attention(False) / 1e12:,.0f}, or {self.flash_attention(True) / 1e12:,.0f} "
            f"with a mask. A device moves {self.memory / 1e9:,.0f} GB/s in its memory, and sends "
            f"{self.link / 1e9:,.0f} GB/s within a node and {self.network / 1e9:,.0f} GB/s between nodes."
        )
