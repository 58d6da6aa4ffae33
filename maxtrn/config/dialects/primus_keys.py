"""The table of Primus's keys, most of which are Megatron-LM's arguments."""

from maxtrn.config.dialects import megatron_args, rules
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
    copied("final_logit_softcapping", "model.logit_cap"),
    translated("vocab_size padded_vocab_size", "model.vocab_size"),
    translated("num_experts", "model.experts"),
    translated("moe_router_topk moe_router_pre_softmax", "model.experts_per_token"),
    translated("moe_expert_capacity_factor moe_token_drop_policy", "model.capacity_factor"),
    translated(
        "moe_aux_loss_coeff moe_router_load_balancing_type", "model.balance_weight", "times the count of layers"
    ),
    translated("moe_z_loss_coeff", "model.router_z_weight", "times the count of layers"),
    refused("moe_router_force_load_balancing", "it routes at random, for benchmarks; here the router always decides"),
    refused("moe_layer_freq", "every layer has experts, or none", 1, "1"),
    *megatron_args.UNSUPPORTED,
    refused(
        "moe_router_enable_expert_bias moe_router_num_groups moe_input_jitter_eps moe_use_upcycling moe_latent_size "
        "router_logit_softcapping",
        "maxtrn's experts do not have it",
    ),
    refused(
        "apply_layernorm_1p fp32_residual_connection rotary_interleaved attn_logit_softcapping use_sink_attention "
        "lfm_layer_types is_hybrid_model heterogeneous_layers_* spec yaml_cfg decoder_num_layers encoder_num_layers "
        "vocab_extra_ids init_method_xavier_uniform",
        rules.NOT_IN_BLOCKS,
    ),
    refused("model_type", "only GPT-style decoders translate", "gpt"),
    refused("rope_type", "rotary positions are plain, linear or Llama 3's", "rope"),
    not_needed("make_vocab_size_divisible_by", rules.PADDING),
    not_needed("apply_query_key_layer_scaling attention_softmax_in_fp32", "attention's softmax is always in fp32"),
    not_needed(
        "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rotary_scaling_factor mscale* conv_* "
        "original_max_position_embeddings add_position_embedding sink_* kda_backend",
        "only other kinds of attention read it",
    ),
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
    translated("lr_wsd_decay_*", "optimizer.decay_fraction optimizer.schedule_options"),
    translated("bf16 fp16 fp8", "train.precision"),
    refused("fp4", "there is no 4-bit training"),
    refused("lr_warmup_init", "warm-up starts from 0"),
    refused("decoupled_lr decoupled_min_lr warmup weight_deosc", "all weights follow one rule and one schedule"),
    refused("head_lr_mult", "see optimizer.head_lr_scale", 1),
    refused("weight_decay_incr_style", "weight decay is constant", "constant"),
    refused("rampup_batch_size batch_size", "the batch has one size; data.ramp_stages is the nearest"),
    refused("iterations_to_skip skip_train", "every step is trained on"),
    refused("perform_rl_step vision_pretraining retro_add_retriever", "maxtrn has no such objective"),
    ignored(
        "use_precision_aware_optimizer first_last_layers_bf16 grad_reduce_in_bf16 optimizer_cpu_offload cpu_offload "
        "offload enable_turbo_attention_float8",
        "train.precision decides every type, and nothing is offloaded",
    ),
    ignored("exit_duration_in_mins exit_interval", "send SIGTERM when time is up, and the run saves"),
    not_needed("start_weight_decay end_weight_decay muon_* weight_deosc_*", "only other optimizers read it"),
    not_needed("*loss_scale* hysteresis fp16_lm_cross_entropy", rules.NO_SCALING),
    not_needed("fp8_* fp4_* mxfp4_* num_layers_at_*_in_bf16 *_dtype *_fp32 *fp8*", "train.precision decides"),
    not_needed("calculate_per_token_loss", "the loss is always the mean over the batch's tokens"),
    not_needed("check_for_* sft_sanitize_nan_grads", "a step whose loss or gradients are not finite is skipped"),
]

_PARALLEL = [
    copied("tensor_model_parallel_size", "mesh.tensor"),
    copied("pipeline_model_parallel_size", "mesh.stage"),
    copied("context_parallel_size", "mesh.context"),
    translated("expert_model_parallel_size", "mesh.expert"),
    translated("sequence_parallel", "mesh.sequence_parallel"),
    translated("cp_comm_type", "mesh.context_method"),
    translated("virtual_pipeline_model_parallel_size num_*virtual_*stage*", "mesh.stage_repeats"),
    translated("use_distributed_optimizer", "mesh.zero1"),
    translated(
        "use_torch_fsdp2 use_megatron_fsdp use_custom_fsdp data_parallel_replicate_degree", "mesh.fsdp mesh.data"
    ),
    translated("recompute_granularity recompute_activations checkpoint_activations moe_layer_recompute", "train.remat"),
    translated("recompute_method recompute_num_layers recompute_layer_ids", "train.remat train.remat_layers"),
    ignored(
        "pipeline_model_parallel_layout decoder_*_pipeline_num_layers decoder_pipeline_manual_split_list "
        "account_for_* standalone_embedding_stage",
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
    not_needed("merge_file tiktoken_* legacy_tokenizer trust_remote_code", "tokenizer.json has it all"),
    translated("save save_interval", "checkpoint.every checkpoint.keep"),
    translated("load pretrained_checkpoint hf_path ckpt_step", "model.init_from"),
    translated("finetune auto_continue_train", "train.continue_job"),
    ignored("disable_last_saving no_save_optim no_save_rng", "a run is always saved whole when it ends"),
    translated("stage", "train.objective"),
    translated("sft_dataset_name", "data.train"),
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

_NOT_NEEDED = [
    ignored("profile use_pytorch_profiler use_nsys_profiler record_memory_history", "see train.profile_start"),
    ignored("log_params_norm log_num_zeros_in_grad", "add it to the metrics in a callback"),
    ignored("disable_wandb disable_mlflow", rules.TRACKER, True),
    not_needed("*wandb* *mlflow*", "the trackers of train.trackers read their own environment variables"),
    not_needed("*one_logger* app_tag_* *tracelens*", rules.OTHER_TRACKER),
    not_needed(
        "log_* *_log_* *sink_level tensorboard_* logging_level config_logger_dir *profile* nvtx_* record_shapes "
        "memory_snapshot_path *straggler* use_rocm_mem_* wall_clock_step_timer barrier_with_L1_time dump_pp_data "
        "run_workload_inspector_server moe_per_layer_logging debug_*",
        rules.LOGGING,
    ),
    not_needed(
        "*ckpt* *checkpoint* no_load_* *_save save_retain_interval non_persistent_* replication* "
        "override_opt_param_scheduler exit_signal_handler adlr_* inprocess_* *_ft_* rerun_mode error_injection_* "
        "result_rejected_tracker_filename",
        rules.ORBAX,
    ),
    not_needed(
        "num_workers dataloader_* data_sharding data_cache_path mmap_bin_files *_in_dataloader mock_dataset.* "
        "num_dataset_builder_threads multiple_validation_sets sft_dataset_split *lb_mini*",
        rules.LOADER,
    ),
    not_needed(
        "*turbo* *_fusion *_fusion_impl *fused* *overlap* tp_comm_* ddp_* align_* *odc* torch_compile.* *cuda_graph* "
        "*_backend use_flash_attn transformer_impl no_persist_layer_norm use_te_* *_rng_tracker *wgrad* pp_* "
        "*zero_bubble* *offload* pin_cpu_* manual_gc* *_pipeline* pipeline_* *_model_parallel_* model_parallel_size "
        "data_parallel_* *communicat* nccl_* *sharp* hierarchical_* high_priority_* microbatch_group_* use_ring_* "
        "use_tp_pp_dp_mapping num_distributed_optimizer_instances distribute_saved_activations recompute_modules "
        "empty_* enable_zb_runtime enable_optimizer_post_validation enable_exactly_numeric_match "
        "enable_1f1b_v allow_padding_num_layers interleave_group_size num_seq_splits enable_experimental "
        "enable_gloo_process_groups *_initialization init_model_with_meta_device lazy_mpu_init clone_scatter_* "
        "*deprecated* use_legacy_models deterministic_mode check_weight_hash_* train_sync_interval test_mode onnx_safe",
        rules.COMPILER,
    ),
    not_needed(
        "moe_*_gemm moe_token_dispatcher_type moe_enable_deepep moe_deepep_* moe_extended_tp moe_pad_expert_* "
        "moe_router_padding_* disable_compile_dependencies disable_primus_topk_router disable_*_patches",
        rules.COMPILER,
    ),
    not_needed(
        "moe_router_bias_update_rate moe_router_force_load_balancing_type mtp_loss_scaling_factor",
        "it tunes a feature that is refused when on",
    ),
    not_needed(
        "[A-Z]* platform.* env.* trainable local_rank distributed_timeout_minutes decrease_batch_size_if_needed "
        "backend_path export_config",
        rules.LAUNCHER,
    ),
    not_needed(
        "bert_* vision_* swin_* dino_* retro_* retriever_* biencoder_* ict_* indexer_* inference_* rl_* grpo_* "
        "langrl_* img_* mask_* num_classes num_channels patch_dim *classes_fraction data_per_class_fraction "
        "iter_per_epoch decoder_seq_length sample_rate short_seq_prob max_tokens_to_oom output_bert_embeddings "
        "flash_decode titles_data_path query_in_block_prob use_one_sent_docs evidence_data_path block_data_path "
        "embedding_path",
        "only Megatron's other programs read it",
    ),
]

RULES = [*_MODEL, *_TRAINING, *_PARALLEL, *_FILES, *_NOT_NEEDED]
