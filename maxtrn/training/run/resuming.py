"""Whether a checkpoint may be continued under the present config and data."""

import contextlib
import copy
import dataclasses
import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from maxtrn.checkpoint.saved import Checkpoint, DamageError
from maxtrn.checkpoint.steps import check_seen, saved_steps
from maxtrn.config.checking import bpe_size
from maxtrn.config.fields import Resume
from maxtrn.config.presets import fill_sizes
from maxtrn.config.schema import FIELDS, Config, ModelConfig
from maxtrn.errors import InputError, listing
from maxtrn.hardware import processes
from maxtrn.registry import MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULES
from maxtrn.storage.files import hide_keys, make_folder
from maxtrn.storage.s3 import Place
from maxtrn.tokenizers.tokenizer import Tokenizer
from maxtrn.training.run.progress import LENGTHS, Progress, length_key

_ELSEWHERE = "set another run.dir to start a new run"


def trained_bpe(checkpoints: Place, config: Config) -> Tokenizer | None:
    """A resumed run keeps its own BPE, whatever training one again would give."""
    for step in reversed(saved_steps(checkpoints)) if bpe_size(config.data.tokenizer) else ():
        with contextlib.suppress(DamageError):  # It is reported when the state is restored.
            found = Checkpoint(checkpoints / str(step))
            if found.metadata.get("config", {}).get("data", {}).get("tokenizer") != config.data.tokenizer:
                break
            # Without the template that the run added, so that it reads its data as it did at first.
            tokenizer = found.tokenizer()
            settings = {key: value for key, value in tokenizer.conventions.config.items() if key != "chat_template"}
            return tokenizer.under(dataclasses.replace(tokenizer.conventions, config=settings))
    return None


def check_shared(steps: Sequence[int]) -> None:
    """Every process must have found the same checkpoints, or none."""
    if len({tuple(row) for row in processes.gather(max(steps, default=0), len(steps)).tolist()}) > 1:
        raise InputError(
            "The processes see different checkpoints. Put run.dir on a file system that all share, or on S3."
        )


def check_one_disk(folder: Place) -> None:
    """Every process must see the first one's `folder`. The first save would find that out only after hours of work."""
    if not isinstance(folder, Path) or jax.process_count() == 1:
        return
    mark = folder / f".seen-{processes.gather(secrets.randbits(31))[0, 0]}"
    with contextlib.ExitStack() as stack:
        with processes.together():
            if processes.is_first():
                stack.callback(make_folder(mark, "run.dir").rmdir)
        with processes.together():
            check_seen(mark, folder, jax.process_index())


def code_digests(config: Config) -> dict[str, Any]:
    """A digest of each registered part in use. They compare only within one version of Python."""
    chosen = {MODELS: config.model.name, OBJECTIVES: config.train.objective}
    chosen |= {OPTIMIZERS: config.optimizer.name, SCHEDULES: config.optimizer.schedule}
    digests = {f"the {parts.kind} {name!r}": parts.code_digest(name) for parts, name in chosen.items()}
    return {sys.implementation.cache_tag or "": digests}


def _redefined(saved: dict[str, Any], code: dict[str, Any]) -> list[str]:
    pairs = ((saved.get(python, {}), digests) for python, digests in code.items())
    return [
        f"{part}: its code has changed" for old, new in pairs for part in new if old.get(part, new[part]) != new[part]
    ]


def _changes(saved: dict[str, Any], config: Config) -> dict[str, str]:
    """For each key that differs, a line that shows how. A key newer than the checkpoint had its default."""
    now, lines = config.to_dict(), {}
    # A size newer than the checkpoint is filled in as it is for this run.
    filled = vars(fill_sizes(ModelConfig(**{**saved["model"], "name": config.model.name})))
    saved = {**saved, "model": json.loads(json.dumps(filled)) | saved["model"]}
    saved["data"] = {**saved["data"], "options": hide_keys(saved["data"].get("options", {}))}  # Once stored as given.
    for key, field in FIELDS.items():
        section, name = key.split(".")
        default = json.loads(json.dumps({} if callable(field.default_factory) else field.default))
        if key != "run.dir" and (before := saved.get(section, {}).get(name, default)) != now[section][name]:
            lines[key] = f"{key}: {before!r} -> {now[section][name]!r}"
    return lines


def contents(parts: list[dict[str, Any]]) -> list[Any]:
    """A split of `Corpus.identity`, without the names of its files."""
    return [
        (part["share"], part["tokens"], [digest for _, digest in part["files"]], part.get("classes")) for part in parts
    ]


def _data_changes(saved: dict[str, Any], identity: dict[str, Any]) -> Iterator[str]:
    for split, parts in identity.items():
        if contents(saved[split]) == contents(parts):
            continue
        before, now = (
            {name: digest for part in side for name, digest in part["files"]} for side in (saved[split], parts)
        )
        counts = (sum(part["tokens"] for part in side) for side in (saved[split], parts))
        found = {
            "changed": [name for name in now if before.get(name, now[name]) != now[name]],
            "added": [name for name in now if name not in before and now[name] not in before.values()],
            "removed": [name for name in before if name not in now and before[name] not in now.values()],
        }
        files = "; ".join(f"{verb} {listing(names, 5)}" for verb, names in found.items() if names)
        unit = "examples" if "classes" in next(iter(parts or saved[split])) else "tokens"
        yield (
            f"data.{split}: " + "{:,} -> {:,} {}".format(*counts, unit) + f" ({files or 'another order, mix or split'})"
        )


def check_resumable(
    checkpoint: Checkpoint, config: Config, identity: dict[str, Any], code: dict[str, Any]
) -> tuple[Progress, list[str]]:
    """Where the run stands, and the changes that it can go on with, a line each. Any other is an error."""
    if "config" not in checkpoint.metadata:
        raise InputError(f"{checkpoint.path} was not saved by a Trainer, so {_ELSEWHERE}.")
    changes = _changes(checkpoint.metadata["config"], config)

    def refuse(why: str, lines: list[str], fix: str) -> InputError:
        shown = "".join(f"\n  {line}" for line in lines)
        return InputError(f"{checkpoint.path.parent.parent} {why}:{shown}\n{fix}, or {_ELSEWHERE}.")

    def of_kind(kind: Resume) -> list[str]:
        return [line for key, line in changes.items() if FIELDS[key].metadata["rules"].resume is kind]

    data = list(_data_changes(checkpoint.metadata["data"], identity))
    if refused := of_kind(Resume.FIXED) + (of_kind(Resume.BY_CONTENT) + data if data else []):
        raise refuse("was trained with another model, data or settings", refused, "Undo the change to resume it")
    redefined = _redefined(checkpoint.metadata.get("code", {}), code)
    progress = Progress(**copy.deepcopy(checkpoint.metadata["progress"]))
    progress.stopped &= changes.keys().isdisjoint(LENGTHS)
    if (learning := of_kind(Resume.LEARNING) + redefined) and (progress.stopped or progress.is_at_end(config)):
        why = f"has already trained {checkpoint.step:,} steps, so no step is left for these changes"
        fix = length_key(config)
        fix += f" above {max(checkpoint.step, config.steps):,}" if fix == "train.steps" else ""
        raise refuse(why, learning, f"Raise {fix} to extend it")
    return progress, [*changes.values(), *redefined]
