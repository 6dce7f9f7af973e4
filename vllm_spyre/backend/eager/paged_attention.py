"""Paged attention in plain PyTorch, for any processor: store in place, gather, and attend.

In an FP8 cache each head of each token is divided by a power of two, so that nothing is clipped.
One more byte, after the head, holds that power as an fp32's exponent. The emulator's cache has no
such byte, as the card's has none.
"""

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from fms.modules.attention import register_attention_op

from vllm_spyre.backend.kv_pool import own_entries
from vllm_spyre.deployment import FP8, Deployment, LayerCache
from vllm_spyre.shapes import BLOCK_SIZE

MANTISSA_BITS = 23  # of an fp32
FP8_TOP = 7  # a head's largest number is scaled to between 2**7 and 2**8, and FP8 reaches 448
LEAST_EXPONENT = 127 - 40  # for a head of zeros


def allocate_layer(deployment: Deployment, layer: LayerCache) -> tuple[torch.Tensor, torch.Tensor]:
    """Left unwritten, so that a block takes up no memory until it is first used."""
    blocks, heads = deployment.limits.num_blocks, layer.kv_heads
    shape = (blocks, BLOCK_SIZE, heads, layer.head_size + (deployment.kv_dtype == FP8))
    dtype = getattr(torch, deployment.kv_dtype)
    return torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype)


def store(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    *,
    slot_mapping: torch.Tensor,
    **_: Any,
) -> tuple[torch.Tensor, ...]:
    slots = own_entries(slot_mapping, key_cache)
    for cache, fresh in ((key_cache, keys), (value_cache, values)):
        cache[slots // BLOCK_SIZE, slots % BLOCK_SIZE] = _narrow(fresh, cache)
    return key_cache, value_cache, key_cache, value_cache


def _narrow(heads: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    dtype = cache.dtype
    if cache.shape[-1] == heads.shape[-1]:
        largest = min(torch.finfo(dtype).max, torch.finfo(heads.dtype).max)
        return heads.clamp(-largest, largest).to(dtype)
    sizes = heads.float().abs().amax(-1, keepdim=True).view(torch.int32)
    exponents = ((sizes >> MANTISSA_BITS & 255) - FP8_TOP).clamp(min=LEAST_EXPONENT).byte()
    codes = (heads / _scales(exponents)).to(dtype).view(torch.uint8)
    return torch.cat([codes, exponents], dim=-1).view(dtype)


def _widen(stored: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    if stored.shape[-1] > query.shape[-1]:
        stored = stored[..., :-1].float() * _scales(stored[..., -1:].view(torch.uint8))
    return stored.to(query.dtype)


def _scales(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.int() << MANTISSA_BITS).view(torch.float32)


def attend(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    nheads: int,
    kvheads: int,
    p_dropout: float,
    scale: float | None,
    *,
    block_table: torch.Tensor,
    current_tkv_mask: torch.Tensor,
    left_padded_prompt_mask: torch.Tensor,
    sinks: torch.Tensor | None = None,
    sliding_window: int = 0,
    lookahead: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """`query` is [rows, tokens, heads, head size], and holds each row's last tokens before tkv."""
    output, block_table = torch.zeros_like(query), own_entries(block_table, key_cache)
    starts, stops = left_padded_prompt_mask.tolist(), current_tkv_mask.tolist()
    # No mask hides a NaN, so a draft that has one must not share a call with earlier rows.
    tables = block_table.tolist() if query.sum().isfinite() else range(len(query))

    def sequence(row: int) -> tuple[int, int, object]:
        tokens = min(query.shape[1], stops[row] - starts[row])  # the others are left fillers
        return starts[row], tokens, tables[row]

    # One sequence at a time, so that none reads padding, or what an earlier request left in a
    # block. A sequence has several rows if it has drafts.
    for (start, tokens, _table), group in groupby(range(len(query)), sequence):
        rows = list(group)
        places = [place for row in rows for place in range(stops[row] - tokens, stops[row])]
        stop = max(places) + 1
        if sliding_window:
            start = max(start, min(places) - sliding_window + 1)
        blocks = block_table[rows[0], start // BLOCK_SIZE :]
        seen = slice(start % BLOCK_SIZE, start % BLOCK_SIZE + stop - start)
        keys, values = (
            _widen(cache.index_select(0, blocks).flatten(0, 1)[seen], query).transpose(0, 1)[None]
            for cache in (key_cache, value_cache)
        )
        of_queries, of_keys = torch.tensor(places)[:, None], torch.arange(start, stop)
        own = slice(rows[0], rows[-1] + 1), slice(-tokens, None)
        visible = of_keys <= of_queries + (0 if lookahead is None else lookahead[own].view(-1, 1))
        if sliding_window:
            visible &= of_keys > of_queries - sliding_window
        queries = query[own].flatten(0, 1).transpose(0, 1)[None]
        if sinks is None:
            attended = F.scaled_dot_product_attention(
                queries, keys, values, attn_mask=visible, scale=scale, enable_gqa=True
            )
        else:
            attended = _with_sinks(queries, keys, values, visible, scale, sinks)
        output[own] = attended[0].transpose(0, 1).unflatten(0, (len(rows), tokens))
    return output


def _with_sinks(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float | None,
    sinks: torch.Tensor,
) -> torch.Tensor:
    """A sink is one more key, with no value. One more column gives it each head's own score."""
    queries = F.pad(queries.float() * (scale or queries.shape[-1] ** -0.5), (0, 1))
    keys, values = (F.pad(each.float(), (0, 1, 0, 1)) for each in (keys, values))
    queries[..., -1], keys[..., -1, -1] = sinks[:, None], 1
    attended = F.scaled_dot_product_attention(
        queries, keys, values, F.pad(visible, (0, 1), value=True), scale=1.0, enable_gqa=True
    )
    return attended[..., :-1]


register_attention_op("torch_blocks", store, attend)  # type: ignore[arg-type]
