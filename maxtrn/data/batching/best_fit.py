"""Which examples share a row. Neither way of choosing always takes the fewer rows, so `pack_rows` may try both."""

import bisect
import collections

import numpy as np


def pack_rows(lengths: np.ndarray, room: int, most: int) -> np.ndarray:
    """The row of each of `lengths`. A row holds `room` tokens, in at most `most` examples."""
    rows = best_fit(lengths, room, most)
    if lengths.sum() < 0.98 * room * (rows.max() + 1):
        # Rows that hold three or four are often fuller this way.
        return min(rows, row_by_row(lengths, room, most), key=np.max)
    return rows


def best_fit(lengths: np.ndarray, room: int, most: int) -> np.ndarray:
    """As `pack_rows`: longest first, each into the fullest row that can take it."""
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
    """As `pack_rows`: a row takes the longest left, and then the set that best fits its room."""
    order, rows, count = np.argsort(lengths, kind="stable"), np.empty(len(lengths), np.int64), 0
    sizes, firsts, counts = (
        found.tolist() for found in np.unique(lengths[order], return_index=True, return_counts=True)
    )
    stock = dict(zip(sizes, counts, strict=True))
    ends = {size: first + stock[size] for size, first in zip(sizes, firsts, strict=True)}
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
