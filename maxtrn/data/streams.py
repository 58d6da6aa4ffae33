"""A `Stream` is documents laid end to end, as one long sequence of tokens that can be read at any position."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from maxtrn.errors import TrainingError


class DataChangedError(TrainingError):
    """An input is no longer what it was when the work began. None of its new content has been used."""


class Chunk(NamedTuple):
    """Consecutive tokens of a stream, and the indexes among them at which documents start."""

    tokens: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_documents(cls, documents: list[np.ndarray]) -> "Chunk":
        return cls(np.concatenate(documents), np.cumsum([0, *map(len, documents[:-1])], dtype="<i8"))


class Stream(Protocol):
    def __len__(self) -> int:
        """Returns the count of tokens."""

    def read(self, start: int, stop: int) -> Chunk:
        """Returns the tokens `[start:stop]`. Several threads may call it at once."""


class Concatenation:
    """Several streams, one after another."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = [stream for stream in streams if len(stream)]
        self._offsets = [0, *itertools.accumulate(map(len, self._streams))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> Chunk:
        first = bisect.bisect(self._offsets, start) - 1
        if stop <= self._offsets[first + 1]:
            return self._streams[first].read(start - self._offsets[first], stop - self._offsets[first])
        tokens = []
        starts = []
        for index in range(first, bisect.bisect_left(self._offsets, stop)):
            offset = self._offsets[index]
            begin = max(start, offset)
            chunk = self._streams[index].read(begin - offset, min(stop, self._offsets[index + 1]) - offset)
            tokens.append(chunk.tokens)
            starts.append(chunk.starts + (begin - start))
        return Chunk(np.concatenate(tokens), np.concatenate(starts))


@dataclasses.dataclass(frozen=True)
class SyntheticStream:
    """One very long document of uniformly random ids, for benchmarks."""

    vocab_size: int

    def __len__(self) -> int:
        return 2**32

    def read(self, start: int, stop: int) -> Chunk:
        return Chunk(np.random.default_rng(start).integers(self.vocab_size, size=stop - start), np.zeros(0, np.int64))


@dataclasses.dataclass(frozen=True)
class Slice:
    """The tokens `[start:stop]` of another stream."""

    whole: Stream
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, start: int, stop: int) -> Chunk:
        return self.whole.read(self.start + start, self.start + stop)


class Excerpt(Slice):
    """A `Slice` that starts a document, so that no token attends across a gap in the stream."""

    def read(self, start: int, stop: int) -> Chunk:
        tokens, starts = super().read(start, stop)
        if start == 0 < stop and starts[:1].tolist() != [0]:
            starts = np.concatenate([np.zeros(1, starts.dtype), starts])
        return Chunk(tokens, starts)


def next_document_start(stream: Stream, position: int, within: int, window: int = 2**20) -> int:
    """Returns where the first document starts in the `within` tokens from `position`, or `position` if none does."""
    stop = min(position + within, len(stream))
    for start in range(position, stop, window):
        starts = stream.read(start, min(start + window, stop)).starts
        if len(starts):
            return start + int(starts[0])
    return position


def documents(stream: Stream, window: int = 2**16) -> Iterator[np.ndarray]:
    """Yields the tokens of each document, in order. Until a document starts, each `window` of tokens counts as one."""
    pending: list[np.ndarray] = []
    for start in range(0, len(stream), window):
        tokens, starts = stream.read(start, min(start + window, len(stream)))
        if not pending and not len(starts):
            yield tokens
            continue
        for index, part in enumerate(np.split(tokens, starts)):
            if index and pending:
                yield np.concatenate(pending)
                pending = []
            if len(part):
                pending.append(part)
    if pending:
        yield np.concatenate(pending)
