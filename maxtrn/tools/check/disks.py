"""Says how far this machine's files can answer for those that a job's ranks will see."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from maxtrn.storage.s3.urls import is_url
from maxtrn.tools.launch.containers import Mount


class Location(NamedTuple):
    """Where to try one of the ranks' paths on this machine, and what the result proves.

    Attributes:
        path: The path to try, or None if it is not to be tried.
        if_missing: Why the ranks may have it though this machine has not. None means that they have not either.
        if_present: Why the ranks may lack it though this machine has it. None means that they have it too.
    """

    path: str | None
    if_missing: str | None = None
    if_present: str | None = None


@dataclasses.dataclass(frozen=True)
class Disks:
    """The files of a job's ranks. By default they are this process's own.

    Attributes:
        cwd: The ranks' working directory. None means that of a pod's image.
        is_remote: Whether the ranks are on other machines, which may share some of this one's disks.
        in_image: Whether they run in containers, and so see a host's files only through `mounts`.
        in_pods: Whether those are pods, whose volumes are the cluster's.
        mounts: The containers' mounts, or the pods' volumes.
        has_other_home: Whether `~` may be another folder for them.
        has_other_python: Whether they may have modules that this Python has not.
        has_other_s3_keys: Whether they reach S3 with keys or a role of their own.
        has_other_hub_token: Whether they have a token for the Hugging Face Hub that this machine has not.
    """

    cwd: str | None = dataclasses.field(default_factory=os.getcwd)
    is_remote: bool = False
    in_image: bool = False
    in_pods: bool = False
    mounts: Sequence[Mount] = ()
    has_other_home: bool = False
    has_other_python: bool = False
    has_other_s3_keys: bool = False
    has_other_hub_token: bool = False

    @property
    def local_cwd(self) -> str | None:
        """The ranks' working directory as this machine names it, or None if this machine does not have it."""
        folder = self._on_host(self.cwd) if self.cwd else None
        return folder if folder and os.path.isdir(folder) else None

    def locate(self, name: str) -> Location:
        """Returns where to try `name`, which is a path, a glob or a URL. Call it from `local_cwd`, if there is one."""
        if is_url(name) and self.has_other_s3_keys:
            return Location(None, "The ranks reach S3 with their own keys.")
        if is_url(name):
            return Location(name)
        if name.startswith("~") and self.has_other_home:
            reason = "It is in the ranks' own home folder."
            return Location(name, reason, reason if self.in_image else None)
        path = os.path.normpath(os.path.join(self.cwd or "", os.path.expanduser(name)))
        if not os.path.isabs(path):
            # An image is built from the working directory, so what is not here is a mistake.
            return Location(name, None, "It is not copied to the pods, so their image must have it.")

        mount = self._mount_of(path)
        on_host = self._on_host(path)
        if mount and not on_host:
            reason = f"It is on the volume {mount.source}."
            return Location(name, reason, reason)
        is_relative = not os.path.isabs(os.path.expanduser(name))
        if is_relative and not self.local_cwd:
            reason = f"It is in {self.cwd}, which only the ranks have."
            return Location(name, reason, reason)
        if not on_host:
            reason = f"It is under no {'--volume' if self.in_pods else '--mount'}, so the image must have it."
            return Location(name, None if self._would_be_here(path) else reason, reason)

        is_certain = not self.is_remote or is_relative or self._would_be_here(on_host)
        here = name if os.path.abspath(os.path.expanduser(name)) == on_host else on_host
        return Location(here, None if is_certain else "It is not on this machine, so the hosts must have it.")

    def _mount_of(self, path: str) -> Mount | None:
        holding = [mount for mount in self.mounts if PurePosixPath(path).is_relative_to(mount.target)]
        return max(holding, key=lambda mount: len(mount.target), default=None)

    def _on_host(self, path: str) -> str | None:
        """Returns a host's name for a rank's absolute `path`, or None if it is in an image or on a volume."""
        if not self.in_image:
            return path
        mount = self._mount_of(path)
        if self.in_pods or not (mount and mount.source.startswith("/")):
            return None
        return os.path.normpath(os.path.join(mount.source, os.path.relpath(path, mount.target)))

    def _would_be_here(self, path: str) -> bool:
        """Returns whether the absolute `path` is in a part of the file system that this machine has too.

        That is the working directory, and any other folder that is here. A top-level folder such as /data or /scratch
        does not count, since every host has its own. Nor does any, if the ranks work in a folder that is not here.
        """
        if os.path.exists(path):
            return True
        if not (self.local_cwd or self.in_pods):
            return False
        folder = PurePosixPath(os.path.dirname(re.split(r"[*?\[]", path)[0]))
        cwd = os.getcwd()
        return (cwd != "/" and folder.is_relative_to(cwd)) or (len(folder.parts) > 2 and os.path.isdir(folder))
