"""The makers' published figures for each accelerator, and the machines that hold them."""

import dataclasses

from maxtrn.errors import InputError, suggest

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device; a Trainium chip is several. TFLOP/s are dense."""

    name: str
    kind: str | None  # Found in JAX's `device_kind`; None where that is not known.
    memory_gib: float
    bf16_tflops: float
    fp8_tflops: float
    fp32_tflops: float
    fp8_types: tuple[str, str] | None = ("float8_e4m3fn", "float8_e5m2")  # Forward, and gradients.
    target: str | None = None  # Of a Trainium: its name to AWS's compiler.
    cores: int = 1  # Of a Trainium: the physical cores in one device, which AWS calls LNC.

    @property
    def vendor(self) -> str:
        """`neuron`, `cuda` or `rocm`: the platform that JAX lowers for."""
        return "neuron" if self.target else "rocm" if self.name.startswith("MI") else "cuda"


_IEEE, _FNUZ = ("float8_e4m3", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")
# The first match wins, so a kind comes before any that it contains.
_CHIPS = (
    Chip("Trainium", "NC_v2", 16, 95, 95, 23.75, _IEEE, "trn1"),
    Chip("Trainium2", "NC_v3d", 24, 166.75, 324.75, 45.25, _IEEE, "trn2", 2),
    Chip("Trainium2, one physical core", "NC_v3", 12, 83.375, 162.375, 22.625, _IEEE, "trn2"),
    # Its higher FP8 peak is for block-scaled MXFP8, which per-tensor scaling does not reach.
    Chip("Trainium3", None, 36, 167.75, 167.75, 45.75, target="trn3", cores=2),
    Chip("H100 PCIe", "H100 PCIe", 79.6, 756, 1513, 51),
    Chip("H100 NVL", "H100 NVL", 93.6, 835, 1670, 60),
    Chip("H100", "H100", 79.6, 989, 1979, 67),
    Chip("H200 NVL", "H200 NVL", 140.4, 835, 1670, 60),
    Chip("H200", "H200", 140.4, 989, 1979, 67),
    Chip("A100", "A100-", 40, 312, 312, 19.5, None),
    Chip("A100 PCIe", "A100 ", 80, 312, 312, 19.5, None),
    Chip("MI300X", "MI300X", 192, 1307, 2615, 163, _FNUZ),
    Chip("MI325X", "MI325X", 256, 1307, 2615, 163, _FNUZ),
    Chip("MI355X", "MI355X", 288, 2517, 5033, 157),
)
CHIPS = {chip.name: chip for chip in _CHIPS}


def find_chip(device_kind: str) -> Chip | None:
    return next((chip for chip in _CHIPS if chip.kind and chip.kind in device_kind), None)


@dataclasses.dataclass(frozen=True)
class Machine:
    """One node. Bandwidths are gigabytes a second that one device can send."""

    name: str
    chip: Chip
    devices: int
    link_gbytes: float  # Within the node.
    network_gbits: float  # Of the whole node.
    usable_memory: float = 0.9  # The rest goes to the runtime, code and fragmentation.
    caveat: str = ""
    tensor_sizes: tuple[int, ...] = ()  # Where not every group of devices is connected.

    @property
    def network_gbytes(self) -> float:
        return self.network_gbits / 8 / self.devices

    def tensor_problem(self, size: int) -> str | None:
        """Why `mesh.tensor=size` cannot run here, if it cannot."""
        if not self.tensor_sizes or size in self.tensor_sizes:
            return None
        sizes = ", ".join(map(str, self.tensor_sizes))
        return f"{self.name} connects tensor groups of {sizes} only. Change mesh.tensor={size} to one of them."


_EIGHT_GPUS = "A node is taken to be 8 GPUs, with a 400 Gb/s network card for each."
# NeuronLink's figure is for a whole chip in both directions, hence these shares of it.
_MACHINES = (
    Machine("trn1.2xlarge", CHIPS["Trainium"], 2, 768 / 4, 12.5),
    Machine("trn1.32xlarge", CHIPS["Trainium"], 32, 768 / 4, 800, tensor_sizes=(1, 2, 8, 32)),
    Machine("trn1n.32xlarge", CHIPS["Trainium"], 32, 768 / 4, 1600, tensor_sizes=(1, 2, 8, 32)),
    Machine("trn2.3xlarge", CHIPS["Trainium2"], 4, 1280 / 8, 200),
    Machine("trn2.48xlarge", CHIPS["Trainium2"], 64, 1280 / 8, 3200),
    Machine("trn2u.48xlarge", CHIPS["Trainium2"], 64, 1280 / 8, 3200, caveat="UltraServer links are left out."),
    Machine("trn3", CHIPS["Trainium3"], 64, 2560 / 8, 3200, caveat="A node is taken to be 16 chips and 3,200 Gb/s."),
    Machine("h100", CHIPS["H100"], 8, 450, 3200, caveat=_EIGHT_GPUS),
    Machine("h200", CHIPS["H200"], 8, 450, 3200, caveat=_EIGHT_GPUS),
    Machine("mi300x", CHIPS["MI300X"], 8, 448, 3200, caveat=_EIGHT_GPUS),
    Machine("mi325x", CHIPS["MI325X"], 8, 448, 3200, caveat=_EIGHT_GPUS),
    Machine("mi355x", CHIPS["MI355X"], 8, 538, 3200, caveat=_EIGHT_GPUS),
)
MACHINES = {machine.name: machine for machine in _MACHINES}
_OTHER_NAMES = {
    **{"trn1": "trn1.32xlarge", "trn1n": "trn1n.32xlarge", "trn2": "trn2.48xlarge"},
    **{"p5.48xlarge": "h100", "p5e.48xlarge": "h200", "p5en.48xlarge": "h200"},
}


def find_machine(name: str) -> Machine:
    key = _OTHER_NAMES.get(name.lower(), name.lower())
    if key not in MACHINES:
        known = ", ".join(MACHINES)
        advice = suggest(name, MACHINES)
        raise InputError(f"There is no hardware named {name!r}. {advice}" + f" Known: {known}." * (known not in advice))
    return MACHINES[key]
