"""Reads a tokenizer from a file, a folder or the Hugging Face Hub."""

from pathlib import Path

import tokenizers

from maxtrn.config.limits import MAX_VOCABULARY
from maxtrn.errors import InputError
from maxtrn.storage import hub
from maxtrn.storage.files import JsonObject, read_optional_json
from maxtrn.storage.text_files import open_bytes, read_text
from maxtrn.tokenizers.tiktoken_pickle import from_pickle, is_pickle
from maxtrn.tokenizers.tiktoken_ranks import from_ranks
from maxtrn.tokenizers.tokenizer import EOS, Conventions, SubwordTokenizer, special_id, spelling

_FORMS = "Use bytes, bpe:SIZE, a tokenizer.json or tokenizer.pkl or its folder, a tiktoken rank file, or a hub name."
_FILE_SUFFIXES = (".json", ".tiktoken", ".model", ".txt", ".pkl")
MAX_TOKENIZER_CHARS = 2**27  # Published ones have up to about 60 million.
MAX_TEMPLATE_CHARS = 2**20


def read_tokenizer(name: str, pattern: str | None = None) -> SubwordTokenizer:
    """Returns the tokenizer that `name` stands for.

    Args:
        name: A `tokenizer.json` or `tokenizer.pkl` or its folder, a tiktoken rank file, or a name on the Hub.
        pattern: For a rank file, how text is split before merging: `data.tokenizer_pattern`.
    """
    path = _locate(name)
    if is_pickle(path):
        return from_pickle(path)
    text = read_text(path, MAX_TOKENIZER_CHARS, "a tokenizer")
    if not text.lstrip().startswith("{"):
        return with_bos_and_eos(from_ranks(text, path, pattern), {})
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{path} is not a tokenizer.json ({str(error)[:100]}). {_FORMS}") from None
    if (largest := max(backend.get_vocab().values(), default=0)) >= MAX_VOCABULARY:
        raise InputError(f"{path} has the token id {largest:,}, and the limit is {MAX_VOCABULARY - 1:,}. {_FORMS}")
    config = _read_config(path.parent)
    _add_listed_tokens(backend, config, path.parent)
    return with_bos_and_eos(backend, config)


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: JsonObject, folder: Path) -> None:
    """Adds the tokens that only `tokenizer_config.json` or `added_tokens.json` lists, as Transformers does."""
    listed = config.get("added_tokens_decoder") or {
        str(index): {"content": text} for text, index in read_optional_json(folder / "added_tokens.json").items()
    }
    if not isinstance(listed, dict) or not all(key.isdecimal() and spelling(listed[key]) for key in listed):
        raise InputError(f"{folder}: its list of added tokens is not one of ids and texts. Copy its files again.")
    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    special = [text for text in map(spelling, named) if isinstance(text, str)]

    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for index in sorted(listed, key=int):
        text = str(spelling(listed[index]))
        if text in present:
            continue
        given = listed[index] if isinstance(listed[index], dict) else {}
        is_special = bool(given.get("special")) or text in special
        options = {key: bool(given[key]) for key in ("lstrip", "rstrip", "normalized", "single_word") if key in given}
        backend.add_tokens([tokenizers.AddedToken(text, special=is_special, **options)])
    backend.add_special_tokens([text for text in special if backend.token_to_id(text) is None])


def with_bos_and_eos(backend: tokenizers.Tokenizer, config: JsonObject) -> SubwordTokenizer:
    """Wraps `backend`. If it has only one of BOS and EOS, that serves as both. If it has neither, an EOS is added."""
    bos = special_id(backend, config, "bos_token")
    eos = special_id(backend, config, "eos_token")
    if eos is None:
        eos = bos
    if eos is None:
        backend.add_special_tokens([EOS])
        eos = backend.get_vocab()[EOS]
    return SubwordTokenizer(backend, eos if bos is None else bos, eos, Conventions(config))


def read_template_file(path: Path) -> str:
    """Returns the text of a chat template's Jinja file."""
    return read_text(path, MAX_TEMPLATE_CHARS, "a chat template")


def _read_config(folder: Path) -> JsonObject:
    """Returns `tokenizer_config.json`, with the special tokens and templates that Transformers keeps beside it."""
    config = read_optional_json(folder / "special_tokens_map.json")
    for key, value in read_optional_json(folder / "tokenizer_config.json").items():
        if value is not None or key not in config:
            config[key] = value
    templates = {}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_template_file(folder / "chat_template.jinja")
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_template_file(path)
    if list(templates) == ["default"]:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def _locate(name: str) -> Path:
    """Returns the tokenizer's main file, after downloading it if `name` is on the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        candidates = [path / "tokenizer.json", path / "tokenizer.pkl"]
        path = next(filter(Path.exists, candidates), candidates[0])
    elif path.suffix not in _FILE_SUFFIXES and hub.is_name(name):
        path = hub.description(name) / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"data.tokenizer: the Hub's {name} has no tokenizer.json. {_FORMS}")
    if not path.is_file():
        raise InputError(f"data.tokenizer: {path} does not exist. {_FORMS}")
    if path.suffix == ".model":
        with open_bytes(path) as file:
            if b"<unk>" in file.read(4096):
                raise InputError(
                    f"{path} is a SentencePiece model. Set data.tokenizer to the tokenizer.json beside it."
                )
    return path
