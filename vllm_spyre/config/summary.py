"""A deployment in words."""

from vllm_spyre.config.limits.memory_budget import adapter_bytes, gib, memory_budget
from vllm_spyre.deployment import Deployment
from vllm_spyre.shapes import PagedLimits, blocks_for


def summarise(deployment: Deployment) -> str:
    """Each limit, and where it came from."""
    lines = [f"{name}: {value} ({source})" for name, value, source in choices(deployment)]
    lines.append(f"weights: {_weights(deployment)}")
    if deployment.mode.generates:
        lines.append(f"attention: {deployment.attention}, with a {deployment.kv_dtype} KV cache")
    if deployment.mode.is_paged and any(deployment.limits.groups.windows):
        lines.append(f"windows: {_windows(deployment)}")
    if experts := deployment.model.experts:
        computed = "all, under a mask" if deployment.masks_experts else "only those"
        lines.append(
            f"experts: a token chooses {experts.chosen} of {experts.count}, and computes {computed}"
        )
    if merged := deployment.settings.lora_adapter:
        lines.append(f"merged adapter: {merged}")
    if adapters := deployment.adapters:
        lines.append(
            f"adapters: {', '.join(adapters.named) or 'none yet'} ({adapters.slots} slots of rank "
            f"{adapters.rank}, {adapters.per_batch} in a batch, {gib(adapter_bytes(deployment))})"
        )
    if drafter := deployment.drafter:
        lines.append(
            f"draft model: {_weights(drafter)}, on {drafter.threads} thread(s) of "
            f"{drafter.backend.name}, for contexts up to {drafter.limits.max_model_len}, in "
            f"{memory_budget(drafter, drafter.limits)} of the host's memory"
        )
    if costs := deployment.emulator_costs:
        calls = f"{costs.prefill_call_seconds * 1e3:.1f} ms to prefill"
        if deployment.mode.generates:
            calls += f" and {costs.decode_call_seconds * 1e3:.1f} ms to decode"
        lines.append(f"timed calls: {calls}, plus attention ({deployment.settings.emulator_costs})")
    budget = memory_budget(deployment, deployment.limits)
    lines.append(f"memory for each rank: {budget} of {gib(deployment.memory)}")
    return "\n  ".join([f"Spyre limits for {deployment.mode} batching:", *lines])


def _windows(deployment: Deployment[PagedLimits]) -> str:
    limits = deployment.limits
    held = limits.blocks_of_a_request
    whole = blocks_for(limits.max_model_len) * deployment.block_bytes
    return (
        f"older blocks are given back, so a request of {limits.max_model_len} tokens holds "
        f"{gib(held * deployment.pool_block_bytes)} and not {gib(whole)}, and the cache holds "
        f"{(limits.pool_blocks - 1) // held} of them"
    )


def _weights(deployment: Deployment) -> str:
    schemes, plain = deployment.model.schemes, deployment.settings.cpu_weights or deployment.dtype
    if not schemes:
        return plain
    if deployment.stays_quantized:
        share = deployment.kept.parameters / deployment.model.parameters
        return f"{schemes}: {share:.0%} stay as they are stored, and the others are {plain}"
    reason = ", since IBM's graphs lack this scheme" if deployment.backend.compiles else ""
    return f"{schemes}, restored to {plain}{reason}"


def choices(deployment: Deployment) -> list[tuple[str, int | str, str]]:
    """The name, value and source of all that start-up chose."""
    values = {**vars(deployment.limits), "backend": deployment.backend.name}
    values["static_shapes"] = ", ".join(map(str, values.get("static_shapes", ())))
    return [(name, values[name], source) for name, source in deployment.sources.items()]


def programs(deployment: Deployment) -> list[str]:
    """What warm-up has the card's compiler build."""
    limits = deployment.limits
    if not deployment.backend.compiles:
        return []
    if not deployment.mode.is_paged:
        phases = "prefill and decode" if deployment.mode.generates else "encode"
        return [f"{phases} {shape}" for shape in limits.static_shapes]
    return [
        f"prefill (1 row of {limits.chunk_size} tokens, context up to {limits.max_tkv})",
        f"decode ({limits.min_batch} to {limits.max_batch} rows, rows x context up to "
        f"{limits.max_volume})",
    ]
