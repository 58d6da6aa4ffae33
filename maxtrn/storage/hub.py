"""Downloads files from the Hugging Face Hub. Its library reads `HF_TOKEN` itself, so no token passes through here."""

import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject, cache_home, fingerprint, make_folder, read_json, to_json, write_text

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


def is_name(name: str) -> bool:
    """Returns whether `name` has the form of a name on the Hub, and is not also a local path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


@functools.cache
def description(name: str) -> Path:
    """Downloads the `SMALL_FILES` of the model `name`, and returns their folder. A process keeps to one revision."""
    return _download(name, SMALL_FILES, revision=None)


def add_files(name: str, files: Sequence[str]) -> None:
    """Downloads `files` into the folder `description(name)`. Those that the Hub does not have are left out."""
    folder = description(name)
    if missing := [file for file in files if not (folder / file).exists()]:
        _download(name, missing, revision=folder.name)


class DatasetListing(NamedTuple):
    """A dataset's repository at one commit: the paths of its files, and the `configs` of its card."""

    commit: str
    files: list[str]
    configs: list[JsonObject]


def dataset_listing(name: str, revision: str | None) -> DatasetListing:
    """Lists a dataset at a branch, a tag or a commit. A commit's listing is kept, so that a run resumes offline."""
    from huggingface_hub import HfApi

    def memo(commit: str | None) -> Path:
        return cache_home() / "datasets" / f"{fingerprint(name, commit)}.json"

    if memo(revision).exists():
        return DatasetListing(**read_json(memo(revision)))
    try:
        info = HfApi().dataset_info(name, revision=revision)
    except Exception as error:
        raise InputError(_explain(name, error, "dataset or revision")) from None
    configs = info.card_data.get("configs") if info.card_data else None
    configs = [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []
    found = DatasetListing(str(info.sha), [file.rfilename for file in info.siblings or ()], configs)
    make_folder(memo(found.commit).parent, "MAXTRN_CACHE")
    write_text(memo(found.commit), to_json(found._asdict()))
    return found


def dataset_file(name: str, commit: str, file: str) -> Path:
    """Downloads one file of a dataset, unless the Hub's cache has it, and returns its path there."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, repo_type="dataset", revision=commit))
    except Exception as error:
        raise InputError(_explain(name, error, "dataset or revision")) from None


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, utils

    shows_progress = revision is not None and sys.stderr.isatty()  # Only the weights take long enough.

    class Bar(utils.tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **{**options, "disable": not shows_progress})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=Bar))
    except Exception as error:  # Its HTTP library's errors come through as they are.
        raise InputError(_explain(name, error)) from None


def _explain(name: str, error: BaseException, what: str = "model") -> str:
    """Returns a message for a failed download. The library's own may quote the request, and with it the token."""
    from huggingface_hub import errors

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    responses = [getattr(cause, "response", None) for cause in causes]
    statuses = [getattr(response, "status_code", 0) for response in responses]
    status = next(filter(None, statuses), 0)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hub, and set HF_TOKEN to a token of that account."
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{name} does not exist here, and the Hub has no such {what} or keeps it private. "
            "Check the path or the name; a private or gated one needs HF_TOKEN."
        )
    reason = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(causes[-1]).__name__
    return (
        f"{name} does not exist here, and could not be downloaded from the Hub ({reason}). "
        "Check the path, the network and the disk, or download it elsewhere and give its folder."
    )
