"""Tokenises tables in which each row has a text, or a pair of texts, and a class."""

import functools
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Example
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import Footer, TokenFile
from maxtrn.data.formats.records import Cell, Row, no_column
from maxtrn.data.sources import Source, cache_folder
from maxtrn.data.streams import Chunk
from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.storage.files import fingerprint
from maxtrn.tokenizers.tokenizer import MAX_TOKEN_CHARS, Tokenizer, check_text

MAX_CLASSES = 2**16
_USUAL_COLUMNS = {
    "text_field": ("text", "sentence", "sentence1", "premise", "question1", "text1", "text_a"),
    "pair_field": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "label_field": ("label", "labels", "category", "class", "intent", "sentiment", "target"),
}
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?", re.ASCII)
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*", re.ASCII)


def cached_examples(source: Source, tokenizer: Tokenizer, config: DataConfig, announcement: str | None) -> TokenFile:
    """Returns the examples of `source`, with the special tokens that the model expects, cut to `data.seq_len`."""
    digest = hashlib.sha256()
    if source.path:
        digest.update(source.identify().encode())
    else:  # Rows in memory are identified by their text alone, and here the labels count too.
        for row in _labelled_rows(source, config, Footer()):
            digest.update(ascii(row).encode())
    settings = (config.pair_field, config.label_field, config.seq_len, fingerprint(tokenizer.framing.to_str()))
    key = ("labelled", digest.hexdigest(), *settings)
    tokenise = functools.partial(_tokenise, source, tokenizer, config)
    return cached(source, key, tokenise, cache_folder(config), announcement)


def _tokenise(source: Source, tokenizer: Tokenizer, config: DataConfig, footer: Footer) -> Iterator[Chunk]:
    backend = tokenizer.library()
    backend.post_processor = tokenizer.framing.post_processor
    backend.encode_special_tokens = True
    backend.enable_truncation(config.seq_len)  # Of a pair, the longer text is cut first.
    max_chars = config.seq_len * MAX_TOKEN_CHARS
    rows = _labelled_rows(source, config, footer)
    numbers: dict[str, int] = {}  # The file's own number for each class.
    while batch := list(itertools.islice(rows, 1024)):
        if config.seq_len <= backend.num_special_tokens_to_add(any(pair for _, pair, _ in batch)):
            raise InputError(f"data.seq_len={config.seq_len} leaves no room beside the special tokens. Raise it.")
        texts = [(text[:max_chars], pair[:max_chars]) if pair else text[:max_chars] for text, pair, _ in batch]
        documents = []
        for encoding, (_, _, label) in zip(backend.encode_batch(texts), batch, strict=True):
            tokens = np.array(encoding.ids, np.int64)
            marks = np.array(encoding.type_ids, np.int64).clip(0, 1)
            documents.append(Example(tokens, marks, numbers.setdefault(label, len(numbers))).to_document())
            footer.truncated += bool(encoding.overflowing)
        if len(numbers) > MAX_CLASSES:
            raise InputError(f"{source.name} has over {MAX_CLASSES:,} classes. Set data.label_field to another column.")
        yield Chunk.from_documents(documents)
    footer.labels = list(numbers)
    _log_unread_columns(source, config)


def _labelled_rows(source: Source, config: DataConfig, footer: Footer) -> Iterator[tuple[str, str, str]]:
    """Yields each row's text, its second text or "", and its label. Rows with no text are counted in `footer`."""
    for row in source.read_rows(config.text_field or _USUAL_COLUMNS["text_field"]):
        text, pair = (_text(_cell(row, config, key), row.where) for key in ("text_field", "pair_field"))
        label = _cell(row, config, "label_field")
        if text or pair:
            yield text, pair, _label(label, row.where)
        else:
            footer.blank_rows += 1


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


def _text(value: Cell, where: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise InputError(f"{where}: expected text, not {value!r:.60}. Correct the row, or name another column.")
    text = check_text("" if value is None else str(value), where)
    return text if text.strip() else ""


def _label(value: Cell, where: str) -> str:
    """Returns one name for a class, whether it was saved as 1, 1.0 or " 1", or as true or TRUE."""
    if isinstance(value, list | dict):
        raise InputError(f"{where}: the label {value!r:.60} is not one class. Give each row a name or a whole number.")
    name = unicodedata.normalize("NFC", _text(value, where)).strip()
    if not name:
        raise InputError(f"{where}: the row has no label. Give it one, or remove it.")
    if number := _WHOLE_NUMBER.fullmatch(name):
        return str(int(number[1]))
    return name.lower() if name.lower() in ("true", "false") else name


def _log_unread_columns(source: Source, config: DataConfig) -> None:
    """Says which columns were left out. A second text may have an unusual name, as QNLI's `question` has."""
    for row in itertools.islice(source.read_rows(config.text_field or _USUAL_COLUMNS["text_field"]), 1):
        choices = {f"data.{key}": getattr(config, key) or usual for key, usual in _USUAL_COLUMNS.items()}
        indexes = [row.column_index(choice, setting) for setting, choice in choices.items()]
        read = [row.names[index] for index in indexes if index is not None]
        if unread := [name for name in row.names if name not in read and str(name).strip()]:
            log.info(f"Of {source.name}, {listing(read)} were read, and not {listing(unread, 8)}")


def classes_in(files: Sequence[TokenFile]) -> tuple[str, ...]:
    """Returns the classes of `files` in order: numbers by their value, and names by their spelling."""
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
    """Returns the index in `labels` of each of `file`'s classes. If `labels` are names, a number is itself an index."""
    indexes = {_label(label, "model.labels"): index for index, label in enumerate(labels)}
    if not any(map(_WHOLE_NUMBER.fullmatch, indexes)):
        indexes |= {str(index): index for index in range(len(labels))}
    if unknown := [label for label in file.footer.labels if label not in indexes]:
        noun = "labels" if len(unknown) > 1 else "label"
        raise InputError(
            f"{file.name} has the {noun} {listing(unknown, 5)}, and the model's classes are {listing(labels, 8)}. "
            "Correct the rows or, to train, set model.labels: [] takes those of data.train."
        )
    return [indexes[label] for label in file.footer.labels]
