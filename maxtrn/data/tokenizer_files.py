"""Reading a tokenizer from a file, a folder or the Hugging Face Hub."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from maxtrn.data.streams import open_text
from maxtrn.data.tiktoken_ranks import from_ranks
from maxtrn.data.tokenizer import BOS, EOS, SubwordTokenizer
from maxtrn.errors import InputError

_FORMS = "Use bytes, bpe:SIZE, a tokenizer.json or its folder, a tiktoken rank file, or a hub name."
_FILE_SUFFIXES = (".json", ".tiktoken", ".model", ".txt")
_USUAL_NAMES = {
    "bos_token": (BOS, "<|begin_of_text|>", "<s>", "<bos>", "[CLS]"),
    "eos_token": (EOS, "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[SEP]"),
}


def read_tokenizer(name: str, pattern: str | None = None) -> SubwordTokenizer:
    path = _locate(name)
    text = _text(path)
    if not text.lstrip().startswith("{"):
        return with_markers(from_ranks(text, path, pattern), {})
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a tokenizer.json ({str(error)[:100]}). {_FORMS}") from None
    return with_markers(inner, _settings(path.with_name("tokenizer_config.json")))


def with_markers(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> SubwordTokenizer:
    """`inner` with its BOS and EOS. One stands in for the other; with neither, an EOS is added."""
    found = []
    for key, usual in _USUAL_NAMES.items():
        declared = settings.get(key)
        declared = declared.get("content") if isinstance(declared, dict) else declared
        special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
        names = [declared] if isinstance(declared, str) else [name for name in usual if name in special]
        found += [index for name in names if (index := inner.token_to_id(name)) is not None][:1]
    if not found:
        inner.add_special_tokens([EOS])
        found = [inner.get_vocab()[EOS]]
    return SubwordTokenizer(inner, found[0], found[-1])


def _text(path: Path) -> str:
    with open_text(path, "utf-8") as file:
        return file.read()


def _settings(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(_text(path))} if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Correct or remove it.") from None


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix not in _FILE_SUFFIXES and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return _download(name)
    if not path.is_file():
        raise InputError(f"data.tokenizer: {path} does not exist. {_FORMS}")
    if path.suffix == ".model" and b"<unk>" in path.read_bytes()[:4096]:
        raise InputError(f"{path} is a SentencePiece model. Set data.tokenizer to the tokenizer.json beside it.")
    return path


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(name, "tokenizer.json")
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(name, "tokenizer_config.json")  # It lands beside the first.
    except Exception as error:  # Its HTTP library's errors come through as they are.
        raise InputError(
            f"data.tokenizer={name} is no local path, and the Hub gave no tokenizer.json for it "
            f"({type(error).__name__}). {_FORMS} A gated model needs HF_TOKEN."
        ) from None
    return Path(path)
