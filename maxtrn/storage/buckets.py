"""Copies data, tokenizers and published models from a bucket to each host's cache, because their readers need files."""

import fnmatch
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath

from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage import hub, s3
from maxtrn.storage.s3 import Url, mirror
from maxtrn.storage.s3.urls import Entry

_MEGATRON_SUFFIXES = (".idx", ".bin")


def matches(url: Url) -> dict[Url, list[Entry]]:
    """Returns the objects and folders that `url` matches, as a path or a glob would on a disk.

    Each is mapped to the objects in it: a single object is mapped to itself. As on a disk, Megatron's `PREFIX` matches
    `PREFIX.idx` or `PREFIX.bin`.
    """
    if entry := url.entry() or Url(url.bucket, f"{url.key}.idx").entry():
        return {entry.url: [entry]}
    if entries := url.walk():
        return {url: entries}
    if entry := Url(url.bucket, f"{url.key}.bin").entry():
        return {entry.url: [entry]}
    return _glob(url)


def _glob(url: Url) -> dict[Url, list[Entry]]:
    from fsspec.utils import glob_translate

    wildcard = re.search(r"[*?[]", url.key)
    if not wildcard:
        return {}
    folder_key, _, name_start = url.key[: wildcard.start()].rpartition("/")
    folder = Url(url.bucket, folder_key)
    glob = url.relative_to(folder)
    pattern = re.compile(glob_translate(glob))
    wants_hidden = "/." in f"/{glob}"  # As in a shell, a hidden name must be asked for.
    found: dict[Url, list[Entry]] = {}
    for entry in folder.walk(name_start):
        # The glob may match the object itself, or any folder above it.
        parts = entry.url.relative_to(folder).split("/")
        for depth in range(1, len(parts) + 1):
            path = "/".join(parts[:depth])
            if pattern.match(path) and (wants_hidden or "/." not in f"/{path}"):
                found.setdefault(folder / path, []).append(entry)
                break
    return found


def data_copies(url: Url, may_be_data: Callable[[PurePosixPath], bool]) -> list[Path]:
    """Downloads what `url` matches, and returns the paths of the copies.

    Args:
        url: An object, a folder or a glob.
        may_be_data: Whether to download a file of a folder, given its path inside that folder.
    """
    found = matches(url)
    files: dict[Url, Entry] = {}
    for match, entries in found.items():
        if entries[0].url == match:
            files[match] = entries[0]
        else:
            _copy_data_folder(match, entries, may_be_data)
    mirror.fetch([*files.values(), *_megatron_partners(files.keys())], url)
    return sorted(map(mirror.local, found))


def _copy_data_folder(folder: Url, entries: list[Entry], may_be_data: Callable[[PurePosixPath], bool]) -> None:
    paths = {entry: PurePosixPath(entry.url.relative_to(folder)) for entry in entries}
    # A run directory inside the data folder is not data.
    with_config = {path.parent for path in paths.values() if path.name == "config.json"}
    with_checkpoints = {
        above.parent for path in paths.values() for above in path.parents if above.name == "checkpoints"
    }
    runs = with_config & with_checkpoints
    data = {entry for entry, path in paths.items() if may_be_data(path) and runs.isdisjoint(path.parents)}
    skipped = [path for entry, path in paths.items() if entry not in data and not entry.url.name.startswith(".")]
    if data and skipped:
        log.info(f"Not read as data in {folder}: {listing(skipped, 5)}")
    mirror.fetch_folder(folder, entries, lambda entry: entry in data)


def _megatron_partners(urls: Collection[Url]) -> list[Entry]:
    """Returns the .idx of each .bin in `urls` and the reverse, and deletes the copies of partners that are gone."""
    prefixes = [(url.bucket, url.key[: -len(".bin")]) for url in urls if url.key.endswith(_MEGATRON_SUFFIXES)]
    partners = {Url(bucket, prefix + suffix) for bucket, prefix in prefixes for suffix in _MEGATRON_SUFFIXES}
    partners -= set(urls)
    folders = {url.parent for url in partners}
    existing = {entry.url: entry for folder in folders for entry in folder.walk(deep=False)}
    for url in partners - existing.keys():
        mirror.local(url).unlink(missing_ok=True)
    return [existing[url] for url in partners & existing.keys()]


def description(folder: Url, also: Sequence[str] = ()) -> Path:
    """Downloads a Hugging Face folder's config and tokenizer, and the files `also`. Returns the local folder."""
    patterns = (*hub.SMALL_FILES, "tokenizer.pkl")

    def is_wanted(entry: Entry) -> bool:
        name = entry.url.relative_to(folder)
        return name in also or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    templates = folder / "additional_chat_templates"
    entries = templates.walk(deep=False)
    if entries or mirror.local(templates).exists():
        mirror.fetch_folder(templates, entries, is_wanted, deep=False)
    return mirror.fetch_folder(folder, folder.walk(deep=False), is_wanted, deep=False)


def add_files(name: str, files: Sequence[str]) -> None:
    """Downloads `files` to the folder that has the config of the model `name`, which is in a bucket or on the Hub."""
    place = s3.place(name, "MODEL")
    if isinstance(place, Url):
        description(place, files)
    else:
        hub.add_files(name, files)


def described_copy(name: str, setting: str) -> str:
    """Returns a local path for `name`, the value of `setting`. Anything but a URL is returned as it is.

    For a URL, that file is downloaded with the config and tokenizer files beside it. Of a folder, only those are.
    """
    url = s3.place(name, setting)
    if not isinstance(url, Url):
        return name
    if url.is_file():
        return str(description(url.parent, [url.name]) / url.name)
    if not url.is_dir():
        raise InputError(f"{setting}: {url} does not exist. Check the URL.")
    return str(description(url))
