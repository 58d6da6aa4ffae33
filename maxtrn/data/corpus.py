"""Turns a config into a `Corpus`: it finds the inputs, chooses the tokenizer, tokenises, and holds out validation."""

import dataclasses
import time
from collections.abc import Sequence

from maxtrn.config.checking import bpe_size
from maxtrn.config.fields import DataSpec, PathName
from maxtrn.config.schema import SYNTHETIC, Config, DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.bpe import corpus_bpe
from maxtrn.data.cache.documents import cached_documents
from maxtrn.data.cache.in_place import InPlaceFile, beyond_vocabulary, open_in_place
from maxtrn.data.cache.token_file import TokenFile
from maxtrn.data.chat.replies import Chat
from maxtrn.data.chat.tuning import as_text, cached_dialogues
from maxtrn.data.discovery import parse_blend
from maxtrn.data.formats.memory import Dataset
from maxtrn.data.labelled import cached_examples, class_numbers, classes_in
from maxtrn.data.parts import Input, Part
from maxtrn.data.sources import Source, cache_folder, find_sources, memory_source
from maxtrn.data.splitting import divide, split_ends
from maxtrn.data.streams import Concatenation, Stream, SyntheticStream
from maxtrn.errors import InputError, counted, listing
from maxtrn.logs import log
from maxtrn.registry import Rows
from maxtrn.storage.buckets import described_copy
from maxtrn.storage.files import JsonObject
from maxtrn.storage.s3.mirror import naming_urls
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Tokenizer


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A run's data, tokenised and split.

    Attributes:
        vocab_size: The model's vocabulary, which may be larger than the tokenizer's.
        labels: The classes, if the rows are labelled texts.
    """

    tokenizer: Tokenizer
    vocab_size: int
    train: Sequence[Part]
    valid: Sequence[Part]
    labels: tuple[str, ...] = ()

    @property
    def files(self) -> list[TokenFile]:
        """The token files. One that is split between training and validation is listed once."""
        return list(dict.fromkeys(file for part in (*self.train, *self.valid) for file in part.files))

    def identity(self) -> JsonObject:
        """Returns what a checkpoint keeps in order to tell whether a later run has the same data."""

        def describe(part: Part, total_weight: float) -> JsonObject:
            description = {
                "name": part.name,
                "share": round(part.weight / total_weight, 12),
                "tokens": len(part.content),
                "files": [[file.name, file.footer.digest] for file in part.files if file.footer.tokens],
            }
            if isinstance(part.content, Examples):
                description["classes"] = part.content.classes
            return description

        return {
            split: [describe(part, sum(other.weight for other in parts)) for part in parts]
            for split, parts in (("train", self.train), ("valid", self.valid))
        }


@naming_urls()
def prepare(
    config: Config, train_rows: Dataset = None, valid_rows: Dataset = None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """Returns the corpus of `config`. The other arguments replace `data.train`, `data.valid` and `data.tokenizer`."""
    data = config.data
    kind = config.train.needs.rows
    if kind.has_replies and data.train == "stdlib" and train_rows is None:
        raise InputError(
            f"train.objective={config.train.objective} needs your own prompts and replies. Set data.train=FILE."
        )
    ends = split_ends(data.split) if data.split else None
    train_inputs, valid_inputs = _find_splits(data, train_rows, valid_rows)
    tokenizer = _choose_tokenizer(config, train_inputs, valid_inputs, tokenizer)
    vocab_size = config.model.vocab_size or tokenizer.size

    train = read_parts(train_inputs, tokenizer, vocab_size, data, kind, config.model.labels or ())
    labels = train[0].content.labels if isinstance(train[0].content, Examples) else ()
    valid = read_parts(valid_inputs, tokenizer, vocab_size, data, kind, labels)
    if data.max_examples:
        train = [_first_examples(part, data.max_examples) for part in train]
        valid = [_first_examples(part, data.max_examples) for part in valid]

    divided = [divide(part, data, ends, holds_out=not valid) for part in train]
    train = [trained for trained, _ in divided]
    valid += [held_out for _, held_out in divided if held_out is not None]
    if any(file.footer.templated for part in train for file in part.files):
        tokenizer = Chat(tokenizer, described_copy(data.chat_template, "data.chat_template")).tokenizer()
    return Corpus(tokenizer, vocab_size, train, valid, labels)


@naming_urls()
def prepare_shard(config: Config, index: int, count: int, *, tokenizer: Tokenizer | None = None) -> list[TokenFile]:
    """Tokenises every `count`-th input from the `index`-th on. Other machines take the rest."""
    train, valid = _find_splits(config.data, None, None)
    sources = [source for part in (*train, *valid) for source in part.sources]
    tokenizer = _choose_tokenizer(config, train, valid, tokenizer)
    vocab_size = config.model.vocab_size or tokenizer.size
    return _tokenise(sources[index::count], tokenizer, vocab_size, config.data, config.train.needs.rows)


@naming_urls()
def find_inputs(spec: DataSpec, setting: str, config: DataConfig) -> list[Input]:
    """Returns the inputs that `spec`, the value of `setting`, names: one for each weight of a mix, or else one."""
    spec = parse_blend(spec, setting)
    items = (spec,) if isinstance(spec, str) else spec
    groups = [([item[0]], item[1]) for item in items if isinstance(item, tuple)]
    inputs = []
    for names, weight in groups or [([str(item) for item in items], 1.0)]:
        if SYNTHETIC in names and len(names) > 1:
            raise InputError(f"{setting} lists {SYNTHETIC} among files. Use it alone, or in a weighted mix.")
        sources = [source for name in names if name != SYNTHETIC for source in find_sources(name, setting, config)]
        inputs.append(Input(", ".join(names), weight, sources))
    return inputs


@naming_urls()
def read_parts(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    vocab_size: int,
    config: DataConfig,
    kind: Rows = Rows.TEXT,
    labels: Sequence[str] = (),
) -> list[Part]:
    """Returns the tokens of `inputs`, and caches those that are new. Without `labels`, the classes are those found."""
    files_by_input = [_tokenise(one.sources, tokenizer, vocab_size, config, kind) for one in inputs]
    has_synthetic = not all(files_by_input)
    if kind.has_replies and has_synthetic:
        raise InputError(f"{SYNTHETIC} data has no replies. Give a file of prompts and their replies.")
    if kind is Rows.LABELLED and has_synthetic:
        raise InputError(f"{SYNTHETIC} data has no classes. Give a table of texts and their labels.")
    if kind is Rows.LABELLED and inputs and not labels:
        labels = classes_in([file for files in files_by_input for file in files])

    parts = []
    for one, files in zip(inputs, files_by_input, strict=True):
        _check_vocabulary(files, tokenizer, vocab_size, kind)
        content: Stream | Examples
        if kind.is_running_text:
            content = Concatenation(files) if files else SyntheticStream(vocab_size)
            if len(content) < 2:
                raise InputError(f"{one.name} is empty: it holds nothing to predict. Add text to it, or leave it out.")
        else:
            classes = [class_numbers(file, labels) for file in files]
            content = Examples.from_files(files, classes, tuple(labels), paired=kind is Rows.PAIRS)
        parts.append(Part(one.name, one.weight, content, files, masked=kind is Rows.MASKED))
    return parts


def _find_splits(config: DataConfig, train_rows: Dataset, valid_rows: Dataset) -> tuple[list[Input], list[Input]]:
    """Returns the inputs for training, and those for validation."""

    def find(spec: DataSpec | None, setting: str, rows: Dataset, argument: str) -> list[Input]:
        if rows is not None:
            return [Input(argument, 1.0, [memory_source(rows, argument, config)])]
        return find_inputs(spec, setting, config) if spec else []

    train = find(config.train, "data.train", train_rows, "Trainer(data=)")
    valid = find(config.valid, "data.valid", valid_rows, "Trainer(valid=)")
    # A folder often holds its own validation file, and a score on trained text would mislead.
    valid_paths = {source.path for part in valid for source in part.sources if source.path}
    for index, part in enumerate(train):
        own = [source for source in part.sources if source.path not in valid_paths]
        shared = listing(source.name for source in part.sources if source.path in valid_paths)
        if shared and own:
            train[index] = dataclasses.replace(part, sources=own)
            log.info(f"Left out of training, as data.valid has it: {shared}")
        elif shared:
            log.warning(f"data.valid and data.train both have {shared}, so validation scores trained text.")
    return train, valid


def _choose_tokenizer(
    config: Config, train: Sequence[Input], valid: Sequence[Input], given: Tokenizer | None
) -> Tokenizer:
    tokenizer = given or _named_tokenizer(config, train, valid)
    return tokenizer.with_mask() if config.train.needs.rows is Rows.MASKED else tokenizer


def _named_tokenizer(config: Config, train: Sequence[Input], valid: Sequence[Input]) -> Tokenizer:
    """Returns the tokenizer that `data.tokenizer` names. A `bpe:SIZE` is trained on `train`."""
    data = config.data
    # Random ids need no tokenizer, and a large recipe's may be behind a licence.
    is_all_synthetic = not any(part.sources for part in (*train, *valid))
    if data.tokenizer == "bytes" or (config.model.vocab_size and is_all_synthetic):
        return ByteTokenizer()
    size = bpe_size(data.tokenizer)
    if size is None:
        return read_tokenizer(described_copy(data.tokenizer, "data.tokenizer"), data.tokenizer_pattern)

    sources = [source for part in train for source in part.sources]
    if not sources:
        raise InputError(
            f"data.tokenizer={data.tokenizer} has no text to train on. "
            f"With {SYNTHETIC} data, set model.vocab_size={size}."
        )
    kind = config.train.needs.rows
    if kind.has_replies:
        sources = [as_text(source, data, kind) for source in sources]
    elif with_ids := [source.name for source in sources if source.open_ids() is not None]:
        raise InputError(
            f"data.tokenizer={data.tokenizer} makes new ids, but {with_ids[0]} already holds another tokenizer's. "
            "Set data.tokenizer to the one that made them."
        )
    return corpus_bpe(sources, size, cache_folder(data))


def _tokenise(
    sources: Sequence[Source], tokenizer: Tokenizer, vocab_size: int, config: DataConfig, kind: Rows
) -> list[TokenFile]:
    """Returns a token file for each source."""
    if kind.has_replies:
        template = PathName(described_copy(config.chat_template, "data.chat_template"))
        config = dataclasses.replace(config, chat_template=template)
    files = []
    announced_at = 0.0
    for number, source in enumerate(sources, 1):
        announcement = None
        # Each large file gets a line in the log, but not each of thousands of small ones.
        if len(sources) <= 10 or time.monotonic() - announced_at > 5:
            announced_at = time.monotonic()
            announcement = f"Tokenising {source.name}" + (f" ({number} of {len(sources)})" if len(sources) > 1 else "")
        if kind.has_replies:
            files.append(cached_dialogues(source, tokenizer, config, kind, announcement))
        elif kind is Rows.LABELLED:
            files.append(cached_examples(source, tokenizer, config, announcement))
        elif (ids := source.open_ids()) is not None:
            files.append(open_in_place(ids, source.name, tokenizer, vocab_size))
        else:
            files.append(cached_documents(source, tokenizer, cache_folder(config), announcement))

    truncated = sum(file.footer.truncated for file in files)
    if truncated and not kind.has_replies:
        log.warning(f"Cut {counted(truncated, 'example')} short, to fit data.seq_len={config.seq_len}.")
    if with_blanks := [file for file in files if file.footer.blank_rows]:
        count = sum(file.footer.blank_rows for file in with_blanks)
        names = listing((file.name for file in with_blanks), 3)
        log.warning(f"Skipped {counted(count, 'document')} with no text, in {names}.")
    return files


def _check_vocabulary(files: Sequence[TokenFile], tokenizer: Tokenizer, vocab_size: int, kind: Rows) -> None:
    """Refuses cached files that may hold an id beyond `vocab_size`. A file that is read in place checks itself."""
    cached = [file for file in files if not isinstance(file, InPlaceFile)]
    # Only ids that were given as numbers have a largest one on record.
    uses_tokenizer = kind is Rows.MASKED or not all(file.footer.largest_id for file in cached)
    if uses_tokenizer and vocab_size < tokenizer.size:
        raise InputError(
            f"The tokenizer gives token ids up to {tokenizer.size - 1}, beyond model.vocab_size={vocab_size}. "
            f"Set model.vocab_size to {tokenizer.size} or more, or choose the model's own data.tokenizer."
        )
    for file in cached:
        if file.footer.largest_id >= vocab_size:
            raise beyond_vocabulary(file.name + file.footer.largest_id_at, file.footer.largest_id, vocab_size)
        if tokenizer.definition is None and vocab_size < tokenizer.size:
            file.footer.largest_id = tokenizer.size  # This marks the text as unknown, as in `open_in_place`.


def _first_examples(part: Part, count: int) -> Part:
    if not isinstance(part.content, Examples):
        raise InputError("data.max_examples is for dialogues, pairs and labelled texts, not running text. Unset it.")
    return dataclasses.replace(part, content=dataclasses.replace(part.content, chosen=part.content.chosen[:count]))
