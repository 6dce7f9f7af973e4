"""Reads vLLM's config into `resolve`, and writes the result back."""

import os
from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig

from vllm_spyre.backend.sendnn.cards import check_cards
from vllm_spyre.backend.sendnn.manifest import check_cache
from vllm_spyre.config.checkpoint.adapters import merged_digest, read_lora_flags, stamp_adapter
from vllm_spyre.config.checkpoint.checks import read_checkpoint
from vllm_spyre.config.checkpoint.embedder import embeds
from vllm_spyre.config.checkpoint.vision import configure_images
from vllm_spyre.config.drafter import draft_checkpoint, leave_room_for, resolve_drafter
from vllm_spyre.config.flags.api_servers import resolve_once
from vllm_spyre.config.flags.given import ABSENT_CARDS_KEY, GIVEN_KEY, Flags
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.resolve import resolve
from vllm_spyre.config.summary import summarise
from vllm_spyre.config.tenants import read_tenants
from vllm_spyre.config.trace_file import prepare_trace_file
from vllm_spyre.deployment import FP8, Deployment, Mode, ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.fp8_extra import require_fp8_extra
from vllm_spyre.models.loading.lora import Stamp
from vllm_spyre.models.registry import describe_model
from vllm_spyre.settings import read_settings

logger = get_logger(__name__)

LOAD_FORMATS = ("auto", "hf", "safetensors", "dummy")
METHODS = ("draft_model", "ngram")  # of speculation
SCHEDULERS = {
    Mode.CONTINUOUS: "vllm_spyre.scheduler.continuous.ContinuousScheduler",
    Mode.STATIC: "vllm_spyre.scheduler.static.StaticScheduler",
    Mode.POOLING: "vllm_spyre.scheduler.pooling.PoolingScheduler",
}


def configure(config: VllmConfig) -> Deployment:
    """vLLM calls this again in each engine process, where the first answer still stands."""
    if not Deployment.is_stored_in(config.additional_config):
        if tenants_file := read_settings().tenants_file:
            _check_tenants(tenants_file, config.scheduler_config.policy)
        pooling = config.model_config.runner_type == "pooling"
        model = describe_model(config.model_config.hf_config, pooling)
        _refuse_unserved(config)
        if model.experts:
            _keep_engines_apart(config)
        if draft_checkpoint(config):
            # vLLM has cut the context to the draft model's. Here longer requests run undrafted.
            draft = config.speculative_config.draft_model_config
            config.model_config.max_model_len = draft.spec_target_max_model_len
        if pooling:
            _refuse_unserved_pooling(config)
        read_checkpoint(config, model, read_settings().lora_adapter)
        parallel = config.parallel_config
        deployment = resolve_once(
            parallel._api_process_count, parallel._api_process_rank, lambda: _resolve(config, model)
        )
        config.additional_config = dict(config.additional_config)
        deployment.store_in(config.additional_config)
        for stamp in deployment.adapters.named.values() if deployment.adapters else ():
            stamp_adapter(config, str(Stamp.parse(stamp).folder))  # now that the dtype is known
    deployment = Deployment.stored_in(config.additional_config)
    _write(config, deployment)
    return deployment


def _check_tenants(file: str, policy: str) -> None:
    """The API servers read the file only once the weights have loaded."""
    tenants = read_tenants(file).by_digest.values()
    if policy != "priority" and any(tenant.highest_priority for tenant in tenants):
        logger.warning("highest_priority has no effect without --scheduling-policy priority.")


def _resolve(config: VllmConfig, model: ModelSpec) -> Deployment:
    is_here = ABSENT_CARDS_KEY not in config.additional_config
    machine = Machine.here(os.environ) if is_here else Machine.with_cards(os.environ)
    flags = _read_flags(config, model)
    drafter = resolve_drafter(config, flags, machine)
    deployment = replace(resolve(model, flags, leave_room_for(drafter, machine)), drafter=drafter)
    if merged := deployment.settings.lora_adapter:
        deployment = replace(deployment, merged_adapter=merged_digest(config, merged))
    _check_card_fp8(deployment, is_here)
    logger.info("%s", summarise(deployment))
    if not is_here:
        return deployment
    if deployment.settings.trace_file:
        prepare_trace_file(deployment.settings.trace_file)
    if deployment.backend.uses_cards:
        check_cards(deployment.engines_on_host, deployment.tensor_parallel, os.environ)
        check_cache(deployment, config.model_config.hf_text_config.to_dict(), os.environ)
        if config.profiler_config.profiler:  # or a trace lacks the card's events
            os.environ.setdefault("ProfilerActivity", "PrivateUse1")
    return deployment


def _read_flags(config: VllmConfig, spec: ModelSpec) -> Flags:
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    given = config.additional_config.get(GIVEN_KEY, ())

    def if_given(flag: str, value: Any) -> Any:
        return value if flag in given else None

    asked_length = model.original_max_model_len not in (None, -1)
    return Flags(
        longest_context=model.max_model_len,
        max_model_len=model.max_model_len if asked_length else None,
        max_num_seqs=if_given("max_num_seqs", scheduler.max_num_seqs),
        encoder_cache_size=if_given("encoder_cache_size", scheduler.encoder_cache_size),
        max_num_batched_tokens=if_given("max_num_batched_tokens", scheduler.max_num_batched_tokens),
        num_gpu_blocks_override=cache.num_gpu_blocks_override,
        kv_cache_memory_bytes=cache.kv_cache_memory_bytes,
        gpu_memory_utilization=cache.gpu_memory_utilization,
        enable_prefix_caching=if_given("enable_prefix_caching", cache.enable_prefix_caching),
        enable_chunked_prefill=if_given("enable_chunked_prefill", scheduler.enable_chunked_prefill),
        disable_hybrid_kv_cache_manager=bool(scheduler.disable_hybrid_kv_cache_manager),
        block_size=cache.block_size,
        dtype=if_given("dtype", str(model.dtype).removeprefix("torch.")),
        kv_cache_dtype=None if cache.cache_dtype == "auto" else cache.cache_dtype,
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        data_parallel_size_local=config.parallel_config.data_parallel_size_local or 1,
        num_speculative_tokens=config.num_speculative_tokens,
        pooling=model.runner_type == "pooling",
        lora=read_lora_flags(config, spec),
    )


def _refuse_unserved(config: VllmConfig) -> None:
    """Refuse the values that we cannot serve, of flags that we otherwise do."""
    if (cache := config.cache_config).sliding_window_cache_dtype:
        raise ConfigError(
            "A --kv-cache-dtype that gives windowed layers a format of their own cannot be served: "
            f"all layers share one. Use {cache.cache_dtype} or {cache.sliding_window_cache_dtype}."
        )
    for checkpoint in filter(None, (config, draft_checkpoint(config))):
        if (name := checkpoint.load_config.load_format) not in LOAD_FORMATS:
            raise ConfigError(
                f"--load-format {name} is not supported. Use one of {', '.join(LOAD_FORMATS)}."
            )
    if (executor := config.parallel_config.distributed_executor_backend) not in ("uni", "mp"):
        raise ConfigError(f"--distributed-executor-backend {executor} is not supported. Use mp.")
    if speculation := config.speculative_config:
        if speculation.method not in METHODS or speculation.rejection_sample_method != "standard":
            raise ConfigError(
                f"Speculative decoding by {speculation.method} with "
                f"{speculation.rejection_sample_method} rejection is not supported. Use the "
                f"method {' or '.join(METHODS)}, with the standard rejection."
            )
        if speculation.num_speculative_tokens_per_batch_size:
            raise ConfigError(
                "num_speculative_tokens_per_batch_size is not supported. Remove it from "
                "--speculative-config: drafts already stop where they do not pay."
            )


def _keep_engines_apart(config: VllmConfig) -> None:
    """If vLLM sees experts, it has data-parallel engines share them, and step together."""
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1 and parallel.data_parallel_external_lb:
        raise ConfigError(
            "--data-parallel-external-lb and --data-parallel-rank are for engines that share their "
            "experts, and here each holds all. Start separate servers, without those flags."
        )
    config.model_config.model_arch_config.num_experts = 0
    parallel.is_moe_model = False


def _refuse_unserved_pooling(config: VllmConfig) -> None:
    model = config.model_config
    if model.pooler_config.tok_pooling_type == "STEP":
        raise ConfigError(
            "STEP pooling is for reward models, which are not supported. Remove it from "
            "--pooler-config."
        )
    if model.convert_type == "classify" and embeds(model):
        raise ConfigError(
            f"--convert classify needs a classifier, and {model.architecture} has none. Serve a "
            "...ForSequenceClassification checkpoint."
        )


def _check_card_fp8(deployment: Deployment, is_here: bool) -> None:
    """The worker would find this out too, but only after the download."""
    uses_fp8 = deployment.stays_quantized or deployment.kv_dtype == FP8
    if is_here and deployment.backend.compiles and uses_fp8:
        require_fp8_extra()


def _write(config: VllmConfig, deployment: Deployment) -> None:
    limits, scheduler = deployment.limits, config.scheduler_config
    config.parallel_config.worker_cls = "vllm_spyre.worker.worker.SpyreWorker"
    config.model_config.dtype = getattr(torch, deployment.dtype)
    scheduler.scheduler_cls = SCHEDULERS[deployment.mode]
    scheduler.async_scheduling = False
    scheduler.max_num_seqs = limits.max_num_seqs
    scheduler.max_num_scheduled_tokens = None
    if (scheduler.max_num_active_seqs or 0) > limits.max_num_seqs:
        raise ConfigError(
            f"--max-num-active-seqs is over the {limits.max_num_seqs} sequences that are served. "
            "Lower it, or raise --max-num-seqs."
        )

    if adapters := deployment.adapters:
        config.lora_config.max_loras = adapters.per_batch
        config.lora_config.max_cpu_loras = max(adapters.per_batch, adapters.slots)
    if deployment.model.takes_images:
        configure_images(config, deployment)
    if deployment.mode.is_paged:
        config.model_config.max_model_len = limits.max_model_len
        if config.cache_config.num_gpu_blocks_override is not None:
            config.cache_config.num_gpu_blocks_override = limits.pool_blocks
        # By default vLLM caches a window only at a prompt's end, so no hit could reach an answer.
        config.cache_config.prefix_cache_retention_interval = None
        # vLLM's own budget only has to stay out of the plan's way.
        scheduler.max_num_batched_tokens = max(limits.chunk_size, limits.max_sampled_rows)
        if deployment.drafter:  # it counts one more token for each request
            scheduler.max_num_batched_tokens += limits.max_num_seqs + 1
            # Or vLLM would cut the context again, in each process that gets this config.
            config.speculative_config.draft_model_config.max_model_len = limits.max_model_len
    else:
        # For generation, max_model_len stays the model's, so that a request that fits no shape
        # reaches our check, which lists the shapes. For pooling, it is what truncation cuts to.
        if not deployment.mode.generates:
            longest = min(config.model_config.max_model_len, limits.max_model_len)
            config.model_config.max_model_len = longest
        scheduler.enable_chunked_prefill = False
        config.cache_config.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = max(limits.max_volume, config.model_config.max_model_len)
