"""Whole examples, packed into rows of one length."""

import bisect
import collections
import dataclasses
import functools

import numpy as np

from maxtrn.data.examples import Examples
from maxtrn.data.tokenizer import Tokenizer


def pairs_in_a_row(seq_len: int) -> int:
    """The most that one has. Shapes are fixed, so each row has a place for that many."""
    return max(4, seq_len // 32)


def best_fit(lengths: np.ndarray, room: int, most: int) -> np.ndarray:
    """The row of each of `lengths`: longest first, each into the fullest row that has room and under `most` of them."""
    rows, counts = np.empty(len(lengths), np.int64), list[int]()
    spaces: list[int] = []  # In order, the amounts of room that some row has left.
    waiting: dict[int, list[int]] = {}
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(spaces, length)) == len(spaces):
            row, space = len(counts), room
            counts.append(0)
        else:
            row = waiting[space := spaces[at]].pop()
            if not waiting[space]:
                del waiting[spaces.pop(at)]
        rows[index] = row
        counts[row] += 1
        if space > length and counts[row] < most:
            if space - length not in waiting:
                bisect.insort(spaces, space - length)
            waiting.setdefault(space - length, []).append(row)
    return rows


def _fullest(sizes: list[int], stock: dict[int, int], room: int) -> list[int]:
    """The lengths in `stock` that come nearest to filling `room`, long ones first. `sizes` are its keys in order."""
    # Bit n of `sums` says whether some of the lengths tried so far add up to n.
    sums, tried, within = 1, [], (2 << room) - 1
    for at in reversed(range(bisect.bisect(sizes, room))):
        for _ in range(min(stock[sizes[at]], room // sizes[at])):
            tried.append((sizes[at], sums))
            sums |= sums << sizes[at] & within
        if sums >> (room - room // 512):  # Near enough.
            break
    total, chosen = sums.bit_length() - 1, []
    for length, before in reversed(tried):
        if not before >> total & 1:
            chosen.append(length)
            total -= length
    return chosen[::-1]


def row_by_row(lengths: np.ndarray, room: int, most: int) -> np.ndarray:
    """As `best_fit`, but a row takes the longest left, and then the set that best fits its room."""
    order, rows, count = np.argsort(lengths, kind="stable"), np.empty(len(lengths), np.int64), 0
    sizes, firsts, counts = (
        found.tolist() for found in np.unique(lengths[order], return_index=True, return_counts=True)
    )
    stock, ends = (
        dict(zip(sizes, counts, strict=True)),
        {size: first + n for size, first, n in zip(sizes, firsts, counts, strict=True)},
    )
    while sizes:
        stock[longest := sizes[-1]] -= 1
        uses = collections.Counter([longest, *_fullest(sizes, stock, room - longest)][:most])
        stock[longest] += 1
        # Rows of the same lengths follow for as long as there are any.
        times = min(stock[length] // used for length, used in uses.items())
        for length, used in uses.items():
            start = ends[length] - stock[length]
            rows[order[start : start + times * used]] = count + np.arange(times * used) // used
            stock[length] -= times * used
            if not stock[length]:
                del sizes[bisect.bisect_left(sizes, length)]
        count += times
    return rows


@functools.lru_cache(maxsize=16)
def _packed(examples: Examples, seq_len: int, pack: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """The examples row by row, where each row starts among them, and the share of the rows that they fill."""
    # The last token of a text is only a target, and takes no room.
    lengths = examples.lengths() - (2 if examples.paired else 1)
    most = pairs_in_a_row(seq_len) if examples.paired else seq_len
    rows = best_fit(lengths, seq_len, most) if pack else np.arange(len(lengths))
    if pack and lengths.sum() < 0.98 * seq_len * (rows.max() + 1):
        # Rows that hold three or four are often fuller this way, though not always.
        rows = min(rows, row_by_row(lengths, seq_len, most), key=np.max)
    counts = np.bincount(rows)
    return (
        np.argsort(rows, kind="stable"),
        np.concatenate([[0], counts.cumsum()]),
        lengths.sum() / len(counts) / seq_len,
    )


@dataclasses.dataclass(frozen=True)
class ReplyRows:
    """Rows as `PackedRows` names them, whose `weights` are on the replies. Each example is a segment.

    A pair is two: 2n is the chosen text of the row's nth pair, and 2n + 1 the rejected. Rows of pairs have `replies`
    `[seq_len]` in place of those weights, `weights` `[pairs]`, and the pairs' scores in `reference` `[pairs, 2]`.
    """

    examples: Examples
    tokenizer: Tokenizer
    seq_len: int
    pack: bool = True
    weight: float = 1.0

    def __len__(self) -> int:
        return len(_packed(self.examples, self.seq_len, self.pack)[1]) - 1

    @property
    def fill(self) -> float:
        """The share of the tokens that are not padding."""
        return _packed(self.examples, self.seq_len, self.pack)[2]

    def members(self, index: int) -> np.ndarray:
        """Which of the examples are in a row. One past the end has none, and fills out a last batch."""
        order, starts, _ = _packed(self.examples, self.seq_len, self.pack)
        return order[starts[index] : starts[index + 1]] if index < len(self) else order[:0]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        members, at = self.members(index), 0
        tokens, targets, positions, replies = np.zeros((4, self.seq_len), np.int32)
        segments = np.full(self.seq_len, -1, np.int32)
        for segment, (ids, marks) in enumerate(side for member in members for side in self.examples[member].sides()):
            own = slice(at, at := at + len(ids) - 1)
            tokens[own], targets[own], replies[own] = ids[:-1], ids[1:], marks[1:]
            positions[own], segments[own] = np.arange(len(ids) - 1), segment
        row = {"tokens": tokens, "targets": targets, "positions": positions, "segments": segments}
        if self.examples.scores is None:
            return {
                **row,
                "weights": replies * np.float32(self.weight),
                "target_bytes": self.tokenizer.token_bytes[targets],
            }
        spare = pairs_in_a_row(self.seq_len) - len(members)
        scores = self.examples.scores[self.examples.places(members)]
        weights = np.pad(np.full(len(members), self.weight), (0, spare))
        return {**row, "replies": replies, "weights": weights, "reference": np.pad(scores, ((0, spare), (0, 0)))}
