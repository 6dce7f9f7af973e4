"""The one function that turns a model, flags and variables into a frozen Deployment."""

from collections.abc import Callable
from dataclasses import replace

from vllm_spyre.backend.attention import Needs, select_attention
from vllm_spyre.backend.registry import choose_backend
from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits import formats
from vllm_spyre.config.limits.adapters import size_adapters
from vllm_spyre.config.limits.costs import emulator_costs, priced, scheduler_costs, share_costs
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.memory_budget import gib
from vllm_spyre.config.limits.paged import size_paged
from vllm_spyre.config.limits.pooling import screen_decoder_settings, size_pooling
from vllm_spyre.config.limits.profiles import Profile, find_profile
from vllm_spyre.config.limits.sizing import Sizing
from vllm_spyre.config.limits.static import sets_shapes, size_static
from vllm_spyre.config.limits.unlisted import find_unlisted, masking_cost
from vllm_spyre.deployment import Capabilities, Deployment, Mode, ModelSpec, Placement
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.settings import Settings, read_settings, unused_variables
from vllm_spyre.shapes import BLOCK_SIZE

logger = get_logger(__name__)

PROCESS_BYTES = 2**30  # a worker's Python, torch and vLLM, before any model
SIZERS: dict[Mode, Callable[[Placement, Flags, Machine, Profile | None], Sizing]] = {
    Mode.CONTINUOUS: size_paged,
    Mode.STATIC: size_static,
    Mode.POOLING: size_pooling,
}


def resolve(model: ModelSpec, flags: Flags, machine: Machine) -> Deployment:
    settings = read_settings(machine.environ)
    for variable, reason in unused_variables(machine.environ).items():
        logger.warning("%s has no effect: %s.", variable, reason)
    has_sendnn = machine.sendnn_version is not None
    entry, source = choose_backend(settings.dynamo_backend, has_sendnn, machine.unmet_need)
    backend, mode = entry.capabilities, _mode(settings, flags)
    _check_tensor_parallel(model, flags.tensor_parallel_size)
    _check_experts(backend, model, settings)

    dtype = formats.weight_dtype(backend, model, flags)
    needs = Needs(
        paged=mode.is_paged,
        kv_dtype=formats.kv_dtype(backend, mode, dtype, model, flags, settings),
        head_size=formats.head_size(backend, mode, model, settings),
        block_size=flags.block_size or BLOCK_SIZE,
        sinks=model.has_sinks,
    )
    attention = select_attention(entry.attention, needs, settings.attention)
    profile = find_profile(model, settings.model_config_file) if backend.compiles else None
    placement = Placement(
        backend=backend,
        mode=mode,
        model=model,
        attention=attention.name,
        dtype=dtype,
        restores_weights=formats.restores_weights(backend, flags, settings),
        kv_dtype=needs.kv_dtype or attention.kv_dtypes[0],
        head_size=needs.head_size,
        settings=settings,
        tensor_parallel=flags.tensor_parallel_size,
        engines_on_host=flags.data_parallel_size_local,
        memory=_memory_per_rank(backend, flags, settings, machine),
        profile=profile.name if profile else None,
        adapters=size_adapters(backend, mode, model, flags.lora) if flags.lora else None,
        encoder_cache_size=flags.encoder_cache_size or 0,
    )
    sizing = SIZERS[mode](placement, flags, machine, profile)
    if model.outgrows_window(sizing.limits.max_model_len):
        outgrown = replace(needs, sliding_window=model.sliding_window)
        select_attention(entry.attention, outgrown, attention.name)
    _warn_if_host_is_small(placement, machine)
    unlisted = find_unlisted(placement, sizing.limits, profile, machine) if backend.compiles else ()
    for finding in unlisted:
        logger.warning("%s", finding)
    costs = scheduler_costs(placement, sizing.limits)
    return Deployment(
        **vars(placement),
        limits=priced(sizing.limits, costs),
        costs=costs,
        share_costs=share_costs(placement, sizing.limits, costs),
        emulator_costs=emulator_costs(placement, sizing.limits),
        card_variables=sizing.card_variables,
        sources={"backend": source, **sizing.sources},
        unlisted=unlisted,
    )


def _mode(settings: Settings, flags: Flags) -> Mode:
    if flags.pooling:
        screen_decoder_settings(flags, settings)
        return Mode.POOLING
    if settings.use_cb is None:
        return Mode.STATIC if sets_shapes(settings) else Mode.CONTINUOUS
    if settings.use_cb and sets_shapes(settings):
        logger.warning("VLLM_SPYRE_WARMUP_* has no effect: continuous batching has no shapes.")
    return Mode.CONTINUOUS if settings.use_cb else Mode.STATIC


def _check_tensor_parallel(model: ModelSpec, size: int) -> None:
    kv_heads = {layer.kv_heads for layer in model.caches_on(1, model.head_size)}
    widths = sorted({model.intermediate_size, *([model.experts.width] if model.experts else [])})

    def divides(ranks: int) -> bool:
        shares_kv = all(count % ranks == 0 or ranks % count == 0 for count in kv_heads)
        return shares_kv and all(count % ranks == 0 for count in (model.heads, *widths))

    if not divides(size):
        sizes = ", ".join(str(ranks) for ranks in range(1, model.heads + 1) if divides(ranks))
        raise ConfigError(
            f"--tensor-parallel-size {size} does not divide this model's {model.heads} heads, "
            f"{model.kv_heads} KV heads and {' or '.join(map(str, widths))} MLP columns. "
            f"Use {sizes}."
        )


def _check_experts(backend: Capabilities, model: ModelSpec, settings: Settings) -> None:
    if not (model.experts and backend.compiles):
        if settings.masked_experts:
            logger.warning(
                "VLLM_SPYRE_MASKED_EXPERTS has no effect: it is for a model with experts, on the "
                "card's path."
            )
    elif not settings.masked_experts:
        raise ConfigError(
            f"This {model.architecture} has experts, and the card's shapes are fixed: "
            f"{masking_cost(model)}. That is unproven on a card. Set VLLM_SPYRE_MASKED_EXPERTS=1 "
            "to try it, or VLLM_SPYRE_DYNAMO_BACKEND=cpu to compute only the chosen experts."
        )


def _memory_per_rank(
    backend: Capabilities, flags: Flags, settings: Settings, machine: Machine
) -> int:
    share = flags.gpu_memory_utilization or 1.0
    if backend.has_own_memory:
        return int(settings.card_memory_gb * 10**9 * share)
    ranks = flags.tensor_parallel_size * flags.data_parallel_size_local
    return max(int(machine.free_memory * share) // ranks - PROCESS_BYTES, 0)


def _warn_if_host_is_small(placement: Placement, machine: Machine) -> None:
    """Only a warning, since the emulator's need is an estimate."""
    backend, parameters = placement.backend, placement.model.parameters
    needed = backend.host_bytes_per_parameter * parameters * placement.engines_on_host
    if needed > machine.free_memory:
        logger.warning(
            "Running this model on the %s takes %s of host memory, and %s is free.",
            backend.name,
            gib(needed),
            gib(machine.free_memory),
        )
