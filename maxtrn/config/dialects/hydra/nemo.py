"""Translates a job of NeMo 1.x, or of AWS's fork of it, Neuron NeMo Megatron (NNM)."""

import re

from maxtrn.config.dialects import rules
from maxtrn.config.dialects.hydra import lightning, nemo_model
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.places import DataPaths
from maxtrn.config.dialects.rules import copied, ignored, not_needed, refused, translated, under
from maxtrn.errors import InputError

TOOL = "NeMo"
_TRAIN = "model.data.train_ds"
_VALID = "model.data.validation_ds"
_LORA = "model.peft.lora_tuning"
_NEWLINE = "separate_prompt_and_response_with_newline"
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16": "bf16", "bf16-mixed": "bf16", "16": "bf16", "16-mixed": "bf16"}
_NOT_A_DECODER = re.compile(r"(?<![a-z])(bert|t5|bart|retro|ul2|t0)(?![a-z0-9])")
_COLUMN = re.compile(r"\{(\w+)\}")  # In a prompt template.
_LORA_TARGETS = {
    "attention_qkv": ["query", "key", "value"],
    "attention_dense": ["attention.out"],
    "mlp_fc1": ["gate_up_proj"],
    "mlp_fc2": ["down"],
    "attention": ["query", "key", "value", "attention.out"],
    "mlp": ["gate_up_proj", "down"],
    "all": ["all-linear"],
}

RULES = [
    *lightning.RULES,
    *lightning.parallel_rules("model"),
    translated("trainer.precision model.megatron_amp_O2 model.zero_use_master_weight model.fp8", "train.precision"),
    translated("restore_from_path model.restore_from_path", "model.init_from", "the weights alone"),
    translated("model.resume_from_checkpoint exp_manager.resume_from_checkpoint", "model.init_from train.continue_job"),
    not_needed("async_checkpointing enable_checkpoint_removal_protection", rules.ORBAX),
    not_needed("enable_recovery_time_instrumentation cluster_type", rules.LOGGING),
    not_needed("run.* data_dir base_results_dir exp_manager.seconds_to_sleep", "only NeMo's launcher reads it"),
    *under(
        "model",
        copied("seed", "run.seed", 1234),
        copied("micro_batch_size", "data.micro_batch_size"),
        translated("global_batch_size", "data.batch_size"),
        copied("wrap_with_zero", "mesh.zero1"),
        translated("fsdp", "mesh.fsdp"),
        refused("rampup_batch_size", "the batch has one size; data.ramp_stages is the nearest"),
        refused("num_moe_experts", "NeMo's experts are not translated", 0, 1),
        ignored("log_parameter_norm", "add it to the metrics in a callback's on_step_end"),
        ignored("convert_to_hf", "use maxtrn convert afterwards"),
        ignored("nsys_profile.enabled", "see train.profile_start"),
        not_needed("nsys_profile.* output_dir config_path log_gradient_norm apex_transformer_log_level", rules.LOGGING),
        ignored("cpu_offloading", "nothing is offloaded"),
        not_needed("enable_megatron_timers megatron_timer_kwargs.*", rules.LOGGING),
        not_needed(
            "save_xser load_xser save_bf16 save_nemo_on_validation_end dist_ckpt_format dist_ckpt_load_on_device "
            "dist_ckpt_parallel_save",
            rules.ORBAX,
        ),
        not_needed(
            "transformer_engine fp8_e4m3 fp8_hybrid fp8_margin fp8_interval fp8_amax_history_len fp8_amax_compute_algo "
            "fp8_params fp8_wgrad reduce_amax zero_use_fp32_grad_accum precision",
            "train.precision decides",
        ),
        not_needed(
            "grad_allreduce_chunk_size_mb grad_div_ar_fusion gradient_as_bucket_view sync_batch_comm onnx_safe "
            "mcore_gpt ub_tp_comm_overlap ub_tp_comm_overlap_cfg.* tp_comm_overlap_ag tp_comm_overlap_rs "
            "tp_comm_atomic_ag tp_comm_atomic_rs overlap_p2p_comm batch_p2p_comm get_attention_mask_from_fusion "
            "gc_interval fsdp_sharding_strategy fsdp_grad_reduce_dtype fsdp_sharded_checkpoint fsdp_use_orig_params "
            "defer_embedding_wgrad_compute wgrad_deferral_limit deterministic_mode enable_cuda_graph sharp "
            "use_te_rng_tracker use_tp_pp_dp_mapping nccl_communicator_config_path validation_param_sync_overlap",
            rules.COMPILER,
        ),
        translated("data.fine_tuning data.chat", "train.objective"),
        refused("answer_only_loss", "the loss is on the replies alone", True),
        translated("peft.peft_scheme peft.lora_tuning.adapter_dim peft.lora_tuning.alpha", "lora.rank lora.alpha"),
        translated("peft.lora_tuning.adapter_dropout peft.lora_tuning.dropout_position", "lora.dropout"),
        translated("peft.lora_tuning.target_modules", "lora.targets"),
        refused("peft.lora_tuning.row_init_method", "an adapter starts as no change", "zero"),
        refused("peft.lora_tuning.layer_selection peft.lora_tuning.weight_tying", "every layer has its own adapters"),
        refused("peft.restore_from_path", "give the adapter as model.init_from"),
        refused("peft.lora_tuning.column_init_method", "the first factor is drawn at random", "xavier", "normal"),
        not_needed(
            "peft.adapter_tuning.* peft.p_tuning.* peft.ia3_tuning.* peft.selective_tuning.* "
            "peft.lora_tuning.norm_type peft.lora_tuning.position_embedding_strategy",
            "it is for another kind of adapter, which is refused",
        ),
    ),
    *under(
        _TRAIN,
        translated("file_names concat_sampling_probabilities", "data.train"),
        translated("global_batch_size", "data.batch_size"),
        translated("micro_batch_size", "data.micro_batch_size"),
        translated("max_seq_length", "data.seq_len"),
        translated(f"prompt_template context_key label_key {_NEWLINE}", "data.prompt_template data.fields"),
        translated("add_bos add_eos add_sep", "data.chat_template", "an example always lies between BOS and EOS"),
        translated("packed_sequence", "data.pack"),
        refused("truncation_method", "an example that is too long keeps its start", "right"),
        refused("min_seq_length", "no example is too short", 1),
        not_needed("truncation_field", "an example that is too long keeps its start"),
        not_needed(
            "shuffle seed drop_last num_workers memmap_workers pin_memory index_mapping_dir hf_dataset "
            "pad_to_max_length",
            rules.LOADER,
        ),
    ),
    translated(f"{_VALID}.file_names", "data.valid"),
    ignored("model.data.test_ds.file_names", rules.NO_TEST),
    not_needed(f"{_VALID}.* model.data.test_ds.*", "validation reads its rows as training does, and scores the loss"),
    *nemo_model.RULES,
    *nemo_model.data_rules("model.data", "model.tokenizer"),
]


def translate(job: ForeignJob) -> None:
    """Fill in the settings of `job`."""
    other_model = _NOT_A_DECODER.search(job.get("name", str, "").lower())
    if other_model:
        raise InputError(
            f"Its name says that it is for {other_model[0]}. Of NeMo's models, only the decoders translate."
        )
    job.copy_simple_keys()
    job.set("data", batch_size=job.count("model.global_batch_size"))
    looks_like_fine_tuning = job.has_section(_TRAIN) and "model.data.data_prefix" not in job.values
    if job.is_on("model.data.fine_tuning", looks_like_fine_tuning):
        _set_fine_tuning_data(job)
    else:
        nemo_model.set_indexed_data(job, "model.data")
    _set_model(job)
    if job.is_on("model.fsdp"):
        job.set("mesh", fsdp=-1)
    nemo_model.set_remat(job)
    _set_precision(job)
    _set_lora(job)
    lightning.set_length(job, is_one_epoch=True)
    lightning.set_validation(job)
    lightning.set_optimizer(job, schedule_has_own_length=True)
    lightning.note_trackers(job)

    checkpoint = job.location("model.resume_from_checkpoint") or job.location("exp_manager.resume_from_checkpoint")
    weights = None
    for key in ("model.restore_from_path", "restore_from_path"):
        if job.is_overridden("model.init_from"):
            job.skip(key, "an override names the model")
        else:
            weights = weights or job.location(key)
    lightning.set_checkpoints(job, checkpoint or weights, continues=bool(checkpoint))


def _set_model(job: ForeignJob) -> None:
    """Set the model's shape, unless the file leaves that to a `.nemo` archive, as a file for fine-tuning may."""
    if "model.hidden_size" in job.values or "model.restore_from_path" not in job.values:
        nemo_model.set_model(job, "model.tokenizer", fuses_by_default=True)
    elif job.is_overridden("model.init_from", "model.name"):
        job.set(
            "model",
            dropout=job.get("model.hidden_dropout", float),
            attention_dropout=job.get("model.attention_dropout", float),
            mlp_dropout=job.get("model.ffn_dropout", float),
        )
    else:
        raise InputError(
            "It takes the model's shape from a .nemo archive, which maxtrn does not read. "
            "Give the same model as a Hugging Face folder, with --config.model.init_from=FOLDER."
        )


def _set_precision(job: ForeignJob) -> None:
    given = job.get("trainer.precision", str, "32")
    if given not in _PRECISIONS:
        job.refuse("trainer.precision", f"maxtrn has {', '.join(_PRECISIONS)}")
    master_weights = [job.is_on(key) for key in ("model.megatron_amp_O2", "model.zero_use_master_weight")]
    precision = "bf16" if any(master_weights) else _PRECISIONS.get(given, "fp32")
    job.set("train", precision="fp8" if job.is_on("model.fp8") else precision)
    if given.startswith("16"):
        job.note(f"trainer.precision={given} is fp16, which maxtrn does not have. It uses bf16.")
    elif precision == "fp32" and job.values.get("trainer.accelerator") == "tpu":
        job.note(
            "NNM's launch scripts turn trainer.precision=32 into bf16, with XLA_USE_BF16 or XLA_DOWNCAST_BF16. maxtrn "
            "follows the file, which says fp32. For what the scripts did, set train.precision to bf16_sr or bf16."
        )


def _read_files(job: ForeignJob, section: str) -> DataPaths | None:
    """Return the files of a data set for fine-tuning. Those for training may have weights."""
    given = job.raw(f"{section}.file_names") or []
    names = [str(name) for name in given] if isinstance(given, list) else [str(given)]
    weights = job.get(f"{section}.concat_sampling_probabilities", list) if section == _TRAIN else None
    if not weights or len(names) < 2:
        return names or None
    if len(weights) != len(names):
        raise InputError(f"{section}.concat_sampling_probabilities must have one number for each of its file_names.")
    return dict(zip(names, weights, strict=True))


def _set_fine_tuning_data(job: ForeignJob) -> None:
    job.set("train", objective="sft")
    job.set(
        "data",
        train=_read_files(job, _TRAIN),
        valid=_read_files(job, _VALID),
        seq_len=job.count(f"{_TRAIN}.max_seq_length", job.get("model.encoder_seq_length", int)),
        batch_size=job.get(f"{_TRAIN}.global_batch_size", int),
        micro_batch_size=job.get(f"{_TRAIN}.micro_batch_size", int),
        pack=job.is_on(f"{_TRAIN}.packed_sequence"),
    )
    if job.is_on("model.data.chat"):
        job.refuse("model.data.chat", "chats take the tokenizer's template, not NeMo's <extra_id> markers")
        return
    _set_prompt_template(job)
    if not job.is_on(f"{_TRAIN}.add_eos", True):
        job.refuse(f"{_TRAIN}.add_eos", "a reply always ends with EOS")
    if job.is_on(f"{_TRAIN}.add_sep"):
        job.refuse(f"{_TRAIN}.add_sep", "put the separator in the prompt_template")
    if not job.is_on(f"{_TRAIN}.add_bos"):
        job.note(f"{_TRAIN}.add_bos is off, but an example starts with BOS if its tokenizer adds one.")


def _set_prompt_template(job: ForeignJob) -> None:
    """Translate a template such as `Q: {input} A: {output}` into a Jinja prompt, and the column of the reply."""
    reply_column = job.get(f"{_TRAIN}.label_key", str, "output")
    reply = "{" + reply_column + "}"
    template = job.get(f"{_TRAIN}.prompt_template", str)
    if template is None:
        separator = "\n" if job.is_on(f"{_TRAIN}.{_NEWLINE}") else " "
        template = "{" + job.get(f"{_TRAIN}.context_key", str, "input") + "}" + separator + reply
    prompt, found, after_reply = template.replace("\\n", "\n").partition(reply)
    columns = _COLUMN.findall(prompt)
    if not found or after_reply or not columns:
        raise InputError(f"{_TRAIN}.prompt_template must have a column of the prompt, and end with {reply}.")

    jinja = ""
    for index, part in enumerate(_COLUMN.split(prompt)):  # Text and names of columns alternate.
        if index % 2:
            jinja += "{{ row[" + repr(part) + "] }}"
        elif "{" in part or "\n" in part:  # Jinja would interpret these, so they are written as a string.
            jinja += "{{ " + repr(part) + " }}"
        else:
            jinja += part
    fields: dict[str, object] = {"prompt": columns[0], "completion": reply_column}
    # maxtrn would read these beside the prompt, and NeMo reads only what the template names.
    fields["ignore"] = [name for name in ("context", "input", "system") if name not in (*columns, reply_column)]
    job.set("data", prompt_template=jinja, fields=fields, chat_template="none", overlong="truncate")


def _set_lora(job: ForeignJob) -> None:
    if not job.choose("model.peft.peft_scheme", {None: False, "none": False, "lora": True}, None):
        return
    rank = job.count(f"{_LORA}.adapter_dim")
    modules = job.get(f"{_LORA}.target_modules", list, ["attention_qkv"])
    job.set(
        "lora",
        rank=rank,
        alpha=job.get(f"{_LORA}.alpha", float, rank),
        dropout=job.get(f"{_LORA}.adapter_dropout", float),
        targets=[target for module in modules for target in _LORA_TARGETS.get(str(module), [module])],
    )
    job.note(rules.FUSED_ADAPTERS)
    if job.settings.get("lora.dropout") and job.get(f"{_LORA}.dropout_position", str, "post") != "pre":
        job.note("NeMo applied adapter_dropout to an adapter's output. maxtrn applies it to the input.")
