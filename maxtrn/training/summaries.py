"""What a run says of itself as it starts, and in `summary.json` as it ends."""

import importlib.metadata
import platform
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from maxtrn.config.schema import PAIRED
from maxtrn.data.corpus import Part
from maxtrn.data.tuning import accounts
from maxtrn.hardware import host, runtime
from maxtrn.models.definition import count
from maxtrn.version import __version__

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")


def _tokens(parts: Sequence[Part]) -> str:
    total = sum(part.weight for part in parts)
    return "; ".join(
        (f"{part.weight / total:.0%} " if len(parts) > 1 else "")
        + (f"{part.name} ({part.size})" if part.files else part.name)
        for part in parts
    )


def _adapters(trainer: "Trainer") -> str:
    lora, model = trainer.config.lora, trainer.setup.model
    if not lora.rank:
        return ""
    layers = sorted({name.split(".")[-2] for name in model.params if name.endswith(".lora_b")})
    return f"rank {lora.rank}, scale {lora.scale:g}, on {', '.join(layers)}: {count(model.params):,} trained parameters"


def _dialogues(trainer: "Trainer") -> dict[str, str]:
    corpus, train, data = trainer.corpus, trainer.config.train, trainer.config.data
    if not corpus.train[0].has_replies:
        return {}
    each = sum(len(part.stream) for part in corpus.train) / trainer.data.rows_per_epoch
    reference = f", reference {train.reference}" * (train.objective == "dpo")
    return {
        "rows": accounts(corpus.files, data.seq_len),
        "packing": f"{each:.1f} examples a row, {trainer.data.fill:.1%} real tokens",
        "objective": train.objective + reference + ", with dropout off" * (train.objective in PAIRED),
    }


def _changed(changes: Sequence[str]) -> str:
    return " Changed settings:" * bool(changes) + "".join(f"\n  {line}" for line in changes)


def already_finished(trainer: "Trainer", changes: Sequence[str]) -> str:
    how = "was stopped early, after" if trainer.progress.stopped else "has finished its"
    done = f"{trainer.directory.path} {how} {trainer.step:,} steps, so nothing was trained now."
    length = "train.epochs" if trainer.config.train.epochs else "train.steps"
    return f"{done} Raise {length} to extend it, or set another run.dir.{_changed(changes)}"


def opening(trainer: "Trainer", changes: Sequence[str]) -> str:
    config, layout, setup, corpus = trainer.config, trainer.layout, trainer.setup, trainer.corpus
    model, data, optimizer = config.model, config.data, config.optimizer
    epochs = config.steps * data.batch_size / trainer.data.rows_per_epoch
    passes = setup.split.accumulation * setup.split.microbatches
    micro = f" in {passes} micro-batches" if passes > 1 else ""
    spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    held_out = "held out of " if corpus.valid and corpus.valid[0].files is corpus.train[0].files else ""
    thinned = "attention=xla (for its dropout)" if model.attention_dropout else ""
    lines = {
        "run": trainer.directory.path,
        "devices": f"{layout.mesh.size} x {layout.device.platform} ({runtime.device_name(layout.device)}){spread}",
        "mesh": layout.describe(),
        "model": f"{model.name}, {setup.model.parameter_count:,} parameters: {model.layers} layers, "
        f"width {model.width}, vocabulary {model.vocab_size:,}"
        + (f", {len(model.labels)} classes" if model.labels else "")
        + (f", from {model.init_from}" if model.init_from else ""),
        "lora": _adapters(trainer),
        "precision": setup.compute.precision,
        "kernels": ", ".join(filter(None, [thinned, str(trainer.kernels)])) or "none dispatched",
        "train": f"{_tokens(corpus.train)}, tokenizer {data.tokenizer}",
        "valid": held_out + _tokens(corpus.valid) or "none",
        **_dialogues(trainer),
        "steps": f"{config.steps:,} of {data.batch_size} x {data.seq_len} tokens{micro}, {epochs:.2f} epochs",
        "optimizer": f"{optimizer.name}, peak rate {optimizer.lr:g}, {optimizer.schedule} schedule",
    }
    resuming = [f"Resuming from step {trainer.step:,}.{_changed(changes)}"] if trainer.step else []
    return "\n".join(
        [f"maxtrn {__version__}", *(f"  {name:<10} {value}" for name, value in lines.items() if value), *resuming]
    )


def closing(trainer: "Trainer") -> dict[str, Any]:
    result, progress, layout = trainer.result(), trainer.progress, trainer.layout
    names = ("steps", "loss", "val_loss", "val_bpb", "train_seconds", "tokens_per_second")
    return {
        **{name: result[name] for name in names},
        **{
            name: progress.validation[name]
            for name in ("val_accuracy", "val_f1", "val_margin")
            if name in progress.validation
        },
        "startup_seconds": trainer.startup_seconds,
        "tokens": progress.rows * trainer.config.data.seq_len,
        "parameters": trainer.setup.model.parameter_count,
        "best_val_loss": progress.best_val_loss,
        "skipped_steps": progress.skipped_steps,
        "changes": progress.changes,
        "versions": {
            "maxtrn": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "hardware": {
            "platform": layout.device.platform,
            "device": runtime.device_name(layout.device),
            "devices": layout.mesh.size,
            "processes": jax.process_count(),
            "cores": host.cores(),
            "mesh": dict(layout.mesh.shape),
            "precision": trainer.setup.compute.precision,
        },
    }
