"""The paged KV cache's memory. Groups of layers share one pool, whose blocks any group can take."""

from collections import Counter
from collections.abc import Callable

import torch

from vllm_spyre.backend.inputs import KVCache
from vllm_spyre.deployment import Deployment, LayerCache
from vllm_spyre.shapes import PagedLimits

Allocate = Callable[[Deployment, LayerCache], tuple[torch.Tensor, torch.Tensor]]


def allocate_cache(deployment: Deployment[PagedLimits], allocate_layer: Allocate) -> KVCache:
    groups = deployment.limits.groups
    if len(groups) == 1:
        return [allocate_layer(deployment, layer) for layer in deployment.caches]
    with torch.device("meta"):
        forms = [allocate_layer(deployment, layer) for layer in deployment.caches]
    shape = deployment.limits.pool_blocks, deployment.pool_block_bytes
    pool, used = torch.empty(shape, dtype=torch.uint8), Counter[int]()

    def take(form: torch.Tensor, group: int) -> torch.Tensor:
        part = pool.narrow(1, used[group], form[0].nbytes)
        used[group] += part.shape[1]
        cache = part.view(form.dtype).view(-1, *form.shape[1:])
        # FMS tells attention nothing of its layer but these tensors, so they carry it.
        vars(cache)["place"] = torch.tensor([group, len(groups), cache.stride(0)])
        return cache

    layers = zip(forms, groups.of_layers, strict=True)
    return [(take(keys, group), take(values, group)) for (keys, values), group in layers]


def place_of(cache: torch.Tensor) -> torch.Tensor | None:
    """In a pool: its group, the number of groups, and the elements from one block to the next."""
    return vars(cache).get("place")


def own_entries(entries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """This layer's part of a block table or of a slot mapping."""
    place = place_of(cache)
    return entries if place is None else entries[..., int(place[0])]
