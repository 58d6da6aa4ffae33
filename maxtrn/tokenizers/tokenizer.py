"""The `Tokenizer` interface, with one implementation for raw bytes and one for the `tokenizers` library."""

import abc
import copy
import dataclasses
import functools
import json
import re
from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject, JsonValue, fingerprint

# The special tokens of the tokenizers that maxtrn makes.
BOS = "<|bos|>"
EOS = "<|eos|>"
MASK = "<|mask|>"
ENDS_DOCUMENTS = "eos_ends_documents"  # Our own key of tokenizer_config.json, so that an export keeps it.
MAX_TOKEN_CHARS = 256  # No token is longer. So a text that will be truncated can be shortened before it is tokenised.
_USUAL_NAMES = {
    "bos_token": (BOS, "<|begin_of_text|>", "<s>", "<bos>", "[CLS]"),
    "eos_token": (EOS, "<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "[SEP]"),
    "mask_token": (MASK, "[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
}


def check_text(text: str, where: str) -> str:
    """Returns `text`, or refuses it if it has a lone surrogate, which UTF-8 cannot hold and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: the text has {text[error.start]!a}, half of a character that was cut in two. Remove it."
        ) from None
    return text


def spelling(token: JsonValue) -> JsonValue:
    """Returns the text of a token in a `tokenizer_config.json`, which gives either a string or an object."""
    return token.get("content") if isinstance(token, dict) else token


def special_id(backend: tokenizers.Tokenizer, config: JsonObject, key: str) -> int | None:
    """Returns the id of the token that `config` gives for `key`, such as `pad_token`, or else of a usual one."""
    declared = spelling(config.get(key))
    if isinstance(declared, str):
        return backend.token_to_id(declared)
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    return next((backend.token_to_id(name) for name in _USUAL_NAMES[key] if name in special), None)


def byte_characters() -> dict[int, str]:
    """Returns the table, for `str.translate`, from Latin-1 text to the characters that a byte-level BPE uses.

    A printable byte stands for itself, and the others become the characters from 256 on.
    """
    printable = {ord(character) for character in pre_tokenizers.ByteLevel.alphabet()}
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(256 + index) for index, byte in enumerate(others)}


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The settings that come with a tokenizer, and go with it into checkpoints and exports.

    Attributes:
        config: The content of `tokenizer_config.json`, including the chat template.
        generation: The content of `generation_config.json`.
        published: Whether the model was pretrained elsewhere. It then expects just those special tokens around a text
            that its `tokenizer.json` adds, which may be none.
    """

    config: JsonObject = dataclasses.field(default_factory=dict)
    generation: JsonObject = dataclasses.field(default_factory=dict)
    published: bool = False


class Tokenizer(abc.ABC):
    """Turns text into token ids and back.

    For training, a document is `bos`, the ids of its text, and `eos`. Text that spells a special token stays text.

    Attributes:
        size: One more than the largest id.
        bos: The id that starts a document.
        eos: The id that ends a document. It may equal `bos`.
        conventions: The special tokens' names, the chat template and the generation settings.

    Example:
        tokenizer = ByteTokenizer()
        (ids,) = tokenizer.encode(["Hi"])  # array([72, 105])
        tokenizer.decode(ids)  # "Hi"
    """

    size: int
    bos: int
    eos: int
    conventions = Conventions()

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, without special tokens."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without special tokens."""

    @property
    @abc.abstractmethod
    def token_bytes(self) -> np.ndarray:
        """`[size]`: how many bytes of UTF-8 each token stands for, or 0 for a special token. For bits per byte."""

    @property
    @abc.abstractmethod
    def definition(self) -> JsonObject | None:
        """The content of its `tokenizer.json`, or None for the byte tokenizer."""

    @abc.abstractmethod
    def library(self) -> tokenizers.Tokenizer:
        """Returns a new tokenizer of the `tokenizers` library that gives the same ids. The caller may change it."""

    @functools.cached_property
    def framing(self) -> tokenizers.Tokenizer:
        """The tokenizer as Transformers would use it, for prompts, chats and labelled texts.

        Unlike `encode`, it turns text that spells a special token into that token, and it frames a text with the
        special tokens that the model expects.
        """
        backend = self.library()
        if not self.conventions.published and backend.encode("").ids[:1] != [self.bos]:
            bos = backend.id_to_token(self.bos)
            eos = backend.id_to_token(self.eos)
            is_encoder = special_id(backend, self.conventions.config, "mask_token") is not None
            end = [eos] if is_encoder else []
            backend.post_processor = processors.TemplateProcessing(
                single=[bos, "$A", *end],
                pair=[bos, "$A", eos, "$B:1", *(f"{token}:1" for token in end)],
                special_tokens=list({bos: self.bos, eos: self.eos}.items()),
            )
        return backend

    @property
    def ends_documents(self) -> bool:
        """Whether a document ends with `eos`. If not, it is `bos` and its text alone."""
        return self.conventions.config.get(ENDS_DOCUMENTS) is not False

    def special(self, key: str) -> int | None:
        """Returns the id of the `mask_token` or the `pad_token`, or None if there is none."""
        return special_id(self.framing, self.conventions.config, key)

    @functools.cached_property
    def classifier_pad(self) -> int:
        """The id with which Transformers pads the rows of a classifier: the `pad_token`, or else EOS."""
        pad = self.special("pad_token")
        return self.eos if pad is None else pad

    def unpadded_length(self, ids: Sequence[int] | np.ndarray) -> int:
        """Returns how many of `ids` a decoder's classifier reads in Transformers, which takes a last EOS for padding
        if the two are the same token.
        """
        length = len(ids)
        while length and ids[length - 1] == self.classifier_pad:
            length -= 1
        return max(1, length)

    def under(self, conventions: Conventions) -> "Tokenizer":
        """Returns a copy that has these conventions."""
        other = copy.copy(self)
        other.conventions = conventions
        return other

    def with_mask(self) -> "Tokenizer":
        """Returns this tokenizer if it has a mask token, or else a copy with one added after its last token."""
        if self.special("mask_token") is not None:
            return self
        backend = self.library()
        backend.add_special_tokens([MASK])
        config = {**self.conventions.config, "mask_token": MASK}
        return SubwordTokenizer(backend, self.bos, self.eos, dataclasses.replace(self.conventions, config=config))

    def with_tokens(self, texts: Sequence[str]) -> "Tokenizer":
        """Returns a copy in which each of `texts` is a token. Those that are new get the ids from `size` on.

        They are not special, so text that spells one always becomes it, and decoding keeps it.
        """
        if not texts:
            return self
        backend = self.library()
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in texts])
        return SubwordTokenizer(backend, self.bos, self.eos, self.conventions)

    def reading_special_tokens(self) -> "Tokenizer":
        """Returns a copy whose `encode` turns text that spells a special token into that token."""
        return SubwordTokenizer(self.library(), self.bos, self.eos, self.conventions, reads_special_tokens=True)

    def continuation(self, text: str) -> str:
        """Returns what to encode for `text`, a later piece of a long document, to get the ids of the whole."""
        return text

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of everything that a document's ids depend on. Stored runs rely on it, so it must never change."""
        if self.ends_documents:
            return fingerprint(self.definition, self.bos, self.eos)
        return fingerprint(self.definition, self.bos, self.eos, False)

    @staticmethod
    def restore(definition: JsonObject | None, bos: int, eos: int, conventions: Conventions) -> "Tokenizer":
        """Rebuilds a tokenizer from the attributes that a checkpoint stores."""
        if definition is None:
            return ByteTokenizer().under(conventions)
        tokenizer = SubwordTokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), bos, eos, conventions)
        # Another release of the library may write the definition differently, which would change the fingerprint.
        tokenizer.definition = definition
        return tokenizer


class ByteTokenizer(Tokenizer):
    """Makes a token of each byte of UTF-8."""

    size = 258
    bos = 256
    eos = 257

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
        characters = bytes(range(256)).decode("latin-1").translate(byte_characters())
        backend = tokenizers.Tokenizer(models.BPE({character: byte for byte, character in enumerate(characters)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([BOS, EOS])
        return backend


class SubwordTokenizer(Tokenizer):
    """Wraps any tokenizer of the `tokenizers` library."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        bos: int,
        eos: int,
        conventions: Conventions,
        reads_special_tokens: bool = False,
    ) -> None:
        # Published files often carry the padding and truncation of their last use.
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = not reads_special_tokens  # If true, text that spells one stays text.
        self._backend = backend
        self.bos = bos
        self.eos = eos
        self.conventions = conventions
        self.size = max(backend.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids if token not in (self.bos, self.eos)])

    def library(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    def continuation(self, text: str) -> str:
        return text.removeprefix(" ") if self._adds_a_space else text

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        """Whether a space is put before every text, even one that starts with a space. SentencePiece does that."""
        whole, first, spaced = (ids.tolist() for ids in self.encode(["one two", "one", " two"]))
        return whole != first + spaced

    @functools.cached_property
    def definition(self) -> JsonObject:
        return json.loads(self._backend.to_str())

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        # Counted from the vocabulary: decoding a token that is part of a character would miscount it.
        model = self.definition["model"]
        byte_level = '"ByteLevel"' in json.dumps([self.definition["pre_tokenizer"], self.definition["decoder"]])
        subword_prefix = model.get("continuing_subword_prefix")
        word_end = model.get("end_of_word_suffix")
        sizes = np.zeros(self.size, np.int32)
        for token, index in self._backend.get_vocab(with_added_tokens=False).items():
            if word_end:
                token = token.replace(word_end, " ")
            elif subword_prefix:
                token = token.removeprefix(subword_prefix) if token.startswith(subword_prefix) else f" {token}"
            if byte_level:
                sizes[index] = len(token)
            else:
                is_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", token)
                sizes[index] = 1 if is_byte else len(token.replace("\u2581", " ").encode())
        for index, added in self._backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        sizes[[self.bos, self.eos]] = 0
        return sizes
