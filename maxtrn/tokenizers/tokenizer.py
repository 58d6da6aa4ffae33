"""Text to token ids and back."""

import abc
import copy
import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from maxtrn.storage.files import fingerprint

BOS, EOS, MASK = "<|bos|>", "<|eos|>", "<|mask|>"  # The special tokens of tokenizers that maxtrn makes.
ENDS_DOCUMENTS = "eos_ends_documents"  # Our own key of tokenizer_config.json, so that an export keeps it.
CHARS_A_TOKEN = 256  # No token is longer, so the rest of a long text need not be tokenised only to be cut.
_USUAL_NAMES = {
    "bos_token": (BOS, "<|begin_of_text|>", "<s>", "<bos>", "[CLS]"),
    "eos_token": (EOS, "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[SEP]"),
    "mask_token": (MASK, "[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
}


def spelling(token: Any) -> Any:
    """The text of a token in a `tokenizer_config.json`, which may be an object."""
    return token.get("content") if isinstance(token, dict) else token


def special_id(inner: tokenizers.Tokenizer, config: dict[str, Any], key: str) -> int | None:
    """The token that `config` names for a role such as `pad_token`, else one of its usual names."""
    special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    declared = spelling(config.get(key))
    names = [declared] if isinstance(declared, str) else [name for name in _USUAL_NAMES[key] if name in special]
    return next((index for name in names if (index := inner.token_to_id(name)) is not None), None)


def byte_characters() -> dict[int, str]:
    """Byte-level BPE spells a printable byte as itself, and the rest with the characters from 256 on."""
    printable = {ord(character) for character in pre_tokenizers.ByteLevel.alphabet()}
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(256 + place) for place, byte in enumerate(others)}


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What comes with a tokenizer, and goes with it into checkpoints and exports."""

    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # tokenizer_config.json, with the chat template.
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # generation_config.json.
    published: bool = False  # The model was pretrained elsewhere, on text framed as the tokenizer itself frames it.


class Tokenizer(abc.ABC):
    """A document is `bos`, its text, `eos`. Text that spells a special token stays text."""

    size: int
    bos: int
    eos: int
    conventions = Conventions()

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

    @abc.abstractmethod
    def library(self) -> tokenizers.Tokenizer:
        """A new object of the `tokenizers` library that gives the same ids."""

    @functools.cached_property
    def framing(self) -> tokenizers.Tokenizer:
        """As Transformers would use it: it reads special tokens, and frames a text as the model expects."""
        inner = self.library()
        if not self.conventions.published and inner.encode("").ids[:1] != [self.bos]:
            bos, eos = inner.id_to_token(self.bos), inner.id_to_token(self.eos)
            end = [] if special_id(inner, self.conventions.config, "mask_token") is None else [eos]  # An encoder's.
            inner.post_processor = processors.TemplateProcessing(
                single=[bos, "$A", *end],
                pair=[bos, "$A", eos, "$B:1", *(f"{token}:1" for token in end)],
                special_tokens=list({bos: self.bos, eos: self.eos}.items()),
            )
        return inner

    @property
    def ends_documents(self) -> bool:
        """If not, a document is `bos` and its text alone."""
        return self.conventions.config.get(ENDS_DOCUMENTS) is not False

    def special(self, key: str) -> int | None:
        """The id of `mask_token` or `pad_token`, if it has one."""
        return special_id(self.framing, self.conventions.config, key)

    def under(self, conventions: Conventions) -> "Tokenizer":
        """A copy with other conventions."""
        other = copy.copy(self)
        other.conventions = conventions
        return other

    def with_mask(self) -> "Tokenizer":
        """Itself if it has a mask token, and else a copy with one after its last."""
        if self.special("mask_token") is not None:
            return self
        inner = self.library()
        inner.add_special_tokens([MASK])
        config = {**self.conventions.config, "mask_token": MASK}
        return SubwordTokenizer(inner, self.bos, self.eos, dataclasses.replace(self.conventions, config=config))

    def continuing(self, text: str) -> str:
        """What to encode for `text` when it goes on from an earlier piece of its document."""
        return text

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.definition, self.bos, self.eos, *([] if self.ends_documents else [False]))

    @staticmethod
    def restore(definition: dict[str, Any] | None, bos: int, eos: int, conventions: Conventions) -> "Tokenizer":
        if definition is None:
            return ByteTokenizer().under(conventions)
        tokenizer = SubwordTokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), bos, eos, conventions)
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

    def library(self) -> tokenizers.Tokenizer:
        spelt = bytes(range(256)).decode("latin-1").translate(byte_characters())
        inner = tokenizers.Tokenizer(models.BPE({character: byte for byte, character in enumerate(spelt)}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
        inner.add_special_tokens([BOS, EOS])
        return inner


class SubwordTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library."""

    def __init__(self, inner: tokenizers.Tokenizer, bos: int, eos: int, conventions: Conventions) -> None:
        # Published files often carry the padding and truncation of their last use.
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        self._inner, self.bos, self.eos, self.conventions = inner, bos, eos, conventions
        self.size = max(inner.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode([int(token) for token in ids if token not in (self.bos, self.eos)])

    def library(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._inner.to_str())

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
