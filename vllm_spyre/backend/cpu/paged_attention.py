"""Paged attention by the `cpu` back end's kernels. The cache's layout is theirs."""

from collections.abc import Iterator
from typing import Any

import torch
from fms.modules.attention import register_attention_op

from vllm_spyre.backend.cpu import CPU_PAGED, HEAD_MULTIPLE
from vllm_spyre.backend.cpu.kernels import attention, kv_cache
from vllm_spyre.backend.cpu.lang.launch import run_step
from vllm_spyre.backend.kv_pool import place_of
from vllm_spyre.deployment import Deployment, LayerCache
from vllm_spyre.shapes import BLOCK_SIZE


def allocate_layer(deployment: Deployment, layer: LayerCache) -> tuple[torch.Tensor, torch.Tensor]:
    """Left unwritten, so that a block takes up no memory until it is first used."""
    blocks, heads = deployment.limits.num_blocks, layer.kv_heads
    shape = (blocks, heads, BLOCK_SIZE * deployment.cached_head_size(layer))
    dtype = kv_cache.stored_as(deployment.kv_dtype)
    return torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype)


def _padded(heads: torch.Tensor) -> torch.Tensor:
    """Pads each head to whole vectors. Zeros add nothing to a score."""
    missing = -heads.shape[-1] % HEAD_MULTIPLE
    return torch.nn.functional.pad(heads, (0, missing)) if missing else heads


def _as_rows(heads: torch.Tensor) -> torch.Tensor:
    return heads.flatten(2).flatten(0, 1).contiguous()


def store(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    **inputs: Any,
) -> tuple[torch.Tensor, ...]:
    keys, values = _padded(keys), _padded(values)
    rows, tokens, _, head_size = keys.shape
    cache = key_cache, value_cache, head_size, place_of(key_cache)
    step = kv_cache.store(_as_rows(keys), _as_rows(values), *cache)
    run_step(step, rows * tokens, inputs)
    return key_cache, value_cache, key_cache, value_cache


def attend(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    nheads: int,
    kvheads: int,
    p_dropout: float,
    scale: float | None,
    sinks: torch.Tensor | None = None,
    sliding_window: int | None = 0,
    lookahead: torch.Tensor | None = None,
    **inputs: Any,
) -> torch.Tensor:
    """`query` is [rows, tokens, heads, head size], and holds each row's last tokens before tkv."""
    head_size, query = query.shape[-1], _padded(query)
    scale = head_size**-0.5 if scale is None else scale
    queries, output = _as_rows(query), torch.empty(query.shape)
    options = kvheads, scale, sinks, sliding_window or 0, query.shape[-1]
    scratch = attention.scratch(query.shape[2] // kvheads, query.shape[-1])
    target = _as_rows(output)
    settings = key_cache, value_cache, *options, *scratch, place_of(key_cache)
    run_step(attention.attend(queries, target, *settings), len(queries), inputs)
    # An image's rows are computed again, as a chunk that ends with it and has no causal mask.
    for rows in () if lookahead is None else _two_way_runs(lookahead):
        tkv = inputs["current_tkv_mask"] - (len(queries) - rows.stop)
        step = attention.attend(queries[rows], target[rows], *settings, False)
        run_step(step, rows.stop - rows.start, inputs | {"current_tkv_mask": tkv})
    return output[..., :head_size].contiguous()


def _two_way_runs(lookahead: torch.Tensor) -> Iterator[slice]:
    """The runs of a chunk's tokens that all see up to the same one."""
    last_seen = torch.arange(lookahead.shape[1]) + lookahead[0]
    lasts, counts = last_seen.unique_consecutive(return_counts=True)
    for last, count in zip(lasts.tolist(), counts.tolist(), strict=True):
        if count > 1:
            yield slice(last + 1 - count, last + 1)


register_attention_op(CPU_PAGED.fms_name, store, attend)  # type: ignore[arg-type]
