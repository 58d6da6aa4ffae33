"""Works out from a launch's flags which accelerators each node will give the job."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

from maxtrn.errors import InputError
from maxtrn.hardware import host
from maxtrn.hardware.chips import MACHINES, Machine, find_machine
from maxtrn.hardware.environment import as_configured
from maxtrn.hardware.ranks import Variables

CPU = "cpu"  # As a vendor, and as the name of a machine with no accelerator.
# The Kubernetes resources that count whole GPUs or Trainium chips, and the vendor of each.
_COUNTED_RESOURCES = {
    "nvidia.com/gpu": "cuda",
    "amd.com/gpu": "rocm",
    "aws.amazon.com/neuron": "neuron",
    "aws.amazon.com/neurondevice": "neuron",
}
_OTHER_ACCELERATOR = re.compile(r"gpu|mig-|neuron")  # Shares and slices, which do not tell how many devices JAX sees.
_MACHINE_LABELS = ("instance-type", "gpu.product", "gke-accelerator")  # The ends of node labels that name a machine.
# What sites write around a name. Any other word, such as `nvl` or `40gb`, may mean a chip that we have no machine for.
_DECORATION = re.compile(r"^(ml\.|nvidia[-_]|amd[-_](instinct[-_])?)|([-_](sxm\d?|80gb?|141gb?|hbm3e?))+$")
_VISIBLE_GPUS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclasses.dataclass(frozen=True)
class Devices:
    """What is known of one node's accelerators. Each field is None if it is not known.

    Attributes:
        vendor: `neuron`, `cuda`, `rocm` or `CPU`. GPUs of which nothing else is known count as `cuda`.
        chips: The number of GPUs or Trainium chips that the job will have.
        machine: The kind of node. Unless `chips` says otherwise, the job has all of it.
    """

    vendor: str | None = None
    chips: int | None = None
    machine: Machine | None = None

    def on(self, name: str | None, source: str) -> "Devices":
        """Returns these devices on the machine `name`, if there is one. `source` is the flag that names it."""
        if not name:
            return self
        if name.lower() == CPU:
            if self.chips:
                raise InputError(f"{source} is cpu, but the job would get accelerators. Name their machine instead.")
            return Devices(CPU)
        machine = find_machine(name)
        if self.chips and (self.vendor == "neuron") != (machine.chip.vendor == "neuron"):
            asked = "Trainium chips" if self.vendor == "neuron" else "GPUs"
            raise InputError(f"{source} names {name}, but the job would get {asked}, which it lacks. Change either.")
        # A chip's name alone, such as l40s, does not limit how many a node has.
        is_whole_node = name.endswith("xlarge") or machine.chip.target
        if is_whole_node and (self.chips or 0) > chips_of(machine):
            raise InputError(f"A {name} has {chips_of(machine)} chips, and the flags ask for {self.chips}. Lower that.")
        return Devices(machine.chip.vendor, self.chips, machine)

    def counts(self, environ: Variables, neuron_cores: int | None, processes: int, by_slurm: bool) -> list[int]:
        """Returns each number of JAX devices that a node may give the job, or none if that is not known.

        There are several only for Trainium chips of an unknown generation.

        Args:
            environ: The ranks' variables.
            neuron_cores: `mesh.neuron_cores`.
            processes: The number of ranks on a node.
            by_slurm: Whether Slurm says which GPUs a rank may see.
        """
        if self.vendor == "neuron":
            return self._neuron_counts(environ, neuron_cores)
        count = self.chips or (self.machine.devices if self.machine else None)
        if not count:
            return []
        if listed := next(filter(None, map(environ.get, _VISIBLE_GPUS)), None):
            return [len(listed.split(","))]
        if self.vendor == "rocm" and processes > 1 and not by_slurm:
            return [min(processes, count)]  # See `ranks.own_gpus`.
        return [count]

    def _neuron_counts(self, environ: Variables, neuron_cores: int | None) -> list[int]:
        if environ.get("NEURON_RT_VISIBLE_CORES") or environ.get("NEURON_RT_NUM_CORES"):
            return []
        if self.machine:
            machine = as_configured(self.machine, environ, neuron_cores)
            return [(self.chips or chips_of(machine)) * _devices_per_chip(machine)]
        if not self.chips:
            return []
        later = as_configured(MACHINES["trn2.48xlarge"], environ, neuron_cores)
        return [self.chips * _devices_per_chip(machine) for machine in (MACHINES["trn1.32xlarge"], later)]


def _devices_per_chip(machine: Machine) -> int:
    chip = machine.chip
    if not chip.target:
        return 1
    physical_cores = 2 if chip.target == "trn1" else 8
    return physical_cores // chip.cores


def chips_of(machine: Machine) -> int:
    """Returns the number of GPUs or Trainium chips in a machine."""
    return machine.devices // _devices_per_chip(machine)


def _known_machine(words: Iterable[str]) -> str | None:
    """Returns the first of `words` that names a machine, in the form that `find_machine` takes."""
    for word in words:
        name = _DECORATION.sub("", word.lower())
        try:
            find_machine(name)
        except InputError:
            continue
        return name
    return None


def of_this_host(environ: Variables) -> tuple[Devices, str | None]:
    """Returns the devices that local ranks with the variables `environ` will find, and this machine if it is known."""
    accelerator = host.installed_accelerator()
    if not accelerator or environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        return Devices(CPU), None
    files = [*host.DEVICE_FOLDER.glob("nvidia[0-9]*"), *host.DEVICE_FOLDER.glob("neuron[0-9]*")]  # AMD has no such.
    return Devices(accelerator.vendor, len(files) or None), _known_machine([host.instance_type()])


def of_pods(resources: Mapping[str, str], node_selector: Mapping[str, str]) -> tuple[Devices, str | None]:
    """Returns the devices that a pod asks for, and the machine that its node selector names, if it names one."""
    machine = _known_machine(value for label, value in node_selector.items() if label.endswith(_MACHINE_LABELS))
    asked = {name: amount for name, amount in resources.items() if amount != "0"}
    for name, vendor in _COUNTED_RESOURCES.items():
        if name in asked and asked[name].isdecimal():
            return Devices(vendor, int(asked[name])), machine
    if any(map(_OTHER_ACCELERATOR.search, asked)):
        return Devices("neuron" if any("neuron" in name for name in asked) else "cuda"), None
    return Devices(chips=0), machine


def of_slurm(options: Mapping[str, str | None], nodes: int) -> tuple[Devices, str | None]:
    """Returns the GPUs that sbatch's `options` ask of each node, and the machine that they name, if they name one."""
    constraint = options.get("constraint") or ""
    # With `|` or brackets, the nodes may be of several kinds.
    features = [] if re.search(r"[|\[]", constraint) else re.split(r"[&,]", constraint)
    gres = (re.fullmatch(r"(?:gres[/:])?gpu(?::(.*))?", item) for item in (options.get("gres") or "").split(","))
    requests = [match[1] or "" for match in gres if match]
    per_node = options.get("gpus-per-node") or options.get("gpus-per-task")  # The job has one task on each node.
    in_all = None if requests or per_node else options.get("gpus")
    requests = requests or [item for item in (per_node or in_all or "").split(",") if item]

    types = []
    count = 0
    for request in requests:  # Each is `[TYPE][:][COUNT]`.
        kind, _, number = request.rpartition(":")
        types.append(kind if number.isdecimal() else request)
        count += int(number) if number.isdecimal() else 1
    machine = _known_machine([*features, *types]) if len(types) < 2 else None
    if not count:
        return Devices(), machine
    if in_all and count % nodes:
        return Devices("cuda"), None
    return Devices("cuda", count // nodes if in_all else count), machine
