"""Translates NeMo's Megatron model and its indexed data. NxD Training has the same keys for them."""

from pathlib import Path

from maxtrn.config.dialects import megatron_args, places, rules
from maxtrn.config.dialects.arguments import Arguments
from maxtrn.config.dialects.families import drop_family_defaults
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.rules import Rule, ignored, not_needed, refused, translated, under
from maxtrn.config.dialects.vocabulary import set_gpt2_tokenizer, set_tokenizer
from maxtrn.errors import InputError

SCALES_GATES = "model.moe.normalize_top_k_affinities"  # NxD Training's key. NeMo's experts are not translated.
# Megatron's switch for each of NeMo's activations. GELU needs none.
_ACTIVATION_SWITCHES = {"gelu": None, "swiglu": "swiglu", "fast-swiglu": "swiglu", "squared-relu": "squared_relu"}

RULES = under(
    "model",
    translated("num_layers", "model.layers"),
    translated("hidden_size", "model.width"),
    translated("ffn_hidden_size", "model.mlp_width"),
    translated("num_attention_heads", "model.heads"),
    translated("num_kv_heads num_query_groups attention_type", "model.kv_heads"),
    translated("kv_channels", "model.head_dim"),
    translated("encoder_seq_length", "data.seq_len"),
    translated("max_position_embeddings", "model.max_positions"),
    translated("init_method_std", "model.init_std"),
    translated("hidden_dropout", "model.dropout"),
    translated("attention_dropout", "model.attention_dropout"),
    translated("ffn_dropout", "model.mlp_dropout"),
    translated("normalization", "model.norm"),
    translated("layernorm_epsilon", "model.norm_eps"),
    translated("activation openai_gelu", "model.activation"),
    translated("bias_activation_fusion", "model.activation", "with biases, GELU is then the tanh approximation"),
    translated("has_bias bias qkv_bias", "model.attention_bias model.mlp_bias"),
    translated("share_embeddings_and_output_weights", "model.tie_embeddings"),
    translated("position_embedding_type rotary_percentage", "model.rotary_fraction"),
    translated("position_freq_base rotary_base position_abf_factor", "model.rope_theta"),
    translated("positition_interpolation_factor seq_len_interpolation_factor", "model.rope_scaling", "linear scaling"),
    translated("scale_positional_embedding", "model.rope_scaling", "Llama 3.1's scaling"),
    translated("sliding_window_size", "model.sliding_window"),
    translated("transformer_block_type", "model.parallel_residual", "pre_ln or gpt_j"),
    translated("override_vocab_size", "model.vocab_size"),
    translated("do_layer_norm_weight_decay", "optimizer.weight_decay", "norms are never decayed"),
    translated("activations_checkpoint_granularity", "train.remat"),
    translated("activations_checkpoint_method activations_checkpoint_num_layers", "train.remat train.remat_layers"),
    refused("use_scaled_init_method", "each block's last matrices always start smaller", True),
    refused("normalize_attention_scores", "attention's scores are always scaled", True),
    refused("headscale fp32_residual_connection", "maxtrn's blocks do not have it"),
    refused("pre_process post_process", "a model has its embedding and its head", True),
    ignored("save_logits save_logits_interval", "maxtrn.load(RUN).logits gives them"),
    ignored("pipeline_cuts flexible_pipeline_parallel_stages", rules.EVEN_STAGES),
    not_needed("make_vocab_size_divisible_by", rules.PADDING),
    not_needed("apply_query_key_layer_scaling", "it guards fp16's range, and cancels out"),
    not_needed("use_cpu_initialization", "weights are made in their shards, by XLA"),
    not_needed(
        "activations_checkpoint_recompute activations_checkpoint_layers_per_pipeline "
        "num_micro_batches_with_partial_activation_checkpoints disable_layer_norm_checkpointing",
        "train.remat decides",
    ),
    not_needed(
        "persist_layer_norm apply_rope_fusion bias_dropout_add_fusion masked_softmax_fusion cross_entropy_loss_fusion "
        "gradient_accumulation_fusion fusions.softmax fusions.flash_attention fusions.ring_attention "
        "use_flash_attention use_emha",
        "kernels.* pick the best that can run",
    ),
    not_needed("fp16_lm_cross_entropy native_amp_init_scale native_amp_growth_interval hysteresis", rules.NO_SCALING),
)


def data_rules(data: str, tokenizer: str) -> list[Rule]:
    """Return the rules for the data and the tokenizer, which each tool keeps under its own prefixes."""
    return [
        *under(
            data,
            translated("data_prefix data_prefix.train", "data.train"),
            translated("data_prefix.validation", "data.valid"),
            ignored("data_prefix.test", rules.NO_TEST),
            translated("splits_string", "data.split"),
            translated("seq_length", "data.seq_len"),
            translated("data_impl", "data.train", "mmap, or mock for synthetic"),
            translated("reset_attention_mask reset_position_ids", "data.attend_across_documents"),
            translated("eod_mask_loss", "data.learn_document_starts"),
            refused("no_seqlen_plus_one_input_tokens", "the last token of a row always has a target"),
            refused("fim_rate fim_spm_rate add_fim", "there is no fill-in-the-middle"),
            refused("mock_dataset", "data_impl: mock gives synthetic data"),
            not_needed(
                "index_mapping_dir skip_warmup num_workers dataloader_type shuffle_documents delay_data_init "
                "delay_data_mmap mmap_bin_files exchange_indices_distributed",
                rules.LOADER,
            ),
            not_needed(
                "validation_drop_last pad_samples_to_global_batch_size", "a last batch is padded, and all scored"
            ),
        ),
        *under(
            tokenizer,
            translated("type model vocab_file", "data.tokenizer"),
            not_needed("library merge_file use_fast sentencepiece_legacy delimiter", "tokenizer.json has it all"),
        ),
    ]


def set_model(job: ForeignJob, tokenizer_prefix: str, *, fuses_by_default: bool, scales_gates: bool = True) -> None:
    """Set `model.*` and the tokenizer. `data.seq_len` and any experts must already be set.

    Args:
        job: The job.
        tokenizer_prefix: Where the tool keeps the tokenizer's keys.
        fuses_by_default: The tool's default for `bias_activation_fusion`, which is Megatron's `bias_gelu_fusion`.
        scales_gates: Whether the gates of a token's experts are scaled to a sum of 1.
    """
    if "model.experts" not in job.settings:
        job.set("model", mlp_dropout=job.get("model.ffn_dropout", float, 0.0))
    fuses_gelu = job.is_on("model.bias_activation_fusion", fuses_by_default)
    args = _AsMegatronArguments(job, fuses_gelu=fuses_gelu, scales_gates=scales_gates)
    job.set("model", **megatron_args.read_model(args, default_max_positions=job.settings["data.seq_len"]))
    job.set(
        "model",
        parallel_residual=job.choose("model.transformer_block_type", {"pre_ln": False, "gpt_j": True}, "pre_ln"),
        init_std=job.get("model.init_method_std", float, 0.02),
        dropout=job.get("model.hidden_dropout", float, 0.1),
        attention_dropout=job.get("model.attention_dropout", float, 0.0),
    )
    if job.is_on("model.do_layer_norm_weight_decay"):
        job.refuse("model.do_layer_norm_weight_decay", "norms and biases are never decayed")
    _set_tokenizer(job, tokenizer_prefix)
    drop_family_defaults(job)


class _AsMegatronArguments(Arguments):
    """A job's architecture under Megatron-LM's names, with NeMo's defaults. Refusals go to the job, under its keys."""

    def __init__(self, job: ForeignJob, *, fuses_gelu: bool, scales_gates: bool) -> None:
        self._job = job
        stretch_key = self._either("positition_interpolation_factor", "seq_len_interpolation_factor")  # NNM's typo.
        self._job_keys = {"rotary_seq_len_interpolation_factor": stretch_key, "moe_router_pre_softmax": SCALES_GATES}
        width = job.count("model.hidden_size")
        heads = job.count("model.num_attention_heads")
        default_kv_heads = job.choose("model.attention_type", {"multihead": heads, "multiquery": 1}, "multihead")
        norms = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}
        values = {
            "num_layers": job.count("model.num_layers"),
            "hidden_size": width,
            "num_attention_heads": heads,
            "group_query_attention": True,
            "num_query_groups": job.count(self._either("num_kv_heads", "num_query_groups"), default_kv_heads),
            "kv_channels": job.get("model.kv_channels", int),
            "ffn_hidden_size": job.count("model.ffn_hidden_size", 4 * width),
            "normalization": job.choose("model.normalization", norms, "layernorm"),
            "layernorm_epsilon": job.get("model.layernorm_epsilon", float),
            "bias_gelu_fusion": fuses_gelu,
            "add_bias_linear": job.is_on(self._either("has_bias", "bias"), True),
            "add_qkv_bias": job.is_on("model.qkv_bias"),
            "untie_embeddings_and_output_weights": not job.is_on("model.share_embeddings_and_output_weights", True),
            "max_position_embeddings": job.count("model.max_position_embeddings", job.settings["data.seq_len"]),
            "window_size": [job.count("model.sliding_window_size", 0, least=0) - 1, 0],
            "num_experts": job.settings.get("model.experts"),
            "moe_router_topk": job.settings.get("model.experts_per_token"),
            "moe_router_pre_softmax": not scales_gates,
        }
        activation_switch = job.choose("model.activation", _ACTIVATION_SWITCHES, "gelu")
        if job.is_on("model.openai_gelu"):  # In NeMo it overrules `activation`.
            values["openai_gelu"] = True
        elif activation_switch:
            values[activation_switch] = True
        if job.choose("model.position_embedding_type", {"rope": True, "learned_absolute": False}, "learned_absolute"):
            base = job.get(self._either("position_freq_base", "rotary_base"), float, 10_000.0)
            values |= {
                "position_embedding_type": "rope",
                "rotary_percent": job.get("model.rotary_percentage", float),
                "rotary_base": base * job.get("model.position_abf_factor", float, 1.0),
                "rotary_seq_len_interpolation_factor": job.get(stretch_key, float),
                "use_rope_scaling": job.is_on("model.scale_positional_embedding"),
            }
        super().__init__(values)

    def _either(self, name: str, other_name: str) -> str:
        """Return the one that the job sets of two keys under `model`, which different releases use for one thing."""
        for key in (f"model.{name}", f"model.{other_name}"):
            if self._job.values.get(key) is not None:
                return key
        return f"model.{name}"

    def refuse(self, key: str, why: str) -> None:
        self._job.refuse(self._job_keys[key], why)


def _set_tokenizer(job: ForeignJob, prefix: str) -> None:
    """Translate the tokenizer's `type`, which is a folder, a hub name, or a class whose files other keys give."""
    kind = job.location(f"{prefix}.type")
    size = job.get("model.override_vocab_size", int)
    if kind and not kind.endswith("Tokenizer"):
        set_tokenizer(job, kind, size)
    elif kind == "GPT2BPETokenizer":
        set_gpt2_tokenizer(job, job.location(f"{prefix}.vocab_file"), size)
    elif model_file := job.location(f"{prefix}.model"):
        beside = Path(model_file).parent / "tokenizer.json"
        set_tokenizer(job, str(beside) if places.exists(beside) else model_file, size)
    elif not job.is_overridden("data.tokenizer", "model.vocab_size", "model.init_from"):
        raise InputError(f"{prefix}.type is {kind}. Set it to a folder that has a tokenizer.json, or to a hub name.")


def set_remat(job: ForeignJob) -> None:
    choices = {None: "none", "selective": "selective", "full": "full"}
    remat = job.choose("model.activations_checkpoint_granularity", choices, None)
    job.set("train", remat=remat)
    if remat != "none" and job.raw("model.activations_checkpoint_method") == "block":
        job.set("train", remat_layers=job.get("model.activations_checkpoint_num_layers", int))


def set_indexed_data(job: ForeignJob, section: str) -> None:
    """Translate pretraining on `.bin` and `.idx` files, whose keys are under `section`."""
    blend_key = f"{section}.data_prefix"
    model_length = job.count("model.encoder_seq_length", job.get(f"{section}.seq_length", int))
    job.set("data", seq_len=job.count(f"{section}.seq_length", model_length))
    if job.raw(f"{section}.data_impl") == "mock":
        job.set("data", train="synthetic")
    elif job.has_section(blend_key):
        job.set("data", train=places.read_blend(job, f"{blend_key}.train"))
        job.set("data", valid=places.read_blend(job, f"{blend_key}.validation"))
    else:
        job.set("data", train=places.read_blend(job, blend_key))
        job.set("data", split=places.read_split(job, f"{section}.splits_string"))
    if "data.train" not in job.settings and "data.train" not in job.our_overrides:
        raise InputError(f"{blend_key} is missing. Give it, as in {blend_key}=[1.0,PREFIX].")
    has_learned_positions = job.values.get("model.position_embedding_type") != "rope"
    places.set_document_boundaries(job, f"{section}.", has_learned_positions=has_learned_positions)
