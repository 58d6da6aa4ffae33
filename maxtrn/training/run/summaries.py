"""What a run says of itself: in the log as it starts, and in `summary.json` as it ends."""

import importlib.metadata
import platform
import resource
import sys
from collections.abc import Sequence

import jax

from maxtrn.config.schema import Config, TrainConfig
from maxtrn.data.batching.examples import Examples
from maxtrn.data.batching.judged_rows import survey
from maxtrn.data.chat.tuning import describe_reading
from maxtrn.data.corpus import Corpus
from maxtrn.data.loader import TrainingData
from maxtrn.data.parts import Part
from maxtrn.errors import counted
from maxtrn.hardware import host, runtime
from maxtrn.layers.nf4 import BLOCK, BYTES_PER_VALUE
from maxtrn.logs import log
from maxtrn.models.definition import ModelDef, count
from maxtrn.models.freezing import PartlyFrozen
from maxtrn.models.quantising import is_part, layer_matrices, quantised_matrices
from maxtrn.models.teacher import WithTeacher, without_teacher
from maxtrn.models.tuned import WithReference
from maxtrn.parallel.layout import Layout
from maxtrn.planning.tables import size_text
from maxtrn.registry import OBJECTIVES, Rows
from maxtrn.storage.files import JsonObject
from maxtrn.storage.metrics import TASK_PREFIX, describe_task_score, is_task_score
from maxtrn.training.run.progress import Progress, Ranking, length_key
from maxtrn.training.run.run import Run
from maxtrn.training.setup import Setup
from maxtrn.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain")
_OPTIONAL_SCORES = ("val_accuracy", "val_f1", "val_margin", "val_reward")


def introduction(run: Run, data: TrainingData, kernels: str, picks: str, memory: str) -> str:
    """Returns the lines that a run logs as it starts or resumes.

    Args:
        run: The run, before its `begin`.
        data: Its training rows.
        kernels: The back end that each kernel was given, in words.
        picks: What `train.pick` chose, in words, if anything.
        memory: What was done to fit in memory, in words, if anything.
    """
    config = run.config
    setup = run.setup
    optimizer = config.optimizer
    if config.model.attention_dropout:
        kernels = ", ".join(filter(None, ["attention=xla (for its dropout)", kernels]))
    facts = {
        "run": str(run.directory.path),
        "devices": _describe_devices(setup.layout),
        "mesh": setup.layout.describe(),
        "model": _describe_model(setup),
        "teacher": _describe_teacher(setup),
        "flops": f"{setup.flops_per_token:,.0f} a token",
        "lora": _describe_adapters(setup),
        "nf4": _describe_quantised(setup),
        "frozen": _describe_frozen(setup),
        "precision": setup.compute.precision,
        "memory": memory,
        "kernels": kernels or "none dispatched",
        "train": f"{_describe_parts(run.corpus.train)}, tokenizer {config.data.tokenizer}",
        "valid": _describe_validation(run.corpus) + _describe_interval(run),
        **_describe_dialogues(run, data),
        **_describe_sampling(run),
        **_describe_length(run, data, picks),
        "optimizer": f"{optimizer.name}, peak rate {optimizer.lr:g}, {optimizer.schedule} schedule, "
        f"{counted(optimizer.warmup_steps, 'step')} of warm-up",
    }
    lines = [f"maxtrn {__version__}"]
    lines += [f"  {name:<10} {value}" for name, value in facts.items() if value]
    lines += run.notices
    if run.progress.step:
        lines.append(f"Resuming from step {run.progress.step:,}.{_describe_changes(run.changes)}")
    return "\n".join(lines)


def already_finished(run: Run) -> str:
    """Returns the message for a run that is started again with no step left."""
    how = "was stopped early, after" if run.progress.stopped else "has finished its"
    return (
        f"{run.directory.path} {how} {counted(run.progress.step, 'step')}, so nothing was trained now. "
        f"Raise {length_key(run.config)} to extend it, or set another run.dir.{_describe_changes(run.changes)}"
    )


def before_and_after(progress: Progress, config: Config) -> list[str]:
    """Returns the closing lines that compare the model that a run stands for with the one that it started from."""
    first = progress.first_validation
    best = progress.best_validation
    is_best_kept = config.checkpoint.keep_best
    stands_for_best = progress.stopped_early or progress.ended_on_best
    last = best if stands_for_best and is_best_kept else progress.validation
    ranking = Ranking.usual(config)
    metrics = {ranking.name: ranking.metric}
    if not config.train.needs.reference:  # A model ties with its own reference on every pair, which is no accuracy.
        metrics["accuracy"] = "val_accuracy"
    lines = []
    for name, metric in metrics.items():
        if first.get(metric) is not None and last.get(metric) is not None:
            before, after = (f"{row[metric]:.4f} at step {row['step']:,}" for row in (first, last))
            lines.append(f"Before and after, {name}: {before}, {after}")
    for name in filter(is_task_score, last):
        rows = [row for row in (first, last) if row.get(name) is not None]
        scores = ", ".join(f"{describe_task_score(row, name)} at step {row['step']:,}" for row in rows)
        lines.append(f"{'Before and after' if len(rows) > 1 else 'Task'}, {name.removeprefix(TASK_PREFIX)}: {scores}")
    if best.get(ranking.metric) is not None and best["step"] != progress.step:
        meaning = "The run directory stands for it" if stands_for_best else "checkpoints/best names it"
        meaning = meaning if is_best_kept else "checkpoint.keep_best=false does not keep it"
        lines.append(f"Best step: {best['step']:,}, with a {ranking.name} of {best[ranking.metric]:.4f}. {meaning}.")
    return lines


def warn_of_harm(run: Run) -> None:
    """Warns if no step of a finished run validated better than the model that it started from."""
    if run.config.train.needs.rewards:
        return  # A reward is sampled, so a small fall in it may be chance.
    before = run.progress.first_validation.get("val_loss")
    best = run.progress.best_val_loss
    if before is not None and best is not None and best > before:
        log.warning(
            f"Training did not help: the validation loss was {before:.4f} at the start, and {best:.4f} at best "
            f"afterwards. Try an optimizer.lr below {run.config.optimizer.lr:g}, or more data."
        )


def summary(run: Run, startup_seconds: float) -> JsonObject:
    """Returns the contents of `summary.json`. `startup_seconds` is the wait before this start's first step."""
    progress = run.progress
    layout = run.setup.layout
    result = progress.result(run.directory.path, run.config.data.seq_len, interrupted=False)
    peak_bytes, total_bytes = device_memory(layout)
    validation = progress.final_validation
    return {
        "steps": result.steps,
        "loss": result.loss,
        "val_loss": result.val_loss,
        "val_bpb": result.val_bpb,
        "train_seconds": result.train_seconds,
        "tokens_per_second": result.tokens_per_second,
        **{name: validation[name] for name in _OPTIONAL_SCORES if name in validation},
        **{name: value for name, value in validation.items() if name.startswith(TASK_PREFIX)},
        "startup_seconds": progress.free_seconds if run.config.train.budget_seconds else startup_seconds,
        "tokens": progress.trained_rows * run.config.data.seq_len,
        "parameters": run.setup.model.parameter_count,
        "start_val_loss": result.start_val_loss,
        "best_val_loss": progress.best_val_loss,
        "best_step": result.best_step,
        "stopped_early": progress.stopped_early,
        "ended_on_best": progress.ended_on_best,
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
            "peak_memory_bytes": peak_bytes,
            "memory_bytes": total_bytes,
            "mesh": dict(layout.mesh.shape),
            "precision": run.setup.compute.precision,
        },
    }


def device_memory(layout: Layout) -> tuple[int, int]:
    """Returns the peak and the total bytes of this process's first device. On a CPU: of the process, and the host."""
    stats = layout.mesh.local_devices[0].memory_stats() or {}
    unit = 1 if sys.platform == "darwin" else 1024  # Linux counts in KiB.
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return stats.get("peak_bytes_in_use", resident), stats.get("bytes_limit") or host.memory_bytes()


def _describe_devices(layout: Layout) -> str:
    text = f"{layout.mesh.size} x {layout.device.platform} ({runtime.device_name(layout.device)})"
    if jax.process_count() > 1:
        text += f" in {jax.process_count()} processes"
    return text


def _describe_model(setup: Setup) -> str:
    model = setup.config.model
    text = (
        f"{model.name}, {setup.model.parameter_count:,} parameters: {counted(model.layers or 0, 'layer')}, "
        f"width {model.width}, vocabulary {model.vocab_size:,}"
    )
    if model.labels:
        text += f", {len(model.labels)} classes" if len(model.labels) > 1 else ", one score"
    if model.init_from:
        text += f", from {model.init_from}"
    return text


def _describe_teacher(setup: Setup) -> str:
    if not isinstance(setup.model, WithTeacher):
        return ""
    train = setup.config.train
    return f"{train.teacher}, {setup.model.teacher.parameter_count:,} parameters, distilled on {train.distill_on}"


def _describe_adapters(setup: Setup) -> str:
    lora = setup.config.lora
    if not lora.rank:
        return ""
    params = setup.model.params
    layers = sorted({name.split(".")[-2] for name in params if name.endswith(".lora_b")})
    return f"rank {lora.rank}, scale {lora.scale:g}, on {', '.join(layers)}: {count(params):,} trained parameters"


def _describe_quantised(setup: Setup) -> str:
    if not any(map(is_part, setup.model.frozen)):
        return ""
    base = ModelDef.from_config(setup.config.model)
    quantised = {name: base.params[name] for name in quantised_matrices(base)}
    line = f"{count(quantised):,} frozen parameters in {size_text(count(quantised) * BYTES_PER_VALUE)}"
    if others := [name for name in layer_matrices(base) if name not in quantised]:
        line += f"; not quantised, as their inputs are no multiple of {BLOCK}: {', '.join(others)}"
    return line


def _describe_frozen(setup: Setup) -> str:
    model = setup.model.policy if isinstance(setup.model, WithReference) else without_teacher(setup.model)
    if not isinstance(model, PartlyFrozen):
        return ""
    return f"{count(model.held):,} parameters: {', '.join(model.held)}"


def _describe_interval(run: Run) -> str:
    every = run.config.train.eval_every
    return f", every {counted(every, 'step')}" if every and run.corpus.valid else ""


def _describe_parts(parts: Sequence[Part]) -> str:
    total_weight = sum(part.weight for part in parts)
    texts = []
    for part in parts:
        text = f"{part.name} ({part.size})" if part.files else part.name
        texts.append(f"{part.weight / total_weight:.0%} {text}" if len(parts) > 1 else text)
    return "; ".join(texts)


def _describe_validation(corpus: Corpus) -> str:
    if not corpus.valid:
        return "none"
    is_held_out = corpus.valid[0].files is corpus.train[0].files
    return f"held out of {_describe_parts(corpus.valid)}" if is_held_out else _describe_parts(corpus.valid)


def _describe_dialogues(run: Run, data: TrainingData) -> dict[str, str]:
    corpus = run.corpus
    train = run.config.train
    if not corpus.train[0].has_replies:
        return {}
    examples_per_row = sum(len(part.content) for part in corpus.train) / data.real_rows
    objective = train.objective
    if run.config.has_reference:
        objective += f", reference {train.reference}"
    rows = train.needs.rows
    if (rows is Rows.PAIRS or rows.is_judged) and OBJECTIVES.is_built_in(train.objective):
        objective += ", with dropout off"
    if rows is Rows.FEEDBACK:
        objective += f"; {_describe_balance(corpus.train, train)}"
    return {
        "rows": describe_reading(corpus.files, run.config.data.seq_len),
        "packing": f"{examples_per_row:.1f} examples a row, {data.fill:.1%} real tokens",
        "objective": objective,
    }


def _describe_balance(parts: Sequence[Part], train: TrainConfig) -> str:
    """Says how many replies are desirable. If one kind outweighs the other by over a third, it says what to set."""
    labels = [survey(part.content).is_desirable for part in parts if isinstance(part.content, Examples)]
    desirable = sum(int(some.sum()) for some in labels)
    text = f"{desirable:,} of {sum(map(len, labels)):,} replies are desirable"
    share = sum(part.weight * some.mean() for part, some in zip(parts, labels, strict=True))
    other_share = sum(part.weight * (~some).mean() for part, some in zip(parts, labels, strict=True))
    is_users_choice = {"desirable_weight", "undesirable_weight"} & train.options.keys()
    if is_users_choice or not OBJECTIVES.is_built_in(train.objective):
        return text
    rarer, commoner = sorted((share, other_share))
    if not rarer:
        return f"{text}, so there is nothing to contrast them with. Check the labels"
    if commoner > 4 / 3 * rarer:
        name = "desirable_weight" if share < other_share else "undesirable_weight"
        return f"{text}. To balance them, set train.options.{name}={commoner / rarer:.3g}"
    return text


def _describe_sampling(run: Run) -> dict[str, str]:
    config = run.config
    rl = config.rl
    if config.train.needs.rows is not Rows.PROMPTS:
        return {}
    objective = config.train.objective
    if config.train.needs.rewards:
        loss = f", loss {rl.loss}" if OBJECTIVES.is_built_in(objective) else ""  # A user's objective is its own loss.
        objective += f"{loss}, {counted(rl.iterations, 'step')} on each batch"
    if config.has_reference:
        objective += f", KL weight {rl.beta:g}"
    weights = rl.reward_weights or [1] * len(rl.rewards)
    return {
        "rows": describe_reading(run.corpus.files, config.data.seq_len),
        "sampling": f"{counted(config.data.batch_size // rl.samples, 'prompt')} a step, each with "
        f"{counted(rl.samples, 'completion')} of up to {rl.max_tokens:,} tokens, at temperature {rl.temperature:g}",
        "rewards": " + ".join(f"{weight:g} x {name}" for weight, name in zip(weights, rl.rewards, strict=True)),
        "objective": objective,
    }


def _describe_length(run: Run, training_data: TrainingData, picks: str) -> dict[str, str]:
    data = run.config.data
    train = run.config.train
    micro_batches = run.setup.split.accumulation * run.setup.split.microbatches
    batch = f"{data.batch_size} x {data.seq_len} tokens"
    if micro_batches > 1:
        batch += f" in {micro_batches} micro-batches"
    if data.ramp_stages > 1:
        batch += f", growing from {data.batch_size // data.ramp_stages} rows"

    if train.budget_seconds:
        budget = f"{train.budget_seconds:g} s"
        if run.progress.step:
            budget += f", of which {run.progress.train_seconds:.1f} are spent"
        if train.free_seconds:
            budget += f"; start-up through step {train.free_steps} is free, up to {train.free_seconds:g} s"
        else:
            budget += "; start-up is charged"
        return {"budget": budget, "picked": picks, "steps": f"each of {batch}"}

    rows = run.config.steps * data.batch_size / run.config.rows_per_example
    if data.ramp_stages > 1:
        rows *= 1 - data.ramp_fraction / 2  # The stages before the last have half of the whole batch on average.
    return {"steps": f"{run.config.steps:,} of {batch}, {rows / training_data.rows_per_epoch:.2f} epochs"}


def _describe_changes(changes: Sequence[str]) -> str:
    if not changes:
        return ""
    return " Changed settings:" + "".join(f"\n  {line}" for line in changes)
