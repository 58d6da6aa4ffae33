"""Writes a corpus as Megatron's .bin and .idx files, for `maxtrn prepare --output`."""

import contextlib
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from maxtrn.data.batching.examples import Examples
from maxtrn.data.corpus import Corpus
from maxtrn.data.formats.megatron import HEADER, MAGIC, VERSION
from maxtrn.data.parts import Part
from maxtrn.data.streams import Concatenation, Stream
from maxtrn.errors import InputError, TrainingError
from maxtrn.storage.files import make_folder, replacing, write_text

_WINDOW = 2**20  # How many tokens are copied at a time.
_LONGEST = 2**30  # A sequence's length is an int32, so a longer document becomes several sequences.


def write_corpus(corpus: Corpus, prefix: str, *, with_tokenizer: bool) -> list[str]:
    """Writes every document of `corpus`, in a pair of files for each part. Returns the settings that name them."""
    is_folder = prefix.endswith("/")
    prefix = str(Path(prefix).expanduser()).removesuffix(".bin").removesuffix(".idx")
    if is_folder or Path(prefix).is_dir():
        raise InputError(f"--output {prefix} is a folder. Give the start of the files' names, as in {prefix}/corpus.")
    # A held-out slice stays in its part, for `data.split` or `data.holdout` to cut again.
    own_valid = [part for part in corpus.valid if all(part.files is not other.files for other in corpus.train)]
    train = _by_prefix(corpus.train, prefix)
    valid = _by_prefix(own_valid, f"{prefix}_valid")
    parts = train | valid
    if any(isinstance(part.content, Examples) or not part.files for part in parts.values()):
        raise InputError("--output writes documents, with no replies, labels or synthetic ids. Use it on text for lm.")
    if masked := [file.name for file in corpus.files if file.footer.has_context]:
        raise InputError(
            f"{masked[0]} masks some of its ids, and Megatron's files hold no masks. Train on it as it is."
        )

    settings = [f"data.train={_blend(train)}"]
    paths = [Path(name + suffix) for name in parts for suffix in (".bin", ".idx")]
    tokenizer_path = Path(f"{prefix}_tokenizer.json")
    if valid:
        settings.append(f"data.valid={_blend(valid)}")
    if with_tokenizer:
        settings.append(f"data.tokenizer={tokenizer_path}")
        paths.append(tokenizer_path)
    for path in paths:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists, and is never overwritten. Remove it, or give another --output.")

    make_folder(tokenizer_path.parent, "--output")
    try:
        # No file takes its name until all are written, and an index takes its own after its data.
        with contextlib.ExitStack() as stack:
            for name, part in parts.items():
                index = stack.enter_context(replacing(Path(f"{name}.idx")))
                data = stack.enter_context(replacing(Path(f"{name}.bin")))
                write_indexed(Concatenation(part.files), corpus.vocab_size, data, index)
            if with_tokenizer:
                write_text(tokenizer_path, corpus.tokenizer.library().to_str())
    except OSError as error:
        raise TrainingError(
            f"Could not write {prefix}: {error.strerror}. Make room, or give another --output."
        ) from None
    return settings


def _by_prefix(parts: Sequence[Part], prefix: str) -> dict[str, Part]:
    return {prefix if len(parts) == 1 else f"{prefix}_{index}": part for index, part in enumerate(parts)}


def _blend(parts: dict[str, Part]) -> str:
    """Returns the value of `data.train` that names these prefixes with their weights."""
    if len(parts) == 1:
        return next(iter(parts))
    return " ".join(f"{part.weight!r} {shlex.quote(prefix)}" for prefix, part in parts.items())


def write_indexed(stream: Stream, vocab_size: int, data: BinaryIO, index: BinaryIO) -> None:
    """Writes a sequence for each document, in the dtype that Megatron picks for the vocabulary."""
    dtype_code, dtype = (8, np.dtype("<u2")) if vocab_size < 65500 else (4, np.dtype("<i4"))
    index.write(bytes(HEADER.size))
    sequences = 0
    documents = 0
    last_start = 0  # The token at which the last sequence so far starts.
    # The index's later arrays wait on disk, so that memory does not grow with the number of documents.
    with tempfile.SpooledTemporaryFile(2**22) as offsets, tempfile.SpooledTemporaryFile(2**22) as boundaries:
        for start in range(0, len(stream), _WINDOW):
            chunk = stream.read(start, min(start + _WINDOW, len(stream)))
            data.write(chunk.tokens.astype(dtype).tobytes())
            document_starts = chunk.starts + start if start else np.union1d(chunk.starts, [0])
            is_too_long = start - last_start >= _LONGEST
            sequence_starts = np.union1d(document_starts, [start]) if is_too_long else document_starts
            # A sequence's length is known when the next one starts.
            lengths = np.diff(sequence_starts, prepend=[last_start] if start else np.zeros(0, int))
            index.write(lengths.astype("<i4").tobytes())
            offsets.write((sequence_starts * dtype.itemsize).astype("<i8").tobytes())
            boundaries.write((sequences + sequence_starts.searchsorted(document_starts)).astype("<i8").tobytes())
            sequences += len(sequence_starts)
            documents += len(document_starts)
            last_start = sequence_starts.max(initial=last_start)
        index.write(np.array(len(stream) - last_start, "<i4").tobytes())
        boundaries.write(np.array(sequences, "<i8").tobytes())
        for waiting in (offsets, boundaries):
            waiting.seek(0)
            shutil.copyfileobj(waiting, index)
    index.seek(0)
    index.write(HEADER.pack(MAGIC, VERSION, dtype_code, sequences, documents + 1))
