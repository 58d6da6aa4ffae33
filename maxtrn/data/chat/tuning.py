"""Fine-tuning data in the token cache: one example for each row, cut to fit, with a count of those that did not."""

import collections
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Example
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import Footer, Run, TokenFile
from maxtrn.data.chat.dialogues import Dialogue, Reader
from maxtrn.data.chat.replies import Chat, Marked
from maxtrn.data.chat.turns import BadRow, plain
from maxtrn.data.formats.records import Piece, Row
from maxtrn.data.sources import Source, cache_folder
from maxtrn.errors import InputError
from maxtrn.registry import Rows
from maxtrn.tokenizers.tokenizer import Tokenizer

_RUN_EXAMPLES = 1024
_READING = 2  # Raised whenever a row would give other ids or marks, so that the cache's entries are made again.


def _drop(notes: Footer, why: str, row: Row, source: Source) -> None:
    count, first = notes.dropped.get(why, (0, row.where.removeprefix(source.name).lstrip(", ")))
    notes.dropped[why] = [count + 1, first]


def _dialogues(source: Source, reader: Reader, config: DataConfig, notes: Footer) -> Iterator[tuple[Row, Dialogue]]:
    for row in source.rows(reader.header):
        try:
            if not any(str(value).strip() for value in map(plain, row.values) if value is not None):
                notes.blank_rows += 1
            elif dialogue := reader.read(row):
                yield row, dialogue
            else:
                _drop(notes, "a label of false", row, source)
        except BadRow as error:
            if not config.skip_bad_rows:
                raise
            _drop(notes, error.kind, row, source)
    reader.check_fields(source.name)


def _fitted(sides: list[Marked], room: int) -> list[Marked]:
    """The start of each, in `room` tokens together. The longer gives way first."""
    shortest = min(len(ids) for ids, _ in sides)
    most = room if len(sides) == 1 else max(room // 2, room - shortest)
    return [(ids[:most], marks[:most]) for ids, marks in sides]


def _tokenise(source: Source, chat: Chat, config: DataConfig, pairs: bool, notes: Footer) -> Iterator[Run]:
    reader, stored, untemplated = Reader(config.fields, pairs, config.prompt_template), [], 0
    for row, dialogue in _dialogues(source, reader, config, notes):
        try:
            whole, is_templated = chat.encode(dialogue, config.seq_len)
        except BadRow as error:
            if not config.skip_bad_rows:
                raise
            _drop(notes, error.kind, row, source)
            continue
        sides = _fitted(whole, config.seq_len)
        learned, in_all = (sum(int(marks.sum()) for _, marks in group) for group in (sides, whole))
        if not all(marks.any() for _, marks in sides):
            _drop(
                notes, f"no reply within data.seq_len={config.seq_len}" if in_all else "no reply to learn", row, source
            )
        elif pairs and np.array_equal(sides[0][0], sides[1][0]):
            _drop(notes, "the same text chosen and rejected" + " as far as it fits" * (learned < in_all), row, source)
        else:
            notes.truncated += learned < in_all
            notes.templated += is_templated
            untemplated += not is_templated
            ids, marks = map(np.concatenate, zip(*sides, strict=True))
            stored.append(Example(ids, marks, len(sides[0][0]) * pairs).stored())
        if len(stored) == _RUN_EXAMPLES:
            yield Run.of(stored)
            stored = []
    if stored:
        yield Run.of(stored)
    elif notes.dropped and not notes.documents:
        raise InputError(
            f"{source.name} has nothing to learn from: {_losses([TokenFile(None, notes, source.name)])}. "  # type: ignore[arg-type]
            "Correct the rows, or raise data.seq_len."
        )
    how = f" under {chat.template_name}" + f", but {untemplated:,} with none" * (untemplated > 0)
    notes.read_as = reader.columns + (how if notes.templated else " with no template")


def as_text(source: Source, config: DataConfig, kind: Rows) -> Source:
    """`source`, whose documents are its turns, for a BPE to be trained on."""

    def read() -> Iterator[Piece]:
        reader = Reader(config.fields, kind is Rows.PAIRS, config.prompt_template)
        for _, dialogue in _dialogues(source, reader, config, Footer()):
            turns = (turn for part in (dialogue.prompt, *dialogue.endings) for turn in part)
            yield from (Piece(turn["content"], dialogue.where) for turn in turns)

    return dataclasses.replace(source, read=read, identify=lambda: _identify(source, config))


def _identify(source: Source, config: DataConfig) -> str:
    digest = hashlib.sha256(f"{source.identify() if source.path else ''}{sorted(config.fields.items())}".encode())
    digest.update((config.prompt_template or "").encode(errors="surrogatepass"))
    for row in () if source.path else source.rows(None):
        digest.update(ascii((row.names, plain(list(row.values)))).encode())
    return digest.hexdigest()


def cached_dialogues(
    source: Source, tokenizer: Tokenizer, config: DataConfig, kind: Rows, announce: str | None
) -> TokenFile:
    chat, pairs = Chat(tokenizer, config.chat_template), kind is Rows.PAIRS
    key = (
        "dialogues",
        _READING,
        _identify(source, config),
        tokenizer.fingerprint,
        chat.identity,
        pairs,
        config.seq_len,
        config.skip_bad_rows,
    )
    return cached(
        source, key, lambda notes: _tokenise(source, chat, config, pairs, notes), cache_folder(config), announce
    )


def _losses(files: Sequence[TokenFile]) -> str:
    counts, firsts = collections.Counter[str](), dict[str, str]()
    for file in files:
        for why, (count, where) in file.footer.dropped.items():
            counts[why] += count
            firsts.setdefault(why, f"{file.name}, {where}" if len(files) > 1 else where)
    return "; ".join(f"{count:,} dropped for {why} (first at {firsts[why]})" for why, count in counts.items())


def accounts(files: Sequence[TokenFile], seq_len: int) -> str:
    """How the rows of `files` were read, and what became of those that were not taken whole."""
    read, truncated = dict.fromkeys(file.footer.read_as for file in files), sum(file.footer.truncated for file in files)
    lost = _losses(files) or "0 dropped"
    return f"{'; '.join(read)}; {truncated:,} truncated to data.seq_len={seq_len}; {lost}"
