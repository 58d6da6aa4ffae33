"""The rows of Primus's table for keys that change nothing that is learned.

They are spelt out, so that a key which a later release adds is reported as unknown. A glob stands only for a logger's
keys, a launcher's, or those of a program or a feature that is itself refused.
"""

from maxtrn.config.dialects import rules
from maxtrn.config.dialects.rules import ignored, not_needed

_LOGGING = [
    ignored("profile use_pytorch_profiler use_nsys_profiler record_memory_history", "see train.profile_start"),
    ignored("log_params_norm log_num_zeros_in_grad", "add it to the metrics in a callback"),
    ignored("disable_wandb disable_mlflow", rules.TRACKER, True),
    not_needed("wandb_* mlflow_*", "the trackers of train.trackers read their own environment variables"),
    not_needed("one_logger_* app_tag_* enable_one_logger generate_tracelens_report", rules.OTHER_TRACKER),
    not_needed(
        "log_* tensorboard_* timing_log_* profile_* torch_profiler_* pytorch_profiler_* straggler_* sink_level "
        "file_sink_level stderr_sink_level logging_level config_logger_dir disable_profiler_activity_cpu nvtx_ranges "
        "record_shapes memory_snapshot_path disable_straggler_on_startup use_rocm_mem_info use_rocm_mem_info_iters "
        "wall_clock_step_timer barrier_with_L1_time dump_pp_data run_workload_inspector_server moe_per_layer_logging "
        "debug_scheduler_table save_wgrads_interval save_dgrads_interval",
        rules.LOGGING,
    ),
]

_PRECISION = [
    not_needed(
        "loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis fp16_lm_cross_entropy",
        rules.NO_SCALING,
    ),
    not_needed(
        "accumulate_allreduce_grads_in_fp32 main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype "
        "moe_router_dtype megatron_fsdp_grad_comm_dtype megatron_fsdp_main_grads_dtype megatron_fsdp_main_params_dtype "
        "fp8_recipe fp8_margin fp8_interval fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad fp8_param_gather "
        "keep_fp8_transpose_cache keep_fp8_transpose_cache_when_using_custom_fsdp no_fp8_weight_transpose_cache "
        "reuse_grad_buf_for_mxfp8_param_ag num_layers_at_start_in_bf16 num_layers_at_end_in_bf16 "
        "turbo_mega_moe_precision disable_bf16_reduced_precision_matmul",
        "train.precision decides",
    ),
    not_needed(
        "check_for_nan_in_loss check_for_nan_in_loss_and_grad check_for_large_grads check_for_spiky_loss "
        "sft_sanitize_nan_grads",
        "a step whose loss or gradients are not finite is skipped",
    ),
]

_FILES = [
    not_needed(
        "ckpt_format auto_detect_ckpt_format async_save ckpt_assume_constant_structure ckpt_convert_format "
        "ckpt_convert_save ckpt_convert_update_legacy_dist_opt_format fully_parallel_save ckpt_fully_parallel_save "
        "ckpt_fully_parallel_save_deprecated ckpt_fully_parallel_save_process_group ckpt_fully_parallel_load "
        "ckpt_fully_parallel_load_exchange_algo ckpt_fully_parallel_load_process_group use_dist_ckpt_deprecated "
        "dist_ckpt_format_deprecated dist_ckpt_optim_fully_reshardable distrib_optim_fully_reshardable_mem_efficient "
        "dist_ckpt_save_pre_mcore_014 dist_ckpt_strictness dist_ckpt_workers use_persistent_ckpt_worker "
        "exit_on_missing_checkpoint load_main_params_from_ckpt no_load_rng use_checkpoint_args "
        "use_mp_args_from_checkpoint_args use_tokenizer_model_from_checkpoint_args override_opt_param_scheduler "
        "save_retain_interval non_persistent_ckpt_type non_persistent_global_ckpt_dir non_persistent_local_ckpt_algo "
        "non_persistent_local_ckpt_dir non_persistent_save_interval replication replication_factor replication_jump",
        rules.ORBAX,
    ),
    not_needed(
        "num_workers dataloader_type dataloader_mp_context dataloader_defer_npy_index_mmap dataloader_fast_cache_load "
        "create_attention_mask_in_dataloader data_sharding data_cache_path mmap_bin_files num_dataset_builder_threads "
        "multiple_validation_sets",
        rules.LOADER,
    ),
    not_needed(
        "merge_file tiktoken_pattern tiktoken_num_special_tokens tiktoken_special_tokens legacy_tokenizer "
        "trust_remote_code",
        "tokenizer.json has it all",
    ),
]

_SPEED = [
    not_needed(
        "apply_rope_fusion bias_dropout_fusion bias_swiglu_fusion masked_softmax_fusion cross_entropy_loss_fusion "
        "cross_entropy_fusion_impl gradient_accumulation_fusion gradient_reduce_div_fusion enable_fused_linear_ce "
        "fused_ce_mode fused_ce_chunks fused_padded_mla_attention use_fused_weighted_squared_relu use_fla_fused_swiglu "
        "use_fla_fused_rmsnorm use_fla_fused_gated_norm disable_jit_fuser attention_backend use_flash_attn "
        "transformer_impl no_persist_layer_norm use_legacy_models deprecated_use_mcore_models onnx_safe "
        "enable_primus_turbo use_turbo_attention use_turbo_autotune use_turbo_gemm use_turbo_rms_norm "
        "use_turbo_norm_te_linear turbo_gemm_backend torch_compile.enable torch_compile.backend torch_compile.mode "
        "torch_compile.fullgraph enable_cuda_graph external_cuda_graph cuda_graph_impl cuda_graph_scope "
        "cuda_graph_warmup_steps disable_compile_dependencies disable_delayed_scaling_patches enable_experimental "
        "te_rng_tracker deterministic_mode test_mode",
        "kernels.* pick the best that can run",
    ),
    not_needed(
        "moe_grouped_gemm moe_use_legacy_grouped_gemm moe_token_dispatcher_type moe_flex_dispatcher_backend "
        "moe_enable_deepep moe_deepep_num_sms moe_hybridep_num_sms moe_extended_tp moe_pad_expert_input_to_capacity "
        "moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_permute_fusion moe_router_fusion "
        "moe_use_fused_router_with_aux_score moe_shared_expert_overlap patch_moe_overlap disable_primus_topk_router "
        "use_deprecated_20241209_moe_layer overlap_moe_expert_parallel_comm ep_overlap_early_attn_memory_release "
        "use_turbo_deepep turbo_deepep_num_cu turbo_deepep_use_comm_stream use_turbo_grouped_gemm "
        "use_turbo_grouped_mlp turbo_grouped_gemm_backend turbo_grouped_gemm_without_padding use_turbo_mega_moe "
        "use_turbo_fused_act_with_probs use_turbo_permute_padding turbo_sync_free_moe_stage",
        "experts have one implementation",
    ),
    not_needed(
        "overlap_grad_reduce overlap_param_gather overlap_param_gather_with_optimizer_step align_grad_reduce "
        "align_param_gather ddp_average_in_collective ddp_bucket_size ddp_num_buckets "
        "ddp_pad_buckets_for_high_nccl_busbw ddp_reduce_scatter_with_fp32_accumulation data_parallel_random_init "
        "data_parallel_sharding_strategy num_distributed_optimizer_instances suggested_communication_unit_size "
        "torch_fsdp2_reshard_after_forward fsdp_double_buffer async_tensor_model_parallel_allreduce tp_comm_overlap "
        "tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad tp_comm_overlap_cfg tp_comm_split_ag "
        "tp_comm_split_rs tp_comm_bulk_dgrad tp_comm_bulk_wgrad tp_comm_bootstrap_backend distributed_backend nccl_ub "
        "nccl_communicator_config_path use_sharp sharp_enabled_group high_priority_stream_groups "
        "hierarchical_context_parallel_sizes use_tp_pp_dp_mapping model_parallel_size enable_gloo_process_groups "
        "clone_scatter_output_in_embedding check_weight_hash_across_dp_replicas_interval train_sync_interval "
        "delay_wgrad_compute defer_embedding_wgrad_compute wgrad_deferral_limit",
        rules.COMPILER,
    ),
    not_needed(
        "overlap_p2p_comm overlap_p2p_comm_warmup_flush use_ring_exchange_p2p scatter_gather_tensors_in_pipeline "
        "pipeline_model_parallel_comm_backend microbatch_group_size_per_vp_stage communication_method pp_algorithm "
        "pp_warmup pp_cost_f pp_cost_b pp_cost_w pp_max_mem enable_zero_bubble enable_zb_runtime enable_1f1b_v "
        "zero_bubble_v_schedule zero_bubble_v_schedule_mem_setup zero_bubble_max_pending_backward "
        "zero_bubble_adaptive_memory_limit_percentile zero_bubble_pipeline_timers_start_iter "
        "zero_bubble_pipeline_timers_end_iter pre_communication_optimization enable_optimizer_post_validation "
        "enable_exactly_numeric_match allow_padding_num_layers interleave_group_size num_seq_splits",
        "the pipeline has one schedule",
    ),
    not_needed(
        "offload_ops offload_modules offload_time offload_chunk_num offload_overlap_sr auto_offload_time "
        "fine_grained_activation_offloading min_offloaded_tensor_size cpu_offloading_num_layers pin_cpu_grads "
        "pin_cpu_params optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d "
        "distribute_saved_activations recompute_modules manual_gc manual_gc_eval manual_gc_interval "
        "empty_cache_interval empty_unused_memory_level",
        "XLA manages memory, and train.remat decides what is computed again",
    ),
    not_needed(
        "use_cpu_initialization perform_initialization init_model_with_meta_device lazy_mpu_init",
        "weights are made in their shards, by XLA",
    ),
]

_ELSEWHERE = [
    not_needed(
        "muon_* weight_deosc_* odc_* lb_mini_* start_weight_decay end_weight_decay fp4_param fp4_recipe "
        "mxfp4_gradient_stochastic_rounding moe_router_bias_update_rate moe_router_force_load_balancing_type "
        "mtp_loss_scaling_factor sink_sliding_window sink_window_even_layers_only",
        "it tunes a feature that is refused when on",
    ),
    not_needed(
        "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rotary_scaling_factor mscale "
        "mscale_all_dim original_max_position_embeddings add_position_embedding conv_L_cache conv_bias kda_backend "
        "use_fla_triton_kda disable_mamba_mem_eff_path",
        "only other kinds of attention read it",
    ),
    not_needed(
        "platform.* env.NCCL_* env.RCCL_* env.HSA_* inprocess_* trainable local_rank distributed_timeout_minutes "
        "decrease_batch_size_if_needed backend_path export_config exit_signal_handler adlr_autoresume "
        "adlr_autoresume_interval enable_ft_package calc_ft_timeouts rerun_mode error_injection_rate "
        "error_injection_type result_rejected_tracker_filename",
        rules.LAUNCHER,
    ),
    not_needed(
        "CLEAN_DOCKER_CONTAINER GPU_MAX_HW_QUEUES HSA_NO_SCRATCH_RECLAIM LEGACY_GG NVTE_CK_USES_BWD_V3 "
        "PRIMUS_DETERMINISTIC TURBO_DEEPEEP TURBO_GROUPED_MLP USING_AIC",
        "it is a variable of Primus's launch scripts",
    ),
    not_needed(
        "bert_* vision_* swin_* dino_* retro_* retriever_* biencoder_* ict_* inference_* rl_* grpo_* langrl_* "
        "mock_dataset.* indexer_batch_size indexer_log_interval img_h img_w mask_factor mask_prob mask_type "
        "num_classes num_channels patch_dim classes_fraction data_per_class_fraction iter_per_epoch "
        "decoder_seq_length sample_rate short_seq_prob max_tokens_to_oom output_bert_embeddings flash_decode "
        "titles_data_path query_in_block_prob use_one_sent_docs evidence_data_path block_data_path embedding_path "
        "pipeline_model_parallel_split_rank encoder_tensor_model_parallel_size encoder_pipeline_model_parallel_size",
        "only Megatron's other programs read it",
    ),
]

RULES = [*_LOGGING, *_PRECISION, *_FILES, *_SPEED, *_ELSEWHERE]
