"""Makes a temporary local copy of a file or folder on S3, for readers that need it on a disk."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.storage.s3.urls import Place, for_each


@contextlib.contextmanager
def on_disk(place: Place, wanted: Callable[[str], bool] = bool) -> Iterator[Path]:
    """Yields a local path as it is, or for a URL a copy that is deleted when the block ends.

    Args:
        place: A file or a folder.
        wanted: Whether to copy a file of a folder, given its path inside that folder.
    """
    if isinstance(place, Path):
        yield place
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, place.name)
        if place.is_file():
            place.download(copy)
        elif entries := place.walk():
            names = [entry.url.relative_to(place) for entry in entries]
            # A key may be any text, so as a path it could lead out of the folder.
            names = [name for name in names if wanted(name) and not {"", ".."} & set(name.split("/"))]
            for folder in {copy, *((copy / name).parent for name in names)}:
                folder.mkdir(parents=True, exist_ok=True)
            for_each(lambda name: (place / name).download(copy / name), names)
        else:
            raise InputError(f"There is no {place}. Check the bucket and the key.")
        yield copy
