"""The memory limits that Linux's control groups put on this process, as containers, systemd and Slurm set them."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    """The bytes that a group may hold, and those that it holds now and the kernel cannot take back."""

    allowed: int
    used: int


class _Version(NamedTuple):
    """Where one version of control groups keeps its figures."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    cached_files: tuple[str, ...]  # Lines of `memory.stat`. The kernel drops these pages before it kills.


# By the controller's name in `/proc/self/cgroup`. Above `memory.high`, a group is slowed nearly to a halt.
_VERSIONS = {
    "": _Version("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": _Version(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def memory_limits() -> Iterator[Limit]:
    """Yields the limits of this process's group and of each group above it, all of which hold."""
    for line in _lines(MEMBERSHIP):
        _, controllers, group = line.split(":", 2)
        for name in _VERSIONS.keys() & controllers.split(","):
            version = _VERSIONS[name]
            # A container may see only its own group, at the root, under a path that is the host's.
            path = PurePosixPath(group.lstrip("/"))
            for ancestor in (path, *path.parents):
                yield from _limits_of(ROOT / version.folder / ancestor, version)


def _limits_of(folder: Path, version: _Version) -> Iterator[Limit]:
    for allowed in (text for name in version.limits for text in _lines(folder / name) if text.isdecimal()):
        counts = dict(line.split() for line in _lines(folder / "memory.stat"))
        cached = sum(int(counts.get(name, 0)) for name in version.cached_files)
        used = sum(map(int, _lines(folder / version.usage)))
        yield Limit(int(allowed), max(0, used - cached))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:  # Another system, or a group that this process cannot see.
        return []
