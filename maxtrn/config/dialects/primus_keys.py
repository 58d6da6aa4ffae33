"""The table of Primus's keys, most of which are Megatron-LM's arguments."""

from maxtrn.config.dialects import megatron_args, primus_unneeded_keys, rules
from maxtrn.config.dialects.rules import copied, ignored, not_needed, refused, translated

_MODEL = [
    translated("model", "model.name"),
    translated("num_layers", "model.layers"),
    translated("hidden_size", "model.width"),
    translated("ffn_hidden_size moe_ffn_hidden_size", "model.mlp_width"),
    translated("num_attention_heads", "model.heads"),
    translated("group_query_attention num_query_groups", "model.kv_heads"),
    translated("kv_channels", "model.head_dim"),
    translated("max_position_embeddings", "model.max_positions"),
    translated("normalization", "model.norm"),
    translated("norm_epsilon layernorm_epsilon", "model.norm_eps"),
    translated("swiglu squared_relu openai_gelu", "model.activation"),
    translated("bias_gelu_fusion", "model.activation", "with biases, GELU is then the tanh approximation"),
    translated("use_te_activation_func", "model.activation", "GELU is then the tanh approximation"),
    translated("add_bias_linear disable_bias_linear", "model.attention_bias model.mlp_bias"),
    translated("add_qkv_bias qk_layernorm", "model.name model.qk_norm"),
    translated("untie_embeddings_and_output_weights", "model.tie_embeddings"),
    translated("position_embedding_type use_rotary_position_embeddings rotary_percent", "model.rotary_fraction"),
    translated("rotary_base", "model.rope_theta"),
    translated("use_rope_scaling rope_scaling_factor rotary_seq_len_interpolation_factor", "model.rope_scaling"),
    translated("window_size", "model.sliding_window"),
    copied("init_method_std", "model.init_std"),
    copied("hidden_dropout", "model.dropout", 0.1),
    copied("attention_dropout", "model.attention_dropout", 0.1),
    translated("final_logit_softcapping", "model.logit_cap"),
    translated("vocab_size padded_vocab_size", "model.vocab_size"),
    translated("num_experts", "model.experts"),
    translated("moe_router_topk moe_router_pre_softmax", "model.experts_per_token"),
    translated("moe_expert_capacity_factor moe_token_drop_policy", "model.capacity_factor"),
    translated(
        "moe_aux_loss_coeff moe_router_load_balancing_type", "model.balance_weight", "times the count of layers"
    ),
    translated("moe_z_loss_coeff", "model.router_z_weight", "times the count of layers"),
    refused("moe_router_force_load_balancing", "it routes at random, for benchmarks; here the router always decides"),
    refused("moe_layer_freq", "every layer has experts, or none", 1),
    *megatron_args.UNSUPPORTED,
    refused(
        "moe_router_enable_expert_bias moe_router_num_groups moe_input_jitter_eps moe_use_upcycling moe_latent_size "
        "moe_router_topk_limited_devices moe_token_dropping moe_shared_expert_gate",
        "maxtrn's experts do not have it",
    ),
    refused(
        "apply_layernorm_1p layernorm_zero_centered_gamma fp32_residual_connection rotary_interleaved "
        "use_sink_attention lfm_layer_types is_hybrid_model hybrid_attention_ratio hybrid_mlp_ratio "
        "hybrid_override_pattern heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json spec "
        "yaml_cfg decoder_num_layers encoder_num_layers vocab_extra_ids init_method_xavier_uniform",
        rules.NOT_IN_BLOCKS,
    ),
    refused("model_type", "only GPT-style decoders translate", "gpt"),
    refused("rope_type", "rotary positions are plain, linear or Llama 3's", "rope"),
    not_needed("make_vocab_size_divisible_by", rules.PADDING),
    not_needed("apply_query_key_layer_scaling attention_softmax_in_fp32", "attention's softmax is always in fp32"),
]

_TRAINING = [
    copied("seed", "run.seed", 1234),
    copied("micro_batch_size", "data.micro_batch_size"),
    translated("global_batch_size", "data.batch_size"),
    translated("seq_length encoder_seq_length", "data.seq_len"),
    translated("train_iters train_samples", "train.steps"),
    copied("log_interval", "train.log_every", 100),
    translated("disable_tensorboard", "train.tensorboard"),
    translated("eval_interval", "train.eval_every"),
    translated(
        "eval_iters full_validation", "data.holdout_max_tokens train.eval_every", "0 turns periodic validation off"
    ),
    copied("optimizer", "optimizer.name", "adam", {"adam": "adamw", "sgd": "sgd"}),
    copied("lr", "optimizer.lr"),
    copied("weight_decay", "optimizer.weight_decay", 0.01),
    copied("adam_beta1", "optimizer.beta1", 0.9),
    copied("adam_beta2", "optimizer.beta2", 0.999),
    copied("adam_eps", "optimizer.eps"),
    translated("sgd_momentum", "optimizer.momentum"),
    copied("clip_grad", "optimizer.clip_norm"),
    translated("min_lr", "optimizer.min_lr_ratio"),
    translated("lr_decay_style nemo_aligned_lr_warmup", "optimizer.schedule optimizer.schedule_style"),
    translated("lr_warmup_iters lr_warmup_samples lr_warmup_fraction", "optimizer.warmup_steps"),
    translated("lr_decay_iters lr_decay_samples", "optimizer.decay_steps"),
    translated(
        "lr_wsd_decay_iters lr_wsd_decay_samples lr_wsd_decay_style",
        "optimizer.decay_fraction optimizer.schedule_options",
    ),
    translated("bf16 fp16 fp8", "train.precision"),
    refused("fp4", "there is no 4-bit training"),
    refused("lr_warmup_init", "warm-up starts from 0"),
    refused("decoupled_lr decoupled_min_lr warmup weight_deosc", "all weights follow one rule and one schedule"),
    refused("head_lr_mult", "see optimizer.head_lr_scale", 1),
    refused("weight_decay_incr_style", "weight decay is constant", "constant"),
    refused("rampup_batch_size batch_size", "the batch has one size; data.ramp_stages is the nearest"),
    refused("enable_odc enable_odc_lb_mini", "it skips steps whose gradients are large, or regroups the batch"),
    refused("use_checkpoint_opt_param_scheduler", "the schedule is the file's, never the checkpoint's"),
    refused("iterations_to_skip skip_train", "every step is trained on"),
    refused("perform_rl_step vision_pretraining retro_add_retriever", "maxtrn has no such objective"),
    ignored(
        "use_precision_aware_optimizer first_last_layers_bf16 grad_reduce_in_bf16 optimizer_cpu_offload cpu_offload "
        "offload enable_turbo_attention_float8",
        "train.precision decides every type, and nothing is offloaded",
    ),
    ignored("exit_duration_in_mins exit_interval", "send SIGTERM when time is up, and the run saves"),
    not_needed("calculate_per_token_loss", "the loss is always the mean over the batch's tokens"),
]

_PARALLEL = [
    copied("tensor_model_parallel_size", "mesh.tensor"),
    copied("pipeline_model_parallel_size", "mesh.stage"),
    copied("context_parallel_size", "mesh.context"),
    translated("expert_model_parallel_size", "mesh.expert"),
    translated("sequence_parallel", "mesh.sequence_parallel"),
    translated("cp_comm_type", "mesh.context_method"),
    translated(
        "virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage "
        "num_virtual_stages_per_pipeline_rank",
        "mesh.stage_repeats",
    ),
    translated("use_distributed_optimizer", "mesh.zero1"),
    translated(
        "use_torch_fsdp2 use_megatron_fsdp use_custom_fsdp data_parallel_replicate_degree", "mesh.fsdp mesh.data"
    ),
    translated("recompute_granularity recompute_activations checkpoint_activations moe_layer_recompute", "train.remat"),
    translated("recompute_method recompute_num_layers recompute_layer_ids", "train.remat train.remat_layers"),
    ignored(
        "pipeline_model_parallel_layout decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers "
        "decoder_pipeline_manual_split_list account_for_embedding_in_pipeline_split "
        "account_for_loss_in_pipeline_split standalone_embedding_stage",
        rules.EVEN_STAGES,
    ),
    ignored("patch_zero_bubble patch_primus_pipeline", "the pipeline has one schedule"),
    ignored("expert_tensor_parallel_size", "mesh.tensor also cuts the experts"),
]

_FILES = [
    translated("work_group user_name exp_name workspace", "run.dir"),
    translated("framework config", "train.log_format"),
    translated("mock_data data_path train_data_path", "data.train"),
    translated("valid_data_path", "data.valid"),
    translated("split", "data.split"),
    ignored("test_data_path", rules.NO_TEST),
    refused("data_args_path per_split_data_args_path", "give the blend as data_path or train_data_path"),
    translated("reset_attention_mask reset_position_ids", "data.attend_across_documents"),
    translated("eod_mask_loss", "data.learn_document_starts"),
    translated("tokenizer_model tokenizer_type vocab_file", "data.tokenizer"),
    translated("save save_interval", "checkpoint.every checkpoint.keep"),
    translated("load pretrained_checkpoint hf_path ckpt_step", "model.init_from"),
    translated("finetune auto_continue_train", "train.continue_job"),
    translated("no_load_optim", "train.continue_job", "refused beside it, since the optimizer's state is taken over"),
    ignored("disable_last_saving no_save_optim no_save_rng", "a run is always saved whole when it ends"),
    translated("stage", "train.objective"),
    translated("sft_dataset_name", "data.train"),
    refused("sft_dataset_split", "all of sft_dataset_name is trained on, so give the split's own files", "train"),
    translated("sft_conversation_format", "data.prompt_template", "alpaca, chatml, squad, messages or openai"),
    translated("enable_packed_sequences use_packed_attention", "data.pack"),
    refused("sft_bridge_compat_inline_bos", "an example has one BOS"),
    translated("lora.enabled lora.dim", "lora.rank"),
    translated("lora.alpha", "lora.alpha"),
    translated("lora.dropout", "lora.dropout"),
    translated("lora.target_modules", "lora.targets"),
    refused("lora.dropout_position", "dropout is of an adapter's input", "pre"),
    refused("lora.lora_B_init_method", "an adapter starts as no change", "zero"),
    not_needed("lora.lora_A_init_method", "the first factor is drawn as PEFT draws it"),
]

RULES = [*_MODEL, *_TRAINING, *_PARALLEL, *_FILES, *primus_unneeded_keys.RULES]
