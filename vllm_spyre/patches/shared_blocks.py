"""Caches the blocks before an activated LoRA's invocation as the base model's own."""

from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from vllm_spyre.models.loading.invocation import first_adapted

Keys = tuple[tuple[Any, ...], ...] | None  # of one block. Each begins with its kind
_STARTS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # so that a prompt is searched once


def key_block(
    extra_keys: Any, request: Any, start_token_idx: int, end_token_idx: int, start_mm_idx: int
) -> tuple[Keys, int]:
    keys, next_image = extra_keys(request, start_token_idx, end_token_idx, start_mm_idx)
    first = _first_adapted(request)
    if end_token_idx <= first:
        keys = tuple(key for key in keys if key[0] != "lora") or None
    elif start_token_idx < first:
        # Its tokens do not tell: an invocation may have been generated, or cross the block's end.
        keys = (*keys, ("invocation", first - start_token_idx))
    return keys, next_image


def split_event(build: Any, pool: Any, request: Any, *args: Any, **fields: Any) -> Any:
    """An event names one adapter for all its blocks, so the base model's get their own."""
    event = build(pool, request, *args, **fields)
    shared = sum(not keys or keys[0][0] != "lora" for keys in fields["extra_keys_list"])
    if not (request.lora_request and shared):
        return event
    if shared == len(event.block_hashes):
        return replace(event, lora_id=None, lora_name=None)
    before, after = _part(event, 0, shared), _part(event, shared, len(event.block_hashes))
    pool.kv_event_queue.append(replace(before, lora_id=None, lora_name=None))
    return replace(after, parent_block_hash=before.block_hashes[-1])


def _part(event: Any, start: int, stop: int) -> Any:
    return replace(
        event,
        block_hashes=event.block_hashes[start:stop],
        token_ids=event.token_ids[start * event.block_size : stop * event.block_size],
        extra_keys=event.extra_keys[start:stop],
    )


def _first_adapted(request: Any) -> int:
    if not request.lora_request:
        return 0
    if request not in _STARTS:
        _STARTS[request] = first_adapted(request.lora_request.lora_path, request.prompt_token_ids)
    return _STARTS[request]
