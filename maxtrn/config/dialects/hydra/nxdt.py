"""Translates a job of NxD Training."""

from collections.abc import Mapping

from maxtrn.config.dialects import rules
from maxtrn.config.dialects.families import check_gates
from maxtrn.config.dialects.hydra import lightning, nemo_model, nxdt_model
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.rules import copied, ignored, not_needed, refused, translated, under
from maxtrn.errors import InputError

TOOL = "NxD Training"
_ALIGN = "model_alignment_strategy"
_MOE = "model.moe"
_PRECISIONS = {
    "mixed_precision": "bf16",
    "mixed_precisionSR": "bf16",
    "mixed_precision_SR": "bf16",
    "autocast": "bf16",
    "bf16SR": "bf16_sr",
    "fp32": "fp32",
    "manual": "manual",
}
# The switches that make up `precision.type: manual`.
_MANUAL = ("master_weights", "xla_use_bf16", "xla_downcast_bf16", "neuron_rt_stochastic_rounding_en")

RULES = [
    copied("seed", "run.seed"),
    translated("model_source", "model.name"),
    not_needed("run.* base_results_dir", "only HyperPod's launcher reads it"),
    *lightning.RULES,
    *lightning.parallel_rules("distributed_strategy"),
    copied("distributed_strategy.zero1", "mesh.zero1", True),
    not_needed("distributed_strategy.kv_replicator", "mesh.tensor may exceed the KV heads, with no copies stored"),
    not_needed("distributed_strategy.token_shuffle_group_size", "an expert's capacity is counted for each row"),
    translated("exp_manager.resume_from_checkpoint model.weight_init_only", "model.init_from train.continue_job"),
    translated(f"precision.type precision.{' precision.'.join(_MANUAL)}", "train.precision"),
    not_needed(
        "precision.fp32_grad_acc precision.fp32_grads_cc precision.parallel_layers_reduce_dtype",
        "train.precision also decides the types of sums and collectives",
    ),
    ignored("compiler_flags", "they are torch-xla's; NEURON_CC_FLAGS adds to those that maxtrn sets"),
    ignored("compiler_cache_url", "compiled programs are kept in $MAXTRN_CACHE"),
    copied("trainer.lnc", "mesh.neuron_cores"),
    not_needed(
        "aync_exec_max_inflight_requests async_exec_max_inflight_requests bucket_size_collectives "
        "neuron_rt_exec_timeout neuron_experimental_compress_rg",
        "they tune torch-xla",
    ),
    *under(
        "data",
        copied("micro_batch_size", "data.micro_batch_size"),
        translated("global_batch_size", "data.batch_size"),
        translated("train_dir", "data.train"),
        translated("val_dir", "data.valid"),
        ignored("test_dir", rules.NO_TEST),
        translated("dev_choose_samples", "data.max_examples"),
        translated("use_sft_style_data_module", "train.objective"),
        translated("packing", "data.pack"),
        refused("dataset_name prompt_name subset_name", "write the prompt as data.prompt_template"),
    ),
    *under(
        "model",
        translated("model_config", "model.name model.heads model.kv_heads model.mlp_width model.vocab_size"),
        translated("rope_theta", "model.rope_theta"),
        not_needed("qkv_linear fuse_qkv transpose_nki_inputs", "weights have one layout, on any mesh and kernel"),
    ),
    *under(
        _MOE,
        translated("num_experts", "model.experts"),
        translated("top_k normalize_top_k_affinities", "model.experts_per_token"),
        translated("capacity_factor dropless", "model.capacity_factor"),
        translated("router_aux_loss_coef output_router_logits", "model.balance_weight"),
        refused("frequency", "every layer has experts, or none", 1),
        refused("dropout", "experts have no dropout"),
        refused("glu_mlp", "experts are SwiGLU", True),
        refused("routing_algorithm", "each token goes to its likeliest experts", "top_k"),
        not_needed("router_activation sinkhorn_iterations sinkhorn_tol", "only Sinkhorn routing reads it"),
    ),
    *under(
        _ALIGN,
        translated("sft.packing", "train.objective data.pack"),
        translated("dpo.kl_beta dpo.loss_type orpo.beta", "train.objective train.options"),
        translated("dpo.precompute_ref_log_probs", "train.reference"),
        translated(
            "dpo.max_prompt_length orpo.max_prompt_length",
            "data.seq_len",
            "a pair that is too long loses the end of its longer text",
        ),
        refused("dpo.truncation_mode orpo.truncation_mode", "a text that is too long keeps its start", "keep_start"),
        translated("peft.lora_rank", "lora.rank"),
        translated("peft.lora_alpha", "lora.alpha"),
        translated("peft.lora_dropout", "lora.dropout"),
        translated("peft.target_modules", "lora.targets"),
        refused("peft.lora_bias", "biases stay frozen", "none"),
        ignored("peft.merge_lora peft.merge_sharded_lora", "use maxtrn convert --merge afterwards"),
        not_needed("peft.load_lora_from_ckpt", "an adapter in model.init_from is always trained further"),
        not_needed(
            "peft.lora_verbose peft.save_lora_base peft.save_lora_config_adapter",
            "a checkpoint holds the adapter, and says where its base is",
        ),
    ),
    *nemo_model.RULES,
    *nemo_model.data_rules("data", "data.tokenizer"),
]


def translate(job: ForeignJob, written: Mapping[str, object]) -> None:
    """Fill in the settings of `job`. `written` are the file's values before any override."""
    source = job.require("model_source", str)
    if source not in ("hf", "megatron"):
        raise InputError(f"model_source must be hf or megatron, not {source!r:.40}.")
    job.copy_simple_keys()
    job.set("data", batch_size=job.count("data.global_batch_size"))
    is_alignment = job.has_section(_ALIGN) or job.is_on("data.use_sft_style_data_module")
    if is_alignment:
        _set_alignment(job)
        _set_lora(job)
    elif source == "megatron":
        nemo_model.set_indexed_data(job, "data")
    else:
        _set_tokenised_data(job)
    nemo_model.set_remat(job)
    if source == "megatron":
        scales_gates = _set_experts(job, is_hf=False)
        nemo_model.set_model(job, "data.tokenizer", fuses_by_default=False, scales_gates=scales_gates)
    else:
        _set_hf_model(job, written)
    _set_precision(job)
    lightning.set_length(job, is_one_epoch=source == "megatron" and not is_alignment)
    lightning.set_validation(job)
    lightning.set_optimizer(job, schedule_has_own_length=False)
    lightning.note_trackers(job)
    start = job.location("exp_manager.resume_from_checkpoint")
    lightning.set_checkpoints(job, start, continues=bool(start) and not job.is_on("model.weight_init_only"))


def _set_data_folders(job: ForeignJob, seq_len: int) -> None:
    job.set("data", train=job.location("data.train_dir"), valid=job.location("data.val_dir"), seq_len=seq_len)
    if "data.train" not in job.settings and "data.train" not in job.our_overrides:
        raise InputError("data.train_dir is missing. Give it, as in data.train_dir=PATH.")


def _set_tokenised_data(job: ForeignJob) -> None:
    """Translate the pretraining data of an `hf` model, which is a folder of token ids."""
    _set_data_folders(job, job.count("model.encoder_seq_length"))
    job.set("data", attend_across_documents=True)
    job.note("NxD Training read data.train_dir in its stored order. maxtrn shuffles the rows.")
    if not (job.values.get("data.tokenizer.type") or job.is_overridden("data.tokenizer")):
        job.note("The file names no tokenizer. To sample text, set data.tokenizer to the one that made the ids.")


def _set_hf_model(job: ForeignJob, written: Mapping[str, object]) -> None:
    is_mixtral = "mixtral" in job.get("name", str, "")  # The tool goes by the job's name too.
    scales_gates = _set_experts(job, is_hf=True) if is_mixtral else True
    nxdt_model.set_model(job, written, is_mixtral=is_mixtral, scales_gates=scales_gates)
    job.set("data", tokenizer=job.location("data.tokenizer.type"))
    decay = job.settings["optimizer.weight_decay"]
    if decay != 0.01:
        job.note(
            f"NxD Training decayed hf models by 0.01, whatever model.optim.weight_decay said. maxtrn follows the file, "
            f"which says {decay:g}. For what the tool did, set model.optim.weight_decay=0.01."
        )
    if not job.is_on("model.do_layer_norm_weight_decay"):
        job.note("With model.do_layer_norm_weight_decay off, NxD Training decayed the norms. maxtrn follows the file.")
    else:
        job.skip("model.do_layer_norm_weight_decay", "for hf models it exempted the norms, and so does maxtrn")
    for name in ("ffn_hidden_size", "num_attention_heads", "num_kv_heads"):
        if job.values.get(f"model.{name}"):
            job.note(f"For hf models NxD Training ignores model.{name}, for model.model_config. So does maxtrn.")


def _set_experts(job: ForeignJob, *, is_hf: bool) -> bool:
    """Set the experts, and return whether a token's gates are scaled to a sum of 1. `hf` models have other defaults."""
    experts = job.count(f"{_MOE}.num_experts", 1, least=0)
    if experts < 2:
        job.set("model", experts=0)
        return True
    top_k = job.count(f"{_MOE}.top_k", 1)
    capacity_factor = job.get(f"{_MOE}.capacity_factor", float, 1.0 if is_hf else 0.0)
    is_dropless = job.is_on(f"{_MOE}.dropless") or not capacity_factor
    balance_weight = job.get(f"{_MOE}.router_aux_loss_coef", float, 0.02 if is_hf else 0.0)
    has_balancing_loss = job.is_on(f"{_MOE}.output_router_logits", is_hf)
    job.set(
        "model",
        experts=experts,
        experts_per_token=top_k,
        capacity_factor=None if is_dropless else capacity_factor,
        balance_weight=balance_weight if has_balancing_loss else 0.0,
        router_z_weight=0.0,
    )
    scales_gates = job.is_on(nemo_model.SCALES_GATES, is_hf or top_k > 1)
    check_gates(job, nemo_model.SCALES_GATES, top_k, scales_gates=scales_gates)
    return scales_gates


def _set_precision(job: ForeignJob) -> None:
    precision = job.choose("precision.type", _PRECISIONS, "mixed_precision")
    if precision == "manual":
        master_weights, all_bf16, downcast, stochastic_rounding = (job.is_on(f"precision.{name}") for name in _MANUAL)
        if not (all_bf16 or downcast):
            precision = "fp32"
        elif stochastic_rounding and not master_weights:
            precision = "bf16_sr"
        else:
            precision = "bf16"
    elif job.values.get("precision.type") in ("mixed_precisionSR", "mixed_precision_SR"):
        job.note("With fp32 master weights, maxtrn rounds to the nearest bf16. bf16SR rounds stochastically.")
    job.set("train", precision=precision)


def _set_alignment(job: ForeignJob) -> None:
    """Set the objective and the data of an SFT, DPO or ORPO job."""
    objectives = [name for name in ("dpo", "orpo", "sft") if job.has_section(f"{_ALIGN}.{name}")]
    if not objectives and job.is_on("data.use_sft_style_data_module"):
        objectives = ["sft"]
    if len(objectives) != 1:
        raise InputError(f"{_ALIGN} must have exactly one of sft, dpo and orpo, with its keys, as in sft.packing.")
    (objective,) = objectives
    seq_len = job.count("data.seq_length", job.get("model.encoder_seq_length", int))
    job.skip("model.encoder_seq_length", "data.seq_length gives the length of these rows")
    job.set("train", objective=objective)
    job.set(
        "data", chat_template="none", overlong="truncate", max_examples=job.get("data.dev_choose_samples", int) or None
    )
    if objective == "sft":
        _set_sft(job, seq_len)
    else:
        _set_preference(job, objective, seq_len)


def _set_sft(job: ForeignJob, seq_len: int) -> None:
    _set_data_folders(job, seq_len)
    is_packed = job.is_on(f"{_ALIGN}.sft.packing", job.is_on("data.packing"))
    job.set("data", pack=is_packed)
    if is_packed:
        job.note(
            "When it packed, NxD Training also trained on the prompts, let examples attend to each other and "
            "dropped long ones. maxtrn trains on the replies, keeps examples apart, and cuts long ones short."
        )


def _set_preference(job: ForeignJob, objective: str, seq_len: int) -> None:
    section = f"{_ALIGN}.{objective}"
    _set_data_folders(job, 2 * seq_len)
    job.set("data", pack=False)
    job.mark_read(f"{section}.max_prompt_length")
    job.note(
        f"A pair's two texts share a row, so data.seq_len is twice data.seq_length={seq_len}. "
        "A pair that is longer loses the end of its longer text, and none of its prompt."
    )
    if objective == "orpo":
        job.set("train", options={"beta": job.get(f"{section}.beta", float, 0.1), "definition": "nxd"})
        return
    loss = job.choose(f"{section}.loss_type", {name: name for name in ("sigmoid", "hinge", "ipo")}, "sigmoid")
    job.set(
        "train",
        options={"beta": job.get(f"{section}.kl_beta", float, 0.01), "loss": loss},
        reference="precomputed" if job.is_on(f"{section}.precompute_ref_log_probs", True) else "live",
    )


def _set_lora(job: ForeignJob) -> None:
    section = f"{_ALIGN}.peft"
    if not job.has_section(section):
        return
    targets = job.get(f"{section}.target_modules", list, ["qkv_proj"])
    job.set(
        "lora",
        rank=job.count(f"{section}.lora_rank", 16),
        alpha=job.get(f"{section}.lora_alpha", float, 32.0),
        dropout=job.get(f"{section}.lora_dropout", float, 0.05),
        targets=targets,
    )
    if "qkv_proj" in targets or "gate_up_proj" in targets:
        job.note(rules.FUSED_ADAPTERS)
