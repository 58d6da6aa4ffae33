"""The `STEP` folders of a run: which are whole, and how one goes away.

On a disk, a checkpoint takes its plain number by a rename, once it is whole. S3 has no rename. There its metadata and
then an empty mark are sent after all else, and removed before all else; one with neither is half sent or half removed.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import time
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.s3 import Place, Url
from maxtrn.storage.s3.urls import for_each

METADATA, TOKENIZER, COMMITTED = "metadata/metadata.json", "tokenizer/tokenizer.json", "commit_success.txt"
_SEEN_SECONDS = 60  # For which NFS may deny that another host's new folder exists.


def _numbered(folder: Place) -> list[int]:
    try:
        names = [path.name for path in folder.iterdir()] if isinstance(folder, Url) or folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the folder and its permissions.") from None
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def _is_whole(path: Place) -> bool:
    return not isinstance(path, Url) or (path / COMMITTED).is_file() or (path / METADATA).is_file()


def saved_steps(folder: Place) -> list[int]:
    """The complete checkpoints in `folder`."""
    return [step for step in _numbered(folder) if _is_whole(folder / str(step))]


def remove(path: Place) -> None:
    """A kill on the way leaves nothing that passes for a checkpoint."""
    if isinstance(path, Url):
        (path / COMMITTED).unlink()
        (path / METADATA).unlink()
        path.rmtree()
    elif path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(path.with_suffix(".deleting")))


def remove_remains(folder: Place) -> None:
    """Those of saves and removals that were cut short. No save may be under way."""
    if isinstance(folder, Url):
        for path in (folder / str(step) for step in _numbered(folder)):
            if not _is_whole(path):
                path.rmtree()
        return
    for remains in folder.glob("[0-9]*"):
        if re.fullmatch(r"[0-9]+\.(deleting|orbax-checkpoint-tmp.*)", remains.name):
            shutil.rmtree(remains, ignore_errors=True)


def set_aside(path: Place) -> Place:
    """Give a damaged checkpoint a name that nothing reads or removes, and return that."""
    names = (f"{path.name}.damaged" + f"-{count}" * (count > 1) for count in itertools.count(1))
    aside = next(other for name in names if not (other := path.parent / name).exists())
    if isinstance(path, Url):
        for_each(lambda entry: entry.url.copy_to(aside / entry.url.relative_to(path)), path.walk())
        remove(path)
        return aside
    try:
        return path.rename(aside)
    except OSError as error:
        raise InputError(f"{path} is damaged, and cannot be renamed: {error.strerror}. Move it away.") from None


def check_seen(made: Path, inside: Path, process: int) -> None:
    """The first process has just `made` a folder. Chunks on another disk would be missed only on a restore."""
    deadline = time.monotonic() + _SEEN_SECONDS
    while not made.is_dir():
        if time.monotonic() > deadline:
            raise InputError(
                f"Process {process} does not see the first one's files in {inside}. "
                "Put run.dir on a file system that all share, or on S3."
            )
        time.sleep(0.2)
        for parent in reversed(made.parents):  # Opening a folder has NFS look at it afresh.
            with contextlib.suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))


def flush(folder: Path) -> None:
    """Put a folder's entries on the disk. Some network file systems have no such thing."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
