"""The order of the rows in each epoch. It is that of grain's `index_shuffle`, and stored runs rely on it.

Grain encrypts a position again and again, until the result is the index of a row. Its cipher has at least 16 bits, so
an epoch takes 65,536 encryptions however few rows it has. With the few hundred rows of a small fine-tuning set, that
costs more than reading them. So a short epoch's whole order is worked out here, on arrays.
"""

import functools

import numpy as np
from grain.experimental import index_shuffle

_ROUNDS = 4
_SHORT_EPOCH = 2**16  # Up to this many rows, the cipher has 16 bits.
_EPOCHS_KEPT = 4  # Threads that work ahead may be in different epochs.


class Shuffle:
    """Shuffles `count` rows anew for each epoch. Any thread may use it, and it holds 512 KiB at most."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._order = functools.lru_cache(_EPOCHS_KEPT)(functools.partial(_short_order, count))

    def row(self, epoch: int, position: int) -> int:
        """Returns the index of the row that comes at `position` in `epoch`."""
        seed = (self._seed + epoch) % 2**32
        if self._count <= _SHORT_EPOCH:
            return self._order(seed).item(position)
        return index_shuffle(position, self._count - 1, seed, _ROUNDS)


def _short_order(count: int, seed: int) -> np.ndarray:
    """Returns the row at each position of an epoch, as `[count]`."""
    onward = _encrypt_all(seed)
    order = onward[:count].copy()
    onward[:count] = np.arange(count)  # A number that has become a row's index stays as it is.
    while order.max() >= count:
        order = onward.take(order)
        onward = onward.take(onward)  # Each pass stands for twice as many encryptions as the one before.
    return order


def _encrypt_all(seed: int) -> np.ndarray:
    """Returns what the Simon cipher makes of each 16-bit number. Its two halves are a byte each."""

    def rotated(half: np.ndarray, bits: int) -> np.ndarray:
        return (half << bits) | (half >> (8 - bits))

    byte = np.arange(256, dtype=np.uint8)
    mixed = (rotated(byte, 1) & byte) ^ rotated(byte, 2)
    left = byte[:, None]
    right = byte[None, :]
    for key in _round_keys(seed):
        left, right = right, left ^ mixed.take(right) ^ (key % 256)
    return (left.astype(np.uint16) << 8 | right).ravel()


def _round_keys(seed: int) -> list[int]:
    """Returns the four 32-bit numbers that `std::seed_seq{seed}` generates. The C++ standard gives these steps."""
    keys = [0x8B8B8B8B] * _ROUNDS

    def scrambled(number: int, factor: int) -> int:
        number %= 2**32
        return (number ^ (number >> 27)) * factor % 2**32

    for at, added in enumerate([1, 1 + seed, 2, 3]):
        after = (at + 1) % _ROUNDS
        opposite = (at + 2) % _ROUNDS
        first = scrambled(keys[at] ^ keys[after] ^ keys[at - 1], 1664525)
        keys[at] = (first + added) % 2**32
        keys[after] = (keys[after] + first) % 2**32
        keys[opposite] = (keys[opposite] + keys[at]) % 2**32
    for at in range(_ROUNDS):
        after = (at + 1) % _ROUNDS
        opposite = (at + 2) % _ROUNDS
        first = scrambled(keys[at] + keys[after] + keys[at - 1], 1566083941)
        keys[at] = (first - at) % 2**32
        keys[after] ^= first
        keys[opposite] ^= keys[at]
    return keys
