"""The makers' published figures for each accelerator, and the machines that hold them."""

import dataclasses
import re

from maxtrn.errors import InputError, suggest

GIB = 2**30
# Each pair is the FP8 dtype for the forward pass, and the one for gradients.
DEFAULT_FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
_IEEE = ("float8_e4m3", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclasses.dataclass(frozen=True)
class CudaCores:
    """What XLA's compiler would read from an NVIDIA GPU, and must therefore be told when there is none."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    clock_ghz: float
    l2_cache_mib: float
    # These three are for one multiprocessor.
    shared_memory_kib: int = 228
    threads: int = 2048
    fp32_units: int = 128


@dataclasses.dataclass(frozen=True)
class Chip:
    """The figures of one JAX device. A GPU is one device, and a Trainium chip is several.

    Attributes:
        name: the name that reports show.
        kind: text that is found in JAX's `device_kind`, or None if that is not known.
        memory_gib: the device's memory.
        bf16_tflops: the peak of dense matrix products in bf16, in TFLOP/s.
        fp8_tflops: the same in FP8.
        fp32_tflops: the same in fp32.
        fp8_types: the FP8 dtypes for the forward pass and for gradients, or None if it has no FP8 units.
        target: a Trainium's name to AWS's compiler.
        cores: the physical cores in one Trainium device, which AWS calls LNC.
        memory_gbytes: the memory's bandwidth, in gigabytes a second.
        cuda: what XLA needs to know about an NVIDIA GPU.
    """

    name: str
    kind: str | None
    memory_gib: float
    bf16_tflops: float
    fp8_tflops: float
    fp32_tflops: float
    fp8_types: tuple[str, str] | None = DEFAULT_FP8_TYPES
    target: str | None = None
    cores: int = 1
    memory_gbytes: float | None = None
    cuda: CudaCores | None = None

    @property
    def platform(self) -> str:
        """The `platform` that JAX reports for such a device: `neuron` or `gpu`."""
        return "neuron" if self.target else "gpu"

    @property
    def vendor(self) -> str:
        """The platform that JAX lowers a program for: `neuron`, `cuda` or `rocm`."""
        if self.target:
            return "neuron"
        return "rocm" if self.name.startswith("MI") else "cuda"


_HOPPER = CudaCores((9, 0), 132, 1.98, 50)
_AMPERE = CudaCores((8, 0), 108, 1.41, 40, shared_memory_kib=164, fp32_units=64)
# The first match wins, so a kind such as "H100 PCIe" comes before a shorter one that it contains, such as "H100".
_CHIPS = (
    Chip("Trainium", "NC_v2", 16, 95, 95, 23.75, _IEEE, "trn1", memory_gbytes=440),
    Chip("Trainium2", "NC_v3d", 24, 166.75, 324.75, 45.25, _IEEE, "trn2", 2, memory_gbytes=725),
    Chip("Trainium2, one physical core", "NC_v3", 12, 83.375, 162.375, 22.625, _IEEE, "trn2", memory_gbytes=362.5),
    # Its higher FP8 peak is for block-scaled MXFP8, which per-tensor scaling does not reach.
    Chip("Trainium3", None, 36, 167.75, 167.75, 45.75, target="trn3", cores=2, memory_gbytes=1225),
    Chip("H100 PCIe", "H100 PCIe", 79.6, 756, 1513, 51, memory_gbytes=2039, cuda=CudaCores((9, 0), 114, 1.755, 50)),
    Chip("H100 NVL", "H100 NVL", 93.6, 835, 1670, 60, memory_gbytes=3938, cuda=_HOPPER),
    Chip("H100", "H100", 79.6, 989, 1979, 67, memory_gbytes=3352, cuda=_HOPPER),
    Chip("GH200", "GH200", 95.0, 989, 1979, 67, memory_gbytes=4000, cuda=_HOPPER),
    Chip("H200 NVL", "H200 NVL", 140.4, 835, 1670, 60, memory_gbytes=4800, cuda=_HOPPER),
    Chip("H200", "H200", 140.4, 989, 1979, 67, memory_gbytes=4800, cuda=_HOPPER),
    Chip("GB200", "GB200", 184.3, 2500, 5000, 80, memory_gbytes=7928, cuda=CudaCores((10, 0), 152, 2.062, 129)),
    Chip("B200", "B200", 178.3, 2250, 4500, 75, memory_gbytes=7672, cuda=CudaCores((10, 0), 148, 1.965, 126)),
    Chip("L40S", "L40S", 44.4, 362, 733, 91.6, memory_gbytes=864, cuda=CudaCores((8, 9), 142, 2.52, 96, 100, 1536)),
    Chip("A100 80GB", "A100-SXM4-80GB", 80, 312, 312, 19.5, None, memory_gbytes=2039, cuda=_AMPERE),
    Chip("A100", "A100-", 40, 312, 312, 19.5, None, memory_gbytes=1555, cuda=_AMPERE),
    Chip("A100 PCIe", "A100 ", 80, 312, 312, 19.5, None, memory_gbytes=1935, cuda=_AMPERE),
    Chip("MI300X", "MI300X", 192, 1307, 2615, 163, _FNUZ, memory_gbytes=5300),
    Chip("MI325X", "MI325X", 256, 1307, 2615, 163, _FNUZ, memory_gbytes=6000),
    Chip("MI350X", "MI350X", 288, 2307, 4614, 144, memory_gbytes=8000),
    Chip("MI355X", "MI355X", 288, 2517, 5033, 157, memory_gbytes=8000),
)
CHIPS = {chip.name: chip for chip in _CHIPS}
# A MIG slice is named as in "NVIDIA H100 80GB HBM3 MIG 3g.40gb", which has three of the GPU's seven slices.
# "1c.3g.40gb" computes on only one of those three.
_MIG_PROFILE = re.compile(r"MIG (?:(?P<computing>\d)c\.)?(?P<slices>\d)g\.(?P<gigabytes>\d+)gb")
_MIG_SLICES = 7


def find_chip(device_kind: str) -> Chip | None:
    """Look up the chip that JAX calls `device_kind`. A MIG slice gets its own memory, and its share of the peaks."""
    chip = next((chip for chip in _CHIPS if chip.kind and chip.kind in device_kind), None)
    profile = _MIG_PROFILE.search(device_kind)
    if chip is None or profile is None:
        return chip
    share = int(profile["computing"] or profile["slices"]) / _MIG_SLICES
    return dataclasses.replace(
        chip,
        name=f"{chip.name} {profile[0]}",
        memory_gib=float(profile["gigabytes"]),
        bf16_tflops=chip.bf16_tflops * share,
        fp8_tflops=chip.fp8_tflops * share,
        fp32_tflops=chip.fp32_tflops * share,
    )


@dataclasses.dataclass(frozen=True)
class Machine:
    """One node of a cluster.

    Attributes:
        name: its name for `--hardware`.
        chip: the figures of each of its devices.
        devices: the number of JAX devices.
        link_gbytes: the gigabytes a second that one device can send to others in the same node.
        network_gbits: the gigabits a second that the whole node can send to other nodes.
        usable_memory: the share of memory that a run can use. The rest goes to the runtime, code and fragmentation.
        caveat: what these figures assume or leave out, as a sentence for reports.
        torus: the rows and columns of its chips, if each is linked only to its four neighbours. None means that any
            two chips are linked.
    """

    name: str
    chip: Chip
    devices: int
    link_gbytes: float
    network_gbits: float
    usable_memory: float = 0.9
    caveat: str = ""
    torus: tuple[int, int] | None = None

    @property
    def network_gbytes(self) -> float:
        """One device's share of the network, in gigabytes a second."""
        return self.network_gbits / 8 / self.devices

    @property
    def usable_bytes(self) -> int:
        """The bytes of one device's memory that a run can use."""
        return round(self.chip.memory_gib * GIB * self.usable_memory)

    def with_usable_gib(self, gib: float | None) -> "Machine":
        """Return the machine as `mesh.memory_gib=gib` describes it."""
        return dataclasses.replace(self, usable_memory=gib / self.chip.memory_gib) if gib else self


_EIGHT_GPUS = "A node is taken to be 8 GPUs, with a 400 Gb/s network card for each."
_ULTRA_SERVER = "The links between an UltraServer's instances are left out."
# AWS's figure for NeuronLink is for a whole chip in both directions, so it is divided by twice a chip's devices.
_MACHINES = (
    Machine("trn1.2xlarge", CHIPS["Trainium"], 2, 768 / 4, 12.5),
    Machine("trn1.32xlarge", CHIPS["Trainium"], 32, 768 / 4, 800, torus=(4, 4)),
    Machine("trn1n.32xlarge", CHIPS["Trainium"], 32, 768 / 4, 1600, torus=(4, 4)),
    Machine("trn2.3xlarge", CHIPS["Trainium2"], 4, 1024 / 8, 200),
    Machine("trn2.48xlarge", CHIPS["Trainium2"], 64, 1024 / 8, 3200, torus=(4, 4)),
    Machine("trn2u.48xlarge", CHIPS["Trainium2"], 64, 1024 / 8, 3200, caveat=_ULTRA_SERVER, torus=(4, 4)),
    Machine("trn3", CHIPS["Trainium3"], 64, 2048 / 8, 3200, caveat="A node is taken to be 16 chips and 3,200 Gb/s."),
    Machine("h100", CHIPS["H100"], 8, 450, 3200, caveat=_EIGHT_GPUS),
    Machine("p5.4xlarge", CHIPS["H100"], 1, 450, 100),
    Machine("h200", CHIPS["H200"], 8, 450, 3200, caveat=_EIGHT_GPUS),
    Machine("b200", CHIPS["B200"], 8, 900, 3200, caveat=_EIGHT_GPUS),
    Machine("gb200", CHIPS["GB200"], 4, 900, 1600, caveat="A node is a tray of 4 GPUs. A rack's NVLink is left out."),
    Machine("a100", CHIPS["A100 80GB"], 8, 300, 400, caveat="A node is taken to be 8 GPUs of 80 GB, and 400 Gb/s."),
    Machine("l40s", CHIPS["L40S"], 8, 32, 400, caveat="A node is taken to be 8 GPUs on PCIe 4, and 400 Gb/s."),
    Machine("mi300x", CHIPS["MI300X"], 8, 448, 3200, caveat=_EIGHT_GPUS),
    Machine("mi325x", CHIPS["MI325X"], 8, 448, 3200, caveat=_EIGHT_GPUS),
    Machine("mi350x", CHIPS["MI350X"], 8, 538, 3200, caveat=_EIGHT_GPUS),
    Machine("mi355x", CHIPS["MI355X"], 8, 538, 3200, caveat=_EIGHT_GPUS),
)
MACHINES = {machine.name: machine for machine in _MACHINES}
_OTHER_NAMES = {
    "trn1": "trn1.32xlarge",
    "trn1n": "trn1n.32xlarge",
    "trn2": "trn2.48xlarge",
    "p5.48xlarge": "h100",
    "p5e.48xlarge": "h200",
    "p5en.48xlarge": "h200",
    "p4de.24xlarge": "a100",
    "p6-b200.48xlarge": "b200",
    "g6e.48xlarge": "l40s",
}


def find_machine(name: str) -> Machine:
    """Look up a machine by its name, a short name or its EC2 instance type."""
    key = _OTHER_NAMES.get(name.lower(), name.lower())
    if key in MACHINES:
        return MACHINES[key]
    advice = suggest(name, MACHINES)
    known = ", ".join(MACHINES)
    if known not in advice:
        advice += f" Known: {known}."
    raise InputError(f"There is no hardware named {name!r}. {advice}")
