"""A deployment in words."""

from vllm_spyre.deployment import Deployment
from vllm_spyre.memory import gib, memory_budget


def summarise(deployment: Deployment) -> str:
    """Each limit, and where it came from."""
    limits = deployment.limits
    values = {**vars(limits), "backend": deployment.backend}
    values["static_shapes"] = ", ".join(map(str, limits.static_shapes))
    lines = [
        f"{name}: {values[name]} ({source})" for name, source in deployment.sources.items()
    ] + [
        f"attention: {deployment.attention}",
        f"dtype: {deployment.dtype} weights, {deployment.kv_dtype} KV cache",
        f"memory for each rank: {memory_budget(deployment)} of {gib(deployment.memory)}",
    ]
    return "\n  ".join([f"Spyre limits for {deployment.mode} batching:", *lines])
