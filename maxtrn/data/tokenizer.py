"""Text to token ids and back."""

import abc
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from maxtrn.files import fingerprint

BOS, EOS = "<|bos|>", "<|eos|>"  # The special tokens of tokenizers that maxtrn makes.


class Tokenizer(abc.ABC):
    """A document is `bos`, its text, `eos`. Text that spells a special token stays text."""

    size: int
    bos: int
    eos: int

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, without special tokens."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @property
    @abc.abstractmethod
    def token_bytes(self) -> np.ndarray:
        """`[size]`: the bytes of UTF-8 that each token stands for; 0 for a special one."""

    @property
    @abc.abstractmethod
    def definition(self) -> dict[str, Any] | None:
        """The content of its `tokenizer.json`, or None for bytes."""

    def continuing(self, text: str) -> str:
        """What to encode for `text` when it goes on from an earlier piece of its document."""
        return text

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.definition, self.bos, self.eos)

    @staticmethod
    def restore(definition: dict[str, Any] | None, bos: int, eos: int) -> "Tokenizer":
        if definition is None:
            return ByteTokenizer()
        tokenizer = SubwordTokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), bos, eos)
        # Another release of the library may write it out differently, which would orphan the token cache.
        tokenizer.definition = definition
        return tokenizer


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes."""

    size, bos, eos = 258, 256, 257

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(token) for token in ids if token < 256).decode(errors="replace")

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        return (np.arange(self.size) < 256).astype(np.int32)

    @property
    def definition(self) -> None:
        return None


class SubwordTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library."""

    def __init__(self, inner: tokenizers.Tokenizer, bos: int, eos: int) -> None:
        # Published files often carry the padding and truncation of their last use.
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        self._inner, self.bos, self.eos = inner, bos, eos
        self.size = max(inner.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode([int(token) for token in ids if token not in (self.bos, self.eos)])

    def continuing(self, text: str) -> str:
        return text.removeprefix(" ") if self._adds_a_space else text

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        """SentencePiece puts a space before whatever it is given, even another space."""
        whole, first, spaced = (ids.tolist() for ids in self.encode(["one two", "one", " two"]))
        return whole != first + spaced

    @functools.cached_property
    def definition(self) -> dict[str, Any]:
        return json.loads(self._inner.to_str())

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        # Counted from the vocabulary: decoding a token that is part of a character would miscount it.
        model = self.definition["model"]
        byte_level = '"ByteLevel"' in json.dumps([self.definition["pre_tokenizer"], self.definition["decoder"]])
        joiner, word_end = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        sizes = np.zeros(self.size, np.int32)
        for token, index in self._inner.get_vocab(with_added_tokens=False).items():
            if word_end:
                token = token.replace(word_end, " ")
            elif joiner:
                token = token.removeprefix(joiner) if token.startswith(joiner) else f" {token}"
            if byte_level:
                sizes[index] = len(token)
            else:
                is_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
                sizes[index] = 1 if is_byte else len(token.replace("\u2581", " ").encode())
        for index, added in self._inner.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        sizes[[self.bos, self.eos]] = 0
        return sizes
