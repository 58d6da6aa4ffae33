"""Draws validation data: a fair sample of all the training data, with nothing in common with what is left.

The draw goes by hashes of the text. So it does not depend on the seed, the order of the rows or the tokenizer, and
copies of one text are never on both sides.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.token_file import PIECE_FACTS, TokenFile
from maxtrn.data.parts import Part
from maxtrn.data.streams import Concatenation, Excerpt, Stream, next_document_start
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer

_SAMPLES = 32  # Long texts are sampled in about this many places, or more.
_SHORTEST_SAMPLE = 256  # In bytes, or in ids.
_LONGEST_SAMPLE = 8192
_FACTS_AT_ONCE = 2**20
_SYNTHETIC_ROWS = 8
_PARTLY = -1
_WORD_START = re.compile(r"(?<=[^\W_]) (?=[^\W_])")

Facts = Callable[[], Iterator[np.ndarray]]  # Yields one file's `PIECE_FACTS`, some at a time.
Tails = dict[int, int]  # By the hash of each piece that is drawn: the size of its end that is held out.


def hold_out(parts: Sequence[Part], config: DataConfig, tokenizer: Tokenizer) -> tuple[list[Part], list[Part]]:
    """Returns `parts` without their shares of `data.holdout`, and those shares."""
    tails: Tails = {}
    hashes: list[np.ndarray] = []
    for part in parts:
        if isinstance(part.content, Examples):
            size = len(part.content)
            tokens = sum(file.footer.tokens for file in part.files)
            count = max(1, min(int(size * config.holdout), size * config.holdout_max_tokens // tokens))
            hashes.append(draw_examples(part.content.facts(), part.content.file_numbers(), count))
        elif _has_facts(part):
            tails |= draw_pieces([_facts_of(file) for file in part.files], config)

    # What is drawn from one part of a mix is held out of the others too.
    trained = []
    held_out = []
    for part in parts:
        pair: tuple[Stream | Examples, Stream | Examples]
        if isinstance(part.content, Examples):
            pair = take_examples(part.content, np.concatenate(hashes))
        elif _has_facts(part):
            pair = _cut_out(part.files, [_tail_spans(file, tails, tokenizer) for file in part.files])
        else:
            pair = _cut_windows(part, config)
        least = 1 if isinstance(part.content, Examples) else 2
        if min(map(len, pair)) < least:
            raise InputError(
                f"{part.name} is too short, or too repetitive, to hold some out. Add to it, or set data.holdout=0."
            )
        trained.append(dataclasses.replace(part, content=pair[0]))
        held_out.append(dataclasses.replace(part, content=pair[1]))
    return trained, held_out


def draw_examples(facts: np.ndarray, file_numbers: np.ndarray, count: int) -> np.ndarray:
    """Returns the hashes of about `count` examples, given the `EXAMPLE_FACTS` and the file of each.

    Examples that share a prompt are drawn together. Only if nearly all share one, as under a fixed instruction, are
    they told apart by their whole rows.
    """
    for column in ("prompt", "hash"):
        order = np.argsort(facts[column], kind="stable")
        hashes, starts, sizes = np.unique(facts[column][order], return_index=True, return_counts=True)
        left_in_file = collections.Counter(file_numbers.tolist())
        drawn = []
        wanted = count
        for group in np.flatnonzero(sizes <= count):
            taken = collections.Counter(file_numbers[order[starts[group] : starts[group] + sizes[group]]].tolist())
            if sizes[group] <= wanted and all(left_in_file[file] > taken[file] for file in taken):
                left_in_file -= taken
                drawn.append(group)
                wanted -= sizes[group]
            if wanted < sizes.min():
                break
        if drawn and (wanted <= count // 2 or column == "hash"):
            return hashes[drawn]
        smallest = sizes.argmin()
        if sizes[smallest] <= len(facts) // (2 if column == "hash" else 5) and not drawn:
            return hashes[[smallest]]
    return np.zeros(0, np.uint64)


def take_examples(examples: Examples, hashes: np.ndarray) -> tuple[Examples, Examples]:
    """Returns the examples that have none of `hashes`, and those that have one."""
    facts = examples.facts()
    is_taken = np.isin(facts["prompt"], hashes) | np.isin(facts["hash"], hashes)
    return examples.where(~is_taken), examples.where(is_taken)


def draw_pieces(files: Sequence[Facts], config: DataConfig) -> Tails:
    """Draws from one part of a mix, so that every byte of it is about as likely to be held out.

    A short document is held out whole. Of a long one, or of one that is a whole file, it is the ends of some pieces.
    """
    counts = [sum(len(facts) for facts in file()) for file in files]
    total = sum(int(facts["size"].sum()) for file in files for facts in file())
    wanted = max(2, min(int(total * config.holdout), config.holdout_max_tokens))
    rate = wanted / total
    sample = min(max(wanted // _SAMPLES, _SHORTEST_SAMPLE), _LONGEST_SAMPLE)
    longest_whole = max(2 * sample, min(wanted // 4, _LONGEST_SAMPLE))

    # A piece's chance is in proportion to its size over that of the end which it would give.
    hashes, keys, tails, file_numbers = [], [], [], []
    for number, file in enumerate(files):
        for facts in file():
            sizes = facts["size"].astype(np.int64)
            tail = np.maximum(sample, rate * sizes).astype(np.int64)
            if counts[number] == 1:
                tail = np.minimum(tail, sizes // 2)
            else:
                tail = np.where(sizes <= longest_whole, sizes, tail)
            key = facts["hash"] / 2.0**64 * tail / sizes
            is_candidate = (key < 4 * rate) | (sum(counts) <= _FACTS_AT_ONCE)
            hashes.append(facts["hash"][is_candidate])
            keys.append(key[is_candidate])
            tails.append(tail[is_candidate])
            file_numbers.append(np.where(tail < sizes, _PARTLY, number)[is_candidate])
    join = np.concatenate
    return _take_in_order(join(hashes), join(keys), join(tails), join(file_numbers), counts, wanted)


def _take_in_order(
    hashes: np.ndarray, keys: np.ndarray, tails: np.ndarray, files: np.ndarray, counts: list[int], wanted: int
) -> Tails:
    """Takes pieces by their keys, each with all its copies, until their ends add up to `wanted`.

    `files` has the number of each piece's file, or `_PARTLY` if its start would be left for training.
    """
    by_hash = np.lexsort((tails, hashes))
    _, starts, copies = np.unique(hashes[by_hash], return_index=True, return_counts=True)
    firsts = by_hash[starts]
    left_in_file = collections.Counter(dict(enumerate(counts)))
    drawn: Tails = {}
    room = wanted
    order = np.argsort(keys[firsts], kind="stable")
    for group in order[(tails[firsts] * copies <= wanted)[order]]:
        tail = int(tails[firsts[group]])
        if tail * copies[group] > room or tail < 2:
            continue
        taken = collections.Counter(files[by_hash[starts[group] : starts[group] + copies[group]]].tolist())
        if all(file == _PARTLY or left_in_file[file] > taken[file] for file in taken):  # No file is held out whole.
            left_in_file.subtract(taken)
            drawn[int(hashes[firsts[group]])] = tail
            room -= tail * int(copies[group])
        if room < wanted // 50:
            break
    if not drawn and len(order):  # There is so little text, or so many copies of it, that no whole sample fits.
        group = order[0]
        drawn[int(hashes[firsts[group]])] = max(3, min(wanted // int(copies[group]), int(tails[firsts[group]]) // 2))
    return drawn


def tail_of(text: str, size: int) -> str:
    """Returns the last `size` bytes of `text` or a little less, from the start of a word if there is one."""
    tail = text.encode(errors="replace")[-max(1, size - 2) :].decode(errors="ignore")
    word = _WORD_START.search(tail, 0, len(tail) // 2)
    return tail[word.start() :] if word else tail


def _has_facts(part: Part) -> bool:
    return bool(part.files) and all(file.footer.fact_bytes or not len(file) for file in part.files)


def _facts_of(file: TokenFile) -> Facts:
    def read() -> Iterator[np.ndarray]:
        facts = file.facts(PIECE_FACTS)
        return (facts.read(start, start + _FACTS_AT_ONCE) for start in range(0, facts.count, _FACTS_AT_ONCE))

    return read


def piece_hashes(file: TokenFile) -> Iterator[np.ndarray]:
    """Yields the hashes of the pieces of running text in `file`, some at a time."""
    return (facts["hash"] for facts in _facts_of(file)())


def _tail_spans(file: TokenFile, tails: Mapping[int, int], tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Returns the start and the stop, in tokens, of each end that `tails` holds out of `file`."""
    facts = file.facts(PIECE_FACTS)
    drawn = np.array(list(tails), np.uint64)
    spans = []
    for first in range(0, facts.count, _FACTS_AT_ONCE):
        some = facts.read(first, first + _FACTS_AT_ONCE + 1)
        stops = np.append(some["start"][1:], np.uint64(len(file)))
        for index in np.flatnonzero(np.isin(some["hash"][:_FACTS_AT_ONCE], drawn)):
            piece_hash, size, start = some[index].tolist()
            stop = int(stops[index])
            tail = tails[piece_hash]
            if tail < size and not file.footer.holds_ids:
                # No token is shorter than a byte, so these hold the end.
                ids = file.read(max(start, stop - tail - 8), stop).tokens.tolist()
                text = tokenizer.continuation(tail_of(tokenizer.decode(ids), tail))
                tail = len(tokenizer.encode([text])[0]) + (ids[-1] == tokenizer.eos)
            spans.append((max(start, stop - tail), stop))
    return spans


def _cut_windows(part: Part, config: DataConfig) -> tuple[Stream, Stream]:
    """Holds out evenly spaced windows of ids that are read in place, of which nothing is known without reading all."""
    assert not isinstance(part.content, Examples)
    total = len(part.content)
    wanted = max(2, min(int(total * config.holdout), config.holdout_max_tokens))
    if not part.files:
        wanted = min(wanted, _SYNTHETIC_ROWS * config.seq_len + 1)
        return _cut_out([part.content], [[(total - wanted, total)]])
    windows = max(1, min(_SAMPLES, wanted // _SHORTEST_SAMPLE))
    length = wanted // windows
    ends = [total * (2 * number + 1) // (2 * windows) for number in range(windows)] if windows > 1 else [total]
    spans = []
    offsets = itertools.accumulate(map(len, part.files), initial=0)
    for file, offset in zip(part.files, offsets, strict=False):
        own = []
        for end in (end - offset for end in ends if offset < end <= offset + len(file)):
            size = min(length, len(file) // 2)
            # A window is of whole documents, if they are short enough for that.
            stop = next_document_start(file, max(end, size), size // 2)
            own.append((next_document_start(file, stop - size, size // 2), stop))
        spans.append(own)
    return _cut_out(part.files, spans)


def _cut_out(streams: Sequence[Stream], spans: Sequence[Sequence[tuple[int, int]]]) -> tuple[Stream, Stream]:
    """Returns `streams` without their `spans`, which are in order, and those spans."""
    rest: list[Stream] = []
    taken: list[Stream] = []
    for stream, own in zip(streams, spans, strict=True):
        position = 0
        for start, stop in own:
            start = max(start, position)
            rest.append(Excerpt(stream, position, start))
            taken.append(Excerpt(stream, start, stop))
            position = stop
        rest.append(Excerpt(stream, position, len(stream)) if own else stream)
    return Concatenation(rest), Concatenation(taken)
