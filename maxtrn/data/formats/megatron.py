"""Reads Megatron's indexed datasets in place.

`PREFIX.bin` holds the tokens of all sequences, end to end. A document is zero or more sequences. `PREFIX.idx` holds:

1. `HEADER`.
2. The length of each sequence in tokens, as int32.
3. The offset of each sequence in bytes, as int64.
4. The sequence at which each document starts, and then the count of sequences, as int64.
5. In a multimodal dataset, one byte for each sequence.

Numbers are little-endian and not aligned.
"""

import struct
from pathlib import Path

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.disk import DiskArray, File, SortedArray, damaged, sample_ranges
from maxtrn.data.streams import Chunk
from maxtrn.errors import InputError
from maxtrn.storage.files import reading

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, the count of sequences, and that of documents plus one.
# Megatron and its forks disagree on which float code has which width, so the size of the .bin decides.
DTYPES = {1: ["u1"], 2: ["i1"], 3: ["<i2"], 4: ["<i4"], 5: ["<i8"], 6: ["<f8", "<f4"], 7: ["<f4", "<f8"], 8: ["<u2"]}
_CHECK_ALL_UP_TO = 2**20  # Sequences. A longer index is sampled when it is opened, and checked as it is read.


def has_index(path: Path) -> bool:
    """Returns whether `path` is one of a .bin and .idx pair, or is an index that has lost its .bin."""
    index = path.with_suffix(".idx")
    if path.suffix not in (".bin", ".idx") or not index.is_file():
        return False
    with reading(index), index.open("rb") as file:
        return path.with_suffix(".bin").exists() or file.read(len(MAGIC)) == MAGIC


def data_file(path: Path) -> Path:
    """Returns the .bin of the pair that `path` belongs to, or is the prefix of. Both files must exist."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    data = Path(f"{prefix}.bin")
    for file in (data, Path(f"{prefix}.idx")):
        if not file.is_file():
            raise InputError(f"{file} is missing. Megatron data is a .bin with its .idx: copy both.")
    return data


def open_ids(path: Path, config: DataConfig) -> "IndexedTokens":
    return IndexedTokens(path)


class IndexedTokens:
    """A `Stream` of the tokens in the .bin file `path`, with the documents that its .idx marks.

    Attributes:
        sequences: The count of sequences.
    """

    def __init__(self, path: Path) -> None:
        data = File(path)
        index = File(path.with_suffix(".idx"))
        self._index_path = index.path
        magic, version, dtype_code, sequences, boundaries = HEADER.unpack(index.read(0, HEADER.size))
        if magic.startswith(b"TNTIDX"):
            raise InputError(f"{index.path} is in the old lazy format. Make it anew with --dataset-impl mmap.")
        if magic != MAGIC or version != VERSION or dtype_code not in DTYPES:
            raise damaged(index.path, f"it does not start as a Megatron index of version {VERSION} does")
        self.sequences = sequences
        self._lengths = DiskArray(index, np.dtype("<i4"), HEADER.size, sequences)
        self._offsets = DiskArray(index, np.dtype("<i8"), self._lengths.end, sequences)
        self._boundaries = DiskArray(index, np.dtype("<i8"), self._offsets.end, boundaries)
        end = self._boundaries.end
        if index.size not in (end, end + sequences):
            raise damaged(index.path, f"its {sequences:,} sequences take {end:,} bytes, not {index.size:,}")
        if not boundaries or self._boundaries.at(0) != 0 or self._boundaries.at(boundaries - 1) != sequences:
            raise damaged(index.path, "its documents do not cover its sequences")
        self._ids = self._open_tokens(data, dtype_code)
        self._offset_search = SortedArray(self._offsets)
        self._boundary_search = SortedArray(self._boundaries)
        for first, stop in sample_ranges(sequences, _CHECK_ALL_UP_TO):
            self._check_sequences(first, stop)
        for first, stop in sample_ranges(boundaries, _CHECK_ALL_UP_TO):
            self._check_documents(first, stop)

    def __len__(self) -> int:
        return self._ids.count

    def read(self, start: int, stop: int) -> Chunk:
        return Chunk(self._ids.read(start, stop), np.array(self._document_starts(start, stop), np.int64))

    def sequence_start(self, sequence: int) -> int:
        """Returns the token at which a sequence starts. For the sequence after the last, that is the stream's end."""
        if sequence == self.sequences:
            return len(self)
        self._check_sequences(sequence, sequence + 1)
        return self._offsets.at(sequence) // self._ids.dtype.itemsize

    def _document_starts(self, start: int, stop: int) -> list[int]:
        """Returns where documents start among the tokens `[start:stop]`, counted from `start`.

        A row meets so few documents that lists are several times quicker than arrays.
        """
        width = self._ids.dtype.itemsize
        # The sequences that start in the range, and one more on each side.
        first, nearby = self._offset_search.between(start * width, stop * width, margin=1)
        offsets = nearby.tolist()
        if self.sequences > _CHECK_ALL_UP_TO:
            for index, length in enumerate(self._lengths.read(first, first + len(offsets) - 1).tolist()):
                if length < 0 or offsets[index] % width or offsets[index] + length * width != offsets[index + 1]:
                    self._check_sequences(first + index, first + index + 1)
        # Without those neighbours, they are the sequences from `least` up to `below`.
        least = first + 1 if offsets[0] < start * width else first
        below = first + len(offsets)
        if offsets[-1] >= stop * width:
            below -= 1
        if least >= below:
            return []
        document, nearby = self._boundary_search.between(least, below, margin=1)
        boundaries = nearby.tolist()
        if boundaries != sorted(boundaries) or boundaries[0] < 0 or boundaries[-1] > self.sequences:
            self._check_documents(document, document + len(boundaries))
        # A set, because an empty document starts where the next one does.
        starts = {offsets[sequence - first] // width - start for sequence in boundaries if least <= sequence < below}
        return sorted(starts)

    def _open_tokens(self, data: File, dtype_code: int) -> DiskArray:
        """Returns the .bin as an array, of the dtype under which the last sequence ends where the file does."""
        last = self.sequences - 1
        offset = self._offsets.at(last) if self.sequences else 0
        length = self._lengths.at(last) if self.sequences else 0
        dtypes = [np.dtype(name) for name in DTYPES[dtype_code]]
        for dtype in dtypes:
            if offset + length * dtype.itemsize == data.size:
                return DiskArray(data, dtype, 0, data.size // dtype.itemsize)
        raise InputError(
            f"{data.path} has {data.size:,} bytes, but {self._index_path.name} counts "
            f"{offset + length * dtypes[0].itemsize:,}. One is damaged or cut short, or they are no pair. "
            "Copy both again."
        )

    def _check_sequences(self, first: int, stop: int) -> None:
        """Checks that each of the sequences `[first:stop]` starts where the one before it ends."""
        first = max(0, first - 1)
        width = self._ids.dtype.itemsize
        offsets = self._offsets.read(first, stop + 1)
        sizes = self._lengths.read(first, stop + 1) * np.int64(width)
        wrong = (sizes < 0) | (offsets < 0) | (offsets > self._ids.end) | (offsets % width > 0)
        wrong[1:] |= offsets[1:] != offsets[:-1] + sizes[:-1]
        wrong[0] |= first == 0 and offsets[0] != 0
        if wrong.any():
            raise damaged(self._index_path, f"sequence {first + wrong.argmax():,} does not follow the one before it")

    def _check_documents(self, first: int, stop: int) -> None:
        """Checks that the documents `[first:stop]` start at sequences that exist, in order."""
        first = max(0, first - 1)
        boundaries = self._boundaries.read(first, stop + 1)
        wrong = (boundaries < 0) | (boundaries > self.sequences)
        wrong[1:] |= boundaries[1:] < boundaries[:-1]
        if wrong.any():
            raise damaged(self._index_path, f"document {first + wrong.argmax():,} is out of order")
