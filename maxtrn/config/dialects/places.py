"""A job's data, starting weights and run directory, which all the tools describe much alike."""

import math
import os
from pathlib import Path
from typing import Any

from maxtrn.config.dialects.job import Job, Unresolved, is_here, local
from maxtrn.errors import InputError
from maxtrn.storage.s3 import is_url

_OWN_FOLDER = "maxtrn"


def _weight(word: str) -> float | None:
    try:
        return float(word) if math.isfinite(float(word)) else None
    except ValueError:
        return None


def blend(job: Job, key: str) -> Any:
    """Megatron's `W1 PREFIX1 W2 PREFIX2` as a mix, and bare prefixes as a list. It may be text or a list."""
    if isinstance(blank := job.values.get(key), Unresolved) and blank.is_blank:
        job.values[key] = wanted = f"<give {key}>"
        if "data.train" not in job.later:
            job.note(f"{key} is ???. Give it before training.")
        return job.get(key, str, wanted)
    value = job.get(key)
    if isinstance(value, str):
        value = [value] if is_here(value) or is_here(f"{value}.idx") else value.split()
    words = [os.path.expandvars(str(word).strip()) for word in (value if isinstance(value, list) else [value])]
    if not value:
        return None
    if len(words) == 1 or _weight(words[0]) is None:
        return words[0] if len(words) == 1 else words
    weights = [_weight(word) for word in words[::2]]
    if len(words) % 2 or any(weight is None or weight < 0 for weight in weights) or not any(weights):
        raise InputError(f"{key} must be prefixes, or a weight before each prefix, not {' '.join(words):.200}.")
    mix: dict[str, float] = {}
    for weight, prefix in zip(weights, words[1::2], strict=True):
        if weight:
            mix[prefix] = mix.get(prefix, 0) + weight
    return mix if len(mix) > 1 else next(iter(mix))


def shares(job: Job, key: str) -> Any:
    """Megatron's split, which may be text or a list, as `data.split`."""
    split = job.get(key)
    return split and str(split).strip("[]").replace(" ", "")


def put_documents(job: Job, prefix: str, *, has_learned_positions: bool) -> None:
    """What happens where one document ends and the next begins. Rotary positions are relative, so need no reset."""
    apart = job.get(f"{prefix}reset_attention_mask", bool, False)
    if job.get(f"{prefix}reset_position_ids", bool, False) != apart and has_learned_positions:
        job.refuse(f"{prefix}reset_position_ids", "positions start again exactly where attention does")
    starts = not job.get(f"{prefix}eod_mask_loss", bool, False)
    job.put("data", attend_across_documents=not apart, learn_document_starts=starts)


def put_validation(job: Job, every: int, tokens: int | None) -> None:
    """Validation on `tokens` of what is held out: none at 0, and all at None."""
    if tokens == 0 or job.settings.get("data.train") != "synthetic":
        job.put("data", holdout=0.0)
    if tokens == 0:
        job.settings.pop("data.valid", None)
        job.put("train", eval_every=0)
        return
    job.put("train", eval_every=every)
    if "data.split" in job.settings:
        job.put("data", holdout_max_tokens=tokens or 2**62)


def put_start(job: Job, source: str | None, *, continues: bool) -> None:
    if source or job.is_given_later("model.init_from"):
        # A checkpoint brings its own dropout, unless the settings give one.
        job.put("model", **{name: job.implied.get(name) for name in ("dropout", "attention_dropout")})
    if not source:
        return
    job.put("model", init_from=source)
    job.put("train", continue_job=continues if "model.init_from" not in job.later else None)
    if not is_here(source) and "model.init_from" not in job.later:
        job.put("run", defer_init=True)


def put_run_dir(job: Job, *parts: str) -> Path | None:
    """Returns the tool's own folder of checkpoints, if it has any there. The run then keeps to a folder beside them."""
    if is_url(parts[0]):  # As a `Path` it would lose a slash, and pass for a local folder.
        job.put("run", dir=os.path.join(*parts))
        return None
    folder = Path(*parts)
    theirs = local(folder) / "checkpoints"
    signs = ("*.ckpt", "*/*.ckpt", "latest_checkpointed_iteration.txt", "iter_*")
    has_theirs = is_here(theirs) and any(next(theirs.glob(sign), None) for sign in signs)
    is_apart = has_theirs or is_here(folder, _OWN_FOLDER, "config.json")
    job.put("run", dir=str(folder / _OWN_FOLDER if is_apart else folder))
    return theirs if has_theirs else None


def note_unsearched(job: Job, key: str) -> None:
    """For a job that takes up its newest checkpoint. `key` is the tool's for naming one instead."""
    if is_url(folder := job.settings["run.dir"]) and not job.is_given_later("run.dir"):
        job.note(
            f"Only maxtrn's own checkpoints are looked for in {folder}. To go on from one of {job.tool}'s, "
            f"give it as {key}, and set run.dir to a new folder."
        )
