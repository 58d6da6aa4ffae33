"""Data, tokenizers and published models in a bucket. Their readers need files, so each host keeps a copy."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage import hub, s3
from maxtrn.storage.s3 import Url, mirror
from maxtrn.storage.s3.urls import Entry

_PAIR = (".idx", ".bin")


def _url(name: str, setting: str) -> Url:
    url = s3.place(name, setting)
    assert isinstance(url, Url)
    return url


def matches(name: str, setting: str) -> dict[Url, list[Entry]]:
    """The objects and folders that `name` stands for, as a path would on a disk, each with the objects in it."""
    url = _url(name, setting)
    if entry := url.entry() or Url(url.bucket, f"{url.key}.idx").entry():
        return {entry.url: [entry]}
    if inside := url.walk():
        return {url: inside}
    if entry := Url(url.bucket, f"{url.key}.bin").entry():
        return {entry.url: [entry]}
    if not (magic := re.search(r"[*?[]", url.key)):
        return {}
    from fsspec.utils import glob_translate

    folder, _, start = url.key[: magic.start()].rpartition("/")
    base = Url(url.bucket, folder)
    pattern = re.compile(glob_translate(wanted := url.relative_to(base)))
    found: dict[Url, list[Entry]] = {}
    for entry in base.walk(start):
        parts = entry.url.relative_to(base).split("/")
        for path in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
            # As in a shell, a hidden name must be asked for.
            if pattern.match(path) and ("/." in f"/{wanted}" or "/." not in f"/{path}"):
                found.setdefault(base / path, []).append(entry)
                break
    return found


def data_copies(name: str, setting: str, may_be_data: Callable[[PurePosixPath], bool]) -> list[Path]:
    """Copies of what `name` matches. Of a folder's files, only those that `may_be_data`, by their path in it."""
    found, files = matches(name, setting), {}
    for url, entries in found.items():
        if entries[0].url == url:
            files[url] = entries[0]
            continue
        paths = {entry: PurePosixPath(entry.url.relative_to(url)) for entry in entries}
        # A run inside the data folder is not data.
        runs = {path.parent for path in paths.values() if path.name == "config.json"}
        runs &= {above.parent for path in paths.values() for above in path.parents if above.name == "checkpoints"}
        data = {entry for entry, path in paths.items() if may_be_data(path) and runs.isdisjoint(path.parents)}
        if data and (unread := [paths[entry] for entry in entries if entry not in data and entry.url.name[0] != "."]):
            log.info(f"Not read as data in {url}: {listing(unread, 5)}")
        mirror.fetch_folder(url, entries, data.__contains__)
    # Megatron's .bin and .idx are read together.
    others = {Url(url.bucket, url.key[:-4] + end) for url in files if url.key.endswith(_PAIR) for end in _PAIR}
    others -= files.keys()
    beside = {entry.url: entry for folder in {url.parent for url in others} for entry in folder.walk(deep=False)}
    for url in others - beside.keys():
        mirror.local(url).unlink(missing_ok=True)
    mirror.fetch([*files.values(), *(beside[url] for url in others & beside.keys())], name)
    return sorted(map(mirror.local, found))


def description(folder: Url, also: Sequence[str] = ()) -> Path:
    """A copy of a Hugging Face folder's config and tokenizer, and of the files named in `also`."""

    def is_wanted(entry: Entry) -> bool:
        name = entry.url.relative_to(folder)
        return name in also or any(fnmatch.fnmatchcase(name, small) for small in (*hub.SMALL_FILES, "tokenizer.pkl"))

    templates = folder / "additional_chat_templates"
    if (entries := templates.walk(deep=False)) or mirror.local(templates).exists():
        mirror.fetch_folder(templates, entries, is_wanted, deep=False)
    return mirror.fetch_folder(folder, folder.walk(deep=False), is_wanted, deep=False)


def add_files(name: str, files: Sequence[str]) -> None:
    """Put `files` beside the description of the model `name`, which is in a bucket or on the Hub."""
    if s3.is_url(name):
        description(_url(name, "MODEL"), files)
    else:
        hub.add_files(name, files)


def described_copy(name: str, setting: str) -> str:
    """`name`; or for a URL, the path of a copy of that file or folder, with the small files that go with it."""
    if not s3.is_url(name):
        return name
    if (url := _url(name, setting)).is_file():
        return str(description(url.parent, [url.name]) / url.name)
    if not url.is_dir():
        raise InputError(f"{setting}: {url} does not exist. Check the URL.")
    return str(description(url))
