"""Tells from a file's name which split of a dataset it holds, as in `train.jsonl` or `test/part-0.parquet`."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import TypeVar

from maxtrn.data.formats.table import FORMATS, plain_suffix

File = TypeVar("File", bound=PurePath)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def files_by_split(files: Sequence[File], folder: PurePath) -> dict[str, list[File]]:
    """Returns `files`, which are in `folder`, under `train`, `validation` and `test`. Those that name none are `train`.

    A word such as "test" among others counts only in a table's name, and only if another file is named for training.
    `the_test.txt` is more likely a story than a split.
    """
    names = {file: _words(file.relative_to(folder)) for file in files}
    has_train = any(_SPLITS.get(word) == "train" for parts in names.values() for words in parts for word in words)
    found: dict[str, list[File]] = {}
    for file, parts in names.items():
        is_text = plain_suffix(file) in FORMATS["text"].suffixes
        telling = [words for words in parts if len(words) == 1 or (has_train and not is_text)]
        if is_text and has_train:  # As in wiki.valid.txt.
            telling.append(file.name.lower().split(".")[1:-1])
        splits = [_SPLITS[word] for words in telling for word in words if word in _SPLITS]
        found.setdefault("train" if "train" in splits or not splits else splits[0], []).append(file)
    return found


def _words(path: PurePath) -> list[list[str]]:
    """Returns the words of each folder's name and of the file's, without endings and the numbers of shards."""
    name = path.name.lower().rpartition(plain_suffix(path) or ".")[0] or path.name.lower()
    parts = [*(folder.lower() for folder in path.parts[:-1]), re.sub(r"-\d+-of-\d+.*", "", name)]
    return [re.findall(r"[a-z]+", part) for part in parts]
