"""Builds the Docker, Podman and Enroot commands that run a container with the host's accelerators and network."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from maxtrn.errors import InputError, suggest
from maxtrn.hardware.tether import SHELL
from maxtrn.tools.launch.hosts import Host

RUNTIMES = ("docker", "podman", "enroot")
LIFETIMES = ("per_run", "persistent", "no_launch")

# Collectives need the host's network and shared memory, and RDMA pins memory. A user's own flag replaces ours.
_DEFAULT_FLAGS = ("--network=host", "--ipc=host")
# Podman allows a container 2,048 threads, and XLA, gRPC and TensorStore each start some for every core and device.
_RUNTIME_FLAGS = {"docker": (), "podman": ("--pids-limit=-1",)}
_RDMA_FLAGS = "--ulimit=memlock=-1 --cap-add=IPC_LOCK"
_ROCM_FLAGS = "--device=/dev/kfd --device=/dev/dri --security-opt=seccomp=unconfined"
_NVIDIA_FLAGS = {"docker": "--gpus=all", "podman": "--device=nvidia.com/gpu=all"}
_SUDO_IF_NEEDED = "docker version >/dev/null 2>&1 || { sudo -n true 2>/dev/null && _run='sudo -n docker'; }"


class Mount(NamedTuple):
    """A folder or a volume, the path at which a container sees it, and a mode such as "ro", which may be empty."""

    source: str
    target: str
    mode: str

    @classmethod
    def parse(cls, text: str) -> "Mount":
        """Parses `SOURCE[:TARGET[:MODE]]`. The target is the same path as the source by default."""
        source, _, rest = text.partition(":")
        target, _, mode = rest.partition(":")
        return cls(source, target or source, mode)

    def __str__(self) -> str:
        return ":".join(part for part in self if part)


@dataclasses.dataclass(frozen=True)
class Container:
    """The container in which commands run.

    Most methods return shell statements for the host, in which `$_run` is the runtime's command.

    Attributes:
        image: The image's name or, for Enroot, its file.
        runtime: One of `RUNTIMES`.
        name: With a name, all commands enter the one container that `host_tasks.NamedContainer` starts on each host.
            Without, each command gets a container of its own.
        lifetime: One of `LIFETIMES`, which `host_tasks.NamedContainer` explains.
        mounts: Each is `HOST[:INSIDE[:ro]]`.
        devices: Devices to pass in, besides the Trainium, NVIDIA, AMD and RDMA devices that a host is found to have.
        options: More flags for the runtime.
        env: Variables that are exported inside it.
        sudo: Whether to try `sudo -n` on a host where the user may not use Docker.
        preparation: Shell statements that run on the host before a container starts, such as a registry's login.
    """

    image: str
    runtime: str = "docker"
    name: str | None = None
    lifetime: str = "per_run"
    mounts: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False, repr=False)
    sudo: bool = False
    preparation: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key, value, known in (("runtime", self.runtime, RUNTIMES), ("lifetime", self.lifetime, LIFETIMES)):
            if value not in known:
                raise InputError(f"There is no container {key} {value!r}. {suggest(str(value), known)}")
        if self.image.startswith("-") or not (self.image or self.lifetime == "no_launch"):
            raise InputError(f"{self.image!r} is not a container image. Name one, as in rocm/jax:latest.")
        for source, target, mode in self.parsed_mounts:
            if not (source and target.startswith("/")) or "/" in mode:
                raise InputError(f"The mount of {source!r} needs the form /HOST[:/INSIDE[:ro]], with no other colon.")

    @property
    def parsed_mounts(self) -> list[Mount]:
        """The mounts. Of several with the same target, the last wins."""
        by_target = {mount.target: mount for mount in map(Mount.parse, self.mounts)}
        return list(by_target.values())

    def runtime_script(self, *arguments: str) -> list[str]:
        """Returns the statements that call the runtime with `arguments`."""
        return [*self._choose_runtime(), f"exec $_run {shlex.join(arguments)}"]

    def entering(self) -> list[str]:
        """Returns the statements that replace the host's shell with `tether.SHELL` inside the container."""
        if self.runtime == "enroot":
            # Enroot's own hooks bring the devices, and it reads a mount as a line of fstab.
            mounts = [
                f"--mount={_fstab_escape(source)}:{_fstab_escape(target)}:none:x-create=auto,rbind,{mode or 'rw'}"
                for source, target, mode in self.parsed_mounts
            ]
            start = self.runtime_script("start", "--rw", *mounts, *self.options, self.image, *SHELL)
            return [*self.mkdir_script(), *start]
        if self.name:
            return self.runtime_script("exec", "--interactive", self.name, *SHELL)
        return self.start_script(("--rm", "--interactive"), SHELL)

    def start_script(self, flags: Sequence[str], argv: Sequence[str]) -> list[str]:
        """Returns the statements that start a new Docker or Podman container, with `flags`, to run `argv`."""
        user_flags = {option.partition("=")[0] for option in self.options}
        if "--net" in user_flags:
            user_flags.add("--network")
        defaults = (*_DEFAULT_FLAGS, *_RUNTIME_FLAGS[self.runtime])
        arguments = [flag for flag in defaults if flag.partition("=")[0] not in user_flags]
        arguments += [f"--volume={mount}" for mount in self.parsed_mounts]
        arguments += [f"--device={device}" for device in self.devices]
        arguments += [*self.options, f"--entrypoint={argv[0]}", self.image, *argv[1:]]
        return [
            *self._choose_runtime(),
            *self.preparation,
            *self.mkdir_script(),
            '_devices=; for _d in /dev/neuron[0-9]*; do [ -e "$_d" ] && _devices="$_devices --device=$_d"; done',
            f'[ -e /dev/nvidiactl ] && _devices="$_devices {_NVIDIA_FLAGS[self.runtime]}"',
            f'[ -e /dev/kfd ] && _devices="$_devices {_ROCM_FLAGS} {self._amd_group_flag(user_flags)}"',
            f'[ -e /dev/infiniband ] && _devices="$_devices --device=/dev/infiniband {_RDMA_FLAGS}"',
            f"exec $_run run {shlex.join(flags)} $_devices {shlex.join(arguments)}",
        ]

    def mkdir_script(self) -> list[str]:
        """Returns the statements that create the missing folders of writable mounts.

        Docker would create them as root, and the other runtimes refuse a folder that is missing.
        """
        statements = []
        for source, _, mode in self.parsed_mounts:
            if source.startswith("/") and not source.startswith("/dev/") and "ro" not in mode:
                quoted = shlex.quote(source)
                statements.append(f"[ -e {quoted} ] || mkdir -p {quoted}")
        return statements

    def uses_pyxis(self, host: Host) -> bool:
        """Returns whether `srun` itself starts the container on `host`, through Slurm's Pyxis plugin."""
        return host.via == "srun" and self.runtime == "enroot"

    def pyxis_flags(self) -> list[str]:
        """Returns the flags with which `srun` starts the container under Enroot."""
        mounts = [str(mount) for mount in self.parsed_mounts]
        for mount in mounts:
            if "," in mount:
                raise InputError(f"Pyxis cannot mount {mount}, as it has a comma. Mount a folder above it.")
        image = self.image
        if image.endswith((".sqsh", ".squashfs")) and not image.startswith((".", "/")):
            image = f"./{image}"  # Pyxis asks a registry for any name that does not begin as a path does.
        flags = [f"--container-image={image}"]
        if mounts:
            flags.append(f"--container-mounts={','.join(map(_fstab_escape, mounts))}")
        return [*flags, *self.options]

    def _choose_runtime(self) -> list[str]:
        statements = [f"_run={self.runtime}"]
        if self.sudo and self.runtime == "docker":
            statements.append(_SUDO_IF_NEEDED)
        return statements

    def _amd_group_flag(self, user_flags: set[str]) -> str:
        """Returns the shell text of the flag that lets the container open an AMD GPU's device files."""
        if self.runtime == "docker":
            return "--group-add=video"
        # Without root, Podman cannot add a group of the host's, only keep the user's own. It refuses that beside any
        # other group, so the user's own flag replaces ours.
        if "--group-add" in user_flags:
            return ""
        return '--group-add=$([ "$(id -u)" = 0 ] && echo video || echo keep-groups)'


def _fstab_escape(path: str) -> str:
    return "".join(f"\\{ord(letter):03o}" if letter in " \t\n\\" else letter for letter in path)
