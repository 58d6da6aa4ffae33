"""Chooses which examples share a row, so that few rows are needed. This is bin packing."""

import bisect
import collections

import numpy as np


def pack_rows(lengths: np.ndarray, row_length: int, max_examples: int) -> np.ndarray:
    """Returns the row of each example, given their `lengths`. A row holds `row_length` tokens and `max_examples`."""
    rows = best_fit(lengths, row_length, max_examples)
    fill = lengths.sum() / (row_length * (rows.max() + 1))
    if fill < 0.98:
        # Neither method always wins. Rows that hold three or four examples are often fuller with the second.
        return min(rows, row_by_row(lengths, row_length, max_examples), key=np.max)
    return rows


def best_fit(lengths: np.ndarray, row_length: int, max_examples: int) -> np.ndarray:
    """Does as `pack_rows` by taking the longest example first, and putting each into the fullest row that has room."""
    rows = np.empty(len(lengths), np.int64)
    counts: list[int] = []  # The examples in each row.
    spaces: list[int] = []  # In order, the amounts of room that some row has left.
    rows_with_space: dict[int, list[int]] = {}
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect.bisect_left(spaces, length)
        if tightest == len(spaces):
            row = len(counts)
            space = row_length
            counts.append(0)
        else:
            space = spaces[tightest]
            row = rows_with_space[space].pop()
            if not rows_with_space[space]:
                del rows_with_space[spaces.pop(tightest)]
        rows[index] = row
        counts[row] += 1
        space -= length
        if space > 0 and counts[row] < max_examples:
            if space not in rows_with_space:
                bisect.insort(spaces, space)
            rows_with_space.setdefault(space, []).append(row)
    return rows


def row_by_row(lengths: np.ndarray, row_length: int, max_examples: int) -> np.ndarray:
    """Does as `pack_rows` by giving each row the longest example left, and then the set that best fills the rest."""
    order = np.argsort(lengths, kind="stable")
    rows = np.empty(len(lengths), np.int64)
    unique = np.unique(lengths[order], return_index=True, return_counts=True)
    sizes, firsts, counts = (array.tolist() for array in unique)
    stock = dict(zip(sizes, counts, strict=True))  # How many examples of each length are left.
    ends = {size: first + stock[size] for size, first in zip(sizes, firsts, strict=True)}
    next_row = 0
    while sizes:
        longest = sizes[-1]
        stock[longest] -= 1
        uses = collections.Counter([longest, *_fullest_set(sizes, stock, row_length - longest)][:max_examples])
        stock[longest] += 1
        # Rows of the same lengths follow for as long as there are examples for them.
        repeats = min(stock[length] // used for length, used in uses.items())
        for length, used in uses.items():
            start = ends[length] - stock[length]
            rows[order[start : start + repeats * used]] = next_row + np.arange(repeats * used) // used
            stock[length] -= repeats * used
            if not stock[length]:
                del sizes[bisect.bisect_left(sizes, length)]
        next_row += repeats
    return rows


def _fullest_set(sizes: list[int], stock: dict[int, int], room: int) -> list[int]:
    """Returns the lengths in `stock` that come nearest to filling `room`, longest first. `sizes` are its keys."""
    sums = 1  # Bit n says whether some of the lengths tried so far add up to n.
    within_room = (2 << room) - 1
    tried = []
    for index in reversed(range(bisect.bisect(sizes, room))):
        size = sizes[index]
        for _ in range(min(stock[size], room // size)):
            tried.append((size, sums))
            sums |= (sums << size) & within_room
        if sums >> (room - room // 512):  # That is near enough.
            break
    total = sums.bit_length() - 1
    chosen = []
    for length, sums_before in reversed(tried):
        if not (sums_before >> total) & 1:
            chosen.append(length)
            total -= length
    return chosen[::-1]
