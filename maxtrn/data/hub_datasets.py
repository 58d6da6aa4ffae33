"""Finds and downloads the files of `hf://datasets/NAME[@REVISION][/CONFIG][:SPLIT]`."""

import fnmatch
import re
import sys
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from maxtrn.config.fields import DataSpec
from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.arrow import default_split
from maxtrn.data.formats.table import allowed_formats, plain_suffix
from maxtrn.data.splits.file_names import files_by_split
from maxtrn.errors import InputError, listing
from maxtrn.storage import hub
from maxtrn.storage.files import JsonValue

_PREFIX = "hf://datasets/"
_ADDRESS = re.compile(
    r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>[^/:]+))?(?:/(?P<config>[^:@]+?))?/?"
    r"(?:@(?P<late_revision>[^/:]+))?(?::(?P<named_config>[^:\[]+)(?=:))?(?::(?P<split>.+))?"
)
_SPLIT = re.compile(r"\s*(?P<name>[\w.-]+)(?:\[(?P<start>-?\d{1,18}%?)?:(?P<stop>-?\d{1,18}%?)?\])?\s*")
_FORM = "Write hf://datasets/OWNER/NAME, and after it any @REVISION, /CONFIG and :SPLIT, as in :train[:10%]."
_NOT_DATA = re.compile(r"(^|/)(\.|__)|(^|/)(README|LICEN[CS]E|dataset_infos?|dataset_dict|state|config)\.\w+$", re.I)


class _Address(NamedTuple):
    repository: str
    revision: str | None
    config: str | None  # A config's name, or a path or a glob in the repository.
    split: str | None

    def __str__(self) -> str:
        parts = zip("@/:", self[1:], strict=True)
        return _PREFIX + self.repository + "".join(mark + part for mark, part in parts if part)


class Split(NamedTuple):
    """One term of a split such as `train+test[:100]`.

    Attributes:
        files: The local copy of each of its files, by the name that messages use.
        bounds: The start and the stop of its rows as they were written, if it has either.
    """

    name: str
    files: dict[str, Path]
    bounds: tuple[str | None, str | None] | None

    def rows(self, count: Callable[[], int]) -> range:
        """Returns the indexes of its rows. `count` counts all the rows, and is called only if the bounds need that."""
        bounds = self.bounds or (None, None)
        total = count() if any(bound and ("%" in bound or "-" in bound) for bound in bounds) else sys.maxsize

        def index(bound: str | None) -> int | None:
            if bound and bound.endswith("%"):
                return round(int(bound[:-1]) * total / 100)
            return None if bound is None else int(bound)

        return range(total)[index(bounds[0]) : index(bounds[1])]


def is_dataset(name: str) -> bool:
    return name.startswith("hf://")


def pinned(spec: DataSpec | None, earlier: JsonValue = None) -> DataSpec | None:
    """Returns `spec` with each dataset on the Hub at one commit.

    That is the commit that the same dataset has in `earlier`, a stored run's setting. Without that argument, it is the
    commit that the Hub has now.
    """
    commits = {
        address.repository: address.revision for address in map(_parse, re.findall(r"hf://[^'\"\s]+", str(earlier)))
    }

    def pin(match: re.Match[str]) -> str:
        address = _parse(match[0])
        if earlier is None:
            return str(address._replace(revision=hub.dataset_listing(address.repository, address.revision).commit))
        is_pinned = re.fullmatch(r"[0-9a-f]{40}", address.revision or "")
        return str(
            address if is_pinned else address._replace(revision=commits.get(address.repository, address.revision))
        )

    def pin_all(value: JsonValue) -> JsonValue:
        if isinstance(value, tuple):
            return tuple(map(pin_all, value))
        return re.sub(r"hf://[^'\"\s]+", pin, value) if isinstance(value, str) else value

    return pin_all(spec)


def download(name: str, setting: str, config: DataConfig) -> list[Split]:
    """Downloads the files of `name`, which is the value of `setting`, and no others."""
    address = _parse(name)
    repository = hub.dataset_listing(address.repository, address.revision)
    splits = _files_by_split(address, repository, config)
    found = []
    for term in (address.split or _usual_split(address, list(splits), setting)).split("+"):
        match = _SPLIT.fullmatch(term)
        if not match:
            raise InputError(f"{setting}={name} has a split that cannot be read. {_FORM}")
        if not splits.get(match["name"]):
            raise InputError(f"{setting}={name} has no split {match['name']!r}, only {listing(splits)}. Name one.")
        names = splits[match["name"]]
        paths = hub.dataset_files(address.repository, repository.commit, names)
        files = {f"{_PREFIX}{address.repository}/{file}": path for file, path in zip(names, paths, strict=True)}
        bounds = (match["start"], match["stop"]) if match["start"] or match["stop"] else None
        found.append(Split(str(address._replace(revision=None, split=term)), files, bounds))
    return found


def _parse(name: str) -> _Address:
    match = _ADDRESS.fullmatch(name.removeprefix(_PREFIX))
    if not name.startswith(_PREFIX) or not match:
        raise InputError(f"{name} is not the address of a dataset. {_FORM}")
    revision = match["revision"] or match["late_revision"]
    return _Address(match["repository"], revision, match["config"] or match["named_config"], match["split"])


def _usual_split(address: _Address, splits: list[str], setting: str) -> str:
    if address.config and len(splits) == 1:  # A config or a path that has one split names it well enough.
        return splits[0]
    chosen = default_split(splits, setting)
    if chosen is None:
        wanted = "train" if setting == "data.train" else "validation"
        example = address._replace(revision=None, split=splits[0])
        raise InputError(f"{setting} finds no split named {wanted}, only {listing(splits)}. Name one, as in {example}.")
    return chosen


def _files_by_split(address: _Address, repository: hub.Listing, config: DataConfig) -> dict[str, list[str]]:
    """Returns the data files of each split: as the dataset's card lists them, or else as their names tell."""
    suffixes = {suffix for file_format in allowed_formats(config) for suffix in file_format.suffixes}
    data = sorted(file for file in repository.files if not _NOT_DATA.search(file))
    known = [file for file in data if plain_suffix(PurePosixPath(file)) in suffixes]
    card = _card_config(address, repository.configs)
    if card is None:
        files = _matching(address.config, data if address.config in data else known) if address.config else known
        if not files:
            names = [str(one.get("config_name")) for one in repository.configs]
            choices = f" Its configs are {listing(names)}." if names else ""
            raise InputError(f"{address} has no data files that maxtrn reads, and a script is never run.{choices}")
        return _by_name(files)

    folder = str(card.get("data_dir") or "")
    listed = card.get("data_files") or "**"
    if isinstance(listed, dict):
        listed = [{"split": split, "path": path} for split, path in listed.items()]
    if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):
        return {str(item.get("split")): _matching(item.get("path"), known, folder) for item in listed}
    files = _matching(listed, known, folder)
    return {"train": files} if card.get("data_files") else _by_name(files)


def _card_config(address: _Address, configs: list[JsonValue]) -> JsonValue:
    """Returns the card's entry for the config that is meant, or None if the files themselves must tell."""
    by_name = {str(one.get("config_name")): one for one in configs}
    if address.config or not configs:
        return by_name.get(address.config or "")
    defaults = [one for one in configs if one.get("default") or one.get("config_name") == "default"]
    if not defaults and len(configs) > 1:
        example = address._replace(revision=None, config=next(iter(by_name)))
        raise InputError(f"{address.repository} has the configs {listing(by_name, 8)}. Name one, as in {example}.")
    return (defaults or configs)[0]


def _matching(patterns: JsonValue, files: list[str], folder: str = "") -> list[str]:
    """Returns the files that a glob or a list of globs matches. A folder stands for all that is in it."""
    globs = [str(PurePosixPath(folder, str(one))) for one in (patterns if isinstance(patterns, list) else [patterns])]
    globs = [glob.replace("**/", "*") for glob in globs]
    return [
        file for file in files if any(fnmatch.fnmatchcase(file, one) or file.startswith(f"{one}/") for one in globs)
    ]


def _by_name(files: list[str]) -> dict[str, list[str]]:
    # `push_to_hub` writes data/SPLIT-00000-of-00001.parquet, for a split of any name.
    shards = {file: re.search(r"(\w+)-\d{5}-of-\d{5}[^/]*$", file) for file in files}
    if all(shards.values()):
        splits: dict[str, list[str]] = {}
        for file, shard in shards.items():
            splits.setdefault(shard[1] if shard else "", []).append(file)
        if splits.keys() != {"data"}:
            return splits
    by_split = files_by_split([PurePosixPath(file) for file in files], PurePosixPath())
    return {split: list(map(str, paths)) for split, paths in by_split.items()}
