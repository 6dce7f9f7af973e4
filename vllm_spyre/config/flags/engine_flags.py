"""Each of vLLM's engine flags is served, refused, or accepted with a warning."""

_KV_ON_CARD = "the KV cache lives on the card, where the host cannot read or write it"
_ONE_GRAPH = "the card's programs hold the whole model"
_OWN_STEPS = "a step is one chunk or one decode batch; --max-num-batched-tokens sets the chunk"
_OWN_CLASSES = "the plugin supplies its own scheduler, worker and models"
_FIXED_WEIGHTS = "no known call frees or replaces weights once the card's programs are compiled"
_ALL_EXPERTS = "each engine holds all experts, and runs them itself"
_ROUTES_STAY = "a call of the model returns only logits"
_NOT_SAMPLED = "the plugin's sampler does not implement it"

# Each flag that is refused when it is switched on: the feature, and why.
REFUSED = {
    "pipeline_parallel_size": ("Pipeline parallel", f"{_ONE_GRAPH}; use --tensor-parallel-size"),
    "prefill_context_parallel_size": ("Context parallel", _ONE_GRAPH),
    "decode_context_parallel_size": ("Context parallel", _ONE_GRAPH),
    "nnodes": (
        "An engine that spans hosts",
        "an engine's cards must all be in one host; for more engines, use --data-parallel-size",
    ),
    "enable_dbo": ("Dual batch overlap", _ONE_GRAPH),
    "ubatch_size": ("Dual batch overlap", _ONE_GRAPH),
    "mm_encoder_only": ("An encoder-only instance", "the vision tower runs beside its decoder"),
    "kv_transfer_config": ("A KV connector", _KV_ON_CARD),
    "kv_offloading_size": ("KV offloading", _KV_ON_CARD),
    "ec_transfer_config": ("An encoder cache connector", "the vision tower runs in the worker"),
    "prefix_match_unit": ("Matching part of a block", _KV_ON_CARD),
    "kv_cache_dtype_skip_layers": ("A mixed KV cache", "all layers share one cache format"),
    "enable_sleep_mode": ("Sleep mode", _FIXED_WEIGHTS),
    "weight_transfer_config": ("Weight transfer", _FIXED_WEIGHTS),
    "model_share_config": ("Copying weights from a peer", "each rank loads the checkpoint itself"),
    "cpu_offload_gb": ("Weight offloading", _FIXED_WEIGHTS),
    "offload_group_size": ("Weight offloading", _FIXED_WEIGHTS),
    "quantization": ("Naming a quantisation", "an FP8 checkpoint's own config is always read"),
    "quantization_config": ("Online quantisation", "use a compressed-tensors FP8 checkpoint"),
    "async_scheduling": ("Asynchronous scheduling", "each step is planned from the last one's end"),
    "long_prefill_token_threshold": ("A prefill threshold", _OWN_STEPS),
    "max_num_scheduled_tokens": ("A token budget", _OWN_STEPS),
    "disable_chunked_mm_input": ("Keeping images in one chunk", _OWN_STEPS),
    "scheduler_cls": ("Another scheduler", _OWN_CLASSES),
    "worker_cls": ("Another worker", _OWN_CLASSES),
    "model_impl": ("Another model implementation", _OWN_CLASSES),
    "model_class_overrides": ("Another model implementation", _OWN_CLASSES),
    "attention_backend": ("vLLM's attention", "VLLM_SPYRE_ATTENTION names one of the plugin's"),
    "enable_prompt_embeds": ("Prompt embeddings", "the decoder is compiled for token ids"),
    "enable_mm_embeds": ("Image embeddings as input", "send the images themselves"),
    "diffusion_config": ("Diffusion decoding", _OWN_STEPS),
    "watermark_config": ("Watermarking", _NOT_SAMPLED),
    "enable_trace_replay": ("Trace replay", _NOT_SAMPLED),
    "return_sampling_mask": ("The sampling mask", _NOT_SAMPLED),
    "masked_token_ids": ("Masking tokens for all requests", f"{_NOT_SAMPLED}; use logit_bias"),
    "enable_return_routed_experts": ("Returning routed experts", _ROUTES_STAY),
    "aux_output_config": ("Returning routed experts", _ROUTES_STAY),
    "enable_prefill_hold": ("Holding prefills across expert-parallel ranks", _ALL_EXPERTS),
    "enable_expert_parallel": ("Expert parallel", f"{_ALL_EXPERTS}; use --tensor-parallel-size"),
    "enable_eplb": ("Balancing experts", _ALL_EXPERTS),
    "enable_elastic_ep": ("Elastic expert parallel", _ALL_EXPERTS),
    "enable_extensible_kv_cache": ("A KV cache that grows", "its size is compiled in"),
    "checkpoint_prepare_on_startup": ("Preparing a process checkpoint", _FIXED_WEIGHTS),
}

# Honoured by the plugin, or by the parts of vLLM that it leaves as they are.
SERVED = frozenset(
    """
    model model_weights served_model_name tokenizer hf_config_path runner convert
    skip_tokenizer_init tokenizer_mode trust_remote_code allowed_local_media_path
    allowed_media_domains download_dir load_format config_format ignore_patterns revision
    code_revision tokenizer_revision hf_token hf_overrides dtype kv_cache_dtype seed
    generation_config override_generation_config disable_sliding_window
    enable_lora max_loras max_lora_rank max_cpu_loras

    max_model_len max_num_seqs max_num_active_seqs max_num_batched_tokens max_num_queued_reqs
    max_num_queued_tokens block_size num_gpu_blocks_override gpu_memory_utilization
    kv_cache_memory_bytes enable_prefix_caching prefix_caching_hash_algo enable_chunked_prefill
    scheduler_reserve_full_isl cache_aware_admission_window cache_aware_admission_threshold
    watermark scheduling_policy stream_interval kv_events_config ec_events_config ec_manager_config
    disable_hybrid_kv_cache_manager

    max_logprobs logprobs_mode logits_processors structured_outputs_config reasoning_parser
    reasoning_parser_plugin reasoning_config speculative_config spec_method spec_model spec_tokens
    pooler_config io_processor_plugin renderer_num_workers tokens_only

    language_model_only limit_mm_per_prompt interleave_mm_strings media_io_kwargs
    mm_processor_kwargs mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm
    mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name encoder_cache_size

    distributed_executor_backend tensor_parallel_size worker_extension_cls data_parallel_size
    data_parallel_rank data_parallel_start_rank data_parallel_size_local data_parallel_address
    data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds data_parallel_backend
    data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
    _api_process_count _api_process_rank numa_bind numa_bind_nodes numa_bind_cpus
    enable_shm_tensor_arena mm_tensor_ipc enable_mfu_metrics

    disable_log_stats aggregate_engine_logging enable_log_requests show_hidden_metrics_for_version
    otlp_traces_endpoint collect_detailed_traces per_request_spec_decode_metrics kv_cache_metrics
    kv_cache_metrics_sample custom_histogram_buckets enable_logging_iteration_details
    enable_mm_processor_stats profiler_config logging_config log_level additional_config
    shutdown_timeout watchdog_config fail_on_environ_validation
    """.split()  # noqa: SIM905
)

# Accepted with a warning, so that a command line written for a GPU still starts.
_BY_REASON = {
    "it tunes vLLM's GPU kernels and graphs, which the plugin does not use": """
        enforce_eager cudagraph_capture_sizes max_cudagraph_capture_size cudagraph_metrics
        compilation_config optimization_level performance_mode ir_op_priority kernel_config
        attention_config linear_backend sparse_indexer_topk_backend enable_flashinfer_autotune
        monokernel jit_monitor_mode jit_monitor_verbose enable_layerwise_nvtx_tracing
        disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_cumem_allocator
        enable_nccl_comm_suspend ray_workers_use_nsight""",
    "the plugin has a loader of its own": """
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        shuffle_safetensors_files pt_load_map_location use_tqdm_on_load model_loader_extra_config
        allow_deprecated_quantization release_weight_page_cache""",
    "VLLM_SPYRE_MAX_LOAD_PROCESSES does that here": "max_parallel_loading_workers",
    "VLLM_SPYRE_GLOO_TIMEOUT_MINUTES does that here": """
        distributed_timeout_seconds cpu_distributed_timeout_seconds""",
    "SPYRE_DEVICES chooses the cards": "device_ids",
    "the plugin has a sampler of its own": "use_fp64_gumbel enable_batch_sharded_sampling",
    "the plugin plans each step itself": "prefill_schedule_interval",
    "the vision tower runs on the host, and takes no video": """
        mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin skip_mm_profiling
        mm_processor_device mm_ipc_gpu_memory_gb mm_device_do_normalize video_pruning_rate
        video_pruning_method mm_encoder_fp8_scale_save_every_wrap""",
    _ALL_EXPERTS: """
        enable_ep_weight_filter moe_backend all2all_backend all2all_timeout_seconds
        elastic_ep_max_dp_size eplb_config expert_placement_strategy dp_sync_interval
        enable_fault_tolerance fault_tolerance_config""",
    "every served layer has plain attention": """
        mamba_config mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_backend
        mamba_ssu_algorithm mamba_prefill_backend mamba_cache_philox_rounds
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
        replayssm_buffer_len gdn_prefill_backend kda_prefill_backend kda_decode_backend
        engram_config enable_hc_sp kv_sharing_fast_prefill swa_bounded_replay""",
    "every full block stays cached until its room is needed": "prefix_cache_retention_interval",
    "an adapter is served whole, in the model's dtype, on the decoder alone": """
        max_expert_lora_rank max_lora_cls_labels lora_dtype
        default_mm_loras fully_sharded_loras lora_split_k_reduction lora_target_modules
        enable_lora_embedding_modules enable_tower_connector_lora specialize_active_lora
        enable_mixed_moe_lora_format enable_moe_shared_loras""",
    "it tunes a kind of parallelism that is refused": """
        master_addr master_port node_rank dcp_comm_backend dcp_q_replicate
        dcp_kv_cache_interleave_size cp_kv_cache_interleave_size dbo_decode_token_threshold
        dbo_prefill_token_threshold dbo_schedule pp_microbatch_min_tokens""",
    "it tunes offloading or sleep mode, which are refused": """
        offload_backend cpu_offload_params offload_num_in_group offload_prefetch_step
        offload_params kv_offloading_backend max_num_inflight_kv_loads max_async_kv_loads_per_step
        sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names""",
    "it tunes a kind of scheduling that is refused": """
        async_scheduling_depth long_prefill_token_threshold_adaptive prefill_hold_ttft_weight
        prefill_hold_max_wait""",
}
WITHOUT_EFFECT = {name: why for why, names in _BY_REASON.items() for name in names.split()}
