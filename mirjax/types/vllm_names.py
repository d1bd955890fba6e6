"""vLLM's names, and what to write here instead. Errors quote this table, and `docs/guides/vllm.md` is made from it.

A name that is the same here is not listed. None of these is accepted, so that each thing has one spelling.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar, cast

from mirjax.types.errors import InvalidArgumentError

F = TypeVar("F", bound=Callable[..., Any])
_CONSTRAINT = "`json_schema`, `regex`, `grammar` or `choices`"
_DRAFTS = "`speculation`, which is `'ngram'` or a draft model, and `draft_tokens`"
_TEMPLATE = "`llm.tokenizer.chat_template = ...`"
_HOST_TIER = "`host_pages`, which counts pages"

# By kind of name, vLLM's and the advice that follows the word "use".
RENAMED: Mapping[str, Mapping[str, str]] = {
    "config field": {
        "block_size": "`page_size`",
        "num_gpu_blocks_override": "`num_pages`",
        "kv_cache_memory_bytes": "`cache_bytes`",
        "swap_space": _HOST_TIER,
        "kv_offloading_size": _HOST_TIER,
        "max_num_queued_reqs": "`max_waiting`",
        "max_num_scheduled_tokens": "`max_num_batched_tokens`",
        "preemption_mode": "`preemption`, and `host_pages` to swap",
        "watermark": "`admission_reserve`",
        "scheduling_policy": "`policy`",
        "scheduler_cls": "`policy`",
        "async_scheduling": "`overlap`",
        "num_scheduler_steps": "`decode_steps`",
        "speculative_config": _DRAFTS,
        "speculative_model": "`speculation`",
        "spec_method": "`speculation`",
        "spec_model": "`speculation`",
        "spec_tokens": "`draft_tokens`",
        "num_speculative_tokens": "`draft_tokens`",
        "enable_expert_parallel": "`expert_parallel_size`",
        "device_ids": "`mesh`",
        "attention_backend": "`attention`",
        "linear_backend": "`matmul_backend`",
        "logits_processors": "`logits_processor`, which is one JAX function",
        "mm_processor_kwargs": "`image_options`",
        "use_tqdm_on_load": "`progress`",
        "enable_lora": "`llm.add_lora`, which needs no setting",
        "enable_sleep_mode": "`llm.sleep`, which needs no setting",
        "kv_transfer_config": "`llm.pair`",
        "logprobs_mode": "`SamplingParams(logprobs_mode=...)`",
        "enable_return_routed_experts": "`SamplingParams(return_routed_experts=True)`",
        "chat_template": _TEMPLATE,
        "pooler_config": "`llm.embed(pooling=...)`",
        "model_class_overrides": "`mirjax.register_model`",
        "served_model_name": "`llm.serve(name=...)`",
        "hf_token": "the environment variable `HF_TOKEN`",
        "download_dir": "the environment variable `HF_HUB_CACHE`",
    },
    "sampling parameter": {
        "logprobs": "`top_logprobs`. The sampled token's is always returned",
        "structured_outputs": _CONSTRAINT,
        "guided_decoding": _CONSTRAINT,
        "guided_json": "`json_schema`",
        "guided_regex": "`regex`",
        "guided_grammar": "`grammar`",
        "guided_choice": "`choices`",
        "logits_processors": "`LLM(logits_processor=...)`",
        "extra_args": "`processor_args`",
        "logprob_token_ids": "`return_logits`",
        "output_kind": "`llm.stream`",
        "use_beam_search": "`llm.beam_search`",
        "length_penalty": "`llm.beam_search`",
    },
    "argument": {
        "sampling_params": "`params`",
        "use_tqdm": "`LLM(progress=...)`",
        "lora_request": "`llm.add_lora`, and then `lora=NAME` in `SamplingParams`, `embed`, `score` or `classify`",
        "prompt_token_ids": "`prompts`, which may be lists of token ids",
        "chat_template": "`chat_template_kwargs={'chat_template': ...}`",
        "add_generation_prompt": "`chat_template_kwargs={'add_generation_prompt': ...}`",
        "mm_processor_kwargs": "`LLM(image_options=...)`",
        "pooling_params": "`pooling` and `normalize`",
        "truncate_prompt_tokens": "`truncate`, in `embed` and `classify`",
    },
    "prompt option": {
        "prompt": "`Prompt(text=...)`",
        "prompt_token_ids": "`Prompt(token_ids=...)`",
        "multi_modal_data": "`Prompt(images=...)`",
    },
    "attribute of LLM": {
        "get_tokenizer": "`tokenizer`",
        "get_default_sampling_params": "`default_params`",
        "get_metrics": "`stats`",
        "enqueue": "`submit`",
        "enqueue_chat": "`submit`",
        "wait_for_completion": "`result` of each of `handles()`",
        "reset_prefix_cache": "`clear_cache`",
        "release_kv_cache_memory": "`sleep`",
        "wake_up": "`wake`",
        "encode": "`embed`",
        "reward": "`classify`",
        "collective_rpc": "`update_weights`, to load new weights",
        "apply_model": "`mirjax.load_model`, or `LLM(hooks=...)`",
        "llm_engine": "`submit`, `step` and `state`",
        "start_profile": "`jax.profiler.trace`",
        "stop_profile": "`jax.profiler.trace`",
    },
    "attribute of Completion": {
        "outputs": "the `Completion` itself: there is one for each sample, with its `text`",
        "index": "`sample_index`",
        "request_id": "`prompt_index`",
        "finished": "`finish_reason`",
        "num_cached_tokens": "`cached_tokens`",
        "metrics": "`timings`",
        "weight_versions": "`token_versions`",
        "sequences": "the `Completion` itself: there is one for each beam",
    },
    "server option": {
        "served_model_name": "`name`",
        "shutdown_timeout": "`shutdown_timeout_s`",
        "chat_template": f"the flag `--chat_template`, or {_TEMPLATE}",
        "enable_lora": "the flag `--lora=NAME=FOLDER`, or `llm.add_lora`",
        "lora_modules": "the flag `--lora=NAME=FOLDER`, or `llm.add_lora`",
        "ssl_certfile": "a reverse proxy with TLS",
        "ssl_keyfile": "a reverse proxy with TLS",
        "enable_auto_tool_choice": "no option: the chat template decides how a reply is parsed",
        "tool_call_parser": "no option: the chat template decides how a reply is parsed",
        "reasoning_parser": "no option: the chat template decides how a reply is parsed",
    },
    "request field": {
        "prompt_token_ids": "`prompt`, which may be a list of token ids",
        "lora_request": "`model`, with the adapter's name",
        "add_generation_prompt": "`continue_final_message`",
        "documents": "`chat_template_kwargs={'documents': ...}`",
        "chat_template": "the server's flag `--chat_template`",
        "return_tokens_as_token_ids": "`return_token_ids`",
        "return_weight_versions": "`return_token_ids`, which adds `token_versions`",
        "add_special_tokens": "`prompt` with token ids, to which nothing is added",
    },
    "name in mirjax": {
        "EngineArgs": "`EngineConfig`",
        "AsyncEngineArgs": "`EngineConfig`",
        "LLMEngine": "`LLM`",
        "AsyncLLMEngine": "`LLM`, whose `submit` gives a handle to await",
        "RequestOutput": "`Completion`",
        "CompletionOutput": "`Completion`",
        "TextPrompt": "`Prompt`",
        "TokensPrompt": "`Prompt`",
        "LoRARequest": "`LLM.add_lora`",
        "BeamSearchParams": "the arguments of `LLM.beam_search`",
        "PoolingParams": "the arguments of `LLM.embed`",
        "StructuredOutputsParams": _CONSTRAINT,
        "GuidedDecodingParams": _CONSTRAINT,
        "ModelRegistry": "`register_model`",
    },
}

# Its other names, up to version 0.36. They are listed so that no error takes one for a misspelling of something else.
_OTHERS = {
    "config field": """
        additional_config aggregate_engine_logging all2all_backend all2all_timeout_seconds allow_deprecated_quantization
        allowed_local_media_path allowed_media_domains async_scheduling_depth attention_config aux_output_config
        cache_aware_admission_threshold cache_aware_admission_window calculate_kv_scales chat_template_config
        checkpoint_prepare_on_startup code_revision collect_detailed_traces compilation_config config_format convert
        cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params
        cudagraph_capture_sizes cudagraph_metrics custom_histogram_buckets data_parallel_address data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_multi_port_external_lb data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
        dcp_kv_cache_interleave_size dcp_q_replicate decode_context_parallel_size default_mm_loras device
        diffusion_config disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager
        disable_log_requests disable_log_stats disable_nccl_for_dp_synchronization disable_sliding_window
        distributed_executor_backend distributed_timeout_seconds dp_sync_interval ec_events_config ec_manager_config
        ec_transfer_config elastic_ep_max_dp_size enable_auto_tool_choice enable_batch_sharded_sampling
        enable_cumem_allocator enable_dbo enable_elastic_ep enable_ep_weight_filter enable_eplb
        enable_extensible_kv_cache enable_fault_tolerance enable_flashinfer_autotune enable_hc_sp
        enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_lora_embedding_modules
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_mfu_metrics
        enable_mixed_moe_lora_format enable_mm_embeds enable_mm_processor_stats enable_moe_shared_loras
        enable_nccl_comm_suspend enable_prefill_hold enable_prompt_embeds enable_shm_tensor_arena
        enable_tower_connector_lora enable_trace_replay encoder_cache_size enforce_eager engram_config eplb_config
        expert_placement_strategy fail_on_environ_validation fault_tolerance_config fully_sharded_loras
        gdn_prefill_backend generation_config guided_decoding_backend hf_config_path hf_overrides ignore_patterns
        interleave_mm_strings io_processor_plugin ir_op_priority jit_monitor_mode jit_monitor_verbose kda_decode_backend
        kda_prefill_backend kernel_config kv_cache_dtype_skip_layers kv_cache_metrics kv_cache_metrics_sample
        kv_events_config kv_offloading_backend kv_sharing_fast_prefill language_model_only limit_mm_per_prompt
        load_format log_level logging_config long_prefill_token_threshold long_prefill_token_threshold_adaptive
        lora_dtype lora_split_k_reduction lora_target_modules mamba_backend mamba_block_size mamba_cache_dtype
        mamba_cache_philox_rounds mamba_config mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm
        masked_token_ids master_addr master_port max_async_kv_loads_per_step max_cpu_loras max_cudagraph_capture_size
        max_expert_lora_rank max_logprobs max_lora_cls_labels max_num_active_seqs max_num_inflight_kv_loads
        max_num_partial_prefills max_num_queued_tokens max_parallel_loading_workers
        max_seq_len_to_capture media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc model_impl model_loader_extra_config model_share_config
        model_weights monokernel nnodes node_rank numa_bind numa_bind_cpus numa_bind_nodes offload_backend
        offload_group_size offload_num_in_group offload_params offload_prefetch_step optimization_level
        otlp_traces_endpoint override_generation_config per_request_spec_decode_metrics performance_mode
        pipeline_parallel_size pp_microbatch_min_tokens prefill_context_parallel_size
        prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval
        prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location quantization_config
        ray_workers_use_nsight reasoning_config reasoning_parser reasoning_parser_plugin release_weight_page_cache
        renderer_num_workers replayssm_buffer_len return_sampling_mask rope_scaling rope_theta runner
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        scheduler_reserve_full_isl show_hidden_metrics_for_version shuffle_safetensors_files
        shutdown_timeout skip_mm_profiling skip_tokenizer_init sleep_mode_backend sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names sparse_indexer_topk_backend specialize_active_lora stream_interval
        structured_outputs_config swa_bounded_replay task tokenizer tokenizer_mode tokenizer_revision tokens_only
        tool_call_parser trust_remote_code ubatch_size use_fp64_gumbel use_replayssm use_v2_block_manager
        video_pruning_method video_pruning_rate watchdog_config watermark_config weight_transfer_config worker_cls
        worker_extension_cls
    """,
    "sampling parameter": """
        best_of detokenize early_stopping flat_logprobs output_text_buffer_length prompt_logprob_start
        prompt_logprob_token_ids repetition_detection routed_experts_prompt_start skip_clone skip_reading_prefix_cache
        spaces_between_special_tokens stream_interval thinking_token_budget trace_decode_token_ids
        truncate_prompt_tokens watermarking
    """,
    "request field": """
        cache_salt ec_transfer_params include_reasoning kv_transfer_params length_penalty logprob_token_ids
        media_io_kwargs mm_payload mm_processor_kwargs prompt_embeds repetition_detection request_id return_mm_kwargs
        return_prompt_text return_token_offsets routed_experts_prompt_start session_id spaces_between_special_tokens
        stream_interval thinking_token_budget truncate_prompt_tokens truncation_side use_beam_search vllm_xargs
        watermarking
    """,
    "server option": """
        allow_credentials allowed_headers allowed_methods allowed_origins api_server_count chat_template_content_format
        disable_fastapi_docs disable_uvicorn_access_log enable_log_requests enable_prompt_tokens_details
        enable_request_id_headers max_log_len middleware response_role root_path tool_parser_plugin uds
        uvicorn_log_level
    """,
    "argument": "tokenization_kwargs chat_template_content_format level",
    "prompt option": "prompt_embeds cache_salt",
}
ABSENT: Mapping[str, frozenset[str]] = {kind: frozenset(names.split()) for kind, names in _OTHERS.items()}


def vllm_advice(kind: str, name: object) -> str | None:
    """What to do about a name of that kind, if it is one of vLLM's."""
    if (ours := RENAMED.get(kind, {}).get(str(name))) is not None:
        return f"that is vLLM's name, so use {ours}"
    return "mirjax has nothing like that option of vLLM's, so leave it out" if name in ABSENT.get(kind, ()) else None


def refuse_attribute(kind: str, name: str) -> NoReturn:
    """The body of a `__getattr__`."""
    if (advice := vllm_advice(kind, name)) is None:
        raise AttributeError(f"there is no {kind} named {name!r}")
    # With no name to compare, Python adds no guess of its own.
    raise AttributeError(f"there is no {kind} named {name!r}; {advice}", name="")


def refuses_vllm_arguments(method: F) -> F:
    """A decorator that answers one of vLLM's keyword arguments with advice."""

    @functools.wraps(method)
    def checked(*values: Any, **arguments: Any) -> Any:
        for name in arguments:
            if advice := vllm_advice("argument", name):
                raise InvalidArgumentError(f"{method.__name__} has no argument {name!r}; {advice}")
        return method(*values, **arguments)

    return cast(F, checked)
