"""From a config to tokens: finding the inputs, the tokenizer, the cache, and the split."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from maxtrn.config.checking import bpe_size
from maxtrn.config.fields import DataSpec, PathName
from maxtrn.config.schema import SYNTHETIC, Config, DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.bpe import corpus_bpe
from maxtrn.data.cache.entries import cached_tokens
from maxtrn.data.cache.token_file import TokenFile
from maxtrn.data.cache.token_stream import FileStream, Stream, SyntheticStream
from maxtrn.data.chat.replies import Chat
from maxtrn.data.chat.tuning import as_text, cached_dialogues
from maxtrn.data.discovery import blend
from maxtrn.data.formats.in_place import PlacedFile, beyond_vocabulary, in_place
from maxtrn.data.formats.labelled import cached_examples, class_numbers, classes_in
from maxtrn.data.sources import Source, cache_folder, find_sources, memory_source
from maxtrn.data.splitting import divide, split_ends
from maxtrn.errors import InputError, counted, listing
from maxtrn.logs import log
from maxtrn.registry import Rows
from maxtrn.storage.buckets import described_copy
from maxtrn.storage.s3.mirror import naming_urls
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Tokenizer


@dataclasses.dataclass(frozen=True)
class Input:
    """One part of a mix, before it is read. `synthetic` has no sources."""

    name: str
    weight: float
    sources: Sequence[Source]


@dataclasses.dataclass(frozen=True)
class Part:
    """One part of a mix, as tokens."""

    name: str
    weight: float
    stream: Any  # A `Stream` of documents to pack, or `Examples`.
    files: Sequence[TokenFile]
    masked: bool = False

    @property
    def has_replies(self) -> bool:
        return isinstance(self.stream, Examples) and not self.stream.labels

    @property
    def size(self) -> str:
        return counted(len(self.stream), "example" if isinstance(self.stream, Examples) else "token")


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    vocab_size: int
    train: Sequence[Part]
    valid: Sequence[Part]
    labels: tuple[str, ...] = ()

    @property
    def files(self) -> list[TokenFile]:
        """Each once, though it be split."""
        return list(dict.fromkeys(file for part in (*self.train, *self.valid) for file in part.files))

    def identity(self) -> dict[str, Any]:
        """What a checkpoint keeps, to tell whether a later run has the same data."""
        return {
            split: [
                {
                    "name": part.name,
                    "share": round(part.weight / sum(other.weight for other in parts), 12),
                    "tokens": len(part.stream),
                    "files": [[file.name, file.footer.digest] for file in part.files if file.footer.tokens],
                    **({"classes": part.stream.classes} if isinstance(part.stream, Examples) else {}),
                }
                for part in parts
            ]
            for split, parts in (("train", self.train), ("valid", self.valid))
        }


@naming_urls()
def find_inputs(spec: DataSpec, setting: str, config: DataConfig) -> list[Input]:
    """A mix has a part for each weight; anything else is one part."""
    spec = blend(spec, setting)
    items: Sequence[Any] = (spec,) if isinstance(spec, str) else spec
    groups = [((name,), weight) for name, weight in items] if isinstance(items[0], tuple) else [(items, 1.0)]
    inputs = []
    for names, weight in groups:
        if SYNTHETIC in names and len(names) > 1:
            raise InputError(f"{setting} lists {SYNTHETIC} among files. Use it alone, or in a weighted mix.")
        sources = [source for name in names if name != SYNTHETIC for source in find_sources(name, setting, config)]
        inputs.append(Input(", ".join(names), weight, sources))
    return inputs


def _splits(config: DataConfig, train_rows: Any, valid_rows: Any) -> tuple[list[Input], list[Input]]:
    def inputs(spec: DataSpec | None, setting: str, rows: Any, argument: str) -> list[Input]:
        if rows is not None:
            return [Input(argument, 1.0, [memory_source(rows, argument, config)])]
        return find_inputs(spec, setting, config) if spec else []

    train = inputs(config.train, "data.train", train_rows, "Trainer(data=)")
    valid = inputs(config.valid, "data.valid", valid_rows, "Trainer(valid=)")
    # A folder often holds its own validation file, and a score on trained text would mislead.
    held = {source.path for part in valid for source in part.sources if source.path}
    for index, part in enumerate(train):
        kept = [source for source in part.sources if source.path not in held]
        if shared := listing(source.name for source in part.sources if source.path in held):
            if kept:
                train[index] = dataclasses.replace(part, sources=kept)
                log.info(f"Left out of training, as data.valid has it: {shared}")
            else:
                log.warning(f"data.valid and data.train both have {shared}, so validation scores trained text.")
    return train, valid


def _tokenizer(whole: Config, train: Sequence[Input], valid: Sequence[Input], given: Tokenizer | None) -> Tokenizer:
    tokenizer = given or _named_tokenizer(whole, train, valid)
    return tokenizer.with_mask() if whole.train.needs.rows is Rows.MASKED else tokenizer


def _named_tokenizer(whole: Config, train: Sequence[Input], valid: Sequence[Input]) -> Tokenizer:
    config = whole.data
    # Random ids need no tokenizer, and a large recipe's may be behind a licence.
    if config.tokenizer == "bytes" or (whole.model.vocab_size and not any(part.sources for part in (*train, *valid))):
        return ByteTokenizer()
    if (size := bpe_size(config.tokenizer)) is None:
        return read_tokenizer(described_copy(config.tokenizer, "data.tokenizer"), config.tokenizer_pattern)
    if not (sources := [source for part in train for source in part.sources]):
        raise InputError(
            f"data.tokenizer={config.tokenizer} has no text to train on. "
            f"With {SYNTHETIC} data, set model.vocab_size={size}."
        )
    if whole.train.needs.rows.has_replies:
        sources = [as_text(source, config, whole.train.needs.rows) for source in sources]
    elif ids := [source.name for source in sources if source.stored() is not None]:
        raise InputError(
            f"data.tokenizer={config.tokenizer} makes new ids, but {ids[0]} already holds another tokenizer's. "
            "Set data.tokenizer to the one that made them."
        )
    return corpus_bpe(sources, size, cache_folder(config))


def _tokenise(
    sources: Sequence[Source], tokenizer: Tokenizer, vocab_size: int, config: DataConfig, kind: Rows
) -> list[TokenFile]:
    files, announced = [], 0.0
    if kind.has_replies:
        template = PathName(described_copy(config.chat_template, "data.chat_template"))
        config = dataclasses.replace(config, chat_template=template)
    for number, source in enumerate(sources, 1):
        # A line for each large file, but not for each of thousands of small ones.
        if due := len(sources) <= 10 or time.monotonic() - announced > 5:
            announced = time.monotonic()
        line = f"Tokenising {source.name}" + (f" ({number} of {len(sources)})" if len(sources) > 1 else "")
        if kind.has_replies:
            files.append(cached_dialogues(source, tokenizer, config, kind, line if due else None))
        elif kind is Rows.LABELLED:
            files.append(cached_examples(source, tokenizer, config, line if due else None))
        elif (stored := source.stored()) is not None:
            files.append(in_place(stored, source, tokenizer, vocab_size))
        else:
            files.append(cached_tokens(source, tokenizer, cache_folder(config), line if due else None))
    if not kind.has_replies and (count := sum(file.footer.truncated for file in files)):
        log.warning(f"Cut {counted(count, 'example')} short, to fit data.seq_len={config.seq_len}.")
    if blank := [file for file in files if file.footer.blank_rows]:
        count = sum(file.footer.blank_rows for file in blank)
        names = listing((file.name for file in blank), 3)
        log.warning(f"Skipped {counted(count, 'document')} with no text, in {names}.")
    return files


@naming_urls()
def read_parts(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    vocab_size: int,
    config: DataConfig,
    kind: Rows = Rows.TEXT,
    labels: Sequence[str] = (),
) -> list[Part]:
    """The tokens of `inputs`, from the cache or put there now. With no `labels`, the classes are those found."""
    parts, tokenised = [], [_tokenise(part.sources, tokenizer, vocab_size, config, kind) for part in inputs]
    if kind.has_replies and not all(tokenised):
        raise InputError(f"{SYNTHETIC} data has no replies. Give a file of prompts and their replies.")
    if kind is Rows.LABELLED and inputs:
        if not all(tokenised):
            raise InputError(f"{SYNTHETIC} data has no classes. Give a table of texts and their labels.")
        labels = labels or classes_in([file for files in tokenised for file in files])
    for part, files in zip(inputs, tokenised, strict=True):
        cached = [file for file in files if not isinstance(file, PlacedFile)]  # The others check each read.
        # Only ids that were given as numbers have a largest one on record.
        if (kind is Rows.MASKED or not all(file.footer.largest_id for file in cached)) and vocab_size < tokenizer.size:
            raise InputError(
                f"The tokenizer gives token ids up to {tokenizer.size - 1}, beyond model.vocab_size={vocab_size}. "
                f"Set model.vocab_size to {tokenizer.size} or more, or choose the model's own data.tokenizer."
            )
        for file in cached:
            if file.footer.largest_id >= vocab_size:
                raise beyond_vocabulary(file.name + file.footer.largest_id_at, file.footer.largest_id, vocab_size)
            if tokenizer.definition is None and vocab_size < tokenizer.size:
                file.footer.largest_id = tokenizer.size  # As `in_place` marks ids that are no known text.
        if not kind.is_running_text:
            classes = [class_numbers(file, labels) for file in files]
            examples = Examples.of(files, classes, tuple(labels), kind is Rows.PAIRS)
            parts.append(Part(part.name, part.weight, examples, files))
            continue
        stream: Stream = FileStream(files) if files else SyntheticStream(vocab_size)
        if len(stream) < 2:
            raise InputError(f"{part.name} is empty: it holds nothing to predict. Add text to it, or leave it out.")
        parts.append(Part(part.name, part.weight, stream, files, masked=kind is Rows.MASKED))
    return parts


@naming_urls()
def prepare(
    config: Config, train_rows: Any = None, valid_rows: Any = None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """The corpus of `config`. Rows given here replace `data.train` and `data.valid`."""
    data, kind, labels = config.data, config.train.needs.rows, config.model.labels or ()
    if kind.has_replies and data.train == "stdlib" and train_rows is None:
        raise InputError(
            f"train.objective={config.train.objective} needs your own prompts and replies. Set data.train=FILE."
        )
    ends = split_ends(data.split) if data.split else None
    inputs = _splits(data, train_rows, valid_rows)
    tokenizer = _tokenizer(config, *inputs, tokenizer)
    vocab_size = config.model.vocab_size or tokenizer.size
    train = read_parts(inputs[0], tokenizer, vocab_size, data, kind, labels)
    labels = train[0].stream.labels if kind is Rows.LABELLED else ()
    valid = read_parts(inputs[1], tokenizer, vocab_size, data, kind, labels)
    if data.max_examples:
        train, valid = ([_first(part, data.max_examples) for part in parts] for parts in (train, valid))
    has_own = bool(valid)
    for index, part in enumerate(train):
        head, tail = divide(part.name, part.stream, part.files, data, ends, validates=not has_own)
        train[index] = dataclasses.replace(part, stream=head)
        valid += [] if tail is None else [dataclasses.replace(part, stream=tail)]
    if any(file.footer.templated for part in train for file in part.files):
        tokenizer = Chat(tokenizer, described_copy(data.chat_template, "data.chat_template")).tokenizer()
    return Corpus(tokenizer, vocab_size, train, valid, labels)


def _first(part: Part, count: int) -> Part:
    if not isinstance(part.stream, Examples):
        raise InputError("data.max_examples is for dialogues, pairs and labelled texts, not running text. Unset it.")
    return dataclasses.replace(part, stream=dataclasses.replace(part.stream, chosen=part.stream.chosen[:count]))


@naming_urls()
def prepare_shard(config: Config, index: int, count: int, *, tokenizer: Tokenizer | None = None) -> list[TokenFile]:
    """Tokenise every `count`-th input from the `index`-th on; other machines take the rest."""
    train, valid = _splits(config.data, None, None)
    sources = [source for part in (*train, *valid) for source in part.sources]
    tokenizer = _tokenizer(config, train, valid, tokenizer)
    vocab_size = config.model.vocab_size or tokenizer.size
    return _tokenise(sources[index::count], tokenizer, vocab_size, config.data, config.train.needs.rows)
