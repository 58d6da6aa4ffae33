"""Finds weights that are NaN or infinite while they are being read, so that the check needs no read of its own."""

from collections.abc import Mapping

import numpy as np

from maxtrn.errors import TrainingError, listing
from maxtrn.models.definition import ModelDef
from maxtrn.pretrained.source import Index, ModelSource
from maxtrn.tokenizers.tokenizer import Tokenizer


class CheckedSource(ModelSource):
    """`source`, which notes the arrays that are not finite. Call `verify` once they have all been read.

    Args:
        source: The model to read.
        definition: Its definition. A variable that is not trained may hold an infinity, as a mask does, but no NaN.
        dtype: The type in which the weights will be used, and in which they must still be finite.
    """

    def __init__(self, source: ModelSource, definition: ModelDef, dtype: np.dtype) -> None:
        self._source = source
        self._untrained = definition.frozen.keys()
        self._dtype = dtype
        self._faulty: set[str] = set()
        self.name = source.name
        self.settings = source.settings
        self.run = source.run
        self.job = source.job

    def tokenizer(self) -> Tokenizer | None:
        return self._source.tokenizer()

    @property
    def arrays(self) -> Mapping[str, tuple[int, ...]]:
        return self._source.arrays

    def read(self, name: str, index: Index) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):  # `verify` reports what NumPy would warn of.
            part = self._source.read(name, index)
            if name in self._untrained:
                is_faulty = np.isnan(part).any()
            elif part.dtype.itemsize > self._dtype.itemsize:
                is_faulty = not np.isfinite(np.array([part.min(), part.max()]).astype(self._dtype)).all()
            else:
                is_faulty = not np.isfinite(part).all()
        if is_faulty:
            self._faulty.add(name)
        return part

    def verify(self) -> None:
        """Raises a `TrainingError` that names the arrays which were not finite, if there were any."""
        if self._faulty:
            raise TrainingError(
                f"{self.name} has weights that are not finite (NaN or infinite), in "
                f"{listing(sorted(self._faulty), 8)}. Use a checkpoint from before its training diverged."
            )
