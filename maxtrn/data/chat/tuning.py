"""Tokenises fine-tuning data for the token cache. Each row becomes one example, or is counted as dropped."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Example
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import Footer, TokenFile
from maxtrn.data.chat.dialogues import Dialogue, DialogueReader
from maxtrn.data.chat.replies import Chat, Marked
from maxtrn.data.chat.turns import BadRow, to_plain
from maxtrn.data.formats.records import Piece, Row
from maxtrn.data.sources import Source, cache_folder
from maxtrn.data.streams import Chunk
from maxtrn.errors import InputError
from maxtrn.registry import Rows
from maxtrn.tokenizers.tokenizer import Tokenizer

_EXAMPLES_IN_A_CHUNK = 1024
# Raise this whenever a row would give other ids or marks, so that the cache's entries are made again.
_READER_VERSION = 2


def cached_dialogues(
    source: Source, tokenizer: Tokenizer, config: DataConfig, kind: Rows, announcement: str | None
) -> TokenFile:
    """Returns the chats or the pairs of `source`, cut to `data.seq_len`."""
    chat = Chat(tokenizer, config.chat_template)
    pairs = kind is Rows.PAIRS
    settings = (tokenizer.fingerprint, chat.identity, pairs, config.seq_len, config.skip_bad_rows)
    key = ("dialogues", _READER_VERSION, _identify(source, config), *settings)
    tokenise = functools.partial(_tokenise, source, chat, config, pairs)
    return cached(source, key, tokenise, cache_folder(config), announcement)


def as_text(source: Source, config: DataConfig, kind: Rows) -> Source:
    """Returns `source` with each turn as a document, for a BPE to be trained on."""

    def read_documents() -> Iterator[Piece]:
        reader = DialogueReader(config.fields, kind is Rows.PAIRS, config.prompt_template)
        for _, dialogue in _dialogues(source, reader, config, Footer()):
            for turns in (dialogue.prompt, *dialogue.endings):
                yield from (Piece(turn["content"], dialogue.where) for turn in turns)

    return dataclasses.replace(source, read_documents=read_documents, identify=lambda: _identify(source, config))


def describe_reading(files: Sequence[TokenFile], seq_len: int) -> str:
    """Says how the rows of `files` were read, and what became of those that were not taken whole."""
    read_as = "; ".join(dict.fromkeys(file.footer.read_as for file in files))
    truncated = sum(file.footer.truncated for file in files)
    dropped = _describe_dropped([(file.name, file.footer.dropped) for file in files]) or "0 dropped"
    return f"{read_as}; {truncated:,} truncated to data.seq_len={seq_len}; {dropped}"


def _describe_dropped(by_input: Sequence[tuple[str, Mapping[str, tuple[int, str]]]]) -> str:
    counts: collections.Counter[str] = collections.Counter()
    firsts: dict[str, str] = {}
    for name, dropped in by_input:
        for reason, (count, where) in dropped.items():
            counts[reason] += count
            firsts.setdefault(reason, f"{name}, {where}" if len(by_input) > 1 else where)
    return "; ".join(f"{count:,} dropped for {reason} (first at {firsts[reason]})" for reason, count in counts.items())


def _identify(source: Source, config: DataConfig) -> str:
    """Returns a digest of the rows, and of the settings that say how to read them."""
    digest = hashlib.sha256(f"{source.identify() if source.path else ''}{sorted(config.fields.items())}".encode())
    digest.update((config.prompt_template or "").encode(errors="surrogatepass"))
    if not source.path:
        for row in source.read_rows(None):
            digest.update(ascii((row.names, to_plain(list(row.values)))).encode())
    return digest.hexdigest()


def _tokenise(source: Source, chat: Chat, config: DataConfig, pairs: bool, footer: Footer) -> Iterator[Chunk]:
    reader = DialogueReader(config.fields, pairs, config.prompt_template)
    documents = []
    untemplated = 0
    for row, dialogue in _dialogues(source, reader, config, footer):
        try:
            whole, is_templated = chat.encode(dialogue, config.seq_len)
        except BadRow as error:
            if not config.skip_bad_rows:
                raise
            _drop(footer, error.kind, row, source)
            continue
        sides = _truncate(whole, config.seq_len)
        is_cut = _count_learned(sides) < _count_learned(whole)
        if not all(marks.any() for _, marks in sides):
            has_reply = _count_learned(whole) > 0
            reason = f"no reply within data.seq_len={config.seq_len}" if has_reply else "no reply to learn"
            _drop(footer, reason, row, source)
        elif pairs and np.array_equal(sides[0].ids, sides[1].ids):
            _drop(footer, "the same text chosen and rejected" + (" as far as it fits" if is_cut else ""), row, source)
        else:
            footer.truncated += is_cut
            footer.templated += is_templated
            untemplated += not is_templated
            ids, marks = map(np.concatenate, zip(*sides, strict=True))
            documents.append(Example(ids, marks, len(sides[0].ids) if pairs else 0).to_document())
        if len(documents) == _EXAMPLES_IN_A_CHUNK:
            yield Chunk.from_documents(documents)
            documents = []
    if documents:
        yield Chunk.from_documents(documents)
    elif footer.dropped and not footer.documents:
        raise InputError(
            f"{source.name} has nothing to learn from: {_describe_dropped([(source.name, footer.dropped)])}. "
            "Correct the rows, or raise data.seq_len."
        )

    if not footer.templated:
        footer.read_as = f"{reader.columns} with no template"
    else:
        exceptions = f", but {untemplated:,} with none" if untemplated else ""
        footer.read_as = f"{reader.columns} under {chat.template_name}{exceptions}"


def _dialogues(
    source: Source, reader: DialogueReader, config: DataConfig, footer: Footer
) -> Iterator[tuple[Row, Dialogue]]:
    """Yields each row that is a dialogue, and counts the others in `footer`."""
    for row in source.read_rows(reader.header):
        try:
            if not any(str(value).strip() for value in map(to_plain, row.values) if value is not None):
                footer.blank_rows += 1
            elif dialogue := reader.read(row):
                yield row, dialogue
            else:
                _drop(footer, "a label of false", row, source)
        except BadRow as error:
            if not config.skip_bad_rows:
                raise
            _drop(footer, error.kind, row, source)
    reader.check_fields(source.name)


def _drop(footer: Footer, reason: str, row: Row, source: Source) -> None:
    count, first = footer.dropped.get(reason, (0, row.where.removeprefix(source.name).lstrip(", ")))
    footer.dropped[reason] = (count + 1, first)


def _truncate(sides: list[Marked], room: int) -> list[Marked]:
    """Returns the start of each side, in `room` tokens together. The longer side is cut first."""
    shortest = min(len(side.ids) for side in sides)
    length = room if len(sides) == 1 else max(room // 2, room - shortest)
    return [Marked(side.ids[:length], side.marks[:length]) for side in sides]


def _count_learned(sides: list[Marked]) -> int:
    return sum(int(side.marks.sum()) for side in sides)
