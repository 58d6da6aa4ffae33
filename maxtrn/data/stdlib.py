"""Real text that every user has: the source of the running interpreter's standard library."""

import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from maxtrn.errors import InputError

# Other people's packages, generated tables, and parts that only some installations have.
_LEFT_OUT = {
    *("site-packages", "dist-packages", "encodings", "pydoc_data"),
    *("test", "tests", "idlelib", "lib2to3", "tkinter", "turtledemo"),
}


def source_files() -> Iterator[str]:
    """Yields the text of each module."""
    root = Path(sysconfig.get_path("stdlib"))
    paths: list[Path] = []
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _LEFT_OUT and name.isidentifier()]
        paths += (Path(parent, name) for name in names if name.endswith(".py") and "sysconfigdata" not in name)
    if not paths:
        raise InputError(f"This Python keeps no source files in {root}. Set data.train to text of your own.")
    # Scrambled, so that the slice held out from the end is not all one package.
    for path in sorted(paths, key=lambda path: (zlib.crc32(path.relative_to(root).as_posix().encode()), path)):
        if (text := path.read_text("utf-8", errors="replace")).strip():
            yield text
