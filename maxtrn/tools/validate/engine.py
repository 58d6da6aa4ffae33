"""A trial as the job that maxtrn's worker runs: translated, shrunk if asked, overridden, and checked."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.checking import flatten, unknown_key
from maxtrn.config.fields import kind_of
from maxtrn.config.layouts import check_layout
from maxtrn.config.loading import default_config
from maxtrn.config.overrides import apply_overrides, assign, is_setting
from maxtrn.config.presets import lookup
from maxtrn.config.schema import FIELDS, SYNTHETIC, Config
from maxtrn.errors import InputError
from maxtrn.pretrained.resolving import resolve
from maxtrn.tools.validate.frameworks.base import ROWS, Translation

_AXES = ("tensor", "stage", "context", "expert")
_SHRUNK = {
    **{"model.layers": 2, "model.width": 64, "model.heads": 4, "model.kv_heads": 2, "model.head_dim": 16},
    **{"model.mlp_width": 128, "model.vocab_size": 512, "data.seq_len": 64, "data.micro_batch_size": None},
    # At a large model's rate, a few steps would not move the loss by more than its noise.
    **{"optimizer.lr": 5e-3, "optimizer.warmup_steps": 2},
}
_SHRUNK_ROWS, _SHRUNK_DEVICES = 4, 2
# A suite says how long a run is, and what it logs and saves.
_OURS = {
    **{"train.log_every": 1, "train.log_format": "maxtrn", "train.tensorboard": False, "train.sample_tokens": 0},
    **{"checkpoint.every": 0, "checkpoint.keep_best": False, "train.budget_seconds": None, "train.epochs": None},
}


@dataclasses.dataclass(frozen=True)
class Job:
    """`settings` are those that differ from the defaults, by dotted key. With no `data.train`, text is generated."""

    settings: dict[str, Any]
    rows_per_device: float | None
    steps: int  # Those that are measured. `train.steps` may add some that are only traced.
    save_step: int = 0  # For the resume check: where the one checkpoint is.
    changes: tuple[str, ...] = ()  # What shrinking and overrides made of the workload, in words.

    def changed(self, steps: int, **fields: Any) -> "Job":
        settings = {**self.settings, "train.steps": steps, **fields.pop("settings", {})}
        return dataclasses.replace(self, steps=steps, settings=settings, **fields)

    def config(self, devices: int | None = None) -> Config:
        """On `devices` devices. Without their count, the batch is one that any mesh divides."""
        config = _assigned(self.settings)
        if self.rows_per_device:
            micro, spans = config.data.micro_batch_size or 1, math.prod(max(1, config.mesh[axis]) for axis in _AXES)
            any_mesh = (
                micro * spans * max(1, config.mesh.fsdp) * (config.mesh.data or 1) * (config.mesh.microbatches or 1)
            )
            config.data.batch_size = max(1, round(self.rows_per_device * devices)) if devices else any_mesh
        return resolve(config)


def is_ours(override: str) -> bool:
    """Whether `KEY=VALUE` sets one of maxtrn's settings, and not a key of the suite's config."""
    return is_setting(key := override.partition("=")[0]) or key == ROWS


def _assigned(settings: dict[str, Any]) -> ConfigDict:
    config = default_config()
    for key, value in settings.items():
        if key in FIELDS and isinstance(value, str) and kind_of(FIELDS[key])[0] in (bool, int, float):
            apply_overrides(config, [f"{key}={value}"])  # As in CVS's configs, a number may be a string.
        elif key in FIELDS:
            assign(config, key, value)
        elif is_setting(key):
            section, name, option = key.split(".")
            assign(config, f"{section}.{name}", {**config[section][name], option: value})
        else:
            raise unknown_key(key)
    return config


def _shrunk(settings: dict[str, Any], hosts: int) -> dict[str, Any]:
    """Each kind of parallelism keeps two devices, for as long as there are any."""
    small, left = dict[str, Any](_SHRUNK), _SHRUNK_DEVICES * hosts
    for key in (f"mesh.{axis}" for axis in _AXES):
        small[key] = 2 if settings.get(key, 1) != 1 and left % 2 == 0 else 1
        left //= small[key]
    if settings.get("model.experts") or lookup(settings.get("model.name", "tiny"))[1]["experts"]:
        small |= {"model.experts": 4, "model.experts_per_token": 2}
    fsdp = 1 if settings.get("mesh.fsdp", 1) == 1 else -1
    return small | {"mesh.fsdp": fsdp, "mesh.data": None, "mesh.cpu_devices": _SHRUNK_DEVICES}


def make_job(translation: Translation, steps: int, overrides: Sequence[str], shrink: bool, hosts: int) -> Job:
    """Raises `InputError` for whatever can be refused without seeing the devices."""
    settings, rows = {**translation.settings, "train.steps": steps}, translation.rows_per_device
    before = flatten(_assigned(settings)) | {ROWS: rows}
    config = _assigned(settings | _shrunk(settings, hosts) if shrink else settings)
    rows = _SHRUNK_ROWS if shrink else rows
    for override in overrides:
        key, _, text = override.partition("=")
        if key == ROWS:
            rows = _rows(text)
        else:
            apply_overrides(config, [override])
            rows = None if key == "data.batch_size" else rows
    after = flatten(config) | {ROWS: rows}
    changes = tuple(f"{key}={value}" for key, value in after.items() if value != before[key] and value is not None)
    usual = flatten(default_config())
    settings = {key: value for key, value in flatten(config).items() if value != usual[key]}
    settings = {key: x.to_dict() if isinstance(x, ConfigDict) else x for key, x in settings.items()}
    if settings.get("data.train", SYNTHETIC) == SYNTHETIC:
        # Random ids cannot be learned. The generated text can, and as bytes it needs no download.
        settings = {key: value for key, value in settings.items() if key not in ("data.train", "data.tokenizer")}
        settings |= {"data.attend_across_documents": True}
        settings |= {} if settings.get("train.eval_every") else {"data.holdout": 0.0}
    if imports := settings.get("run.imports"):
        settings["run.imports"] = [os.path.abspath(name) if os.path.isfile(name) else name for name in imports]
    job = Job(settings | _OURS, rows, 0, changes=changes).changed(config.train.steps or steps)
    check_layout(job.config())
    return job


def _rows(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{ROWS} must be a number above 0, not {text!r}.")
