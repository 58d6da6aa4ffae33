"""Reading a tokenizer from a file, a folder or the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from maxtrn.errors import InputError
from maxtrn.storage import hub
from maxtrn.storage.files import open_text
from maxtrn.tokenizers.tiktoken_pickle import from_pickle, is_pickle
from maxtrn.tokenizers.tiktoken_ranks import from_ranks
from maxtrn.tokenizers.tokenizer import EOS, Conventions, SubwordTokenizer, special_id

_FORMS = "Use bytes, bpe:SIZE, a tokenizer.json or tokenizer.pkl or its folder, a tiktoken rank file, or a hub name."
_FILE_SUFFIXES = (".json", ".tiktoken", ".model", ".txt", ".pkl")


def read_tokenizer(name: str, pattern: str | None = None) -> SubwordTokenizer:
    path = _locate(name)
    if is_pickle(path):
        return from_pickle(path)
    text = _text(path)
    if not text.lstrip().startswith("{"):
        return with_markers(from_ranks(text, path, pattern), {})
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a tokenizer.json ({str(error)[:100]}). {_FORMS}") from None
    return with_markers(inner, _settings(path.parent))


def with_markers(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> SubwordTokenizer:
    """`inner` with its BOS and EOS. One stands in for the other; with neither, an EOS is added."""
    found = [index for key in ("bos_token", "eos_token") if (index := special_id(inner, settings, key)) is not None]
    if not found:
        inner.add_special_tokens([EOS])
        found = [inner.get_vocab()[EOS]]
    return SubwordTokenizer(inner, found[0], found[-1], Conventions(settings))


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in `path`; with no such file, an empty one."""
    try:
        return {**json.loads(_text(path))} if path.exists() or path.is_symlink() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Correct it, or copy it again.") from None


def _text(path: Path) -> str:
    with open_text(path, "utf-8") as file:
        return file.read()


def _settings(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`, with what Transformers keeps in files beside it."""
    settings = read_object(folder / "special_tokens_map.json")
    own = read_object(folder / "tokenizer_config.json")
    settings |= {key: value for key, value in own.items() if value is not None or key not in settings}
    templates = {"default": _text(usual)} if (usual := folder / "chat_template.jinja").exists() else {}
    templates |= {path.stem: _text(path) for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if templates:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else named
    return settings


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        usual = [path / "tokenizer.json", path / "tokenizer.pkl"]
        path = next(filter(Path.exists, usual), usual[0])
    elif path.suffix not in _FILE_SUFFIXES and hub.is_name(name):
        path = hub.description(name) / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"data.tokenizer: the Hub's {name} has no tokenizer.json. {_FORMS}")
    if not path.is_file():
        raise InputError(f"data.tokenizer: {path} does not exist. {_FORMS}")
    if path.suffix == ".model" and b"<unk>" in path.read_bytes()[:4096]:
        raise InputError(f"{path} is a SentencePiece model. Set data.tokenizer to the tokenizer.json beside it.")
    return path
