"""Primus, with its Megatron back end."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from maxtrn.config.dialects import primus_files, primus_model, rules
from maxtrn.config.dialects.job import Job, is_here
from maxtrn.config.dialects.lightning import floor_ratio
from maxtrn.config.dialects.places import (
    blend,
    note_unsearched,
    put_documents,
    put_run_dir,
    put_start,
    put_validation,
    shares,
)
from maxtrn.config.dialects.primus_keys import RULES
from maxtrn.config.dialects.rules import Kind
from maxtrn.config.dialects.trackers import note_tracker
from maxtrn.errors import InputError, listing
from maxtrn.storage.s3 import is_url

TOOL = "Primus"
_SCHEDULES = {
    **{name: name for name in ("cosine", "linear", "constant")},
    **{"inverse-square-root": "inverse_sqrt", "WSD": "wsd"},
}
_PROMPTS = {
    "alpaca": "{{ system or 'Below is an instruction that describes a task. Write a response that appropriately "
    "completes the request.' }}\n\n### Instruction:\n{{ prompt }}\n\n"
    "{% if context %}### Input:\n{{ context }}\n\n{% endif %}### Response:\n",
    "chatml": "{% if system %}<|im_start|>system\n{{ system }}<|im_end|>\n{% endif %}<|im_start|>user\n{{ prompt }}"
    "{% if context %}\n\n{{ context }}{% endif %}<|im_end|>\n<|im_start|>assistant\n",
    "squad": "Context: {{ context | trim }} Question: {{ prompt | trim }} Answer: ",
    **dict.fromkeys(("messages", "openai")),
}
_TARGETS = {
    "linear_qkv": ["query", "key", "value"],
    "linear_proj": ["attention.out"],
    "linear_fc1": ["gate_up_proj"],
    "linear_fc2": ["down"],
}
_TRACKERS = {
    "wandb": {"WANDB_PROJECT": "wandb_project", "WANDB_ENTITY": "wandb_entity", "WANDB_NAME": "wandb_exp_name"},
    "mlflow": {"MLFLOW_EXPERIMENT_NAME": "mlflow_experiment_name"},
}


def open_job(path: Path, overrides: Iterable[str], checkout: str | None, later: Mapping[str, str]) -> Job:
    values, inherited, misplaced = primus_files.experiment(path, overrides, checkout)
    fates = {key: rules.rule_for(key, RULES) for key in misplaced}
    meant = [key for key, rule in fates.items() if rule and rule.kind is not Kind.IDLE]
    stray = {key: value for key, value in misplaced.items() if key not in meant and key not in values}
    job = Job(TOOL, path, values | stray | {key: misplaced[key] for key in meant}, RULES, later)
    job.inherited = inherited - {*misplaced}
    for key in (key for key in stray if not fates[key]):
        job.skip(key, "it is outside the module's overrides, where Primus does not look either")
    if meant:
        job.note(
            f"Primus ignores {listing(meant, 20)} outside the module's overrides. maxtrn follows the file, and "
            "applies them. For what the tool did, remove them."
        )
    return job


def translate(job: Job) -> None:
    job.copy_same()
    job.need("lr", float)
    for key in ("framework", "config", "model"):
        job.get(key)
    length = job.count("seq_length", job.get("encoder_seq_length", int))
    job.put("data", batch_size=job.count("global_batch_size"), seq_len=length)
    job.put("train", log_format="megatron", tensorboard=not job.get("disable_tensorboard", bool, False))
    is_tuning = job.choose("stage", {"pretrain": False, "sft": True}, "pretrain")
    is_mock = not is_tuning and job.get("mock_data", bool, False)
    job.put("train", objective="sft" if is_tuning else "lm")
    primus_model.put_model(job, is_mock=is_mock)
    if is_tuning:
        _put_tuning(job)
    else:
        _put_pretraining(job, is_mock)
    batches = None if job.get("full_validation", bool) else job.count("eval_iters", 100, least=0)
    tokens = batches and batches * job.settings["data.batch_size"] * length
    put_validation(job, job.count("eval_interval", 1000, least=0), tokens)
    _put_schedule(job)
    _put_mesh(job)
    _put_remat(job)
    _put_saving(job)
    for package, keys in _TRACKERS.items():
        if not job.get(f"disable_{package}", bool, True):
            note_tracker(job, package, keys)
    halves = job.get("bf16", bool), job.get("fp16", bool)
    job.put("train", precision="fp8" if job.get("fp8") else "bf16" if any(halves) else "fp32")
    if halves[1]:
        job.note("maxtrn has no fp16. It uses bf16.")
    if job.get("fp8"):
        job.note(f"fp8: {job.values['fp8']} becomes maxtrn's own fp8, whatever the fp8_recipe.")


def _put_pretraining(job: Job, is_mock: bool) -> None:
    put_documents(job, "", has_learned_positions=job.settings.get("model.rope_theta") is None)
    if is_mock:
        job.put("data", train="synthetic")
        if ignored := [key for key in ("data_path", "train_data_path") if job.values.get(key)]:
            job.note(f"With mock_data on, Primus ignores {ignored[0]}. So does maxtrn: give --mock_data false.")
        if job.values.get(forced := "moe_router_force_load_balancing") and "data.train" not in job.later:
            job.refuse(forced, "the router always decides; on mock data that changes only the speed", False)
    elif own := blend(job, "train_data_path"):
        job.put("data", train=own, valid=blend(job, "valid_data_path"))
    elif whole := blend(job, "data_path"):
        job.put("data", train=whole, split=shares(job, "split"))
    elif "data.train" not in job.later:
        raise InputError("It has no data. Give --train_data_path PREFIX, or --mock_data true.")


def _put_tuning(job: Job) -> None:
    name = job.location("sft_dataset_name")
    if name and not (is_here(name) or is_url(name)) and "data.train" not in job.later:
        job.note(f"The data set {name} is not on this machine. Download it, and give --sft_dataset_name PATH.")
    template, packs = (
        job.choose("sft_conversation_format", _PROMPTS, "alpaca"),
        job.get("enable_packed_sequences", bool),
    )
    job.put("data", train=name, prompt_template=template, pack=bool(packs))
    if not template:
        job.note("Primus wrote conversations with its own markers. maxtrn takes the tokenizer's chat template.")
    if packs and not job.get("use_packed_attention", bool):
        job.note("With use_packed_attention off, packed examples attended to each other. maxtrn keeps them apart.")
    if job.get("lora.enabled", bool):
        names = job.get("lora.target_modules", list, list(_TARGETS))
        job.put(
            "lora",
            rank=job.count("lora.dim", 32),
            alpha=job.get("lora.alpha", float, 32.0),
            dropout=job.get("lora.dropout", float, 0.0),
            targets=[ours for name in names for ours in _TARGETS.get(str(name), [name])]
            if names != [*_TARGETS]
            else (),
        )
        job.note(rules.FUSED_ADAPTERS)


def _put_schedule(job: Job) -> None:
    batch = job.settings["data.batch_size"]

    def steps_of(name: str, default: int | None = None) -> int:
        """Megatron takes each span in steps or in samples."""
        if not (samples := job.get(f"{name}_samples", int)):
            return job.count(f"{name}_iters", default, least=0)
        if samples % batch and name != "train":
            job.note(f"{name}_samples={samples} is not a whole number of steps. It is rounded down.")
        return samples // batch

    steps = steps_of("train")
    end, warmup = steps_of("lr_decay", steps), steps_of("lr_warmup", 0)
    fraction = job.get("lr_warmup_fraction", float)
    if fraction is not None and abs((warmup := round(fraction * end)) - fraction * end) > 1e-6:
        job.note(f"lr_warmup_fraction={fraction} is not a whole number of steps. It is rounded to {warmup}.")
    schedule = job.choose("lr_decay_style", _SCHEDULES, "linear")
    job.put("train", steps=steps)
    job.put(
        "optimizer",
        schedule=schedule,
        schedule_style="nemo" if job.get("nemo_aligned_lr_warmup", bool) else "megatron",
        warmup_steps=warmup,
        decay_steps=end if (end != steps or job.values.get("lr_decay_iters")) and schedule != "constant" else None,
        min_lr_ratio=floor_ratio(job, job.get("min_lr", float, 0.0), "min_lr"),
        momentum=job.get("sgd_momentum", float, 0.9) if job.settings["optimizer.name"] == "sgd" else None,
    )
    if schedule == "wsd":
        styles = {name: name for name in ("linear", "cosine", "exponential", "minus_sqrt")}
        shape, span = job.choose("lr_wsd_decay_style", styles, "exponential"), steps_of("lr_wsd_decay")
        if not 0 < span <= end - warmup:
            raise InputError(
                f"lr_wsd_decay_iters must be from 1 to the {end - warmup} steps after warm-up, not {span}."
            )
        job.put("optimizer", decay_fraction=span / (end - warmup), schedule_options={"shape": shape})


def _put_mesh(job: Job) -> None:
    tensor, stages = job.settings.get("mesh.tensor", 1), job.settings.get("mesh.stage", 1)
    if any([job.get(f"use_{kind}", bool) for kind in ("torch_fsdp2", "megatron_fsdp", "custom_fsdp")]):  # noqa: C419
        copies = job.count("data_parallel_replicate_degree", 1)
        job.put("mesh", fsdp=-1, data=copies if copies > 1 else None)
    else:
        job.put("mesh", zero1=job.get("use_distributed_optimizer", bool, False))
    if tensor > 1:
        job.put("mesh", sequence_parallel=job.get("sequence_parallel", bool, False))
    if job.settings.get("mesh.context", 1) > 1 and job.get("cp_comm_type") in ("all_gather", ["all_gather"]):
        job.put("mesh", context_method="all_gather")
    if "model.experts_per_token" in job.settings:
        job.put("mesh", expert=job.count("expert_model_parallel_size", 1))
    if stages > 1:
        each = job.get("num_layers_per_virtual_pipeline_stage", int)
        repeats = job.get("num_virtual_stages_per_pipeline_rank", int) or job.get(
            "virtual_pipeline_model_parallel_size", int
        )
        job.put("mesh", stage_repeats=max(1, job.settings["model.layers"] // stages // each) if each else repeats)


def _put_remat(job: Job) -> None:
    remat = job.choose("recompute_granularity", {None: "none", "selective": "selective", "full": "full"}, None)
    for key, implied in (("recompute_activations", "selective"), ("moe_layer_recompute", "selective")):
        remat = implied if job.get(key, bool) and remat == "none" else remat
    job.put("train", remat="full" if job.get("checkpoint_activations", bool) else remat)
    if remat == "full" and (chosen := job.get("recompute_layer_ids", list)):
        job.put("train", remat_layers=-(-len(chosen) // job.settings.get("mesh.stage", 1)))
    elif remat == "full" and job.get("recompute_method") == "block":
        job.put("train", remat_layers=job.get("recompute_num_layers", int))


def _put_saving(job: Job) -> None:
    names = [job.need(key, str) for key in ("workspace", "work_group", "user_name", "exp_name")]
    theirs = put_run_dir(job, *names)
    if job.get("save"):
        job.put("checkpoint", every=job.count("save_interval", 0, least=0), keep=1_000_000)
        job.note(f"Primus put its own folder in place of save={job.values['save']}. So does maxtrn: see run.dir.")
    else:
        job.put("checkpoint", every=0)
    job.put("checkpoint", keep_best=False)
    if job.get("auto_continue_train", bool):
        note_unsearched(job, "load")
    if job.get("auto_continue_train", bool) and theirs:
        put_start(job, str(theirs), continues=True)
    elif load := job.location("load"):
        folder = os.path.join(load, f"iter_{step:07d}") if (step := job.get("ckpt_step", int)) else load
        put_start(job, folder, continues=not job.get("finetune", bool))
    else:
        put_start(job, job.location("pretrained_checkpoint") or job.location("hf_path"), continues=False)
