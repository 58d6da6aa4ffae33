"""Megatron's indexed datasets.

`PREFIX.bin` is the sequences' tokens, end to end. `PREFIX.idx` is `HEADER`; each sequence's length, as int32; its
offset in bytes, as int64; the sequence at which each document starts and then their count, as int64; and, in a
multimodal dataset, a byte for each sequence. Numbers are little-endian and not aligned.
"""

import struct
from pathlib import Path

import numpy as np

from maxtrn.data.cache.disk import File, Numbers, Sorted, damaged, spots
from maxtrn.data.cache.token_file import Run
from maxtrn.errors import InputError
from maxtrn.storage.files import reading

MAGIC, VERSION = b"MMIDIDX\0\0", 1
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, the count of sequences, and that of documents plus one.
# Megatron and its forks disagree on the widths of the two floats. The size of the data tells.
DTYPES = {1: ["u1"], 2: ["i1"], 3: ["<i2"], 4: ["<i4"], 5: ["<i8"], 6: ["<f8", "<f4"], 7: ["<f4", "<f8"], 8: ["<u2"]}
_CHECKED_WHOLE = 2**20  # Sequences. A longer index is sampled as it is opened, and checked as it is used.


def has_index(path: Path) -> bool:
    """Whether `path` is a .bin with its .idx, or an index that has lost its .bin."""
    index = path.with_suffix(".idx")
    if not index.is_file():
        return False
    with reading(index), index.open("rb") as file:
        return path.with_suffix(".bin").exists() or file.read(len(MAGIC)) == MAGIC


def data_file(path: Path) -> Path:
    """The .bin of the pair that `path` belongs to."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    pair = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    if missing := [file for file in pair if not file.is_file()]:
        raise InputError(f"{missing[0]} is missing. Megatron data is a .bin with its .idx: copy both.")
    return pair[0]


class IndexedTokens:
    """A `Stream` of the pair whose .bin is `path`."""

    def __init__(self, path: Path) -> None:
        data, index = File(path), File(path.with_suffix(".idx"))
        self._index = index.path
        magic, version, code, sequences, marks = HEADER.unpack(index.read(0, HEADER.size))
        if magic.startswith(b"TNTIDX"):
            raise InputError(f"{index.path} is in the old lazy format. Make it anew with --dataset-impl mmap.")
        if magic != MAGIC or version != VERSION or code not in DTYPES:
            raise damaged(index.path, f"it does not start as a Megatron index of version {VERSION} does")
        self._lengths = Numbers(index, np.dtype("<i4"), HEADER.size, sequences)
        self._offsets = Numbers(index, np.dtype("<i8"), self._lengths.end, sequences)
        self._documents = Numbers(index, np.dtype("<i8"), self._offsets.end, marks)
        if index.size not in (end := self._documents.end, end + sequences):
            raise damaged(index.path, f"its {sequences:,} sequences take {end:,} bytes, not {index.size:,}")
        if not marks or self._documents.at(0) or self._documents.at(marks - 1) != sequences:
            raise damaged(index.path, "its documents do not cover its sequences")
        self.sequences = sequences
        self._ids = self._tokens_in(data, code)
        self._by_offset, self._by_sequence = Sorted(self._offsets), Sorted(self._documents)
        for first, stop in spots(sequences, _CHECKED_WHOLE):
            self._check_sequences(first, stop)
        for first, stop in spots(marks, _CHECKED_WHOLE):
            self._check_documents(first, stop)

    def _tokens_in(self, data: File, code: int) -> Numbers:
        last = self.sequences - 1
        offset, length = (self._offsets.at(last), self._lengths.at(last)) if self.sequences else (0, 0)
        dtypes = [np.dtype(name) for name in DTYPES[code]]
        for dtype in dtypes:
            if offset + length * dtype.itemsize == data.size:
                return Numbers(data, dtype, 0, data.size // dtype.itemsize)
        raise InputError(
            f"{data.path} has {data.size:,} bytes, but {self._index.name} counts "
            f"{offset + length * dtypes[0].itemsize:,}. One is damaged or cut short, or they are no pair. "
            "Copy both again."
        )

    def _check_sequences(self, first: int, stop: int) -> None:
        """Each of these starts where the one before it ends."""
        first, width = max(0, first - 1), self._ids.dtype.itemsize
        offsets, sizes = self._offsets.read(first, stop + 1), self._lengths.read(first, stop + 1) * np.int64(width)
        wrong = (sizes < 0) | (offsets < 0) | (offsets > self._ids.end) | (offsets % width > 0)
        wrong[1:] |= offsets[1:] != offsets[:-1] + sizes[:-1]
        wrong[0] |= not first and offsets[0] != 0
        if wrong.any():
            raise damaged(self._index, f"sequence {first + wrong.argmax():,} does not follow the one before it")

    def _check_documents(self, first: int, stop: int) -> None:
        marks = self._documents.read(first := max(0, first - 1), stop + 1)
        wrong = (marks < 0) | (marks > self.sequences)
        wrong[1:] |= marks[1:] < marks[:-1]
        if wrong.any():
            raise damaged(self._index, f"document {first + wrong.argmax():,} is out of order")

    def __len__(self) -> int:
        return self._ids.count

    def start_of(self, sequence: int) -> int:
        """In tokens. That of the sequence after the last is the end."""
        if sequence == self.sequences:
            return len(self)
        self._check_sequences(sequence, sequence + 1)
        return self._offsets.at(sequence) // self._ids.dtype.itemsize

    def read(self, start: int, stop: int) -> Run:
        return Run(self._ids.read(start, stop), np.array(self._starts(start, stop), np.int64))

    def _starts(self, start: int, stop: int) -> list[int]:
        """Of documents, counted from `start`. A row meets so few that lists are several times quicker than arrays."""
        width = self._ids.dtype.itemsize
        first, near = self._by_offset.between(start * width, stop * width, margin=1)
        offsets = near.tolist()
        if self.sequences > _CHECKED_WHOLE:
            for at, length in enumerate(self._lengths.read(first, first + len(near) - 1).tolist()):
                if length < 0 or offsets[at] % width or offsets[at] + length * width != offsets[at + 1]:
                    self._check_sequences(first + at, first + at + 1)
        least, below = first + (offsets[0] < start * width), first + len(offsets) - (offsets[-1] >= stop * width)
        if least >= below:
            return []
        document, near = self._by_sequence.between(least, below, margin=1)
        if (marks := near.tolist()) != sorted(marks) or marks[0] < 0 or marks[-1] > self.sequences:
            self._check_documents(document, document + len(marks))
        # An empty document starts where the next one does.
        return sorted({offsets[mark - first] // width - start for mark in marks if least <= mark < below})
