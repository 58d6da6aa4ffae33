"""Decides whether a checkpoint may be continued under the present config, data and code."""

import contextlib
import dataclasses
import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from maxtrn.checkpoint.metadata import CodeDigests, Metadata, is_from_trainer, stored_model_config
from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.checkpoint.steps import saved_steps, wait_until_visible
from maxtrn.config.checking import bpe_size
from maxtrn.config.fields import Resume
from maxtrn.config.idle_keys import idle_keys
from maxtrn.config.job_defaults import as_stored
from maxtrn.config.presets import Shape, fill_sizes
from maxtrn.config.schema import FIELDS, MEMORY_KEYS, Config
from maxtrn.data import hub_datasets
from maxtrn.errors import InputError, listing
from maxtrn.hardware import processes
from maxtrn.logs import warn_once
from maxtrn.pretrained import starting
from maxtrn.registry import MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULES, code_digest
from maxtrn.storage.buckets import described_copy
from maxtrn.storage.files import JsonObject, make_folder
from maxtrn.storage.s3 import Place
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Conventions, Tokenizer
from maxtrn.training.rl.rewards import reward_digests
from maxtrn.training.run.continuing import own_checkpoint
from maxtrn.training.run.progress import Progress, length_key

DataIdentity = dict[str, list[JsonObject]]  # From `Corpus.identity()`: the parts of "train" and of "valid".

_LENGTH_KEYS = ("train.steps", "train.budget_seconds")
_START_ANOTHER = "set another run.dir to start a new run"


def check_resumable(
    checkpoint: Checkpoint, config: Config, data: DataIdentity, code: CodeDigests
) -> tuple[Progress, list[str]]:
    """Returns where the run stands, and a line for each change that it can go on with.

    Raises:
        InputError: If the model, the data or a fixed setting has changed, or if no step is left for a change to what
            is learned.
    """
    metadata = checkpoint.metadata
    if not is_from_trainer(metadata):
        raise InputError(f"{checkpoint.path} was not saved by a Trainer, so {_START_ANOTHER}.")
    changes = _changed_settings(metadata, config)

    def changes_that_are(kind: Resume) -> list[str]:
        return [line for key, line in changes.items() if FIELDS[key].metadata["rules"].resume is kind]

    def refusal(why: str, lines: list[str], fix: str) -> InputError:
        shown = "".join(f"\n  {line}" for line in lines)
        return InputError(f"{checkpoint.path.parent.parent} {why}:{shown}\n{fix}, or {_START_ANOTHER}.")

    refused = changes_that_are(Resume.FIXED)
    if "rl.beta" in changes and 0 in (config.rl.beta, metadata["config"]["rl"]["beta"]):
        refused.append(f"{changes['rl.beta']}, which adds or removes the reference model")
    was_quantised = metadata["config"]["lora"]["base_precision"] == "nf4"
    if config.lora.rank and config.lora.is_quantised != was_quantised:
        refused.append(f"{changes['lora.base_precision']}, which gives the adapters another base")
    changed_data = list(_changed_data(metadata["data"], data))
    if changed_data:
        refused += changes_that_are(Resume.BY_CONTENT) + changed_data
    if refused:
        raise refusal("was trained with another model, data or settings", refused, "Undo the change to resume it")

    progress = Progress.from_stored(metadata["progress"])
    has_other_patience = progress.stopped_early and "train.early_stopping" in changes
    if has_other_patience or any(key in changes for key in _LENGTH_KEYS):
        progress.stopped = progress.stopped_early = False
    changed_code = list(_changed_code(metadata["code"], code))
    affecting_learning = changes_that_are(Resume.LEARNING) + changed_code
    if affecting_learning and (progress.stopped or progress.is_at_end(config)):
        why = f"has already trained {checkpoint.step:,} steps, so no step is left for these changes"
        length = length_key(config)
        if length == "train.steps":
            length += f" above {max(checkpoint.step, config.steps):,}"
        raise refusal(why, affecting_learning, f"Raise {length} to extend it")
    has_other_rewards = any(line.startswith(("rl.reward", "the reward")) for line in affecting_learning)
    if has_other_rewards and config.train.needs.rewards:
        progress.first_validation = {}  # It is no measure of what the new rewards have gained.
        if progress.best_step is not None:
            warn_once(
                f"The rewards have changed, but checkpoints/best and early stopping still compare with the score that "
                f"step {progress.best_step:,} had under the old ones. If their scale differs, "
                f"{_START_ANOTHER}, with this one as model.init_from."
            )
    return progress, [*changes.values(), *changed_code]


def as_it_began(checkpoints: Place, config: Config) -> tuple[Config, Tokenizer | None]:
    """Returns `config` with what the run settled when it began, and the tokenizer to read its data with.

    The tokenizer is None if `data.tokenizer` is to give it. A new run's config is returned as it is.
    """
    newest = _newest_sound(checkpoints)
    if newest:
        config = _keeping_as_many(config, newest.metadata["config"]["checkpoint"])
    checkpoint = newest or _job_on_same_data(config)
    if checkpoint is None:
        return config, starting.tokenizer(config)
    config = as_stored(config, checkpoint.metadata["config"])
    stored = checkpoint.metadata["config"]["data"]
    data = config.data
    config = config.replace(
        "data",
        version=data.version or stored["version"],
        template_date=data.template_date or stored["template_date"],
        train=hub_datasets.pinned(data.train, stored["train"]),
        valid=hub_datasets.pinned(data.valid, stored["valid"] or ""),
    )
    if config.data.version == 1:  # Such a run cut its examples, to a length that its recipe may no longer give.
        seq_len = stored["seq_len"] if config.awaits_seq_len else data.seq_len
        config = dataclasses.replace(config.replace("data", overlong="truncate", seq_len=seq_len), awaits_seq_len=False)

    tokenizer = starting.tokenizer(config)
    if (stored["tokenizer"], stored["tokenizer_pattern"]) != (data.tokenizer, data.tokenizer_pattern):
        return config, tokenizer
    own = checkpoint.tokenizer()
    if bpe_size(data.tokenizer):  # Training it again might give another.
        # The chat template that the run added is left out, so that it reads its data as it did at first.
        settings = {key: value for key, value in own.conventions.config.items() if not key.endswith("_template")}
        return config, own.under(dataclasses.replace(own.conventions, config=settings))
    if config.data.version == 1 and own.definition and data.tokenizer != "bytes":
        # The same files may give another tokenizer now, or be refused, as a rank file of an unknown size is.
        with contextlib.suppress(InputError):
            tokenizer = tokenizer or read_tokenizer(
                described_copy(data.tokenizer, "data.tokenizer"), data.tokenizer_pattern
            )
        return config, own.under(tokenizer.conventions if tokenizer else Conventions())
    if config.model.init_from and not tokenizer:  # The run has begun, so it is too late to ask whether this one fits.
        if own.definition is None:
            return config, ByteTokenizer()
        return config, read_tokenizer(described_copy(data.tokenizer, "data.tokenizer"), data.tokenizer_pattern)
    return config, tokenizer


def stored_memory_settings(checkpoints: Place) -> dict[str, object]:
    """Returns the values of `MEMORY_KEYS` in the newest checkpoint, or nothing for a new run. All processes call it."""
    with processes.together():
        newest = _newest_sound(checkpoints)
    check_same_checkpoints([newest.step] if newest else [])
    if not newest:
        return {}
    names = (key.split(".") for key in MEMORY_KEYS)
    return {f"{section}.{name}": newest.metadata["config"][section][name] for section, name in names}


def _keeping_as_many(config: Config, stored: JsonObject) -> Config:
    """Returns `config` so that it keeps all the checkpoints that the settings `stored` did, unless the user says not.

    A recipe can only keep more. Its lower value may just be the one that an override had replaced.
    """
    kept = config
    for name in ("keep", "keep_best"):
        key = f"checkpoint.{name}"
        asked = config.value(key)
        if key not in config.given and asked < stored[name]:
            kept = kept.replace("checkpoint", **{name: stored[name]})
            warn_once(
                f"{key} stays at the run's {json.dumps(stored[name])}, so that nothing it has kept is deleted. "
                f"To change that, give the override {key}={json.dumps(asked)}."
            )
    return dataclasses.replace(kept, given=config.given)


def _job_on_same_data(config: Config) -> Checkpoint | None:
    """Returns the checkpoint of the run that `train.continue_job` takes over, if that read the same `data.train`."""
    if not (config.train.continue_job and config.model.init_from):
        return None
    checkpoint = own_checkpoint(starting.open_start(config))
    is_same = checkpoint and checkpoint.metadata["config"]["data"]["train"] == config.to_dict()["data"]["train"]
    return checkpoint if is_same else None


def _newest_sound(checkpoints: Place) -> Checkpoint | None:
    """Returns the newest checkpoint whose metadata and tokenizer can be read, if a Trainer saved it."""
    for step in reversed(saved_steps(checkpoints)):
        with contextlib.suppress(DamageError):  # It is reported when the state is restored.
            checkpoint = Checkpoint(checkpoints / str(step))
            if not is_from_trainer(checkpoint.metadata):
                return None
            checkpoint.tokenizer_definition()
            return checkpoint
    return None


def check_same_checkpoints(steps: Sequence[int]) -> None:
    """Raises unless every process has found the same checkpoints. Each passes the `steps` that it has found."""
    found = processes.gather(max(steps, default=0), len(steps))
    if (found != found[0]).any():
        raise InputError(
            "The processes see different checkpoints. Put run.dir on a file system that all share, or on S3."
        )


def check_shared_disk(folder: Place) -> None:
    """Raises unless every process sees the first one's `folder`. The first save would find that out hours later."""
    if not isinstance(folder, Path) or jax.process_count() == 1:
        return
    marker = folder / f".seen-{processes.gather(secrets.randbits(31))[0, 0]}"
    with contextlib.ExitStack() as cleanup:
        with processes.together():
            if processes.is_first():
                make_folder(marker, "run.dir")
                cleanup.callback(marker.rmdir)
        with processes.together():
            wait_until_visible(marker, folder, jax.process_index())


def code_digests(config: Config) -> CodeDigests:
    """Returns a digest of the code of each registered part in use. Digests compare only within one Python version."""
    in_use = {
        MODELS: config.model.name,
        OBJECTIVES: config.train.objective,
        OPTIMIZERS: config.optimizer.name,
        SCHEDULES: config.optimizer.schedule,
    }
    digests = {f"the {registry.kind} {name!r}": registry.code_digest(name) for registry, name in in_use.items()}
    if digests[f"the model {config.model.name!r}"]:
        digests[f"a layer of the model {config.model.name!r}"] = code_digest(_own_layer_classes(config))
    if config.rl.rewards:
        digests |= reward_digests(config)
    return {sys.implementation.cache_tag or "": digests}


def _own_layer_classes(config: Config) -> list[type]:
    """Returns the block, and the configs of the mixers and MLPs, that a user's model has and maxtrn does not."""
    family = MODELS.get(config.model.name)
    classes = [getattr(family, "block", None)]
    for layer in family.layer_configs(Shape(**vars(config.model))):
        classes += [type(layer.mixer), type(layer.mlp)]
    return [item for item in dict.fromkeys(classes) if item and not item.__module__.startswith("maxtrn.")]


def data_contents(parts: Sequence[JsonObject]) -> list[tuple[object, ...]]:
    """Returns what one split of a `DataIdentity` holds, without the names of its files, which may change."""
    contents: list[tuple[object, ...]] = []
    for part in parts:
        digests = [digest for _, digest in part["files"]]
        contents.append((part["share"], part["tokens"], digests, part.get("classes")))
    return contents


def _changed_settings(metadata: Metadata, config: Config) -> dict[str, str]:
    """Returns a line for each key that differs from the checkpoint's, which shows how."""
    # A size that is newer than the checkpoint is filled in as it is for this run, whose model is sure to be registered.
    stored_model = stored_model_config(metadata)
    filled = fill_sizes(dataclasses.replace(stored_model, name=config.model.name))
    filled_as_json = json.loads(json.dumps(vars(filled)))
    stored_values = {key: value for key, value in metadata["config"]["model"].items() if value is not None}
    stored = metadata["config"] | {"model": filled_as_json | stored_values}

    present = config.to_dict()
    # A run may have begun with a key that has no effect, and is refused now.
    idle = [key for key in idle_keys(config) if FIELDS[key].metadata["rules"].resume is not Resume.FREE]
    lines = {}
    for key in FIELDS:
        section, name = key.split(".")
        before = stored[section][name]
        now = present[section][name]
        if before != now and key not in ("run.dir", *idle):
            lines[key] = f"{key}: {before!r} -> {now!r}"
    return lines


def _changed_code(stored: CodeDigests, present: CodeDigests) -> Iterator[str]:
    for python, digests in present.items():
        before = stored.get(python, {})
        for part, digest in digests.items():
            if part in before and before[part] != digest:
                yield f"{part}: its code has changed"


def _changed_data(stored: DataIdentity, present: DataIdentity) -> Iterator[str]:
    for split, parts in present.items():
        stored_parts = stored[split]
        if data_contents(stored_parts) == data_contents(parts):
            continue
        before = sum(part["tokens"] for part in stored_parts)
        now = sum(part["tokens"] for part in parts)
        unit = "examples" if "classes" in (parts or stored_parts)[0] else "tokens"
        how = _changed_files(stored_parts, parts) or "another order, mix or split"
        yield f"data.{split}: {before:,} -> {now:,} {unit} ({how})"


def _changed_files(stored_parts: Sequence[JsonObject], parts: Sequence[JsonObject]) -> str:
    """Names the files that were changed, added or removed. One that was only renamed is none of those."""
    before = {name: digest for part in stored_parts for name, digest in part["files"]}
    now = {name: digest for part in parts for name, digest in part["files"]}
    found = {
        "changed": [name for name in now if name in before and before[name] != now[name]],
        "added": [name for name in now if name not in before and now[name] not in before.values()],
        "removed": [name for name in before if name not in now and before[name] not in now.values()],
    }
    return "; ".join(f"{verb} {listing(names, 5)}" for verb, names in found.items() if names)
