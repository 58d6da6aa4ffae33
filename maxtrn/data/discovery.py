"""The files that a path, folder or glob stands for."""

import glob
import math
import os
import re
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from maxtrn.config.fields import DataSpec
from maxtrn.config.schema import SYNTHETIC, DataConfig
from maxtrn.data.formats.arrow import saved_files
from maxtrn.data.formats.megatron import data_file
from maxtrn.data.formats.readers import FORMATS, ID_FORMATS, named_format
from maxtrn.errors import InputError, listing, nearest
from maxtrn.logs import log
from maxtrn.registry import SOURCES
from maxtrn.storage import buckets, s3
from maxtrn.storage.files import COMPRESSED_SUFFIXES, reading
from maxtrn.storage.s3 import mirror

# Hidden files, editors' and Spark's leftovers, and the papers that come with a dataset.
_NOT_DATA = re.compile(r"\.|~\$|_SUCCESS$|__MACOSX$|__pycache__$|(README|LICEN[CS]E|dataset_infos?)(\.\w+)?$", re.I)
_ENDINGS = {"megatron": (".bin", ".idx"), "tokens": (".bin",), "arrow": (".arrow",)}


def blend(spec: DataSpec, setting: str) -> DataSpec:
    """Megatron's `"0.3 a 0.7 b"` as a mix and its `"a b"` as a list. Anything else stays as it is."""

    def exists(name: str) -> bool:
        if not s3.is_url(name):
            return bool(_matches(name))
        return name.count("://") == 1 and bool(buckets.matches(name, setting))

    if isinstance(spec, str) and not re.search(r"\s", spec):
        return spec
    try:
        words: Any = spec if not isinstance(spec, str) else [spec] if exists(spec) else shlex.split(spec)
    except ValueError:  # A name with an apostrophe.
        return spec
    weights: list[Any] = [_weight(word) for word in words[::2]]
    if len(words) < 2 or weights[0] is None:
        return tuple(words) if isinstance(spec, str) and len(words) > 1 and any(map(exists, words)) else spec
    if all(map(exists, words)):  # Folders may have numbers for names.
        return tuple(words)
    if len(words) % 2 or not all(weight and 0 < weight < math.inf for weight in weights):
        raise InputError(
            f"{setting}={' '.join(words):.300} names no file, and is not a blend. "
            "A blend gives each path a weight above 0, as in '0.3 books 0.7 web'."
        )
    return tuple(zip(words[1::2], weights, strict=True))


def _weight(word: Any) -> float | None:
    try:
        return float(word)
    except (TypeError, ValueError):
        return None


def _matches(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    # Megatron keeps its own cache in a folder that has the prefix's name, so the prefix comes first.
    if not os.path.isfile(path) and os.path.isfile(f"{path}.idx"):
        return [Path(f"{path}.idx")]
    if not os.path.exists(path) and os.path.isfile(f"{path}.bin"):
        return [Path(f"{path}.bin")]
    # A name such as "notes [2024].txt" is itself before it is a pattern.
    return [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))


def find_files(name: str, setting: str, config: DataConfig) -> list[Path]:
    """The files of `name`, the value of `setting`, in an order that no file system changes."""
    place = s3.place(name, setting)
    path = place if isinstance(place, Path) else mirror.local(place)
    with reading(path):
        if isinstance(place, Path):
            found = _matches(name)
        else:
            found = buckets.data_copies(name, setting, lambda inside: _may_be_data(inside, config))
        if not found:
            raise _missing(name, setting)
        files = [file for match in found for file in (_walk(match, setting, config) if match.is_dir() else [match])]
        files = [data_file(file) if _is_indexed(file, config) else file for file in files]
    if not files:
        raise InputError(
            f"{setting}={name} holds no data files ({', '.join(FORMATS)}, .bin). To read other files as text, "
            f"give a glob such as '{path / '**' / '*.py'}', or set data.format=text."
        )
    if odd := next((file for file in files if not file.is_file()), None):
        raise InputError(f"{odd} is a pipe, a device or a broken link. Save the data as a file, and give its path.")
    return list(dict.fromkeys(files))


def _is_indexed(path: Path, config: DataConfig) -> bool:
    return config.format == "megatron" or (config.format == "auto" and named_format(path) == "megatron")


def _may_be_data(path: PurePosixPath, config: DataConfig) -> bool:
    """By its name alone, whether `_walk` may read a file or want to see it. Others are not worth a download."""
    if path.name.startswith(".") or any(_NOT_DATA.match(folder) for folder in path.parts[:-1]):
        return False
    ending = (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()
    return config.format not in ("auto", *_ENDINGS) or ending in (*FORMATS, ".bin", ".idx")


def _missing(name: str, setting: str) -> InputError:
    if s3.is_url(name):
        return InputError(f"{setting}={name} matches no object. Check the URL; `aws s3 ls` shows what is there.")
    path = Path(name).expanduser()
    if re.search(r"[*?]", name):
        return InputError(
            f"{setting}={name} matches no file. Check the pattern; the working directory is {Path.cwd()}."
        )
    beside = [str(file) for file in path.parent.iterdir()] if path.parent.is_dir() else []
    prefixes = sorted(file.removesuffix(".idx") for file in beside if file.endswith(".idx"))
    # Megatron's tool adds "_text_document" to the prefix that it is given.
    close = next((prefix for prefix in prefixes if prefix.startswith(f"{path}_")), None)
    close = close or nearest(str(path), [*beside, *prefixes, *SOURCES, SYNTHETIC], cutoff=0.85)
    advice = f"Did you mean {close}?" if close else f"Check the path; the working directory is {Path.cwd()}."
    return InputError(f"{setting}={name} does not exist. {advice}")


def _is_data(path: Path, config: DataConfig) -> bool:
    if config.format in _ENDINGS:
        return path.suffix.lower() in _ENDINGS[config.format]
    return not _NOT_DATA.match(path.name) and (config.format != "auto" or bool(named_format(path)))


def _of_one_kind(folder: Path, files: list[Path], passed_over: list[Path]) -> list[Path]:
    """Token files, if any, without the JSON that describes them. Other data there may be their text, or a bad one."""
    formats = {path: named_format(path) for path in files}
    if not (kind := next((name for name in formats.values() if name in ID_FORMATS), None)):
        return files
    others = [path for path in files if formats[path] != kind and path.suffix != ".json"]
    others += [path for path in passed_over if path.suffix == ".bin"]
    if others:
        raise InputError(
            f"{folder} holds token files, and also {listing((path.name for path in others), 3)}, of another kind or "
            f"not whole. Set data.format={kind} for the token files, or choose with a glob."
        )
    passed_over += [path for path in files if formats[path] != kind]
    return [path for path in files if formats[path] == kind]


def _walk(folder: Path, setting: str, config: DataConfig) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    passed_over: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        # A run or Megatron's cache inside the data folder is not data, and a link may lead back up.
        if {"checkpoints", "config.json"} <= {*folders, *names} or os.path.isfile(f"{parent}.idx"):
            passed_over.append(Path(parent))
            folders.clear()
            continue
        if config.format in ("auto", "arrow") and (saved := saved_files(Path(parent), setting)):
            files += saved
            folders.clear()
            continue
        folders[:] = sorted(
            name for name in folders if not _NOT_DATA.match(name) and os.path.realpath(Path(parent, name)) not in seen
        )
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            (files if _is_data(path, config) else passed_over).append(path)
    if config.format == "auto":
        files = _of_one_kind(folder, files, passed_over)
    if files and passed_over:
        log.info(
            f"Not read as data in {mirror.as_urls(str(folder))}: {listing((path.name for path in passed_over), 5)}"
        )
    return files
