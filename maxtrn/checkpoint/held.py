"""A run's own copies of the checkpoints that it depends on, which another run is free to prune.

RUN/origins/DIGEST/ is such a checkpoint without its optimizer state, under the digest that pins it.
"""

import contextlib
import os
import shutil
from pathlib import Path

from maxtrn.checkpoint import steps
from maxtrn.checkpoint.saved import Checkpoint, PrunedError
from maxtrn.errors import MaxtrnError
from maxtrn.storage import s3
from maxtrn.storage.s3 import Place, Url
from maxtrn.storage.s3.urls import for_each

ORIGINS = "origins"

_HELD_ITEMS = ("model", "tokenizer")


def find_held(checkpoint: Place, digest: str) -> Place | None:
    """Returns the copy that the run of `checkpoint` holds under `digest`, if any. `checkpoint` may be such a copy."""
    ways_in = [checkpoint, checkpoint.resolve()] if isinstance(checkpoint, Path) else [checkpoint]
    copies = (path.parent.parent / ORIGINS / digest for path in ways_in)
    return next((copy for copy in copies if (copy / steps.METADATA).is_file()), None)


def original_or_held(original: str, held: Place) -> str:
    """Returns the name `original` while it is still the checkpoint that `held` is a copy of, and otherwise `held`."""
    try:
        own = Checkpoint(held)
    except MaxtrnError:
        return original
    with contextlib.suppress(MaxtrnError):
        theirs = Checkpoint(s3.place(original))
        if (theirs.metadata["id"], theirs.step) == (own.metadata["id"], own.step):
            return original
    return str(held)


def hold(source: Place, target: Place) -> None:
    """Gives `target` the weights, tokenizer and metadata of the checkpoint `source`, in place of whatever it has.

    Within one file system they are hard links, which take no room. The metadata comes last, so a copy that has it is
    whole.

    Raises:
        PrunedError: If `source` is removed meanwhile.
        OSError: If a local file cannot be read or written.
    """
    if isinstance(target, Url):
        (target / steps.METADATA).unlink()
        _copy_files(source, target)
        return
    scratch = target.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        _copy_files(source, scratch)
        for folder, _, _ in os.walk(scratch):
            steps.fsync_folder(Path(folder))
        shutil.rmtree(target, ignore_errors=True)
        scratch.rename(target)
        steps.fsync_folder(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _copy_files(source: Place, target: Place) -> None:
    # A checkpoint that is being removed loses its metadata first, so a listing that lacks files is noticed.
    try:
        names = [name for item in _HELD_ITEMS for name in _files_of(source, item)]
        for_each(lambda name: _copy_file(source / name, target / name), names)
        _copy_file(source / steps.METADATA, target / steps.METADATA)
    except (OSError, MaxtrnError):
        if steps.is_removed(source):
            raise PrunedError(source) from None
        raise


def _files_of(checkpoint: Place, item: str) -> list[str]:
    """Returns the paths of the item's files, from the checkpoint's folder."""
    if isinstance(checkpoint, Path):
        return [str(path.relative_to(checkpoint)) for path in (checkpoint / item).rglob("*") if path.is_file()]
    names = [entry.url.relative_to(checkpoint) for entry in (checkpoint / item).walk()]
    return [name for name in names if not {"", ".."} & set(name.split("/"))]  # As a path, a key could lead anywhere.


def _copy_file(source: Place, target: Place) -> None:
    if isinstance(target, Url):
        if isinstance(source, Url):
            source.copy_to(target)
        else:
            target.upload(source)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Url):
        source.download(target)
    else:
        with contextlib.suppress(OSError):  # It is another file system, or one with no links, or another user's file.
            os.link(source.resolve(), target)
            return
        shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
