"""Translates a job's data, starting weights and run directory, which all the tools describe in much the same way."""

import math
import os
from pathlib import Path

from maxtrn.config.dialects.arguments import Unresolved
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.errors import InputError
from maxtrn.storage.s3 import is_url

DataPaths = str | list[str] | dict[str, float]  # A value of `data.train`: a path, several paths, or a weighted mix.
KEEP_ALL = 1_000_000  # A `checkpoint.keep` that deletes nothing.
_OUR_SUBFOLDER = "maxtrn"
_THEIR_CHECKPOINTS = ("*.ckpt", "*/*.ckpt", "latest_checkpointed_iteration.txt", "iter_*")


def exists(*parts: str | Path) -> bool:
    """Return whether the joined path exists.

    A path from another machine may be closed to this user, or name an unknown user's home. `pathlib` raises for those.
    """
    return os.path.exists(os.path.expanduser(os.path.join(*parts)))


def local_path(name: str | Path) -> Path:
    """Return `name` with `~` expanded. An unknown user's home is left as it is."""
    return Path(os.path.expanduser(name))


def read_blend(job: ForeignJob, key: str) -> DataPaths | None:
    """Read Megatron's `WEIGHT PREFIX WEIGHT PREFIX` as a mix, or bare prefixes as a list. It may be text or a list."""
    written = job.values.get(key)
    if isinstance(written, Unresolved) and written.is_blank:
        job.values[key] = f"<give {key}>"
        if "data.train" not in job.our_overrides:
            job.note(f"{key} is ???. Give it before training.")
        return job.get(key, str)

    value = job.raw(key)
    if isinstance(value, str) and not (exists(value) or exists(f"{value}.idx")):  # One real path may have spaces.
        value = value.split()
    if not value:
        return None
    items = value if isinstance(value, list) else [value]
    words = [os.path.expandvars(str(item).strip()) for item in items]
    if len(words) == 1:
        return words[0]
    if _parse_weight(words[0]) is None:
        return words

    weights = [_parse_weight(word) for word in words[::2]]
    if len(words) % 2 or any(weight is None or weight < 0 for weight in weights) or not any(weights):
        raise InputError(f"{key} must be prefixes, or a weight before each prefix, not {' '.join(words):.200}.")
    mix: dict[str, float] = {}
    for weight, prefix in zip(weights, words[1::2], strict=True):
        if weight:
            mix[prefix] = mix.get(prefix, 0) + weight
    return mix if len(mix) > 1 else next(iter(mix))


def _parse_weight(word: str) -> float | None:
    try:
        weight = float(word)
    except ValueError:
        return None
    return weight if math.isfinite(weight) else None


def read_split(job: ForeignJob, key: str) -> str | None:
    """Read Megatron's split, which may be text or a list, as a value for `data.split`."""
    split = job.raw(key)
    return str(split).strip("[]").replace(" ", "") if split else None


def set_document_boundaries(job: ForeignJob, prefix: str, *, has_learned_positions: bool) -> None:
    """Translate what happens where one document ends and the next begins. `prefix` starts the tool's keys."""
    resets_attention = job.is_on(f"{prefix}reset_attention_mask")
    resets_positions = job.is_on(f"{prefix}reset_position_ids")
    # Rotary positions are relative, so resetting them changes nothing.
    if resets_positions != resets_attention and has_learned_positions:
        job.refuse(f"{prefix}reset_position_ids", "positions start again exactly where attention does")
    masks_first_token = job.is_on(f"{prefix}eod_mask_loss")
    job.set("data", attend_across_documents=not resets_attention, learn_document_starts=not masks_first_token)


def set_validation(job: ForeignJob, every: int, tokens: int | None) -> None:
    """Validate every `every` steps, on `tokens` tokens of the held-out data. 0 turns it off, and None means all."""
    if tokens == 0 or job.settings.get("data.train") != "synthetic":
        job.set("data", holdout=0.0)
    if tokens == 0:
        job.settings.pop("data.valid", None)
        job.set("train", eval_every=0)
        return
    job.set("train", eval_every=every)
    if "data.split" in job.settings:
        job.set("data", holdout_max_tokens=tokens or 2**62)


def set_min_lr(job: ForeignJob, key: str, min_lr: float) -> None:
    """Set `optimizer.min_lr_ratio` from `min_lr`, which is the value of the tool's `key`."""
    peak = job.settings["optimizer.lr"]
    if not 0 <= min_lr <= peak:
        raise InputError(f"{key}={min_lr:g} must be from 0 to the peak rate, {peak:g}. Change one of them.")
    # Rounded, so that a recipe shows 0.1 and not 0.09999999999999999.
    job.set("optimizer", min_lr_ratio=float(f"{min_lr / peak:.15g}") if peak else 0.0)


def set_start(job: ForeignJob, checkpoint: str | None, *, continues: bool) -> None:
    """Start from the weights of `checkpoint`, if there is one. With `continues`, take over its step too."""
    if checkpoint or job.is_overridden("model.init_from"):
        # A checkpoint brings its own dropout unless the settings give one, so the job's must be spelt out.
        defaults = job.family_defaults
        job.set("model", dropout=defaults.get("dropout"), attention_dropout=defaults.get("attention_dropout"))
    if not checkpoint:
        return
    job.set("model", init_from=checkpoint)
    if "model.init_from" not in job.our_overrides:
        job.set("train", continue_job=continues)
        if not exists(checkpoint):
            job.set("run", defer_init=True)


def set_run_dir(job: ForeignJob, *parts: str) -> Path | None:
    """Set `run.dir` to the joined `parts`, and return the folder of the tool's own checkpoints there, if it has any.

    In that case the run goes in a subfolder, so that the tool's files are left alone.
    """
    if is_url(parts[0]):  # As a `Path` it would lose a slash, and pass for a local folder.
        job.set("run", dir=os.path.join(*parts))
        return None
    folder = Path(*parts)
    checkpoints = local_path(folder) / "checkpoints"
    has_checkpoints = exists(checkpoints) and any(any(checkpoints.glob(pattern)) for pattern in _THEIR_CHECKPOINTS)
    if has_checkpoints or exists(folder, _OUR_SUBFOLDER, "config.json"):
        folder /= _OUR_SUBFOLDER
    job.set("run", dir=str(folder))
    return checkpoints if has_checkpoints else None


def note_bucket_not_searched(job: ForeignJob, key: str) -> None:
    """For a job that resumes by itself, note that the tool's checkpoints in S3 are not found. `key` can name one."""
    folder = job.settings["run.dir"]
    if is_url(folder) and not job.is_overridden("run.dir"):
        job.note(
            f"Only maxtrn's own checkpoints are looked for in {folder}. To go on from one of {job.tool}'s, "
            f"give it as {key}, and set run.dir to a new folder."
        )
