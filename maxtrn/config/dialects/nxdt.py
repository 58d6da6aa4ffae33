"""NxD Training."""

from collections.abc import Mapping
from typing import Any

from maxtrn.config.dialects import hf_config, lightning, nemo_model, rules, shapes
from maxtrn.config.dialects.job import Job
from maxtrn.config.dialects.rules import idle, minor, only, read, same, under
from maxtrn.errors import InputError

TOOL = "NxD Training"
_ALIGN, _MOE = "model_alignment_strategy", "model.moe"
_PRECISIONS = {
    **dict.fromkeys(("mixed_precision", "mixed_precisionSR", "mixed_precision_SR", "autocast"), "bf16"),
    **{"bf16SR": "bf16_sr", "fp32": "fp32", "manual": "manual"},
}
_MANUAL = ("master_weights", "xla_use_bf16", "xla_downcast_bf16", "neuron_rt_stochastic_rounding_en")

RULES = [
    same("seed", "run.seed"),
    read("model_source", "model.name"),
    *lightning.RULES,
    *lightning.parallel_rules("distributed_strategy"),
    same("distributed_strategy.zero1", "mesh.zero1", True),
    idle("distributed_strategy.kv_replicator", "mesh.tensor may exceed the KV heads, with no copies stored"),
    idle("distributed_strategy.token_shuffle_group_size", "an expert's capacity is counted for each row"),
    read("exp_manager.resume_from_checkpoint model.weight_init_only", "model.init_from train.continue_job"),
    read(f"precision.type precision.{' precision.'.join(_MANUAL)}", "train.precision"),
    idle("precision.*", "train.precision also decides the types of sums and collectives"),
    minor("compiler_flags", "they are torch-xla's; NEURON_CC_FLAGS adds to those that maxtrn sets"),
    minor("compiler_cache_url", "compiled programs are kept in $MAXTRN_CACHE"),
    same("trainer.lnc", "mesh.neuron_cores"),
    idle("aync_exec_max_inflight_requests async_exec_* bucket_size_collectives neuron_*", "they tune torch-xla"),
    *under(
        "data",
        same("micro_batch_size", "data.micro_batch_size"),
        read("global_batch_size", "data.batch_size"),
        read("train_dir", "data.train"),
        read("val_dir", "data.valid"),
        minor("test_dir", rules.NO_TEST),
        read("dev_choose_samples", "data.max_examples"),
        read("use_sft_style_data_module", "train.objective"),
        read("packing", "data.pack"),
        only("dataset_name prompt_name subset_name", "write the prompt as data.prompt_template"),
    ),
    *under(
        "model",
        read("model_config", "model.name model.heads model.kv_heads model.mlp_width model.vocab_size"),
        read("rope_theta", "model.rope_theta"),
        idle("qkv_linear fuse_qkv transpose_nki_inputs", "weights have one layout, on any mesh and kernel"),
    ),
    *under(
        _MOE,
        read("num_experts", "model.experts"),
        read("top_k normalize_top_k_affinities", "model.experts_per_token"),
        read("capacity_factor dropless", "model.capacity_factor"),
        read("router_aux_loss_coef output_router_logits", "model.balance_weight"),
        only("frequency", "every layer has experts, or none", 1),
        only("dropout", "experts have no dropout"),
        only("glu_mlp", "experts are SwiGLU", True),
        only("routing_algorithm", "each token goes to its likeliest experts", "top_k"),
        idle("router_activation sinkhorn_*", "only Sinkhorn routing reads it"),
    ),
    *under(
        _ALIGN,
        read("sft.packing", "train.objective data.pack"),
        read("dpo.kl_beta dpo.loss_type orpo.beta", "train.objective train.options"),
        read("dpo.precompute_ref_log_probs", "train.reference"),
        read("*.max_prompt_length", "data.seq_len", "a pair that is too long loses the end of its longer text"),
        only("*.truncation_mode", "a text that is too long keeps its start", "keep_start"),
        read("peft.lora_rank", "lora.rank"),
        read("peft.lora_alpha", "lora.alpha"),
        read("peft.lora_dropout", "lora.dropout"),
        read("peft.target_modules", "lora.targets"),
        only("peft.lora_bias", "biases stay frozen", "none"),
        minor("peft.merge_lora peft.merge_sharded_lora", "use maxtrn convert --merge afterwards"),
        idle("peft.load_lora_from_ckpt", "an adapter in model.init_from is always trained further"),
        idle("peft.lora_verbose peft.save_lora_*", "a checkpoint holds the adapter, and says where its base is"),
    ),
    *nemo_model.RULES,
    *nemo_model.data_rules("data", "data.tokenizer"),
]


def translate(job: Job, written: Mapping[str, Any]) -> None:
    """`written` are the file's values before any override."""
    if (source := job.need("model_source", str)) not in ("hf", "megatron"):
        raise InputError(f"model_source must be hf or megatron, not {source!r:.40}.")
    job.copy_same()
    job.put("data", batch_size=job.count("data.global_batch_size"))
    if job.has(_ALIGN) or job.get("data.use_sft_style_data_module", bool):
        _put_alignment(job)
    elif source == "megatron":
        nemo_model.put_indexed(job, "data")
    else:
        _put_files(job, job.count("model.encoder_seq_length"))
        job.put("data", attend_across_documents=True)
        job.note("NxD Training read data.train_dir in its stored order. maxtrn shuffles the rows.")
        if not (job.values.get("data.tokenizer.type") or job.is_given_later("data.tokenizer")):
            job.note("The file names no tokenizer. To sample text, set data.tokenizer to the one that made the ids.")
    nemo_model.put_remat(job)
    if source == "megatron":
        nemo_model.put_model(job, "data.tokenizer", scales_gates=_put_experts(job, is_hf=False))
    else:
        _put_hf_model(job, written)
    _put_precision(job)
    lightning.put_length(job, is_one_epoch=source == "megatron" and "train.objective" not in job.settings)
    lightning.put_optimizer(job, own_length=False)
    lightning.note_trackers(job)
    start = job.location("exp_manager.resume_from_checkpoint")
    lightning.put_saving(job, start, continues=bool(start) and not job.get("model.weight_init_only", bool))


def _put_files(job: Job, length: int) -> None:
    job.put("data", train=job.location("data.train_dir"), valid=job.location("data.val_dir"), seq_len=length)
    if "data.train" not in {*job.settings, *job.later}:
        raise InputError("data.train_dir is missing. Give it, as in data.train_dir=PATH.")


def _put_hf_model(job: Job, written: Mapping[str, Any]) -> None:
    is_mixtral = "mixtral" in job.get("name", str, "")
    scales_gates = not is_mixtral or _put_experts(job, is_hf=True)
    hf_config.put_model(job, written, is_mixtral=is_mixtral, scales_gates=scales_gates)
    job.put("data", tokenizer=job.location("data.tokenizer.type"))
    if (decay := job.settings["optimizer.weight_decay"]) != 0.01:
        job.note(
            f"NxD Training decayed hf models by 0.01, whatever model.optim.weight_decay said. maxtrn follows the file, "
            f"which says {decay:g}. For what the tool did, set model.optim.weight_decay=0.01."
        )
    if not job.get("model.do_layer_norm_weight_decay", bool):
        job.note("With model.do_layer_norm_weight_decay off, NxD Training decayed the norms. maxtrn follows the file.")
    else:
        job.skip("model.do_layer_norm_weight_decay", "for hf models it exempted the norms, and so does maxtrn")
    for name in ("ffn_hidden_size", "num_attention_heads", "num_kv_heads"):
        if job.values.get(f"model.{name}"):
            job.note(f"For hf models NxD Training ignores model.{name}, for model.model_config. So does maxtrn.")


def _put_experts(job: Job, *, is_hf: bool) -> bool:
    """Returns whether a token's gates are scaled to a sum of 1."""
    if (experts := job.count(f"{_MOE}.num_experts", 1, least=0)) < 2:
        job.put("model", experts=0)
        return True
    k = job.count(f"{_MOE}.top_k", 1)
    balances = job.get(f"{_MOE}.output_router_logits", bool, is_hf)
    capacity = job.get(f"{_MOE}.capacity_factor", float, 1.0 if is_hf else None)
    job.put(
        "model",
        experts=experts,
        experts_per_token=k,
        capacity_factor=None if job.get(f"{_MOE}.dropless", bool) else capacity or None,
        balance_weight=job.get(f"{_MOE}.router_aux_loss_coef", float, 0.02 * is_hf) * balances,
        router_z_weight=0.0,
    )
    are_scaled = job.get(f"{_MOE}.normalize_top_k_affinities", bool, is_hf or k > 1)
    shapes.check_gates(job, f"{_MOE}.normalize_top_k_affinities", are_scaled)
    return are_scaled


def _put_precision(job: Job) -> None:
    precision = job.choose("precision.type", _PRECISIONS, "mixed_precision")
    if precision == "manual":
        masters, all_bf16, downcast, rounds = (job.get(f"precision.{name}", bool) for name in _MANUAL)
        precision = "fp32" if not (all_bf16 or downcast) else "bf16_sr" if rounds and not masters else "bf16"
    elif job.values.get("precision.type") in ("mixed_precisionSR", "mixed_precision_SR"):
        job.note("With fp32 master weights, maxtrn rounds to the nearest bf16. bf16SR rounds stochastically.")
    job.put("train", precision=precision)


def _put_alignment(job: Job) -> None:
    named = [name for name in ("dpo", "orpo", "sft") if job.has(f"{_ALIGN}.{name}")]
    if len(named) != 1 and (named or not job.get("data.use_sft_style_data_module", bool)):
        raise InputError(f"{_ALIGN} must have exactly one of sft, dpo and orpo, with its keys, as in sft.packing.")
    objective = next(iter(named), "sft")
    length = job.count("data.seq_length", job.get("model.encoder_seq_length", int))
    job.skip("model.encoder_seq_length", "data.seq_length gives the length of these rows")
    job.put("train", objective=objective)
    job.put("data", chat_template="none", max_examples=job.get("data.dev_choose_samples", int) or None)
    if objective == "sft":
        _put_files(job, length)
        job.put("data", pack=job.get(f"{_ALIGN}.sft.packing", bool, job.get("data.packing", bool, False)))
        if job.settings["data.pack"]:
            job.note(
                "When it packed, NxD Training also trained on the prompts, let examples attend to each other and "
                "dropped long ones. maxtrn trains on the replies, keeps examples apart, and cuts long ones short."
            )
    else:
        _put_files(job, 2 * length)
        job.put("data", pack=False)
        job.get(f"{_ALIGN}.{objective}.max_prompt_length", int)
        job.note(
            f"A pair's two texts share a row, so data.seq_len is twice data.seq_length={length}. "
            "A pair that is longer loses the end of its longer text, and none of its prompt."
        )
    if objective == "dpo":
        loss = job.choose(f"{_ALIGN}.dpo.loss_type", {name: name for name in ("sigmoid", "hinge", "ipo")}, "sigmoid")
        job.put(
            "train",
            options={"beta": job.get(f"{_ALIGN}.dpo.kl_beta", float, 0.01), "loss": loss},
            reference="precomputed" if job.get(f"{_ALIGN}.dpo.precompute_ref_log_probs", bool, True) else "live",
        )
    elif objective == "orpo":
        job.put("train", options={"beta": job.get(f"{_ALIGN}.orpo.beta", float, 0.1), "definition": "nxd"})
    if job.has(peft := f"{_ALIGN}.peft"):
        targets = job.get(f"{peft}.target_modules", list, ["qkv_proj"])
        job.put(
            "lora",
            rank=job.count(f"{peft}.lora_rank", 16),
            alpha=job.get(f"{peft}.lora_alpha", float, 32.0),
            dropout=job.get(f"{peft}.lora_dropout", float, 0.05),
            targets=targets,
        )
        if "qkv_proj" in targets or "gate_up_proj" in targets:
            job.note(rules.FUSED_ADAPTERS)
