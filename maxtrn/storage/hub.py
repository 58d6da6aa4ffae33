"""Downloads files from the Hugging Face Hub. Its library reads `HF_TOKEN` itself, so no token passes through here.

A name is `OWNER/NAME`, with or without `@REVISION`. It is first resolved to a commit, and all files come from that.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.logs import warn_once
from maxtrn.storage.checked_files import read_checked, write_if_possible
from maxtrn.storage.files import (
    JsonObject,
    cache_home,
    fingerprint,
    make_folder,
    to_json,
    write_text,
)
from maxtrn.storage.outages import Outage, Service, Unanswered, patience
from maxtrn.storage.s3.restarts import is_restart
from maxtrn.storage.s3.transfers import for_each

T = TypeVar("T")

# A model's config and tokenizer: everything but its weights.
SMALL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@\w[\w.+-]*(/\w[\w.+-]*)*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
_FIRST_CONTACT_SECONDS = 3.0  # How long to try a Hub that has never answered. The machine may have no network.
_FILES_AT_ONCE = 8
# A wrong HF_ENDPOINT or HF_TOKEN raises these. They go by name, as the Hub's releases differ in their HTTP library.
_WRONG_SETTING_ERRORS = {"UnsupportedProtocol", "InvalidURL", "LocalProtocolError", "FileMetadataError", "UnicodeError"}


class OfflineError(InputError):
    """Files are not downloaded yet, and `HF_HUB_OFFLINE` forbids asking for them."""


class UnreachableError(TrainingError):
    """This process has never had an answer from the Hub, as on a machine with no network."""


@dataclasses.dataclass
class _Contact:
    """What this process has seen of the Hub."""

    service: Service = dataclasses.field(default_factory=lambda: Service("The Hub"))
    has_answered: bool = False
    silent_since: float | None = None  # On the monotonic clock.


_contact = _Contact()


class Listing(NamedTuple):
    """A repository at one commit: the paths of its files, and the `configs` of a dataset's card."""

    commit: str
    files: list[str]
    configs: list[JsonObject]


class _Repository(NamedTuple):
    name: str  # Without a revision.
    kind: str  # "model" or "dataset".

    def folder(self, cache: Path) -> Path:
        """Returns the repository's place in `cache`, as the Hub's library lays that out."""
        return cache / "--".join([f"{self.kind}s", *self.name.split("/")])

    def snapshot(self, cache: Path, commit: str) -> Path:
        return self.folder(cache) / "snapshots" / commit

    def memo(self, commit: str) -> Path:
        """Returns the file in which the listing of `commit` is kept."""
        return cache_home() / f"{self.kind}s" / f"{fingerprint(self.name, commit)}.json"


def is_name(name: str) -> bool:
    """Returns whether `name` has the form of a name on the Hub, and is not also a local path."""
    return bool(_NAME.fullmatch(name)) and not Path(name).exists()


def split_name(name: str) -> tuple[str, str | None]:
    """Returns the repository and the revision of a name on the Hub. A path or a URL has no revision."""
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and is_name(name) else (name, None)


def with_revision(name: str, revision: str | None) -> str:
    """Returns a name on the Hub with `revision` in place of its own. A path or a URL is returned as it is."""
    return f"{split_name(name)[0]}@{revision}" if revision and is_name(name) else name


def commit_of(folder: Path) -> str | None:
    """Returns the commit whose files are in `folder`, if that is a folder that `description` gives."""
    return folder.name if _COMMIT.fullmatch(folder.name) else None


@functools.cache
def description(name: str) -> Path:
    """Downloads the `SMALL_FILES` of the model `name`, and returns their folder. A process keeps to one commit.

    If the Hub does not say which commit `name` stands for, one that is already downloaded is used without waiting.
    """
    repository_name, _, revision = name.partition("@")
    repository = _Repository(repository_name, "model")
    revision = revision or "main"
    downloaded = _downloaded(repository, revision)
    try:
        listing = _listing(repository, revision, may_wait=downloaded is None)
    except (MaxtrnError, Outage) as error:
        if downloaded is None:
            raise
        if not isinstance(error, OfflineError) and downloaded.name != revision:
            warn_once(f"The Hub does not give {name} now, so its downloaded commit {downloaded.name[:12]} is used.")
        return downloaded

    # Weights that are already in either cache are not downloaded again.
    caches = _caches()
    with_weights = [cache for cache in caches if any(repository.snapshot(cache, listing.commit).glob("*.safetensors"))]
    cache = (with_weights or caches)[0]
    _download(repository, listing.commit, _small_files(listing), cache)
    if revision != listing.commit:
        _write_if_possible(repository.folder(cache) / "refs" / revision, listing.commit)
    return repository.snapshot(cache, listing.commit)


def add_files(name: str, files: Sequence[str]) -> None:
    """Downloads `files` into the folder `description(name)`. Those that the Hub does not have are left out."""
    folder = description(name)
    if missing := [file for file in files if not (folder / file).exists()]:
        repository = _Repository(name.partition("@")[0], "model")
        on_hub = _listing(repository, folder.name).files
        _download(repository, folder.name, [file for file in missing if file in on_hub], cache=folder.parents[2])


def dataset_listing(name: str, revision: str | None) -> Listing:
    """Lists a dataset at a branch, a tag or a commit. A commit's listing is kept, so that a run resumes offline."""
    return _listing(_Repository(name, "dataset"), revision)


def dataset_files(name: str, commit: str, files: Sequence[str]) -> list[Path]:
    """Downloads those of a dataset's `files` that no cache of the Hub's has, and returns the paths of all."""
    repository = _Repository(name, "dataset")
    snapshots = [repository.snapshot(cache, commit) for cache in _caches()]
    found = {file: folder / file for folder in reversed(snapshots) for file in files if (folder / file).exists()}
    _download(repository, commit, [file for file in files if file not in found], _caches()[0])
    return [found.get(file, snapshots[0] / file) for file in files]


def _caches() -> list[Path]:
    """Returns the cache that takes new downloads, and after it the Hub's own if that is another.

    Whoever sets `MAXTRN_CACHE` has chosen a disk with room. A pod's home folder is on its node's small one.
    """
    from huggingface_hub import constants

    theirs = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    if os.environ.get("MAXTRN_CACHE") and not any(map(os.environ.get, _CACHE_VARIABLES)):
        return [cache_home().resolve() / "hub", theirs]
    return [theirs]


def _small_files(listing: Listing) -> list[str]:
    return [file for file in listing.files if any(fnmatch.fnmatchcase(file, pattern) for pattern in SMALL_FILES)]


def _downloaded(repository: _Repository, revision: str) -> Path | None:
    """Returns the folder that a cache has for `revision`, unless its download is known to have been cut short."""
    for cache in _caches():
        commit = revision
        with contextlib.suppress(OSError, UnicodeError):
            commit = (repository.folder(cache) / "refs" / revision).read_text().strip()
        folder = repository.snapshot(cache, commit)
        if _COMMIT.fullmatch(commit) and folder.is_dir():
            listing = _kept_listing(repository, commit)
            if listing is None or all((folder / file).exists() for file in _small_files(listing)):
                return folder
    return None


def _kept_listing(repository: _Repository, commit: str) -> Listing | None:
    stored = read_checked(repository.memo(commit))
    return Listing(**json.loads(stored)) if stored else None


def _listing(repository: _Repository, revision: str | None, *, may_wait: bool = True) -> Listing:
    """Returns the listing of `revision`. Unless it `may_wait`, an outage is raised as an `Outage`."""
    from huggingface_hub import HfApi, constants

    if revision and (kept := _kept_listing(repository, revision)):
        return kept

    def ask() -> Listing:
        # With no timeout, it would wait for ever on a connection that has gone silent.
        info = HfApi().repo_info(
            repository.name, repo_type=repository.kind, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        card = getattr(info, "card_data", None) if repository.kind == "dataset" else None
        configs = card.get("configs") if card else None
        configs = [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []
        return Listing(str(info.sha), [file.rfilename for file in getattr(info, "siblings", None) or ()], configs)

    found = _request(repository, ask) if may_wait else _request_once(repository, ask)
    write_if_possible(repository.memo(found.commit), to_json(found._asdict()).encode())
    return found


def _write_if_possible(path: Path, text: str) -> None:
    """Writes a file that only saves a later request. A cache that many share may be read-only."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)


def _download(repository: _Repository, commit: str, files: Sequence[str], cache: Path) -> None:
    """Downloads those of `files` that `cache` lacks, if it has room for them."""
    from huggingface_hub import hf_hub_download, utils

    def missing() -> list[str]:
        return [file for file in files if not (repository.snapshot(cache, commit) / file).exists()]

    def download(file: str) -> None:
        hf_hub_download(repository.name, file, repo_type=repository.kind, revision=commit, cache_dir=cache)

    def download_some() -> None:
        wanted = missing()
        try:
            _request_once(repository, lambda: for_each(download, wanted, _FILES_AT_ONCE))
        except Outage:
            if missing() == wanted:  # Otherwise the Hub has just worked, and the wait starts afresh.
                raise

    if not missing():
        return
    locks = make_folder(repository.folder(cache / ".locks"), _cache_setting())
    try:
        # Without the lock, what another process has half downloaded would count as both used and still needed.
        with utils.WeakFileLock(locks / "maxtrn.lock"):
            _check_space(repository, commit, missing(), cache)
            for _ in files:  # Each round brings at least one file.
                if missing():
                    _contact.service.patiently(repository.name, download_some)
    except OSError as error:
        raise _disk_error(repository, error) from None


def _check_space(repository: _Repository, commit: str, files: Sequence[str], cache: Path) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    sizes: dict[str, int] = {}

    def measure(file: str) -> None:
        if file not in sizes:
            url = hf_hub_url(repository.name, file, repo_type=repository.kind, revision=commit)
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            # A file that another commit shares is stored once.
            is_stored = found.etag and (repository.folder(cache) / "blobs" / found.etag).exists()
            sizes[file] = 0 if is_stored else found.size or 0

    if files:
        _request(repository, lambda: for_each(measure, files, _FILES_AT_ONCE))
    size = sum(sizes.values())
    free = shutil.disk_usage(cache).free
    if size > free:
        raise InputError(
            f"{repository.name} takes {size / 1e9:,.1f} GB, and {cache} has {free / 1e9:,.1f} GB free. "
            f"Set {_cache_setting()} to a larger disk."
        )


def _cache_setting() -> str:
    """Returns the variable that decides where downloads go."""
    by_precedence = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME")
    return next(filter(os.environ.get, by_precedence), "MAXTRN_CACHE")


def _request(repository: _Repository, call: Callable[[], T]) -> T:
    """Returns `call()`, after waiting out any outage.

    A Hub that has never answered gets only a few seconds, unless this process is a restart.
    """

    def attempt() -> T:
        while True:
            try:
                return _request_once(repository, call)
            except Unanswered as outage:
                if _contact.has_answered or is_restart():
                    raise
                _check_worth_trying(repository, outage)
            time.sleep(0.5)

    return _contact.service.patiently(repository.name, attempt)


def _check_worth_trying(repository: _Repository, outage: Unanswered) -> None:
    """Raises once a Hub that has never answered has had its time."""
    name = repository.name
    problem = f"{name} does not exist here, and could not be downloaded from the Hub ({outage})."
    owner, slash, _ = name.partition("/")
    if repository.kind == "model" and (not slash or os.path.isdir(owner)):  # It is more likely a mistyped path.
        raise InputError(f"{problem} Check the path, or the network.") from None
    now = time.monotonic()
    _contact.silent_since = _contact.silent_since or now
    if now - _contact.silent_since >= min(_FIRST_CONTACT_SECONDS, patience()):
        raise UnreachableError(
            f"{problem} Check the network and any HF_ENDPOINT, or download it elsewhere and give its folder."
        ) from None


def _request_once(repository: _Repository, call: Callable[[], T]) -> T:
    try:
        result = call()
    except Exception as error:  # Its HTTP library's errors come through as they are.
        explained = _explain(repository, error)
        _contact.has_answered |= isinstance(explained, Outage) and not isinstance(explained, Unanswered)
        raise explained from None
    _contact.has_answered = True
    return result


def _explain(repository: _Repository, error: BaseException) -> Exception:
    """Returns the error to raise for `error`. The library's own message may quote the request, and so the token."""
    from huggingface_hub import errors

    name = repository.name
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    responses = [getattr(cause, "response", None) for cause in causes]
    statuses = [getattr(response, "status_code", 0) for response in responses]
    status = next(filter(None, statuses), 0)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return InputError(
            f"{name} is gated. Ask for access on its page on the Hub, and set HF_TOKEN to a token of that account."
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{name} does not exist here, and the Hub has no such {repository.kind} or revision, or keeps it private. "
            "Check the path or the name; a private or gated one needs HF_TOKEN."
        )
    if status >= 500 or status in (408, 429):
        return Outage(f"HTTP {status}")

    problem = f"{name} does not exist here, and could not be downloaded from the Hub"
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        return OfflineError(f"{problem}, as HF_HUB_OFFLINE is set. Check the path, or unset that.")
    classes = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    reason = f"HTTP {status}" if status else type(causes[-1]).__name__
    if status or classes & _WRONG_SETTING_ERRORS:
        return InputError(f"{problem} ({reason}). Check the path, HF_TOKEN and any HF_ENDPOINT.")
    if isinstance(error, OSError) and error.strerror:
        return _disk_error(repository, error)
    return Unanswered(reason)  # A lost connection, a file that came cut short, or a failure of the Hub's Xet store.


def _disk_error(repository: _Repository, error: OSError) -> MaxtrnError:
    kind = InputError if isinstance(error, PermissionError) else TrainingError
    return kind(f"Cannot store {repository.name}: {error.strerror}. Set {_cache_setting()} to another disk.")
