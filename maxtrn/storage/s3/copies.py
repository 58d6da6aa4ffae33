"""A file or a folder that may be on S3, for readers that need it on a disk."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.s3.urls import Place, for_each


@contextlib.contextmanager
def on_disk(place: Place, wanted: Callable[[str], bool] = bool) -> Iterator[Path]:
    """A path as it is, or a copy of a URL for this block. Of a folder, only the files `wanted` by their paths in it."""
    if isinstance(place, Path):
        yield place
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, place.name)
        if place.is_file():
            place.download(copy)
        elif entries := place.walk():
            names = [entry.url.relative_to(place) for entry in entries]
            # A key is any text, and need not stay inside its folder as a path.
            names = [name for name in names if wanted(name) and not {"", ".."} & set(name.split("/"))]
            for folder in {copy, *((copy / name).parent for name in names)}:
                folder.mkdir(parents=True, exist_ok=True)
            for_each(lambda name: (place / name).download(copy / name), names)
        else:
            raise InputError(f"There is no {place}. Check the bucket and the key.")
        yield copy
