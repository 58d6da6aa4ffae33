"""What a run says of itself as it starts, and in `summary.json` as it ends."""

import importlib.metadata
import platform
import resource
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from maxtrn.data.chat.tuning import accounts
from maxtrn.data.corpus import Part
from maxtrn.errors import counted
from maxtrn.hardware import host, runtime
from maxtrn.models.definition import count
from maxtrn.registry import OBJECTIVES, Rows
from maxtrn.training.run.progress import length_key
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
    objective = train.objective
    if train.needs.reference:
        objective += f", reference {train.reference}"
    if train.needs.rows is Rows.PAIRS and OBJECTIVES.is_built_in(train.objective):
        objective += ", with dropout off"
    return {
        "rows": accounts(corpus.files, data.seq_len),
        "packing": f"{each:.1f} examples a row, {trainer.data.fill:.1%} real tokens",
        "objective": objective,
    }


def _length(trainer: "Trainer") -> dict[str, str]:
    config, split = trainer.config, trainer.setup.split
    data, train, passes = config.data, config.train, split.accumulation * split.microbatches
    size = f"{data.batch_size} x {data.seq_len} tokens" + f" in {passes} micro-batches" * (passes > 1)
    smallest = data.batch_size // data.ramp_stages
    size += f", growing from {smallest} rows" * (data.ramp_stages > 1)
    if not train.budget_seconds:
        # The stages before the last have half of the whole batch on average.
        rows = config.steps * data.batch_size * (1 - data.ramp_fraction / 2 * (data.ramp_stages > 1))
        return {"steps": f"{config.steps:,} of {size}, {rows / trainer.data.rows_per_epoch:.2f} epochs"}
    free = f"start-up through step {train.free_steps} is free, up to {train.free_seconds:g} s"
    spent = f", of which {trainer.progress.train_seconds:.1f} are spent" * bool(trainer.step)
    budget = f"{train.budget_seconds:g} s{spent}; {free if train.free_seconds else 'start-up is charged'}"
    return {"budget": budget, "picked": trainer.picks, "steps": f"each of {size}"}


def _changed(changes: Sequence[str]) -> str:
    return " Changed settings:" * bool(changes) + "".join(f"\n  {line}" for line in changes)


def already_finished(trainer: "Trainer", changes: Sequence[str]) -> str:
    how = "was stopped early, after" if trainer.progress.stopped else "has finished its"
    done = f"{trainer.directory.path} {how} {counted(trainer.step, 'step')}, so nothing was trained now."
    return f"{done} Raise {length_key(trainer.config)} to extend it, or set another run.dir.{_changed(changes)}"


def opening(trainer: "Trainer", changes: Sequence[str]) -> str:
    config, layout, setup, corpus = trainer.config, trainer.layout, trainer.setup, trainer.corpus
    model, data, optimizer = config.model, config.data, config.optimizer
    spread = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    held_out = "held out of " if corpus.valid and corpus.valid[0].files is corpus.train[0].files else ""
    thinned = "attention=xla (for its dropout)" if model.attention_dropout else ""
    lines = {
        "run": trainer.directory.path,
        "devices": f"{layout.mesh.size} x {layout.device.platform} ({runtime.device_name(layout.device)}){spread}",
        "mesh": layout.describe(),
        "model": f"{model.name}, {setup.model.parameter_count:,} parameters: {counted(model.layers, 'layer')}, "
        f"width {model.width}, vocabulary {model.vocab_size:,}"
        + (f", {len(model.labels)} classes" if model.labels else "")
        + (f", from {model.init_from}" if model.init_from else ""),
        "flops": f"{setup.flops_per_token:,.0f} a token",
        "lora": _adapters(trainer),
        "precision": setup.compute.precision,
        "kernels": ", ".join(filter(None, [thinned, str(trainer.kernels)])) or "none dispatched",
        "train": f"{_tokens(corpus.train)}, tokenizer {data.tokenizer}",
        "valid": held_out + _tokens(corpus.valid) or "none",
        **_dialogues(trainer),
        **_length(trainer),
        "optimizer": f"{optimizer.name}, peak rate {optimizer.lr:g}, {optimizer.schedule} schedule",
    }
    resuming = [f"Resuming from step {trainer.step:,}.{_changed(changes)}"] if trainer.step else []
    return "\n".join(
        [
            f"maxtrn {__version__}",
            *(f"  {name:<10} {value}" for name, value in lines.items() if value),
            *trainer.notices,
            *resuming,
        ]
    )


def memory(trainer: "Trainer") -> tuple[int, int]:
    """Bytes at the peak, and in all, of this process's first device. On a CPU, those of the process and the host."""
    stats = trainer.layout.mesh.local_devices[0].memory_stats() or {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return stats.get("peak_bytes_in_use", resident), stats.get("bytes_limit") or host.memory_bytes()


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
        "startup_seconds": progress.free_seconds if trainer.config.train.budget_seconds else trainer.startup_seconds,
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
            **dict(zip(("peak_memory_bytes", "memory_bytes"), memory(trainer), strict=True)),
            "mesh": dict(layout.mesh.shape),
            "precision": trainer.setup.compute.precision,
        },
    }
