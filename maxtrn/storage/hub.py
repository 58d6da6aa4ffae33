"""Files from the Hugging Face Hub. Its library reads `HF_TOKEN` itself, so the token never passes through here."""

import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtrn.errors import InputError

SMALL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model", "vocab.txt"),
    *("merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def is_name(name: str) -> bool:
    """Whether `name` is spelt as a hub name is, and is no local path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not Path(name).exists()


@functools.cache
def description(name: str) -> Path:
    """A folder with the config and the tokenizer of `name`, but no weights. A process keeps to one revision."""
    return _download(name, SMALL_FILES, None)


def add_files(name: str, files: Sequence[str]) -> None:
    """Put `files` in `description(name)` too, those that the Hub has."""
    folder = description(name)
    if missing := [file for file in files if not (folder / file).exists()]:
        _download(name, missing, folder.name)


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, utils

    class Bar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": revision is None or not sys.stderr.isatty()})

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=Bar))
    except Exception as error:  # Its HTTP library's errors come through as they are.
        raise InputError(_why(name, error)) from None


def _why(name: str, error: BaseException) -> str:
    """In our own words: theirs may quote the request, and with it the token."""
    from huggingface_hub import errors

    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    status = next(filter(None, (getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes)), 0)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hub, and set HF_TOKEN to a token of that account."
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{name} does not exist here, and the Hub has no such model or keeps it private. "
            "Check the path or the name; a private or gated model needs HF_TOKEN."
        )
    reason = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(causes[-1]).__name__
    return (
        f"{name} does not exist here, and could not be downloaded from the Hub ({reason}). "
        "Check the path, the network and the disk, or download it elsewhere and give its folder."
    )
