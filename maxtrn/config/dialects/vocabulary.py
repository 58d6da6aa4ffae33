"""Translates a job's tokenizer, and finds the size of its vocabulary when the tokenizer is not on this machine."""

import os
import re

from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.places import exists, local_path
from maxtrn.errors import InputError
from maxtrn.storage.files import read_json

_LLAMA3_SIZE = 128_256
# The size of the vocabulary, by a pattern in the tokenizer's name. The first that matches is used.
_SIZES_BY_NAME = {
    r"llama[-_ ]?v?3": _LLAMA3_SIZE,
    r"qwen[-_ ]?3": 151_669,
    r"qwen[-_ ]?2|distill-qwen": 151_665,
    r"gpt-?2": 50_257,
    r"8x22b": 32_768,
    r"llama|mi[sx]tral": 32_000,
}


def set_tokenizer(job: ForeignJob, name: str | None, size: int | None = None) -> None:
    """Set the tokenizer and the vocabulary's size.

    If the job gives no size and the tokenizer cannot be read here, a well-known name gives it, so that `plan` works.
    """
    job.set("data", tokenizer=name)
    job.set("model", vocab_size=size)
    if not name or size or job.is_overridden("data.tokenizer", "model.vocab_size") or _is_readable(name):
        return
    size = _size_by_name(name, job.settings.get("model.rope_theta"))
    if size:
        job.set("model", vocab_size=size)
        problem = "has no tokenizer.json" if exists(name) else "is not on this machine"
        job.note(f"The tokenizer {name} {problem}. Going by its name, model.vocab_size is {size:,}.")


def _size_by_name(name: str, rope_theta: float | None) -> int | None:
    if rope_theta == 500_000 and "llama" in name.lower():
        return _LLAMA3_SIZE  # Only Llama 3 has this base, whatever its tokenizer's folder is called.
    for pattern, size in _SIZES_BY_NAME.items():
        if re.search(pattern, name, re.IGNORECASE):
            return size
    return None


def _is_readable(name: str) -> bool:
    """Return whether `name` is a local tokenizer that maxtrn reads. A folder may have only a `tokenizer.model`."""
    return os.path.isfile(local_path(name)) or exists(name, "tokenizer.json") or exists(name, "tokenizer.pkl")


def set_gpt2_tokenizer(job: ForeignJob, vocab_file: str | None, size: int | None) -> None:
    """Translate Megatron's GPT2BPETokenizer, which is a `vocab.json` and its merges, or else the published one."""
    path = local_path(vocab_file or "")
    if not os.path.isfile(path):
        set_tokenizer(job, "openai-community/gpt2", size)
    elif exists(path.with_name("tokenizer.json")):
        set_tokenizer(job, str(path.with_name("tokenizer.json")), size)
    elif not job.is_overridden("data.tokenizer"):
        if job.settings.get("train.objective") == "sft":
            raise InputError(f"There is no tokenizer.json beside {path}. Give one, with --config.data.tokenizer=FILE.")
        set_tokenizer(job, None, size or len(read_json(path, allow_repeats=True)))
        job.note(f"{path} gives the vocabulary's size only. To sample text, set data.tokenizer to a tokenizer.json.")


def drop_unneeded_tokenizer(job: ForeignJob) -> None:
    """Let a job that trains on token ids run without a tokenizer that cannot be read here.

    A local path is left out. A hub name may still download, so a note says how to do without it.
    """
    name = job.settings.get("data.tokenizer")
    train = job.settings.get("data.train")
    size = job.our_overrides.get("model.vocab_size") or job.settings.get("model.vocab_size")
    if not (name and size and train) or job.is_overridden("data.tokenizer", "data.train") or _is_readable(name):
        return
    prefixes = [train] if isinstance(train, str) else train
    if not all(exists(f"{prefix}.idx") for prefix in prefixes):
        return
    if name.startswith(("/", "~", ".", "$")) or exists(name):
        del job.settings["data.tokenizer"]
        job.note(f"The data is ids, so the run goes without {name}. To sample text, set data.tokenizer.")
    else:
        job.note(
            f"The data is ids. If {name} cannot be had, add: --config.data.tokenizer=bytes model.vocab_size={size}"
        )
