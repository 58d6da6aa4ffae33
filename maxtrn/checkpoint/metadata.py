"""What a checkpoint's `metadata.json` holds, and how that of an earlier release is brought up to date.

Every reader gets metadata through `upgrade`. When a setting or a stored field is added, renamed or given a new meaning,
this is the one place that must know what earlier releases wrote.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, cast

from maxtrn.config.schema import FIELDS, SECTIONS, LoraConfig, ModelConfig
from maxtrn.errors import InputError, listing
from maxtrn.redaction import redact_config
from maxtrn.storage.files import JsonObject, fingerprint

FORMAT_VERSION = 2

StoredConfig = dict[str, JsonObject]  # By section and then by key, as in `config.json`.
CodeDigests = dict[str, dict[str, str | None]]  # By Python version, and then by registered part.


class StoredProgress(TypedDict):
    """How far a run has come, under the names that are stored. `training.run.progress.Progress` explains each."""

    step: int
    rows: int
    rows_before: int
    skipped_rows: int
    loss: float | None
    skipped_steps: int
    skipped_in_a_row: int
    train_seconds: float
    free_seconds: float
    seconds_a_row: float
    spent_budget: float
    steady_seconds: float
    steady_tokens: int
    validation: JsonObject
    best_val_loss: float | None
    best_score: float | None
    best_step: int | None
    best_validation: JsonObject
    first_validation: JsonObject
    rewarm_after: int
    rewarm_steps: int
    stopped: bool
    stopped_early: bool
    ended_on_best: bool
    changes: list[str]


class StoredConventions(TypedDict):
    """What came with a tokenizer. `tokenizers.tokenizer.Conventions` explains each."""

    config: JsonObject
    generation: JsonObject
    published: bool


class StoredTokenizer(TypedDict):
    kind: str  # "bytes", or "subword" for one that has a `tokenizer.json`.
    bos: int
    eos: int
    conventions: StoredConventions
    digest: NotRequired[str]  # Of `tokenizer.json`. Format 1 has none.


class Metadata(TypedDict):
    """The contents of `metadata.json`, after `upgrade`."""

    format_version: int  # As it was written, since that decides how the arrays are read.
    step: int
    arrays: dict[str, str]  # Each array's type and shape by its dotted name, as in "float32[2, 4]".
    id: str | None  # Random, and shared by copies of the checkpoint. Format 1 has none.
    val_loss: float | None
    score: float | None  # The best checkpoint has the lowest. It is `val_loss`, unless the run watches another metric.
    tokenizer: NotRequired[StoredTokenizer]
    # A Trainer's checkpoint has all of the rest. One saved through `CheckpointStore` alone has none.
    config: NotRequired[StoredConfig]
    progress: NotRequired[StoredProgress]
    data: NotRequired[dict[str, list[JsonObject]]]  # `Corpus.identity()`.
    code: NotRequired[CodeDigests]
    callbacks: NotRequired[dict[str, JsonObject]]  # Each callback's `state_dict()`.
    batches: NotRequired[JsonObject]  # The batch source's `state_dict()`.
    origins: NotRequired[dict[str, JsonObject]]  # Identifies a LoRA base, reference or teacher that is not stored.


def upgrade(stored: Mapping[str, Any], name: str) -> Metadata:
    """Returns the metadata that any release stored, with every field and setting that this release has.

    Args:
        stored: The contents of `metadata.json`, which are left unchanged.
        name: The checkpoint's path, for messages.

    Raises:
        InputError: If the model has a setting that this release does not know, and so would compute something else.
    """
    metadata = {"id": None, "val_loss": None, "score": stored.get("val_loss"), **stored}
    if "tokenizer" in stored:
        conventions = {"config": {}, "generation": {}, "published": False, **stored["tokenizer"].get("conventions", {})}
        metadata["tokenizer"] = {**stored["tokenizer"], "conventions": conventions}
    if is_from_trainer(stored):
        metadata = {"code": {}, "batches": {}, "origins": {}, **metadata}
        metadata["config"] = _upgrade_config(stored["config"], name)
        metadata["progress"] = _upgrade_progress(stored["progress"], stored["callbacks"])
    return cast(Metadata, metadata)


def is_from_trainer(metadata: Mapping[str, object]) -> bool:
    """Returns whether a `Trainer` saved the checkpoint.

    Other callers of `CheckpointStore.save` may add any metadata.
    """
    return {"config", "progress", "data", "callbacks"} <= metadata.keys()


def stored_model_config(metadata: Metadata) -> ModelConfig:
    """Returns the `model.*` settings of a Trainer's checkpoint. A size that is newer than the checkpoint is None."""
    return ModelConfig(**_with_tuples(metadata["config"]["model"]))


def stored_lora_config(metadata: Metadata) -> LoraConfig:
    """Returns the `lora.*` settings of a Trainer's checkpoint."""
    return LoraConfig(**_with_tuples(metadata["config"]["lora"]))


def digest_of(stored: Mapping[str, object]) -> str:
    """Returns the digest that stored metadata should have under the key `digest`. It covers all the other keys."""
    return fingerprint({key: value for key, value in stored.items() if key != "digest"})


def _upgrade_config(stored: StoredConfig, name: str) -> StoredConfig:
    config: StoredConfig = {section: {} for section in SECTIONS}
    for key, field in FIELDS.items():
        section, setting = key.split(".")
        # A new setting's default must do what earlier releases did, or else be replaced below.
        config[section][setting] = stored.get(section, {}).get(setting, _default_as_json(field))

    if "version" not in stored.get("data", {}):
        config["data"] |= {"version": 1, "overlong": "truncate"}

    keys = [f"{section}.{setting}" for section in ("model", "lora") for setting in stored.get(section, {})]
    unknown = [key for key in keys if key not in FIELDS]
    if unknown:
        raise InputError(f"{name} has settings that this maxtrn does not know: {listing(unknown)}. Upgrade maxtrn.")

    # Early releases stored a source's options as given, with any secrets in them.
    return redact_config(config)


def _upgrade_progress(stored: JsonObject, callbacks: JsonObject) -> JsonObject:
    added_since_format_1: JsonObject = {
        "rows_before": 0,
        "skipped_rows": 0,
        "ended_on_best": False,
        "free_seconds": 0.0,
        "seconds_a_row": 0.0,
        "spent_budget": 0.0,
        "best_score": stored["best_val_loss"],
        "best_step": None,
        "best_validation": {},
        "first_validation": {},
        "rewarm_after": 0,
        "rewarm_steps": 0,
        "stopped": False,
        "stopped_early": stored.get("stopped", False) and "EarlyStopping.0" in callbacks,
    }
    return added_since_format_1 | stored


def _default_as_json(field: dataclasses.Field) -> object:
    default = field.default_factory() if callable(field.default_factory) else field.default
    return json.loads(json.dumps(default))


def _with_tuples(section: JsonObject) -> JsonObject:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in section.items()}
