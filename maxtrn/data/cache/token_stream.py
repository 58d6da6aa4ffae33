"""Documents end to end, as one long sequence of tokens."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from maxtrn.data.cache.token_file import Run


class Stream(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Run: ...


class FileStream:
    """Token files, or slices of them, one after another."""

    def __init__(self, files: Sequence[Stream]) -> None:
        self.files = [file for file in files if len(file)]
        self._offsets = [0, *itertools.accumulate(map(len, self.files))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> Run:
        first = bisect.bisect(self._offsets, start) - 1
        if stop <= self._offsets[first + 1]:
            return self.files[first].read(start - self._offsets[first], stop - self._offsets[first])
        tokens, starts = [], []
        for index in range(first, bisect.bisect_left(self._offsets, stop)):
            offset = self._offsets[index]
            begin = max(start, offset)
            run = self.files[index].read(begin - offset, min(stop, self._offsets[index + 1]) - offset)
            tokens.append(run.tokens)
            starts.append(run.starts + (begin - start))
        return Run(np.concatenate(tokens), np.concatenate(starts))


@dataclasses.dataclass(frozen=True)
class SyntheticStream:
    """One endless document of uniformly random ids, for benchmarks."""

    vocab_size: int

    def __len__(self) -> int:
        return 2**32

    def read(self, start: int, stop: int) -> Run:
        return Run(np.random.default_rng(start).integers(self.vocab_size, size=stop - start), np.zeros(0, np.int64))


@dataclasses.dataclass(frozen=True)
class Slice:
    whole: Stream
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, start: int, stop: int) -> Run:
        return self.whole.read(self.start + start, self.start + stop)


def hold_out(stream: Stream, most: int) -> tuple[Stream, Stream]:
    """`stream` split before its last `most` tokens, or at a document's start in the first half of them."""
    at = next_start(stream, len(stream) - most, max(1, most // 2))
    return Slice(stream, 0, at), Slice(stream, at, len(stream))


def next_start(stream: Stream, at: int, within: int, window: int = 2**20) -> int:
    """The first start of a document in the `within` tokens from `at`; with none, `at`."""
    stop = min(at + within, len(stream))
    for start in range(at, stop, window):
        if len(starts := stream.read(start, min(start + window, stop)).starts):
            return start + int(starts[0])
    return at


def documents(stream: Stream, window: int = 2**16) -> Iterator[np.ndarray]:
    """The tokens of each document, in order. A stream with no document starts gives its windows."""
    held: list[np.ndarray] = []
    for start in range(0, len(stream), window):
        tokens, starts = stream.read(start, min(start + window, len(stream)))
        if not held and not len(starts):
            yield tokens
            continue
        for index, part in enumerate(np.split(tokens, starts)):
            if index and held:
                yield np.concatenate(held)
                held = []
            if len(part):
                held.append(part)
    if held:
        yield np.concatenate(held)
