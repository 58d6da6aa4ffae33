"""Translates the sections that NeMo and NxD Training share: Lightning's `trainer`, `exp_manager` and `model.optim`."""

import re
from pathlib import Path
from typing import NamedTuple

from maxtrn.config.dialects import places, rules
from maxtrn.config.dialects.arguments import unquoted
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.rules import Rule, copied, ignored, not_needed, refused, translated, under
from maxtrn.config.dialects.trackers import note_tracker
from maxtrn.config.fields import Options
from maxtrn.errors import InputError


class _Schedule(NamedTuple):
    """Our form of one of NeMo's schedules."""

    name: str
    options: Options
    default_min_lr: float


_CHECKPOINTING = "exp_manager.checkpoint_callback_params"
_STEPS_FOR_A_CLOCK = 100  # The steps between checkpoints, for a job that saved by time or by epochs.
_SCHED = "model.optim.sched"
_SHARDED_OPTIMIZERS = ("distributed_fused_adam", "mcore_distributed_optim")
_ADAMW = ("adamw", "adamw_fp32OptState", "fused_adam", *_SHARDED_OPTIMIZERS)
_SCHEDULES = {
    "CosineAnnealing": _Schedule("cosine", {}, 0.0),
    "LinearAnnealingWithWarmUp": _Schedule("linear", {}, 0.0),
    "WarmupAnnealing": _Schedule("linear", {}, 0.0),
    "WarmupPolicy": _Schedule("constant", {}, 0.0),
    "InverseSquareRootAnnealing": _Schedule("inverse_sqrt", {"clipped": False}, 0.0),
    "PolynomialDecayAnnealing": _Schedule("polynomial", {}, 0.0),
    "SquareAnnealing": _Schedule("polynomial", {"power": 2.0, "clipped": True}, 1e-5),
    "SquareRootAnnealing": _Schedule("polynomial", {"power": 0.5, "clipped": True, "from_start": True}, 0.0),
}
# For each tracker, its environment variables and the argument of Lightning's logger for each.
_TRACKERS = {
    "wandb": {"WANDB_PROJECT": "project", "WANDB_ENTITY": "entity", "WANDB_NAME": "name"},
    "mlflow": {"MLFLOW_TRACKING_URI": "tracking_uri", "MLFLOW_EXPERIMENT_NAME": "experiment_name"},
}

RULES = [
    *under(
        "trainer",
        translated("max_steps max_epochs", "train.steps train.epochs"),
        copied("log_every_n_steps", "train.log_every", 50),
        copied("gradient_clip_val", "optimizer.clip_norm", 0.0),
        translated("val_check_interval", "train.eval_every"),
        translated("limit_val_batches", "data.holdout_max_tokens train.eval_every", "0 turns periodic validation off"),
        not_needed("num_nodes", f"{rules.LAUNCHER}; it is the default of --nodes for plan and check"),
        not_needed("devices accelerator strategy replace_sampler_ddp use_distributed_sampler", rules.LAUNCHER),
        not_needed("logger enable_checkpointing enable_model_summary enable_progress_bar", rules.LOGGING),
        not_needed(
            "benchmark deterministic sequential_move_factor amp_level amp_backend",
            "weights are made in their shards, by XLA",
        ),
        ignored("check_val_every_n_epoch num_sanity_val_steps", "validation goes by steps"),
        ignored("limit_test_batches", rules.NO_TEST),
        ignored("max_time", "send SIGTERM when time is up, and the run saves; or see train.budget_seconds"),
        refused("accumulate_grad_batches", "accumulation follows from the two batch sizes", 1),
        refused("gradient_clip_algorithm", "gradients are clipped by their norm", "norm"),
        refused("limit_train_batches", "all the data is trained on", 1.0),
    ),
    *under(
        "exp_manager",
        translated("explicit_log_dir exp_dir name version", "run.dir"),
        translated(
            "resume_if_exists", "model.init_from", "takes up the tool's newest checkpoint; a run's own always is"
        ),
        copied("create_tensorboard_logger", "train.tensorboard", True),
        translated("create_checkpoint_callback checkpoint_callback_params.every_n_train_steps", "checkpoint.every"),
        translated("checkpoint_callback_params.save_top_k", "checkpoint.keep"),
        translated("checkpoint_callback_params.monitor", "checkpoint.keep_best"),
        translated(
            "checkpoint_callback_params.train_time_interval checkpoint_callback_params.every_n_epochs",
            "checkpoint.every",
            f"checkpoints go by steps, so there is one at least every {_STEPS_FOR_A_CLOCK}",
        ),
        refused(
            "create_early_stopping_callback", "a run goes on to its last step; checkpoint.keep_best keeps its best"
        ),
        not_needed("early_stopping_callback_params.*", "it tunes a feature that is refused when on"),
        ignored("log_parameter_norm", "add it to the metrics in a callback's on_step_end"),
        ignored("create_wandb_logger create_mlflow_logger", rules.TRACKER),
        ignored("create_dllogger_logger create_neptune_logger create_clearml_logger", rules.OTHER_TRACKER),
        not_needed("resume_ignore_no_checkpoint resume_past_end", "a run with no checkpoint starts afresh"),
        refused("ema.enable", "see optimizer.average"),
        not_needed("save_xser load_xser save_bf16 async_checkpointing ckpt_ptl_version", rules.ORBAX),
        not_needed("checkpoint_callback_params.*", rules.ORBAX),
        not_needed(
            "log_* summary_writer_kwargs.* wandb_logger_kwargs.* mlflow_logger_kwargs.* dllogger_logger_kwargs.* "
            "neptune_logger_kwargs.* clearml_logger_kwargs.* step_timing_kwargs.* use_datetime_version files_to_copy "
            "enable_recovery_time_instrumentation disable_validation_on_resume",
            rules.LOGGING,
        ),
    ),
    *under(
        "model.optim",
        copied("name", "optimizer.name", "adamw", dict.fromkeys(_ADAMW, "adamw")),
        copied("lr", "optimizer.lr", 1e-3),
        copied("weight_decay", "optimizer.weight_decay", 0.01),
        copied("eps", "optimizer.eps"),
        translated("betas", "optimizer.beta1 optimizer.beta2"),
        not_needed(
            "capturable foreach fused bucket_cap_mb overlap_grad_sync overlap_param_sync contiguous_grad_buffer "
            "contiguous_param_buffer grad_sync_dtype nccl_ub lock_timeout",
            rules.COMPILER,
        ),
        not_needed("dtype", "train.precision decides"),
        refused("amsgrad", "there is no AMSGrad"),
        translated("sched.name sched.power", "optimizer.schedule optimizer.schedule_style", ", ".join(_SCHEDULES)),
        translated("sched.warmup_steps sched.warmup_ratio", "optimizer.warmup_steps"),
        translated("sched.max_steps sched.constant_steps sched.constant_ratio", "optimizer.decay_steps"),
        translated("sched.min_lr", "optimizer.min_lr_ratio"),
        refused("sched.cycle sched.reduce_on_plateau", "the rate decays once, by steps"),
        refused("sched.last_epoch", "a schedule starts at the run's first step", -1),
        not_needed("sched.monitor", "no schedule here watches a metric"),
    ),
    translated("name", "run.dir"),
    not_needed("hydra.*", "Hydra is not used"),
]


def parallel_rules(prefix: str) -> list[Rule]:
    """Return the rules for the sizes of parallelism, which each tool keeps under its own `prefix`."""
    return under(
        prefix,
        copied("tensor_model_parallel_size", "mesh.tensor"),
        copied("pipeline_model_parallel_size", "mesh.stage"),
        copied("virtual_pipeline_model_parallel_size", "mesh.stage_repeats"),
        copied("context_parallel_size", "mesh.context"),
        copied("expert_model_parallel_size", "mesh.expert"),
        copied("sequence_parallel", "mesh.sequence_parallel"),
        not_needed("pipeline_model_parallel_split_rank", "it is for models with an encoder and a decoder"),
    )


def set_length(job: ForeignJob, *, is_one_epoch: bool) -> None:
    """Set the length of the run. With `is_one_epoch`, the tool repeats the data until an epoch lasts `max_steps`."""
    steps = job.get("trainer.max_steps", int, -1)
    epochs = job.get("trainer.max_epochs", int, -1)
    if steps <= 0 and epochs <= 0:
        raise InputError("The job has no end. Set trainer.max_steps or trainer.max_epochs above 0.")
    if steps <= 0:
        job.set("train", epochs=epochs)
        return
    job.set("train", steps=steps)
    if epochs > 0 and is_one_epoch:
        job.skip("trainer.max_epochs", f"{job.tool} makes one epoch as long as trainer.max_steps")
    elif epochs > 0:
        job.refuse("trainer.max_epochs", "a run has one length, and trainer.max_steps gives it")


def set_validation(job: ForeignJob) -> None:
    """Set how often to validate, and on how much. The data and the batch must already be set.

    For both keys, Lightning reads a whole number as a count of batches, and a float as a fraction of the data.
    """
    interval = job.get("trainer.val_check_interval", float, 0)
    if _validates_by_epochs(job):
        why = "validation goes by steps, so it is at the end only"
        job.refuse("trainer.val_check_interval", why, changes_learning=False)
        interval = 0
    limit = job.get("trainer.limit_val_batches", float, 1.0)
    is_count = str(job.values.get("trainer.limit_val_batches")).isdigit() or not limit
    batch_tokens = job.settings["data.batch_size"] * job.settings["data.seq_len"]
    places.set_validation(job, int(interval), int(limit) * batch_tokens if is_count else None)


def _validates_by_epochs(job: ForeignJob) -> bool:
    interval = unquoted(job.values.get("trainer.val_check_interval"))
    return isinstance(interval, float) and (interval == 1 or interval % 1 > 0)


def set_optimizer(job: ForeignJob, *, schedule_has_own_length: bool) -> None:
    """Set the optimizer and its schedule. Only NeMo lets the schedule's `max_steps` differ from the trainer's."""
    betas = job.get("model.optim.betas", list, [0.9, 0.999])
    if len(betas) != 2:
        raise InputError(f"model.optim.betas must be two numbers, not {betas!r:.80}.")
    job.set("optimizer", beta1=betas[0], beta2=betas[1])
    name = job.values.get("model.optim.name")
    if name == "adamw_fp32OptState":
        job.settings.setdefault("optimizer.eps", 1e-6)
    if name in _SHARDED_OPTIMIZERS:
        job.set("mesh", zero1=True)
    if job.has_section(_SCHED):
        _set_schedule(job, schedule_has_own_length)
    else:
        job.set("optimizer", schedule="constant", warmup_steps=0)


def _set_schedule(job: ForeignJob, has_own_length: bool) -> None:
    their_name = job.choose(f"{_SCHED}.name", {name: name for name in _SCHEDULES}, "CosineAnnealing")
    schedule = _SCHEDULES[their_name]
    steps = job.settings.get("train.steps", 0)
    own_length = job.count(f"{_SCHED}.max_steps", steps, least=-1)
    if own_length != steps and not has_own_length:
        job.note(f"{job.tool} put trainer.max_steps in place of {_SCHED}.max_steps={own_length}. So does maxtrn.")
    length = own_length if has_own_length and own_length > 0 else steps

    warmup = _read_phase(job, "warmup", length)
    constant = _read_phase(job, "constant", length) if schedule.name == "cosine" else 0  # The last steps, at min_lr.
    if constant and not length:
        raise InputError(f"{_SCHED}.constant_steps needs trainer.max_steps. Set it.")
    decay_end = length - constant
    if constant and decay_end <= warmup < steps:
        job.note(
            f"{_SCHED}.constant_steps={constant} leaves no steps to decay over, so {job.tool} dropped to min_lr "
            "straight after warm-up. So does maxtrn."
        )
    job.set("optimizer", schedule=schedule.name, warmup_steps=warmup, schedule_options=schedule.options or None)
    if decay_end != steps:
        job.set("optimizer", decay_steps=max(0, decay_end))

    if their_name == "LinearAnnealingWithWarmUp":  # This is Transformers' schedule, which always decays to 0.
        job.set("optimizer", schedule_style="megatron", min_lr_ratio=0.0)
        return
    job.set("optimizer", schedule_style="nemo")
    places.set_min_lr(job, f"{_SCHED}.min_lr", job.get(f"{_SCHED}.min_lr", float, schedule.default_min_lr))
    if their_name == "PolynomialDecayAnnealing":
        job.set("optimizer", schedule_options={"power": job.get(f"{_SCHED}.power", float, 1.0)})


def _read_phase(job: ForeignJob, phase: str, length: int) -> int:
    """Return the steps of one phase of a schedule of `length` steps, given as `{phase}_steps` or `{phase}_ratio`."""
    ratio = job.get(f"{_SCHED}.{phase}_ratio", float)
    if ratio is None:
        return job.count(f"{_SCHED}.{phase}_steps", 0, least=0)
    if not length:
        raise InputError(f"{_SCHED}.{phase}_ratio needs trainer.max_steps. Set it, or give {phase}_steps.")
    return int(ratio * length)


def note_trackers(job: ForeignJob) -> None:
    for package, arguments in _TRACKERS.items():
        if job.is_on(f"exp_manager.create_{package}_logger"):
            keys = {name: f"exp_manager.{package}_logger_kwargs.{argument}" for name, argument in arguments.items()}
            note_tracker(job, package, keys)


def set_checkpoints(job: ForeignJob, start: str | None, *, continues: bool) -> None:
    """Set where the run is saved, how often, and the checkpoint that it starts from.

    `start` is the checkpoint that the file names, if any, and `continues` says whether its step is taken over. Under
    `resume_if_exists`, the job's own newest checkpoint takes its place.
    """
    their_checkpoints = places.set_run_dir(job, *_run_folders(job))
    resumes = job.is_on("exp_manager.resume_if_exists")
    if not their_checkpoints:
        if resumes:
            places.note_bucket_not_searched(job, "exp_manager.resume_from_checkpoint")
        job.skip("exp_manager.resume_if_exists", "a run always goes on from its newest checkpoint")
    elif resumes:
        newest = _newest_checkpoint(their_checkpoints)
        if newest:
            start = str(newest)
            continues = True
        else:
            job.note(
                f"No checkpoint in {their_checkpoints} is finished and has a step in its name, so none is taken up."
            )
    places.set_start(job, start, continues=continues)

    top_k = job.get(f"{_CHECKPOINTING}.save_top_k", int, 3)
    job.set(
        "checkpoint",
        every=_steps_between_checkpoints(job) if job.is_on("exp_manager.create_checkpoint_callback", True) else 0,
        keep=max(top_k, 1) if top_k >= 0 else places.KEEP_ALL,
        keep_best=job.get(f"{_CHECKPOINTING}.monitor", str, "val_loss") in ("val_loss", "validation_loss"),
    )


def _steps_between_checkpoints(job: ForeignJob) -> int:
    """Return `checkpoint.every`. It is 0 only for a job that saved nothing on its way."""
    steps_key = f"{_CHECKPOINTING}.every_n_train_steps"
    every = job.count(steps_key, job.settings.get("train.eval_every", 0), least=-1)  # By default, at each validation.
    every = max(0, every)  # HyperPod's recipes write -1 for none.
    time_key = f"{_CHECKPOINTING}.train_time_interval"
    if job.has_section(time_key) or unquoted(job.raw(time_key)):  # It is in seconds, or a section for a `timedelta`.
        how = "time"
    elif not every and (
        job.get(f"{_CHECKPOINTING}.every_n_epochs", int, 0) > 0
        or (job.values.get(steps_key) is None and _validates_by_epochs(job))
    ):
        how = "epochs"
    else:
        return every
    every = min(every or _STEPS_FOR_A_CLOCK, _STEPS_FOR_A_CLOCK)
    job.note(f"The job saved checkpoints by {how}. maxtrn saves by steps, here every {every}: see checkpoint.every.")
    return every


def _run_folders(job: ForeignJob) -> list[str]:
    """Return the parts of the path of the job's folder."""
    if "name" in job.values:
        job.mark_read("name")
    name = job.get("exp_manager.name", str) or job.get("name", str, "default")
    explicit = job.location("exp_manager.explicit_log_dir")
    if explicit:
        return [explicit]
    root = job.location("exp_manager.exp_dir") or "nemo_experiments"
    return [root, name, job.get("exp_manager.version", str, "")]


def _newest_checkpoint(folder: Path) -> Path | None:
    """Return the finished checkpoint in `folder` that has the highest step in its name."""
    checkpoints = list(folder.glob("*.ckpt"))
    if not checkpoints:
        return folder  # They are in a folder for each rank, and the checkpoint's reader finds the newest.
    finished = []
    for path in checkpoints:
        step = re.search(r"step=([0-9]+)", path.name)
        # NxD writes the file `checkpoint` when it begins, and `done` when it ends. NeMo writes neither.
        is_unfinished = (path / "checkpoint").exists() and not (path / "done").exists()
        if step and not is_unfinished:
            finished.append((int(step[1]), path))
    return max(finished)[1] if finished else None
