"""Examples, which unlike documents are never cut across rows.

In the token cache an example is one document of uint32: its label, then its tokens, each with a mark in the top bit.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.data.cache.token_file import TokenFile

_MARK = 31


class Example(NamedTuple):
    tokens: np.ndarray
    marks: np.ndarray  # To classify: 1 in a pair's second text. Otherwise 1 in a reply.
    label: int  # Its class's place in the footer's `labels`; of a preference pair, the chosen text's length; else 0.

    def sides(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens and marks of a dialogue, or of the chosen one and then the rejected."""
        parts = [slice(self.label), slice(self.label, None)] if self.label else [slice(None)]
        return [(self.tokens[part], self.marks[part]) for part in parts]

    def stored(self) -> np.ndarray:
        return np.concatenate([[self.label], self.tokens | self.marks << _MARK]).astype("<u4")


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Some of the examples in `files`. `classes` turns each file's own numbers into places in `labels`."""

    files: Sequence[TokenFile]
    classes: list[list[int]]
    labels: tuple[str, ...]
    offsets: np.ndarray  # Of each file's first example, and the total.
    chosen: Sequence[int]
    # Of preference pairs: the reference's log-probabilities `[all that the files hold, 2]`, once they are filled in.
    scores: np.ndarray | None = None

    @classmethod
    def of(
        cls, files: Sequence[TokenFile], classes: list[list[int]], labels: tuple[str, ...], paired: bool = False
    ) -> "Examples":
        offsets = np.cumsum([0, *(file.footer.documents for file in files)])
        scores = np.zeros((offsets[-1], 2), np.float32) if paired else None
        return cls(files, classes, labels, offsets, range(offsets[-1]), scores)

    @property
    def paired(self) -> bool:
        return self.scores is not None

    def places(self, indexes: np.ndarray) -> np.ndarray:
        """Where these examples are among all that the files hold."""
        return indexes if isinstance(self.chosen, range) else np.asarray(self.chosen)[indexes]

    def lengths(self) -> np.ndarray:
        """The count of each one's tokens."""
        return np.concatenate([file.lengths() for file in self.files])[self.places(np.arange(len(self)))] - 1

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Example:
        return self._at(self.chosen[index])

    def unsplit(self) -> Iterator[Example]:
        """All that the files hold, in their order."""
        return map(self._at, range(self.offsets[-1]))

    def hold_out(self, count: int) -> tuple["Examples", "Examples"]:
        """All but `count` examples, and those. Files are often sorted by class, so they are drawn, always alike."""
        order = np.random.RandomState(0).permutation(self.chosen)  # Its stream is frozen across NumPy's releases.
        kept, held = (dataclasses.replace(self, chosen=np.sort(part)) for part in np.split(order, [-count]))  # type: ignore[arg-type]
        return kept, held

    def _at(self, place: int) -> Example:
        file = int(self.offsets.searchsorted(place, "right")) - 1
        stored = self.files[file].document(int(place - self.offsets[file]))
        label = self.classes[file][stored[0]] if self.labels else int(stored[0])
        return Example(stored[1:] & ((1 << _MARK) - 1), stored[1:] >> _MARK, label)
