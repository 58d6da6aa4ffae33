"""Writing tokens as Megatron's .bin and .idx."""

import contextlib
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from maxtrn.data.batching.examples import Examples
from maxtrn.data.cache.token_stream import FileStream, Stream
from maxtrn.data.corpus import Corpus, Part
from maxtrn.data.formats.megatron import HEADER, MAGIC, VERSION
from maxtrn.errors import InputError, TrainingError
from maxtrn.storage.files import make_folder, replacing, write_text

_WINDOW = 2**20
_LONGEST = 2**30  # A sequence's length is an int32, so a longer document becomes several.


def write_corpus(corpus: Corpus, prefix: str, *, with_tokenizer: bool) -> list[str]:
    """Write every document of `corpus`, a pair of files for each part. Returns the settings that name them."""
    is_folder = prefix.endswith("/")
    prefix = str(Path(prefix).expanduser()).removesuffix(".bin").removesuffix(".idx")
    if is_folder or Path(prefix).is_dir():
        raise InputError(f"--output {prefix} is a folder. Give the start of the files' names, as in {prefix}/corpus.")
    # A held-out slice stays in its part, for `data.split` or `data.holdout` to cut again.
    valid = [part for part in corpus.valid if all(part.files is not other.files for other in corpus.train)]
    parts: dict[str, Part] = {}
    settings = []
    for key, stem, group in (("train", prefix, corpus.train), ("valid", f"{prefix}_valid", valid)):
        named = {stem if len(group) == 1 else f"{stem}_{index}": part for index, part in enumerate(group)}
        value = stem if len(group) == 1 else " ".join(f"{p.weight!r} {shlex.quote(name)}" for name, p in named.items())
        settings += [f"data.{key}={value}"] * bool(group)
        parts |= named
    if any(isinstance(part.stream, Examples) or not part.files for part in parts.values()):
        raise InputError("--output writes documents, with no replies, labels or synthetic ids. Use it on text for lm.")
    tokenizer = Path(f"{prefix}_tokenizer.json")
    for path in [Path(name + end) for name in parts for end in (".bin", ".idx")] + [tokenizer] * with_tokenizer:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists, and is never overwritten. Remove it, or give another --output.")
    make_folder(tokenizer.parent, "--output")
    try:
        # No file takes its name until all are written, and an index takes its own after its data.
        with contextlib.ExitStack() as stack:
            for name, part in parts.items():
                index, data = (stack.enter_context(replacing(Path(name + end))) for end in (".idx", ".bin"))
                write_indexed(FileStream(part.files), corpus.vocab_size, data, index)
            if with_tokenizer:
                write_text(tokenizer, corpus.tokenizer.library().to_str())
    except OSError as error:
        raise TrainingError(
            f"Could not write {prefix}: {error.strerror}. Make room, or give another --output."
        ) from None
    return settings + [f"data.tokenizer={tokenizer}"] * with_tokenizer


def write_indexed(stream: Stream, vocab_size: int, data: BinaryIO, index: BinaryIO) -> None:
    """A sequence for each document, in the type that Megatron picks for the vocabulary."""
    code, dtype = (8, np.dtype("<u2")) if vocab_size < 65500 else (4, np.dtype("<i4"))
    index.write(bytes(HEADER.size))
    sequences, documents, last = 0, 0, 0
    # The later arrays wait on disk, so that memory does not grow with the number of documents.
    with tempfile.SpooledTemporaryFile(2**22) as offsets, tempfile.SpooledTemporaryFile(2**22) as marks:
        for start in range(0, len(stream), _WINDOW):
            tokens, starts = stream.read(start, min(start + _WINDOW, len(stream)))
            data.write(tokens.astype(dtype).tobytes())
            opening = np.union1d(starts, [0]) if not start else starts + start
            cuts = np.union1d(opening, [start]) if start - last >= _LONGEST else opening
            index.write(np.diff(cuts, prepend=[last] if start else np.zeros(0, int)).astype("<i4").tobytes())
            offsets.write((cuts * dtype.itemsize).astype("<i8").tobytes())
            marks.write((sequences + cuts.searchsorted(opening)).astype("<i8").tobytes())
            sequences, documents, last = sequences + len(cuts), documents + len(opening), cuts.max(initial=last)
        index.write(np.array(len(stream) - last, "<i4").tobytes())
        marks.write(np.array(sequences, "<i8").tobytes())
        for waiting in (offsets, marks):
            waiting.seek(0)
            shutil.copyfileobj(waiting, index)
    index.seek(0)
    index.write(HEADER.pack(MAGIC, VERSION, code, sequences, documents + 1))
