"""Lists and removes the `STEP` folders of a run, so that a half-written one never passes for a checkpoint.

On a disk, a checkpoint gets its plain number by a rename, once it is complete. S3 has no rename. There the metadata and
then an empty marker are uploaded last, and removed first. A folder with neither is half uploaded or half removed.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.s3 import Place, Url
from maxtrn.storage.s3.urls import for_each

METADATA = "metadata/metadata.json"
TOKENIZER = "tokenizer/tokenizer.json"
BEST = "best"  # Beside the steps, it names the checkpoint with the best validation score.
COMMITTED = "commit_success.txt"
_SEEN_SECONDS = 60  # For this long, NFS may deny that another host's new folder exists.


def saved_steps(folder: Place) -> list[int]:
    """Returns the steps of the complete checkpoints in `folder`, in rising order."""
    return [step for step in _numbered_folders(folder) if _is_complete(folder / str(step))]


def _numbered_folders(folder: Place) -> list[int]:
    try:
        names = [path.name for path in folder.iterdir()] if isinstance(folder, Url) or folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the folder and its permissions.") from None
    return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def _is_complete(path: Place) -> bool:
    return not isinstance(path, Url) or (path / COMMITTED).is_file() or (path / METADATA).is_file()


def is_removed(path: Place) -> bool:
    """Returns whether the checkpoint `path` is no longer among the saved steps, or is on its way out."""
    return not _is_complete(path) if isinstance(path, Url) else not os.path.lexists(path)


@contextlib.contextmanager
def protected(path: Place) -> Iterator[None]:
    """Asks the run that saved the checkpoint `path` not to prune it during this block.

    It is a shared lock, which needs no right to write and ends with the process. S3 and some file systems have none.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(path, Path):
            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context((path / COMMITTED).open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield


def is_protected(path: Place) -> bool:
    """Returns whether any process is inside `protected(path)`."""
    if isinstance(path, Url):
        return False
    try:
        with (path / COMMITTED).open("r+b") as file:  # NFS gives an exclusive lock only to a writer.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def check_outside_checkpoints(path: Place, setting: str) -> None:
    """Refuses to let `setting` write to `path`, if pruning a run's checkpoints would delete that."""
    folder = path
    while folder != folder.parent:
        is_step = re.fullmatch(rf"[0-9]+|{BEST}", folder.name) and folder.parent.name == "checkpoints"
        if is_step:
            is_pruned = any((folder.parent / str(step) / METADATA).is_file() for step in saved_steps(folder.parent))
        else:
            is_pruned = isinstance(folder, Path) and os.path.isfile(folder / COMMITTED) and (folder / METADATA).exists()
        if is_pruned:
            raise InputError(
                f"{path} would be deleted when the checkpoints in {folder.parent} are pruned. "
                f"Choose a {setting} outside that folder."
            )
        folder = folder.parent


def remove(path: Place) -> None:
    """Removes a checkpoint. If the process is killed meanwhile, nothing is left that passes for one."""
    if isinstance(path, Url):
        (path / COMMITTED).unlink()
        (path / METADATA).unlink()
        path.rmtree()
    elif path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(path.with_suffix(".deleting")))


def link_best(folder: Place, step: int | None) -> None:
    """Links `best` to `step` for other programs, where the storage has links. maxtrn goes by the scores instead."""
    if isinstance(folder, Url):
        return
    with contextlib.suppress(OSError):
        (folder / BEST).unlink(missing_ok=True)
        if step is not None:
            (folder / BEST).symlink_to(str(step))


def remove_unfinished(folder: Place) -> None:
    """Removes what interrupted saves and removals have left in `folder`. No save may be under way."""
    if isinstance(folder, Url):
        for step in _numbered_folders(folder):
            if not _is_complete(folder / str(step)):
                (folder / str(step)).rmtree()
        return
    for path in folder.glob("[0-9]*"):
        if re.fullmatch(r"[0-9]+\.(deleting|orbax-checkpoint-tmp.*)", path.name):
            shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Place, fault: str = "damaged") -> Place:
    """Renames a checkpoint to `STEP.FAULT`, which nothing reads or removes, and returns its new path."""
    aside = path.parent / f"{path.name}.{fault}"
    count = 1
    while aside.exists():
        count += 1
        aside = path.parent / f"{path.name}.{fault}-{count}"
    if isinstance(path, Url):
        target = path.parent / aside.name
        for_each(lambda entry: entry.url.copy_to(target / entry.url.relative_to(path)), path.walk())
        remove(path)
        return aside
    try:
        return path.rename(aside)
    except OSError as error:
        raise InputError(f"{path} is {fault}, and cannot be renamed: {error.strerror}. Move it away.") from None


def wait_until_visible(folder: Path, inside: Path, process: int) -> None:
    """Waits for `process` to see `folder`, which the first process has just made somewhere `inside` a run.

    If the processes wrote to different disks, the missing chunks would be noticed only on a restore.
    """
    deadline = time.monotonic() + _SEEN_SECONDS
    while not folder.is_dir():
        if time.monotonic() > deadline:
            raise InputError(
                f"Process {process} does not see the first one's files in {inside}. "
                "Put run.dir on a file system that all share, or on S3."
            )
        time.sleep(0.2)
        for parent in reversed(folder.parents):  # Opening a folder makes NFS look at it afresh.
            with contextlib.suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))


def fsync_folder(folder: Path) -> None:
    """Flushes a folder's entries to the disk, unless it is on a network file system that cannot."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
