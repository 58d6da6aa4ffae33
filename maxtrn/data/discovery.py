"""The files that a path, folder or glob stands for."""

import glob
import os
import re
from pathlib import Path

from maxtrn.config.schema import SYNTHETIC, DataConfig
from maxtrn.data.readers import FORMATS, named_format
from maxtrn.data.streams import reading
from maxtrn.errors import InputError, listing, nearest
from maxtrn.logs import log
from maxtrn.registry import SOURCES

# Hidden files, editors' and Spark's leftovers, and the papers that come with a dataset.
_NOT_DATA = re.compile(r"\.|~\$|_SUCCESS$|__MACOSX$|__pycache__$|(README|LICEN[CS]E|dataset_infos?)(\.\w+)?$", re.I)


def find_files(name: str, setting: str, config: DataConfig) -> list[Path]:
    """The files of `name`, the value of `setting`, in an order that no file system changes."""
    if re.match(r"\w{2,}://", name):
        raise InputError(f"{setting}={name} is a URL. Download the data, and give its path.")
    path = Path(name).expanduser()
    with reading(path):
        # A name such as "notes [2024].txt" is itself before it is a pattern.
        found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not found:
            raise _missing(name, setting)
        files = [file for match in found for file in (_walk(match, config) if match.is_dir() else [match])]
    if not files:
        raise InputError(
            f"{setting}={name} holds no data files ({', '.join(FORMATS)}). To read other files as text, "
            f"give a glob such as '{path / '**' / '*.py'}', or set data.format=text."
        )
    if odd := next((file for file in files if not file.is_file()), None):
        raise InputError(f"{odd} is a pipe, a device or a broken link. Save the data as a file, and give its path.")
    return list(dict.fromkeys(files))


def _missing(name: str, setting: str) -> InputError:
    path = Path(name).expanduser()
    if re.search(r"[*?]", name):
        return InputError(
            f"{setting}={name} matches no file. Check the pattern; the working directory is {Path.cwd()}."
        )
    beside = [str(file) for file in path.parent.iterdir()] if path.parent.is_dir() else []
    close = nearest(str(path), [*beside, *SOURCES, SYNTHETIC], cutoff=0.85)
    advice = f"Did you mean {close}?" if close else f"Check the path; the working directory is {Path.cwd()}."
    return InputError(f"{setting}={name} does not exist. {advice}")


def _walk(folder: Path, config: DataConfig) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    passed_over: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        # A run kept inside the data folder is not data, and a link may lead back up.
        if {"checkpoints", "config.json"} <= {*folders, *names}:
            passed_over.append(Path(parent))
            folders.clear()
            continue
        folders[:] = sorted(
            name for name in folders if not _NOT_DATA.match(name) and os.path.realpath(Path(parent, name)) not in seen
        )
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            is_data = not _NOT_DATA.match(path.name) and (config.format != "auto" or named_format(path))
            (files if is_data else passed_over).append(path)
    if files and passed_over:
        log.info(f"Not read as data in {folder}: {listing((path.name for path in passed_over), 5)}")
    return files
