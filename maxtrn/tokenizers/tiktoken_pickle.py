"""Reads a pickled `tiktoken.Encoding`: the `tokenizer.pkl` of nanochat, autoresearch and the contests built on them."""

from pathlib import Path

from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage.pickles import StandIn, Unpickled, read_pickle
from maxtrn.storage.text_files import open_bytes
from maxtrn.tokenizers.tiktoken_ranks import MAX_RANK, build_bpe, byte_level_vocabulary
from maxtrn.tokenizers.tokenizer import BOS, ENDS_DOCUMENTS, Conventions, SubwordTokenizer

_ENCODING = "tiktoken.core.Encoding"
# The file does not say which token opens a document. These are nanochat's, autoresearch's and GPT-2's.
_BOS_NAMES = (BOS, "<|reserved_0|>", "<|endoftext|>")
_MAX_BYTES = 2**26


def is_pickle(path: Path) -> bool:
    """Returns whether `path` starts as a pickle does, or is named as one."""
    with open_bytes(path) as file:
        return file.read(1) == b"\x80" or path.suffix.lower() in (".pkl", ".pickle")


def _is_vocabulary(table: object, key_type: type) -> bool:
    """Returns whether `table` maps keys of `key_type`, none of them empty, to token ids."""
    return type(table) is dict and all(
        type(name) is key_type and name and type(index) is int and 0 <= index < MAX_RANK
        for name, index in table.items()
    )


def _read_encoding(path: Path) -> tuple[dict[bytes, int], str, dict[str, int]]:
    """Returns the ranks, the pattern that splits text, and the special tokens."""
    with open_bytes(path) as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES >> 20} MiB, the limit for a tokenizer. Check data.tokenizer.")
    encoding = read_pickle(data, str(path), [_ENCODING])
    state = encoding.state if isinstance(encoding, StandIn) and encoding.name == _ENCODING else None
    if isinstance(state, str):
        raise InputError(
            f"{path} holds only the name of tiktoken's encoding {state!r:.60}. "
            "Set data.tokenizer to that encoding's rank file, or to a hub name such as gpt2."
        )
    fields = state if isinstance(state, dict) else {}
    ranks: Unpickled = fields.get("mergeable_ranks")
    pattern = fields.get("pat_str")
    special: Unpickled = fields.get("special_tokens")
    if not (_is_vocabulary(ranks, bytes) and isinstance(pattern, str) and _is_vocabulary(special, str)):
        raise InputError(f"{path} is not a pickled tiktoken Encoding. Copy it again, or use a tokenizer.json.")
    return ranks, pattern, special


def from_pickle(path: Path) -> SubwordTokenizer:
    """Returns the tokenizer in `path`. As in nanochat, a document is BOS and its text, with no EOS."""
    ranks, pattern, special = _read_encoding(path)
    vocabulary = byte_level_vocabulary(ranks, path)
    special = special or {BOS: max(ranks.values()) + 1}
    if len({*ranks.values(), *special.values()}) < len(ranks) + len(special) or vocabulary.keys() & special:
        raise InputError(f"{path} gives two tokens one id or one spelling. Copy it again, or use a tokenizer.json.")
    bos = next((name for name in _BOS_NAMES if name in special), None)
    if bos is None:
        bos = min(special, key=lambda name: special[name])
        log.warning(f"{path} has no BOS of a known name, so its first special token, {bos!r}, opens each document.")
    backend = build_bpe(vocabulary, pattern, special, f"The pattern in {path}")
    config = {"bos_token": bos, "eos_token": bos, ENDS_DOCUMENTS: False}
    return SubwordTokenizer(backend, special[bos], special[bos], Conventions(config))
