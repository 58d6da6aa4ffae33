"""Finds the data files that a path, a folder, a glob or a URL stands for."""

import glob
import math
import os
import re
import shlex
from pathlib import Path, PurePosixPath

from maxtrn.config.fields import DataSpec
from maxtrn.config.schema import SYNTHETIC, DataConfig
from maxtrn.data.formats.table import FORMATS, Format, allowed_formats, detect_format, plain_suffix
from maxtrn.data.splits.file_names import files_by_split
from maxtrn.errors import InputError, listing, nearest
from maxtrn.logs import log
from maxtrn.registry import SOURCES
from maxtrn.storage import buckets, s3
from maxtrn.storage.files import is_lfs_pointer, reading
from maxtrn.storage.s3 import mirror

# Hidden files, editors' and Spark's leftovers, and the papers that come with a dataset.
_NOT_DATA = re.compile(r"\.|~\$|_SUCCESS$|__MACOSX$|__pycache__$|(README|LICEN[CS]E|dataset_infos?)(\.\w+)?$", re.I)


def parse_blend(spec: DataSpec, setting: str) -> DataSpec:
    """Returns Megatron's `"0.3 a 0.7 b"` as a mix, and its `"a b"` as a list. Anything else is returned as it is."""

    def exists(name: str) -> bool:
        if name.startswith("hf://"):
            return name.count("://") == 1
        if not s3.is_url(name):
            return bool(_matches(name))
        url = s3.place(name, setting) if name.count("://") == 1 else None
        return isinstance(url, s3.Url) and bool(buckets.matches(url))

    if not isinstance(spec, str):
        words = [word for word in spec if isinstance(word, str)]  # A mix has none.
    elif not re.search(r"\s", spec) or exists(spec):
        return spec
    else:
        try:
            words = shlex.split(spec)
        except ValueError:  # A name with an apostrophe.
            return spec
    if len(words) < 2:
        return spec
    if _number(words[0]) is None:
        return tuple(words) if isinstance(spec, str) and any(map(exists, words)) else spec
    if all(map(exists, words)):  # Folders may have numbers for names.
        return tuple(words)
    weights = [_number(word) or 0.0 for word in words[::2]]
    if len(words) % 2 or not all(0 < weight < math.inf for weight in weights):
        raise InputError(
            f"{setting}={' '.join(words):.300} names no file, and is not a blend. "
            "A blend gives each path a weight above 0, as in '0.3 books 0.7 web'."
        )
    return tuple(zip(words[1::2], weights, strict=True))


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _matches(name: str) -> list[Path]:
    """Returns the files and folders that a local path, a glob or a Megatron prefix names."""
    path = Path(os.path.expanduser(name))
    # Megatron keeps its own cache in a folder that has the prefix's name, so the prefix comes first.
    if not os.path.isfile(path) and os.path.isfile(f"{path}.idx"):
        return [Path(f"{path}.idx")]
    if not os.path.exists(path) and os.path.isfile(f"{path}.bin"):
        return [Path(f"{path}.bin")]
    # A name such as "notes [2024].txt" is itself before it is a pattern.
    return [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))


def find_files(name: str, setting: str, config: DataConfig) -> list[Path]:
    """Returns the files of `name`, which is the value of `setting`, in an order that no file system changes.

    Files in a bucket are downloaded, and the paths of the copies are returned.
    """
    place = s3.place(name, setting)
    path = place if isinstance(place, Path) else mirror.local(place)
    with reading(path):
        if isinstance(place, Path):
            matches = _matches(name)
        else:
            matches = buckets.data_copies(place, lambda inside: _may_be_data(inside, config))
        if not matches:
            raise _missing(name, setting)
        files = []
        for match in matches:
            files += _walk(match, setting, config) if match.is_dir() else [match]
        for file in files:
            if file.is_file() and is_lfs_pointer(file):
                raise InputError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` there.")
        files = [_main_file(file, config) for file in files]
    if not files:
        suffixes = dict.fromkeys(suffix for file_format in FORMATS.values() for suffix in file_format.suffixes)
        raise InputError(
            f"{setting}={name} holds no data files ({', '.join(suffixes)}). To read other files as text, "
            f"give a glob such as '{path / '**' / '*.py'}', or set data.format=text."
        )
    for file in files:
        if not file.is_file():
            raise InputError(
                f"{file} is a pipe, a device or a broken link. Save the data as a file, and give its path."
            )
    return list(dict.fromkeys(files))


def _main_file(path: Path, config: DataConfig) -> Path:
    """Returns the file that stands for `path`, which is another one if its format keeps data in several files."""
    name = detect_format(path) if config.format == "auto" else config.format
    main_file = FORMATS[name].main_file if name else None
    return main_file(path) if main_file else path


def _reads_any_suffix(config: DataConfig) -> bool:
    """Returns whether `data.format` has every file of a folder read. A format of ids reads only its own files."""
    return config.format != "auto" and allowed_formats(config)[0].open_ids is None


def _may_be_data(path: PurePosixPath, config: DataConfig) -> bool:
    """Returns whether `_walk` may read or look at a file, going by its name. Others are not worth a download."""
    if path.name.startswith(".") or any(_NOT_DATA.match(folder) for folder in path.parts[:-1]):
        return False
    return _reads_any_suffix(config) or any(plain_suffix(path) in known.suffixes for known in FORMATS.values())


def _missing(name: str, setting: str) -> InputError:
    """Returns the error for a name that matches nothing, with the name that was probably meant."""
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
    if config.format == "auto":
        return not _NOT_DATA.match(path.name) and detect_format(path) is not None
    if _reads_any_suffix(config):
        return not _NOT_DATA.match(path.name)
    return path.suffix.lower() in FORMATS[config.format].suffixes


def _keep_one_kind(folder: Path, files: list[Path], skipped: list[Path]) -> list[Path]:
    """Returns a folder's files of token ids if it has any, or else all `files`.

    JSON beside token files describes them, and is added to `skipped`. Any other data is refused, because it may be the
    same documents as text, or a token file that is damaged.
    """
    formats = {path: detect_format(path) for path in files}
    kind = next((name for name in formats.values() if name and FORMATS[name].read_documents is None), None)
    if kind is None:
        return files
    others = [path for path in files if formats[path] != kind and path.suffix != ".json"]
    others += [path for path in skipped if path.suffix == ".bin"]
    if others:
        raise InputError(
            f"{folder} holds token files, and also {listing((path.name for path in others), 3)}, of another kind or "
            f"not whole. Set data.format={kind} for the token files, or choose with a glob."
        )
    skipped += [path for path in files if formats[path] != kind]
    return [path for path in files if formats[path] == kind]


def _keep_one_split(folder: Path, files: list[Path], setting: str) -> list[Path]:
    """Returns the files of the split that suits `setting`, if their names tell of several."""
    splits = files_by_split(files, folder)
    if len(splits) == 1:
        return files
    wanted = ("train",) if setting == "data.train" else ("validation", "test")
    chosen = next((split for split in wanted if split in splits), None)
    if chosen is None:
        raise InputError(f"{folder} has files for {listing(splits)}, and none for training. Set {setting} to some.")
    others = [file.relative_to(folder) for split in splits if split != chosen for file in splits[split]]
    log.info(f"{setting} takes the {chosen} files of {mirror.as_urls(str(folder))}, and not {listing(others, 5)}.")
    return splits[chosen]


def _saved_dataset(folder: Path, setting: str, formats: list[Format]) -> list[Path]:
    """Returns the data files of a folder that one of `formats` saved as a whole, or no files for any other folder."""
    for file_format in formats:
        if file_format.list_folder and (files := file_format.list_folder(folder, setting)):
            return files
    return []


def _walk(folder: Path, setting: str, config: DataConfig) -> list[Path]:
    """Returns the data files in `folder` and below it, and logs what is left out."""

    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    skipped: list[Path] = []
    visited = set()  # A link may lead back up.
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        visited.add(os.path.realpath(parent))
        is_run = {"checkpoints", "config.json"} <= {*folders, *names}
        is_megatron_cache = os.path.isfile(f"{parent}.idx")
        if is_run or is_megatron_cache:
            skipped.append(Path(parent))
            folders.clear()
            continue
        if saved := _saved_dataset(Path(parent), setting, allowed_formats(config)):
            files += saved
            folders.clear()
            continue
        unvisited = (name for name in folders if os.path.realpath(Path(parent, name)) not in visited)
        folders[:] = sorted(name for name in unvisited if not _NOT_DATA.match(name))
        for name in sorted(names):
            path = Path(parent, name)
            if name.startswith("."):
                continue
            if _is_data(path, config):
                files.append(path)
            else:
                skipped.append(path)
    if pointers := [path for path in skipped if path.suffix in (".bin", ".idx") and is_lfs_pointer(path)]:
        return pointers  # The caller refuses them.
    if config.format == "auto":
        files = _keep_one_kind(folder, files, skipped)
    if files and config.version != 1:
        files = _keep_one_split(folder, files, setting)
    if files and skipped:
        log.info(f"Not read as data in {mirror.as_urls(str(folder))}: {listing((path.name for path in skipped), 5)}")
    return files
