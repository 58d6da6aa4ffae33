"""Turns a tiktoken rank file into a BPE of the `tokenizers` library that gives the same ids."""

import base64
import re
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import BOS, EOS, byte_characters

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# How each family splits text before merging. A rank file does not record it.
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "o200k": f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES,
}
# The pattern of each well-known file, by its count of ranks. Llama 3's has 128,000.
_PATTERN_BY_SIZE = {50_256: "gpt2", 50_280: "gpt2", 100_256: "cl100k", 128_000: "cl100k", 199_998: "o200k"}
MAX_RANK = 2**24
# One element of a regular expression (an escape, a class or a character), and any possessive count such as `{1,3}+`.
_ATOM = re.compile(r"(\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.)(\{[\d,]+\}\+)?", re.DOTALL)


def _read_ranks(text: str, path: Path) -> dict[bytes, int]:
    if text.count("\n") > MAX_RANK:
        raise InputError(f"{path} has over {MAX_RANK:,} lines, the limit for a tokenizer. Check data.tokenizer.")
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            if not 0 <= int(rank) < MAX_RANK:
                raise ValueError
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise InputError(
                f"{path}, line {number}: expected a tokenizer.json, or tiktoken's lines of base64 and a rank. "
                "Set data.tokenizer to one of those."
            ) from None
    return ranks


def byte_level_vocabulary(ranks: dict[bytes, int], path: Path) -> dict[str, int]:
    """Returns `ranks` with each token's bytes written as the characters that a byte-level BPE uses."""
    characters = byte_characters()
    vocabulary = {token.decode("latin-1").translate(characters): rank for token, rank in ranks.items()}
    if missing := set(pre_tokenizers.ByteLevel.alphabet()) - set(vocabulary):
        raise InputError(f"{path} has no rank for {len(missing)} of the 256 bytes. Copy or download it again.")
    return vocabulary


def _for_oniguruma(pattern: str) -> str:
    """Translates one of tiktoken's regular expressions for Oniguruma, the engine of the `tokenizers` library.

    To tiktoken `x{1,3}+` is possessive and `$` ends the text. Oniguruma would repeat the one, and end a line at the
    other.
    """

    def translate(match: re.Match[str]) -> str:
        atom, count = match.groups()
        if count and atom == ")":
            raise ValueError(f"a group's {count} is not supported")
        return f"(?>{atom}{count[:-1]})" if count else {"$": r"\z", "^": r"\A"}.get(atom, atom)

    return _ATOM.sub(translate, pattern)


def from_ranks(text: str, path: Path, pattern: str | None) -> tokenizers.Tokenizer:
    """Returns the tokenizer of a rank file whose content is `text`, with BOS and EOS added after its last rank."""
    ranks = byte_level_vocabulary(_read_ranks(text, path), path)
    pattern = pattern or _PATTERN_BY_SIZE.get(len(ranks))
    if not pattern:
        raise InputError(
            f"{path} has {len(ranks):,} ranks, as no known rank file has, and it does not say how text is split. "
            f"Set data.tokenizer_pattern to {', '.join(PATTERNS)} or the tokenizer's own regular expression."
        )
    if pattern not in PATTERNS and pattern.isidentifier():
        raise InputError(f"data.tokenizer_pattern cannot be {pattern!r}. Choose from: {', '.join(PATTERNS)}.")
    size = max(ranks.values()) + 1
    return build_bpe(ranks, PATTERNS.get(pattern, pattern), {BOS: size, EOS: size + 1}, "data.tokenizer_pattern")


def build_bpe(ranks: dict[str, int], pattern: str, special: dict[str, int], origin: str) -> tokenizers.Tokenizer:
    """Returns a BPE that gives the ids that tiktoken does.

    Args:
        ranks: The ordinary tokens, from `byte_level_vocabulary`.
        pattern: The regular expression that splits text before merging.
        special: The special tokens and their ids.
        origin: Where `pattern` came from, for messages.
    """
    try:
        splitter = tokenizers.Regex(_for_oniguruma(pattern))
    except Exception as error:
        raise InputError(f"{origin} is not a regular expression ({error}). Correct it.") from None
    # tiktoken joins whichever two neighbours make the lowest rank, so every split of a token is a merge.
    merges = [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ranks | special, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(splitter, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
