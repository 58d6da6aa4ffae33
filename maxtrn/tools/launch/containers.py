"""What to say to Docker, Podman or Enroot for a container with the host's accelerators and fabric."""

import dataclasses
import shlex
from collections.abc import Mapping

from maxtrn.errors import InputError, suggest
from maxtrn.hardware.tether import SHELL
from maxtrn.tools.launch.hosts import Host

RUNTIMES = ("docker", "podman", "enroot")
LIFETIMES = ("per_run", "persistent", "no_launch")

# Collectives need the host's network and shared memory, and RDMA pins memory. A user's own flag replaces ours.
_DEFAULTS = ("--network=host", "--ipc=host")
_RDMA = "--ulimit=memlock=-1 --cap-add=IPC_LOCK"
_ROCM = "--device=/dev/kfd --device=/dev/dri --security-opt=seccomp=unconfined"
_NVIDIA = {"docker": "--gpus=all", "podman": "--device=nvidia.com/gpu=all"}


@dataclasses.dataclass(frozen=True)
class Container:
    """With a `name`, commands run in the one container that `chores.NamedContainer` starts. Without, each has its own.

    `mounts` are `HOST[:INSIDE[:ro]]`, and `options` are more flags for the runtime. Trainium, NVIDIA, AMD and RDMA
    devices are passed in wherever a host has them; `devices` are any others.
    """

    image: str
    runtime: str = "docker"
    name: str | None = None
    lifetime: str = "per_run"
    mounts: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False, repr=False)
    sudo: bool = False  # Whether to try `sudo -n` where the user may not use Docker.
    preparation: tuple[str, ...] = ()  # Shell for the host before a start, in which `$_run` is the runtime.

    def __post_init__(self) -> None:
        for key, value, known in (("runtime", self.runtime, RUNTIMES), ("lifetime", self.lifetime, LIFETIMES)):
            if value not in known:
                raise InputError(f"There is no container {key} {value!r}. {suggest(str(value), known)}")
        if self.image.startswith("-") or not (self.image or self.lifetime == "no_launch"):
            raise InputError(f"{self.image!r} is not a container image. Name one, as in rocm/jax:latest.")
        for source, target, mode in self.bindings:
            if not (source and target.startswith("/")) or "/" in mode:
                raise InputError(f"The mount of {source!r} needs the form /HOST[:/INSIDE[:ro]], with no other colon.")

    @property
    def bindings(self) -> list[tuple[str, str, str]]:
        """Of several for one path inside, the last wins."""
        return list({found[1]: found for found in map(binding, self.mounts)}.values())

    def on_host(self, *arguments: str) -> list[str]:
        """Shell that calls the runtime with `arguments`."""
        return [*self._runtime(), f"exec $_run {shlex.join(arguments)}"]

    def entering(self) -> list[str]:
        """Shell for the host, which becomes `tether.SHELL` inside the container."""
        if self.runtime == "enroot":
            # Enroot's own hooks bring the devices, and it reads a mount as a line of fstab.
            mounts = [
                f"--mount={_escaped(source)}:{_escaped(target)}:none:x-create=auto,rbind,{mode or 'rw'}"
                for source, target, mode in self.bindings
            ]
            return [*self.making_folders(), *self.on_host("start", "--rw", *mounts, *self.options, self.image, *SHELL)]
        if self.name:
            return self.on_host("exec", "--interactive", self.name, *SHELL)
        return self.starting(("--rm", "--interactive"), SHELL)

    def starting(self, flags: tuple[str, ...], argv: tuple[str, ...]) -> list[str]:
        """Shell for the host, which starts a new container."""
        given = {option.partition("=")[0] for option in self.options}
        given |= {"--network"} if "--net" in given else set()
        defaults = [flag for flag in _DEFAULTS if flag.partition("=")[0] not in given]
        mounts = [f"--volume={':'.join(filter(None, parts))}" for parts in self.bindings]
        devices = [f"--device={device}" for device in self.devices]
        rest = [*defaults, *mounts, *devices, *self.options, f"--entrypoint={argv[0]}", self.image, *argv[1:]]
        return [
            *self._runtime(),
            *self.preparation,
            *self.making_folders(),
            '_devices=; for _d in /dev/neuron[0-9]*; do [ -e "$_d" ] && _devices="$_devices --device=$_d"; done',
            f'[ -e /dev/nvidiactl ] && _devices="$_devices {_NVIDIA[self.runtime]}"',
            f'[ -e /dev/kfd ] && _devices="$_devices {_ROCM} {self._amd_group(given)}"',
            f'[ -e /dev/infiniband ] && _devices="$_devices --device=/dev/infiniband {_RDMA}"',
            f"exec $_run run {shlex.join(flags)} $_devices {shlex.join(rest)}",
        ]

    def _amd_group(self, given_flags: set[str]) -> str:
        """Shell for the flag that lets the container open an AMD GPU's device files."""
        if self.runtime == "docker":
            return "--group-add=video"
        # Without root, Podman cannot add a group of the host's, only keep the user's own. It refuses that beside any
        # other group, so the user's own flag replaces ours.
        if "--group-add" in given_flags:
            return ""
        return '--group-add=$([ "$(id -u)" = 0 ] && echo video || echo keep-groups)'

    def is_by_pyxis(self, host: Host) -> bool:
        return host.via == "srun" and self.runtime == "enroot"

    def for_pyxis(self) -> list[str]:
        """The flags with which `srun` starts it under Enroot."""
        mounts = [":".join(filter(None, parts)) for parts in self.bindings]
        if odd := [mount for mount in mounts if "," in mount]:
            raise InputError(f"Pyxis cannot mount {odd[0]}, as it has a comma. Mount a folder above it.")
        listed = [f"--container-mounts={','.join(map(_escaped, mounts))}"] if mounts else []
        # Pyxis asks a registry for any name that does not begin as a path does.
        is_file = self.image.endswith((".sqsh", ".squashfs")) and self.image[0] not in "./"
        return [f"--container-image={'./' * is_file}{self.image}", *listed, *self.options]

    def _runtime(self) -> list[str]:
        needs_sudo = "docker version >/dev/null 2>&1 || { sudo -n true 2>/dev/null && _run='sudo -n docker'; }"
        return [f"_run={self.runtime}", *[needs_sudo] * (self.sudo and self.runtime == "docker")]

    def making_folders(self) -> list[str]:
        """Shell for the host. Docker would make a missing folder as root, and the others refuse it."""
        sources = [source for source, _, mode in self.bindings if source.startswith("/") and "ro" not in mode]
        quoted = [shlex.quote(source) for source in sources if not source.startswith("/dev/")]
        return [f"[ -e {source} ] || mkdir -p {source}" for source in quoted]


def binding(mount: str) -> tuple[str, str, str]:
    """A mount's source, its path inside, and its mode."""
    source, _, rest = mount.partition(":")
    target, _, mode = rest.partition(":")
    return source, target or source, mode


def _escaped(path: str) -> str:
    return "".join(f"\\{ord(letter):03o}" if letter in " \t\n\\" else letter for letter in path)
