"""Lays texts out in rows of one length. The choices of a question share one copy of their context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.batching.best_fit import pack_rows
from maxtrn.inference.sampling.drawing import power_of_two

# Rows of this length hold several long questions, and so leave little room unused.
USUAL_ROW = 2048
_SHORTEST_ROW = 64


class Text(NamedTuple):
    """Token ids, of which the last `scored` are to be scored. At least one must come before those."""

    ids: np.ndarray
    scored: int


class Bundle(NamedTuple):
    """Texts that lie side by side in a row, after the `shared` tokens that they all begin with.

    A text's last token is only a target, so it takes no room.
    """

    texts: dict[int, Text]  # By their numbers.
    shared: int

    @property
    def size(self) -> int:
        return self.shared + sum(len(text.ids) - 1 - self.shared for text in self.texts.values())


class PackedRow(NamedTuple):
    """One row for the model, and the tokens to score in it.

    Attributes:
        tokens: `[length]`, as are `positions` and `segments`. `kernels/branches.py` describes the three.
        places: `[scored]`: for each token to score, the index in the row of the token before it.
        targets: `[scored]`: the tokens to score.
        owners: `[scored]`: the number of the text that each belongs to.
    """

    tokens: np.ndarray
    positions: np.ndarray
    segments: np.ndarray
    places: np.ndarray
    targets: np.ndarray
    owners: np.ndarray


def bundles_of(questions: Sequence[Sequence[Text]], longest_shared: int) -> Iterator[Bundle]:
    """Yields the texts, numbered in order, as bundles. A text of over `longest_shared` tokens shares nothing."""
    first = 0
    for choices in questions:
        texts = {first + index: text for index, text in enumerate(choices) if text.scored}
        first += len(choices)
        longest = max((len(text.ids) - 1 for text in texts.values()), default=0)
        shared = shared_prefix([text.ids[:-1] for text in texts.values()]) if 0 < longest <= longest_shared else 0
        if not shared:
            yield from (Bundle({number: text}, len(text.ids) - 1) for number, text in texts.items())
            continue
        # A question with very many choices repeats its context, and does not make every row longer.
        room = max(USUAL_ROW, 2 * longest)
        taken: dict[int, Text] = {}
        size = shared
        for number, text in texts.items():
            if size + len(text.ids) - 1 - shared > room:
                yield Bundle(taken, shared)
                taken = {}
                size = shared
            taken[number] = text
            size += len(text.ids) - 1 - shared
        yield Bundle(taken, shared)


def shared_prefix(sequences: Sequence[np.ndarray]) -> int:
    """Returns how many ids all of `sequences` begin with."""
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    return int(np.append((starts != starts[0]).any(0), True).argmax())


def row_length(bundles: Sequence[Bundle], rows: int, usual: int) -> int:
    """Returns a power of two that holds every bundle. It is below `usual` only if they cannot fill `rows` such rows."""
    sizes = [bundle.size for bundle in bundles]
    return power_of_two(max(_SHORTEST_ROW, *sizes, min(usual, sum(sizes) // rows)))


def packed_rows(bundles: Sequence[Bundle], length: int) -> list[PackedRow]:
    """Returns rows of `length` tokens that hold all the bundles. Those with the most tokens to score come first."""
    indexes = pack_rows(np.array([bundle.size for bundle in bundles]), length, length)
    by_row: list[list[Bundle]] = [[] for _ in range(indexes.max() + 1)]
    for index, bundle in zip(indexes, bundles, strict=True):
        by_row[index].append(bundle)
    return sorted((packed_row(own, length) for own in by_row), key=lambda row: -len(row.places))


def packed_row(bundles: Sequence[Bundle], length: int) -> PackedRow:
    """Returns the row that holds `bundles` one after another, and then padding."""
    tokens, positions = np.zeros((2, length), np.int32)
    segments = np.full(length, -1, np.int32)
    scored = [np.zeros((3, 0), np.int32)]
    end = 0

    def write(text: Text, start: int, stop: int, is_branch: bool) -> np.ndarray:
        """Adds the tokens `start` to `stop` of `text` as a segment, and returns their indexes in the row."""
        nonlocal end
        indexes = np.arange(end, end + stop - start)
        tokens[indexes] = text.ids[start:stop]
        positions[indexes] = np.arange(start, stop)
        segments[indexes] = 2 * end + is_branch
        end += len(indexes)
        return indexes

    for texts, shared in bundles:
        trunk = write(next(iter(texts.values())), 0, shared, is_branch=False)
        for number, text in texts.items():
            branch = write(text, shared, len(text.ids) - 1, is_branch=True)
            places = np.concatenate([trunk, branch])[-text.scored :]
            scored.append(np.stack([places, text.ids[-text.scored :], np.full(text.scored, number)]))
    return PackedRow(tokens, positions, segments, *np.concatenate(scored, axis=1).astype(np.int32))
