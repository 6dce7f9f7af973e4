"""A draft model is a second deployment, on the host's processors."""

from dataclasses import dataclass, replace
from typing import Any

from vllm_spyre import host
from vllm_spyre.backend.cpu import CPU
from vllm_spyre.config.checkpoint.protocols import LoadSettings, ModelSettings
from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.memory_budget import gib, memory_budget
from vllm_spyre.config.resolve import PROCESS_BYTES, resolve
from vllm_spyre.deployment import DTYPE_BYTES, Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.registry import describe_model
from vllm_spyre.settings import PREFIX, Settings, read_settings
from vllm_spyre.shapes import BLOCK_SIZE, blocks_for

ROWS = 64  # in one call
KV_BYTES = 2**30  # unless its max_model_len asks for more
MOST_THREADS = 16


@dataclass(frozen=True)
class DraftCheckpoint:
    model_config: ModelSettings
    load_config: LoadSettings


def draft_checkpoint(config: Any) -> DraftCheckpoint | None:
    """`config` is vLLM's."""
    asked = config.speculative_config
    if not asked or asked.method != "draft_model":
        return None
    return DraftCheckpoint(asked.draft_model_config, asked.draft_load_config or config.load_config)


def resolve_drafter(config: Any, target: Flags, machine: Machine) -> Deployment | None:
    if not (checkpoint := draft_checkpoint(config)):
        return None
    try:
        return _resolve(checkpoint.model_config, config.speculative_config, target, machine)
    except ConfigError as error:
        raise ConfigError(f"The draft model {checkpoint.model_config.model}: {error}") from None


def leave_room_for(drafter: Deployment | None, machine: Machine) -> Machine:
    """The machine as the target finds it."""
    if not (drafter and machine.free_memory):  # that of another host's cards is not known
        return machine
    needed = memory_budget(drafter, drafter.limits).total * drafter.engines_on_host
    if needed + PROCESS_BYTES * drafter.engines_on_host > machine.free_memory:
        raise ConfigError(
            f"The draft model needs {gib(needed)} of the host's memory, and only "
            f"{gib(machine.free_memory)} is free for it and the workers. Choose a smaller one, or "
            "lower max_model_len in --speculative-config."
        )
    return replace(machine, free_memory=machine.free_memory - needed)


def _resolve(config: Any, asked: Any, target: Flags, machine: Machine) -> Deployment:
    model, settings = describe_model(config.hf_config), read_settings(machine.environ)
    if model.takes_images:
        raise ConfigError("it is a vision model. Choose one that takes only text.")
    if (asked.max_model_len or BLOCK_SIZE) < BLOCK_SIZE:
        raise ConfigError(f"its max_model_len must be {BLOCK_SIZE} or more.")
    width = sum(layer.width for layer in model.caches_on(1, model.head_size))
    token_bytes = 2 * width * DTYPE_BYTES["bfloat16"]
    room = max(KV_BYTES // token_bytes // BLOCK_SIZE, blocks_for(asked.max_model_len or 1))
    length = min(config.max_model_len, room * BLOCK_SIZE)
    flags = Flags(
        longest_context=length,
        max_model_len=length,
        max_num_seqs=ROWS,
        max_num_batched_tokens=BLOCK_SIZE,  # so that a prompt's prefill can stop at any block
        num_gpu_blocks_override=1 + min(room, (target.max_num_seqs or ROWS) * blocks_for(length)),
        disable_hybrid_kv_cache_manager=True,  # its blocks are not vLLM's to free
        kv_cache_dtype="bfloat16",
        data_parallel_size_local=target.data_parallel_size_local,
    )
    environ = {f"{PREFIX}DYNAMO_BACKEND": CPU.capabilities.name}
    if settings.draft_weights == "int8" and not machine.unmet_need(CPU):
        environ[f"{PREFIX}CPU_WEIGHTS"] = "int8"
    # `leave_room_for` judges its memory, beside that of the target.
    drafter = resolve(model, flags, replace(machine, environ=environ, free_memory=2**60))
    limits = replace(drafter.limits, call_cost=drafter.limits.max_volume)  # padding is free here
    return replace(drafter, limits=limits, memory=0, threads=_threads(settings, target, machine))


def _threads(settings: Settings, target: Flags, machine: Machine) -> int:
    """The target's ranks are idle while it drafts, or wait for their cards."""
    cores = (settings.num_cpus or host.cpu_count()) // target.data_parallel_size_local
    asked = machine.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):  # which may lower each rank's share
        cores = min(cores, int(asked) * target.tensor_parallel_size)
    return settings.draft_threads or min(max(cores, 1), MOST_THREADS)
