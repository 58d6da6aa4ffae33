"""A pickled `tiktoken.Encoding`: the `tokenizer.pkl` of nanochat, autoresearch and the contests built on them."""

from pathlib import Path
from typing import Any

from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage.files import open_bytes
from maxtrn.storage.pickles import StandIn, read_pickle
from maxtrn.tokenizers.tiktoken_ranks import MAX_RANK, build, spelt_ranks
from maxtrn.tokenizers.tokenizer import BOS, ENDS_DOCUMENTS, Conventions, SubwordTokenizer

_ENCODING = "tiktoken.core.Encoding"
# The file does not say which token opens a document. These are nanochat's, autoresearch's and GPT-2's.
_OPENERS = (BOS, "<|reserved_0|>", "<|endoftext|>")
_MAX_BYTES = 2**26


def is_pickle(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(1) == b"\x80" or path.suffix.lower() in (".pkl", ".pickle")


def _is_table(table: Any, key: type) -> bool:
    return type(table) is dict and all(
        type(name) is key and name and type(index) is int and 0 <= index < MAX_RANK for name, index in table.items()
    )


def _contents(path: Path) -> tuple[dict[bytes, int], str, dict[str, int]]:
    with open_bytes(path) as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no tokenizer. Check data.tokenizer.")
    found = read_pickle(data, str(path), [_ENCODING])
    state = found.state if isinstance(found, StandIn) and found.name == _ENCODING else None
    if isinstance(state, str):
        raise InputError(
            f"{path} holds only the name of tiktoken's encoding {state!r:.60}. "
            "Set data.tokenizer to that encoding's rank file, or to a hub name such as gpt2."
        )
    fields: Any = state if isinstance(state, dict) else {}
    ranks, pattern, special = (fields.get(name) for name in ("mergeable_ranks", "pat_str", "special_tokens"))
    if not (_is_table(ranks, bytes) and isinstance(pattern, str) and _is_table(special, str)):
        raise InputError(f"{path} is not a pickled tiktoken Encoding. Copy it again, or use a tokenizer.json.")
    return ranks, pattern, special


def from_pickle(path: Path) -> SubwordTokenizer:
    """With the file's own ids and special tokens. As at home, a document is BOS and its text, with no end."""
    ranks, pattern, special = _contents(path)
    spelt = spelt_ranks(ranks, path)
    special = special or {BOS: max(ranks.values()) + 1}
    if len({*ranks.values(), *special.values()}) < len(ranks) + len(special) or spelt.keys() & special:
        raise InputError(f"{path} gives two tokens one id or one spelling. Copy it again, or use a tokenizer.json.")
    if not (opener := next((name for name in _OPENERS if name in special), None)):
        opener = min(special, key=special.__getitem__)
        log.warning(f"{path} has no BOS of a known name, so its first special token, {opener!r}, opens each document.")
    inner = build(spelt, pattern, special, f"The pattern in {path}")
    settings = {"bos_token": opener, "eos_token": opener, ENDS_DOCUMENTS: False}
    return SubwordTokenizer(inner, special[opener], special[opener], Conventions(settings))
