"""Tables of texts, or of pairs of them, with a class for each."""

import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Example
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import Footer, Run, TokenFile
from maxtrn.data.formats.records import Piece, Row, check_text, no_column
from maxtrn.data.sources import Source, cache_folder
from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage.files import fingerprint
from maxtrn.tokenizers.tokenizer import CHARS_A_TOKEN, Tokenizer

MAX_CLASSES = 2**16
_USUAL_COLUMNS = {
    "text_field": ("text", "sentence", "sentence1", "premise", "question1", "text1", "text_a"),
    "pair_field": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "label_field": ("label", "labels", "category", "class", "intent", "sentiment", "target"),
}
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*", re.ASCII)


def _cell(row: Row, config: DataConfig, key: str) -> Any:
    named = getattr(config, key)
    if (place := row.place(named or _USUAL_COLUMNS[key], f"data.{key}")) is None:
        if key == "pair_field" and not named:
            return None
        raise no_column(row.names, named or _USUAL_COLUMNS[key], row.where, f"data.{key}")
    value = row.values[place]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{where}: expected text, not {value!r:.60}. Correct the row, or name another column.")
    text = check_text(Piece("" if value is None else str(value), where))
    return text if text.strip() else ""


def _label(value: Any, where: str) -> str:
    """One name for a class, whether it was saved as 1, 1.0 or " 1", and as true or TRUE."""
    if isinstance(value, list | dict):
        raise InputError(f"{where}: the label {value!r:.60} is not one class. Give each row a name or a whole number.")
    if not (name := unicodedata.normalize("NFC", _text(value, where)).strip()):
        raise InputError(f"{where}: the row has no label. Give it one, or remove it.")
    if number := _WHOLE_NUMBER.fullmatch(name):
        return str(int(number[1]))
    return name.lower() if name.lower() in ("true", "false") else name


def _labelled(source: Source, config: DataConfig, notes: Footer) -> Iterator[tuple[str, str, str]]:
    for row in source.rows(config.text_field or _USUAL_COLUMNS["text_field"]):
        text, pair = (_text(_cell(row, config, key), row.where) for key in ("text_field", "pair_field"))
        label = _cell(row, config, "label_field")
        if text or pair:
            yield text, pair, _label(label, row.where)
        else:
            notes.blank_rows += 1


def _say_columns(source: Source, config: DataConfig) -> None:
    """A pair's other text may have a name that is not a usual one, as QNLI's `question` has."""
    for row in itertools.islice(source.rows(config.text_field or _USUAL_COLUMNS["text_field"]), 1):
        places = [row.place(getattr(config, key) or usual, f"data.{key}") for key, usual in _USUAL_COLUMNS.items()]
        read = [row.names[place] for place in places if place is not None]
        if unread := [name for name in row.names if name not in read and str(name).strip()]:
            log.info(f"Of {source.name}, {listing(read)} were read, and not {listing(unread, 8)}")


def _tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig, notes: Footer) -> Iterator[Run]:
    inner, most = tokenizer.library(), config.seq_len * CHARS_A_TOKEN
    inner.post_processor, inner.encode_special_tokens = tokenizer.framing.post_processor, True
    inner.enable_truncation(config.seq_len)  # Of a pair, the longer text first.
    rows, numbers = _labelled(source, config, notes), dict[str, int]()
    while batch := list(itertools.islice(rows, 1024)):
        if config.seq_len <= inner.num_special_tokens_to_add(any(pair for _, pair, _ in batch)):
            raise InputError(f"data.seq_len={config.seq_len} leaves no room beside the special tokens. Raise it.")
        encodings = inner.encode_batch([(text[:most], pair[:most]) if pair else text[:most] for text, pair, _ in batch])
        stored = []
        for encoding, (_, _, label) in zip(encodings, batch, strict=True):
            tokens, marks = np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.int64)
            stored.append(Example(tokens, marks.clip(0, 1), numbers.setdefault(label, len(numbers))).stored())
            notes.truncated += bool(encoding.overflowing)
        if len(numbers) > MAX_CLASSES:
            raise InputError(f"{source.name} has over {MAX_CLASSES:,} classes. Set data.label_field to another column.")
        yield Run.of(stored)
    notes.labels = list(numbers)
    _say_columns(source, config)


def cached_examples(source: Source, tokenizer: Tokenizer, config: DataConfig, announce: str | None) -> TokenFile:
    """The examples of `source`, framed as the model expects and cut to `data.seq_len`."""
    digest = hashlib.sha256(source.identify().encode() if source.path else b"")
    for row in () if source.path else _labelled(source, config, Footer()):
        digest.update(ascii(row).encode())
    how = config.pair_field, config.label_field, config.seq_len, fingerprint(tokenizer.framing.to_str())
    key = "labelled", digest.hexdigest(), *how
    return cached(
        source, key, lambda notes: _tokenise(source, tokenizer, config, notes), cache_folder(config), announce
    )


def classes_in(files: Sequence[TokenFile]) -> tuple[str, ...]:
    """The classes of `files` in order: numbers by their value, and names by their spelling."""
    found = {label for file in files for label in file.footer.labels}
    names = listing((file.name for file in files), 3)
    if len(found) < 2:
        raise InputError(f"Every row of {names} has the label {listing(found)}. Set data.label_field, or add classes.")
    if scores := sorted(filter(_FRACTION.fullmatch, found)):
        raise InputError(
            f"{names} has labels such as {scores[0]}, and maxtrn has no regression. If they are classes, "
            "list them all in model.labels."
        )
    spellings: dict[str, str] = {}
    for label in sorted(found):
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(plain, label)) != label:
            raise InputError(
                f"{names} has the labels {other!r} and {label!r}. Spell them alike, or if they are two classes, "
                "list them all in model.labels."
            )
    return tuple(sorted(found, key=int if all(map(_WHOLE_NUMBER.fullmatch, found)) else None))


def class_numbers(file: TokenFile, labels: Sequence[str]) -> list[int]:
    """The place in `labels` of each of `file`'s classes. Where `labels` are names, a number is a place itself."""
    places = {_label(label, "model.labels"): place for place, label in enumerate(labels)}
    if not any(map(_WHOLE_NUMBER.fullmatch, places)):
        places |= {str(place): place for place in range(len(labels))}
    if unknown := [label for label in file.footer.labels if label not in places]:
        raise InputError(
            f"{file.name} has the label{'s' * (len(unknown) > 1)} {listing(unknown, 5)}, and the model's classes are "
            f"{listing(labels, 8)}. Correct the rows or, to train, set model.labels: [] takes those of data.train."
        )
    return [places[label] for label in file.footer.labels]
