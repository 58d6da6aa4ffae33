"""Examples: chats, preference pairs and labelled texts. Unlike documents, they are never cut across rows.

In the token cache, an example is one document of uint32: its label, and then its tokens, each with a mark in its top
bit. If it has a value, the bits of that float32 come between the two.
"""

import bisect
import dataclasses
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.cache.token_file import EXAMPLE_FACTS, TokenFile
from maxtrn.registry import Rows

TOKEN_BYTES = 4  # A label and a value each take as many.
_MARK_BIT = 31
_LABEL = struct.Struct("<I")
_VALUE = struct.Struct("<f")


def ids_of(marked: np.ndarray) -> np.ndarray:
    """Returns the ids of tokens that are as the cache holds them."""
    return marked & ((1 << _MARK_BIT) - 1)


def marks_of(marked: np.ndarray) -> np.ndarray:
    """Returns the marks of tokens that are as the cache holds them."""
    return marked >> _MARK_BIT


class Example(NamedTuple):
    """One example.

    Attributes:
        tokens: Its ids. A preference pair has the chosen text, and then the rejected one.
        marks: For each token, 1 if it is in a reply. For a labelled pair of texts, 1 if it is in the second text.
        label: The number of its class. For a preference pair, the length of the chosen text. For a chat, 0.
        value: For a reply with feedback, 1 if it is desirable and otherwise 0. For a comparison, its margin.
    """

    tokens: np.ndarray
    marks: np.ndarray
    label: int
    value: float | None = None

    def sides(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the tokens and marks of a chat, or those of the chosen text and then of the rejected one."""
        parts = [slice(self.label), slice(self.label, None)] if self.label else [slice(None)]
        return [(self.tokens[part], self.marks[part]) for part in parts]

    def to_document(self) -> np.ndarray:
        """Returns the example as the token cache holds it."""
        value = [] if self.value is None else [int(np.float32(self.value).view(np.uint32))]
        return np.concatenate([[self.label, *value], self.tokens | (self.marks << _MARK_BIT)]).astype("<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Some of the examples in `files`.

    Attributes:
        classes: For each file, the index in `labels` of each of its own class numbers.
        labels: The names of the classes. Chats and preference pairs have none.
        offsets: The index of each file's first example among all that the files hold, and then their total.
        chosen: The indexes of these examples among all that the files hold.
        scores: Of preference pairs, the reference model's log-probabilities, `[all that the files hold, 2]`. They are
            filled in before training.
        has_values: Whether each example has a `value`.
    """

    files: Sequence[TokenFile]
    classes: list[list[int]]
    labels: tuple[str, ...]
    offsets: np.ndarray
    chosen: range | np.ndarray
    scores: np.ndarray | None = None
    has_values: bool = False

    @classmethod
    def from_files(
        cls, files: Sequence[TokenFile], classes: list[list[int]], labels: tuple[str, ...], kind: Rows
    ) -> "Examples":
        """Returns all the examples in `files`."""
        offsets = np.cumsum([0, *(file.footer.documents for file in files)])
        scores = np.zeros((offsets[-1], 2), np.float32) if kind in (Rows.PAIRS, Rows.COMPARISONS) else None
        return cls(files, classes, labels, offsets, range(offsets[-1]), scores, kind.is_judged)

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Example:
        return self._read(int(self.chosen[index]))

    @property
    def paired(self) -> bool:
        """Whether the examples are preference pairs."""
        return self.scores is not None

    def texts(self, indexes: np.ndarray) -> tuple[list[bytes], list[float]]:
        """Returns the texts of the chats or pairs `indexes`, and their values if they have any.

        A text is the bytes of its marked tokens. A pair gives its chosen text and then its rejected one.
        """
        documents = self._documents(self.file_indexes(indexes).tolist())
        first = (1 + self.has_values) * TOKEN_BYTES
        values = [_VALUE.unpack_from(document, TOKEN_BYTES)[0] for document in documents] if self.has_values else []
        if not self.paired:
            return [document[first:] for document in documents], values
        texts: list[bytes] = []
        for document in documents:
            second = first + _LABEL.unpack_from(document)[0] * TOKEN_BYTES
            texts += document[first:second], document[second:]
        return texts, values

    def file_indexes(self, indexes: np.ndarray) -> np.ndarray:
        """Returns where the examples `indexes` are among all that the files hold."""
        return indexes if isinstance(self.chosen, range) else self.chosen[indexes]

    def lengths(self) -> np.ndarray:
        """Returns the count of tokens in each example."""
        with_labels = np.concatenate([file.lengths() for file in self.files])
        return with_labels[self.file_indexes(np.arange(len(self)))] - 1 - self.has_values

    def unsplit(self) -> Iterator[Example]:
        """Returns all the examples that the files hold, in their order."""
        return map(self._read, range(self.offsets[-1]))

    def facts(self) -> np.ndarray:
        """Returns the `EXAMPLE_FACTS` of each example."""
        arrays = [file.facts(EXAMPLE_FACTS) for file in self.files]
        return np.concatenate([array.read(0, array.count) for array in arrays])[self.file_indexes(np.arange(len(self)))]

    def file_numbers(self) -> np.ndarray:
        """Returns the index in `files` of each example's file."""
        return self.offsets.searchsorted(self.file_indexes(np.arange(len(self))), "right") - 1

    def file_of(self, index: int) -> TokenFile:
        """Returns the file that holds one of these examples."""
        return self.files[int(self.offsets.searchsorted(self.chosen[index], "right")) - 1]

    def where(self, is_chosen: np.ndarray) -> "Examples":
        """Returns the examples for which `is_chosen` is true."""
        return dataclasses.replace(self, chosen=self.file_indexes(np.flatnonzero(is_chosen)))

    def _read(self, index: int) -> Example:
        [document] = self._documents([index])
        [label] = _LABEL.unpack_from(document)
        if self.labels:
            label = self.classes[bisect.bisect(self._offset_list, index) - 1][label]
        value = _VALUE.unpack_from(document, TOKEN_BYTES)[0] if self.has_values else None
        marked = np.frombuffer(document, "<u4")[1 + self.has_values :]
        return Example(ids_of(marked), marks_of(marked), label, value)

    def _documents(self, indexes: list[int]) -> list[bytes]:
        """Returns the examples that are at `indexes` among all that the files hold, as they are stored."""
        offsets = self._offset_list
        documents = []
        for index in indexes:
            file = bisect.bisect(offsets, index) - 1
            documents.append(self.files[file].document_bytes(index - offsets[file]))
        return documents

    @functools.cached_property
    def _offset_list(self) -> list[int]:
        """`offsets` as a list, in which one number is found several times as fast."""
        return self.offsets.tolist()
