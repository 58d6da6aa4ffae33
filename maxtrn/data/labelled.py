"""Tokenises tables in which each row has a text, or a pair of texts, and a class."""

import functools
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Example
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import EXAMPLE_FACTS, Footer, TokenFile, Written, stable_hash
from maxtrn.data.chat.tuning import count, identify_rows, line_of
from maxtrn.data.chat.turns import to_plain
from maxtrn.data.formats.records import Cell, Row, as_written, no_column
from maxtrn.data.sources import Source, cache_folder
from maxtrn.data.streams import Chunk
from maxtrn.data.unread import texts_to_learn
from maxtrn.errors import InputError, listing
from maxtrn.storage.files import fingerprint
from maxtrn.tokenizers.tokenizer import MAX_TOKEN_CHARS, Tokenizer, check_text

MAX_CLASSES = 2**16
_USUAL_COLUMNS = {
    "text_field": ("text", "sentence", "sentence1", "premise", "question1", "text1", "text_a"),
    "pair_field": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "label_field": ("label", "labels", "category", "class", "intent", "sentiment", "target"),
}
_MISSING = ("n/a", "#n/a", "na", "#na", "<na>", "null", "nan", "-nan", "#value!", "#ref!", "#div/0!", "#name?", "\\n")
_NO_CLASS = "-1"  # In SNLI and GLUE, among classes that count from 0. Sentiment may have -1, 0 and 1.
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*", re.ASCII)


class LabelledText(NamedTuple):
    text: str
    pair: str  # The second text, or "".
    label: str
    line: str

    @property
    def facts(self) -> tuple[int, int]:
        """A hash of the first text, which pairs may share, and one of the whole row."""
        prompt = " ".join(self.text.split())
        return stable_hash(prompt.encode()), stable_hash(f"{prompt}\0{self.pair}\0{self.label}".encode())


def cached_examples(source: Source, tokenizer: Tokenizer, config: DataConfig, announcement: str | None) -> TokenFile:
    """Returns the examples of `source`, with the special tokens that the model expects.

    One of more than `data.seq_len` tokens is noted in the footer, and is cut unless `data.overlong` is `drop`.
    """
    framing = fingerprint(tokenizer.framing.to_str())
    key: tuple[object, ...]
    if config.version == 1 and source.path:  # A stored run finds the entry that it made.
        digest = hashlib.sha256(source.identify().encode()).hexdigest()
        key = ("labelled", digest, config.pair_field, config.label_field, config.seq_len, framing)
    else:
        reading = (config.text_field, config.pair_field, config.label_field, config.special_tokens, framing)
        fitting = (config.seq_len, config.overlong == "drop", config.max_examples)
        key = ("labelled", config.version, identify_rows(source, config), *reading, *fitting)
    tokenise = functools.partial(_tokenise, source, tokenizer, config)
    return cached(source, key, tokenise, cache_folder(config), announcement)


def _tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig, footer: Footer) -> Iterator[Written]:
    whole = tokenizer.library()
    cutting = tokenizer.library()
    for backend in (whole, cutting):
        backend.post_processor = tokenizer.framing.post_processor
        backend.encode_special_tokens = not config.special_tokens
    cutting.enable_truncation(config.seq_len)  # Of a pair, the longer text is cut first.
    max_chars = config.seq_len * MAX_TOKEN_CHARS
    rows = labelled_rows(source, config, footer)
    numbers: dict[str, int] = {}  # The file's own number for each class.
    while batch := list(itertools.islice(rows, 1024)):
        if config.seq_len <= whole.num_special_tokens_to_add(any(row.pair for row in batch)):
            raise InputError(f"data.seq_len={config.seq_len} leaves no room beside the special tokens. Raise it.")
        for row in batch:  # The classes are those of the whole file, even under `data.max_examples`.
            numbers.setdefault(row.label, len(numbers))
            if row.label.lower() in (*_MISSING, _NO_CLASS):
                count(footer.remarks, row.label, row.line)
        if len(numbers) > MAX_CLASSES:
            raise InputError(f"{source.name} has over {MAX_CLASSES:,} classes. Set data.label_field to another column.")
        if config.max_examples and config.version != 1:
            batch = batch[: config.max_examples - footer.rows]
        footer.rows += len(batch)

        texts = [(row.text[:max_chars], row.pair[:max_chars]) if row.pair else row.text[:max_chars] for row in batch]
        documents = []
        facts = []
        for encoding, text, row in zip(whole.encode_batch(texts), texts, batch, strict=True):
            if footer.note_length(len(encoding), config.seq_len, row.line):
                if config.overlong == "drop":
                    count(footer.dropped, f"more than {config.seq_len:,} tokens", row.line)
                    continue
                [encoding] = cutting.encode_batch([text])
                footer.truncated += 1
            marks = np.array(encoding.type_ids, np.int64).clip(0, 1)
            documents.append(Example(np.array(encoding.ids, np.int64), marks, numbers[row.label]).to_document())
            facts.append(row.facts)
        if documents:
            yield Written(Chunk.from_documents(documents), np.array(facts, EXAMPLE_FACTS))
    if footer.dropped and not footer.documents:
        raise InputError(f"No example of {source.name} fits in data.seq_len={config.seq_len}. Raise it.")
    footer.labels = list(numbers)


def labelled_rows(source: Source, config: DataConfig, footer: Footer) -> Iterator[LabelledText]:
    """Yields the rows of `source`. Those with no text are counted in `footer`."""
    for row in source.read_rows(config.text_field or _USUAL_COLUMNS["text_field"]):
        texts = (_cell(row, config, key) for key in ("text_field", "pair_field"))
        text, pair = (_text(cell, row.where, config.version) for cell in texts)
        label = _cell(row, config, "label_field")
        if not text and not pair:
            footer.blank_rows += 1
            continue
        _check_unread(row, config, f"{text}\n{pair}\n{label}", footer)
        yield LabelledText(text, pair, _label(label, row.where, config.version), line_of(row, source))


def _check_unread(row: Row, config: DataConfig, read_text: str, footer: Footer) -> None:
    """Lists the row's other columns, and refuses text in one. It may be a pair's other text, as in QNLI."""
    choices = {f"data.{key}": getattr(config, key) or usual for key, usual in _USUAL_COLUMNS.items()}
    read = [row.column_index(choice, setting) for setting, choice in choices.items()]
    for index, name in enumerate(map(str, row.names)):
        if index in read or not name.strip():
            continue
        is_ignored = config.version == 1 or name.strip().lower() in config.ignored
        texts = [] if is_ignored else texts_to_learn(name, to_plain(row.values[index]))
        if lost := [text for text in texts if text.strip() not in read_text]:
            raise InputError(
                f"{row.where}: the column {name!r} is not read, and has text, {lost[0]!r:.40}. Say what it is, as in "
                f"data.pair_field={name}, or leave it out with data.fields.ignore={name}."
            )
        if name not in footer.unread and len(footer.unread) < 64:
            footer.unread.append(name)


def _cell(row: Row, config: DataConfig, key: str) -> Cell:
    """Returns the value in the column that the setting `key` names, or else in one that has a usual name."""
    named = getattr(config, key)
    index = row.column_index(named or _USUAL_COLUMNS[key], f"data.{key}")
    if index is None:
        if key == "pair_field" and not named:
            return None
        raise no_column(row.names, named or _USUAL_COLUMNS[key], row.where, f"data.{key}")
    value = row.values[index]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _text(value: Cell, where: str, version: int | None) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{where}: expected text, not {value!r:.60}. Correct the row, or name another column.")
    text = check_text(str(value) if version == 1 and value is not None else as_written(value), where)
    return text if text.strip() else ""


def _label(value: Cell, where: str, version: int | None) -> str:
    """Returns one name for a class, whether it was saved as 1, 1.0 or " 1", or as true or TRUE.

    Leading zeros count, since codes such as 007 and 07 may be different classes.
    """
    if isinstance(value, list | dict):
        raise InputError(f"{where}: the label {value!r:.60} is not one class. Give each row a name or a whole number.")
    name = unicodedata.normalize("NFC", _text(value, where, version)).strip()
    if not name:
        raise InputError(f"{where}: the row has no label. Give it one, or remove it.")
    number = _WHOLE_NUMBER.fullmatch(name)
    if number and (version == 1 or not re.match(r"[-+]?0\d", name)):
        return str(int(number[1]))
    return name.lower() if name.lower() in ("true", "false") else name


def classes_in(files: Sequence[TokenFile], version: int | None) -> tuple[str, ...]:
    """Returns the classes of `files` in order: numbers by their value, and names by their spelling."""
    found = {label for file in files for label in file.footer.labels}
    names = listing((file.name for file in files), 3)
    for file in files if version != 1 else ():
        for label, (_, line) in file.footer.remarks.items():
            if label == _NO_CLASS and ("-2" in found or not {"0", "1", "2"} <= found):
                continue
            raise InputError(
                f"{file.name}, {line}: the label {label!r} stands for a missing value. Label or remove such rows, "
                "or if it is a class, list all the classes in model.labels."
            )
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
    return tuple(sorted(sorted(found), key=int if all(map(_WHOLE_NUMBER.fullmatch, found)) else None))


def class_numbers(file: TokenFile, labels: Sequence[str], version: int | None) -> list[int]:
    """Returns the index in `labels` of each of `file`'s classes. If `labels` are names, a number is itself an index."""
    indexes = {_label(label, "model.labels", version): index for index, label in enumerate(labels)}
    if not any(map(_WHOLE_NUMBER.fullmatch, indexes)):
        indexes |= {str(index): index for index in range(len(labels))}
    if unknown := [label for label in file.footer.labels if label not in indexes]:
        noun = "labels" if len(unknown) > 1 else "label"
        raise InputError(
            f"{file.name} has the {noun} {listing(unknown, 5)}, and the model's classes are {listing(labels, 8)}. "
            "Correct the rows or, to train, set model.labels: [] takes those of data.train."
        )
    return [indexes[label] for label in file.footer.labels]
