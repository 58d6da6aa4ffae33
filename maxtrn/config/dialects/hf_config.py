"""The `config.json` that gives the shape of NxD Training's `hf` models, which are Llama or Mixtral."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxtrn.config.dialects import shapes
from maxtrn.config.dialects.job import Job, local
from maxtrn.config.dialects.yaml_files import read_bytes
from maxtrn.config.fields import check_value
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError

KEY = "model.model_config"
_PLACEHOLDER = "/home/ubuntu/config.json"  # In all of the tool's examples.
_SIZES = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "num_attention_heads": "heads",
    "intermediate_size": "mlp_width",
    "vocab_size": "vocab_size",
}
_OTHERS = {
    "num_key_value_heads": "kv_heads",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
    "max_position_embeddings": "max_positions",
    "tie_word_embeddings": "tie_embeddings",
    "initializer_range": "init_std",
    "attention_dropout": "attention_dropout",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
}
# The presets of each width: Llama 2's, 3's and 3.1's.
_PUBLISHED = {
    4096: ("llama2_7b", "llama3_8b", "llama3_1_8b"),
    5120: ("llama2_13b", None, None),
    8192: ("llama2_70b", "llama3_70b", "llama3_1_70b"),
    16_384: (None, "llama3_1_405b", "llama3_1_405b"),
}


def put_model(job: Job, written: Mapping[str, Any], *, is_mixtral: bool, scales_gates: bool) -> None:
    """`written` are the YAML's values before any override."""
    name = job.location(KEY) or ""
    places = [start / local(name) / end for start in (Path(), job.path.parent) for end in ("", "config.json")]
    path, is_named = next(filter(os.path.isfile, places if name else ()), None), job.is_given_later("model.name")
    if path:
        job.put("model", **_read(path, is_mixtral), norm="rms", activation="swiglu", rotary_fraction=1.0)
    elif name == _PLACEHOLDER and not is_named and (preset := "mixtral_8x7b" if is_mixtral else _published(written)):
        job.put("model", name=preset)
        job.note(f"{KEY}={name} does not exist. Going by the file's sizes, the model is the published {preset}.")
    elif is_named or job.is_given_later("model.init_from"):
        job.skip(KEY, "it is not on this machine, and an override names the model")
    else:
        raise InputError(
            f"{KEY}={name} does not exist, and the model's shape is in that file. "
            f"Give {KEY}=FILE, or name a preset, as in --config.model.name=llama3_8b."
        )
    _put_overrides(job, is_mixtral)
    if path:
        shapes.put_family(job, scales_gates=scales_gates)


def _put_overrides(job: Job, is_mixtral: bool) -> None:
    """These few keys of the YAML outrank the `config.json`, unless they are -1."""
    longest = job.settings.get("model.max_positions", 0) if is_mixtral else 0
    for theirs, ours, kind in (
        ("num_layers", "layers", int),
        ("hidden_size", "width", int),
        ("rope_theta", "rope_theta", float),
        ("max_position_embeddings", "max_positions", int),
    ):
        if (value := job.get(f"model.{theirs}", kind, -1)) != -1:
            job.put("model", **{ours: max(value, longest) if ours == "max_positions" else value})


def _published(written: Mapping[str, Any]) -> str | None:
    width, positions = written.get("model.hidden_size"), written.get("model.max_position_embeddings")
    release = 0 if written.get("model.rope_theta") != 500_000 else 2 if positions == 131_072 else 1
    return _PUBLISHED[width][release] if isinstance(width, int) and width in _PUBLISHED else None


def _read(path: Path, is_mixtral: bool) -> dict[str, Any]:
    try:
        config = {**json.loads(read_bytes(path))}
        rotary = {**(config.get("rope_parameters") or {})}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{KEY}: {path} is not a JSON object ({error}). Correct it.") from None
    defaults = {"rms_norm_eps": 1e-5 if is_mixtral else 1e-6, "rope_theta": 1e6 if is_mixtral else 1e4}
    if "rope_theta" in rotary:
        defaults["rope_theta"] = rotary.pop("rope_theta")
    config = {**defaults, "rope_scaling": rotary if rotary.get("factor") else None} | {
        key: value for key, value in config.items() if value is not None
    }
    if missing := [key for key in _SIZES if key not in config]:
        raise InputError(f"{KEY}: {path} has no {missing[0]}. Give the config.json of a Llama or a Mixtral.")
    if config.get("hidden_act", "silu") != "silu":
        raise InputError(f"{KEY}: {path} has the hidden_act {config['hidden_act']!r:.40}. Only silu translates.")
    names = _SIZES | _OTHERS | ({"sliding_window": "sliding_window"} if is_mixtral else {})
    return {
        ours: check_value(f"{theirs} in {path}", FIELDS[f"model.{ours}"], config[theirs])
        for theirs, ours in names.items()
        if config.get(theirs) is not None
    }
