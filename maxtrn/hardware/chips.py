"""The makers' published figures for each accelerator."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device; a Trainium chip is several."""

    name: str
    kind: str  # Found in JAX's `device_kind`.
    bf16_tflops: float  # Dense.


# The first match wins, so a kind comes before any that it contains.
CHIPS = (
    Chip("Trainium", "NC_v2", 95.0),
    Chip("Trainium2", "NC_v3d", 166.75),
    Chip("Trainium2, one physical core", "NC_v3", 83.375),
    Chip("H100 PCIe", "H100 PCIe", 756.0),
    Chip("H100 NVL", "H100 NVL", 835.0),
    Chip("H100", "H100", 989.0),
    Chip("H200 NVL", "H200 NVL", 835.0),
    Chip("H200", "H200", 989.0),
    Chip("A100", "A100-", 312.0),
    Chip("A100 PCIe", "A100 ", 312.0),
    Chip("MI300X", "MI300X", 1307.0),
    Chip("MI325X", "MI325X", 1307.0),
    Chip("MI355X", "MI355X", 2517.0),
)


def find_chip(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS if chip.kind in device_kind), None)
