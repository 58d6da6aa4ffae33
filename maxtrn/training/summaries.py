"""What a run says of itself as it starts, and in `summary.json` as it ends."""

import importlib.metadata
import platform
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from maxtrn.data.corpus import Part
from maxtrn.hardware import host, runtime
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


def _changed(changes: Sequence[str]) -> str:
    return " Changed settings:" * bool(changes) + "".join(f"\n  {line}" for line in changes)


def already_finished(trainer: "Trainer", changes: Sequence[str]) -> str:
    how = "was stopped early, after" if trainer.progress.stopped else "has finished its"
    done = f"{trainer.directory.path} {how} {trainer.step:,} steps, so nothing was trained now."
    return f"{done} Raise train.steps to extend it, or set another run.dir.{_changed(changes)}"


def opening(trainer: "Trainer", changes: Sequence[str]) -> str:
    config, layout, setup, corpus = trainer.config, trainer.layout, trainer.setup, trainer.corpus
    model, data, optimizer = config.model, config.data, config.optimizer
    epochs = config.steps * data.batch_size / trainer.data.rows_per_epoch
    count = setup.split.accumulation * setup.split.microbatches
    micro = f" in {count} micro-batches" if count > 1 else ""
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
        "precision": setup.compute.precision,
        "kernels": ", ".join(filter(None, [thinned, str(trainer.kernels)])) or "none dispatched",
        "train": f"{_tokens(corpus.train)}, tokenizer {data.tokenizer}",
        "valid": held_out + _tokens(corpus.valid) or "none",
        "steps": f"{config.steps:,} of {data.batch_size} x {data.seq_len} tokens{micro}, {epochs:.2f} epochs",
        "optimizer": f"{optimizer.name}, peak rate {optimizer.lr:g}, {optimizer.schedule} schedule",
    }
    resuming = [f"Resuming from step {trainer.step:,}.{_changed(changes)}"] if trainer.step else []
    return "\n".join([f"maxtrn {__version__}", *(f"  {name:<10} {value}" for name, value in lines.items()), *resuming])


def closing(trainer: "Trainer") -> dict[str, Any]:
    result, progress, layout = trainer.result(), trainer.progress, trainer.layout
    names = ("steps", "loss", "val_loss", "val_bpb", "train_seconds", "tokens_per_second")
    return {
        **{name: result[name] for name in names},
        **{name: progress.validation[name] for name in ("val_accuracy", "val_f1") if name in progress.validation},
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
