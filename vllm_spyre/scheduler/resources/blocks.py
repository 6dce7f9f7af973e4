"""Blocks of the KV cache. vLLM allocates them, and leaves the step empty if there are too few."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig
from vllm.v1.request import Request

from vllm_spyre.deployment import Deployment
from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, blocks_for


def describe_groups(deployment: Deployment[PagedLimits]) -> dict[str, KVCacheLayerConfig]:
    """vLLM only counts blocks. To it each group of layers is one layer, with one head of bytes."""
    size = deployment.pool_block_bytes // BLOCK_SIZE // 2
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=size, dtype=torch.uint8)
    return {
        f"layers.{number}": SlidingWindowManager.layer_config(spec, sliding_window=window)
        if window
        else FullAttentionManager.layer_config(spec)
        for number, window in enumerate(deployment.limits.groups.windows)
    }


class GivenGroups(DefaultKVCacheConfigBuilder):
    """vLLM would merge and reorder the groups that start-up chose."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        return [KVCacheGroup.from_layers({name: each}) for name, each in layer_configs.items()]


class Blocks(Resource):
    """A request that found too few blocks waits until some come free, and nobody overtakes it."""

    is_needed_by_all = True

    def __init__(self, cache: KVCacheManager, prefix_hit: Callable[[Request], int]) -> None:
        self._cache, self._prefix_hit = cache, prefix_hit
        self._running: list[Request] = []
        self._refused: str | None = None
        self._free_at_refusal = 0

    def begin_step(self, running: list[Request]) -> None:
        self._running = running
        if not running:
            self._refused = None

    def has_room(self, request: Request) -> bool:
        if request.request_id == self._refused and self._count_free() <= self._free_at_refusal:
            return False
        # vLLM would give it the blocks that a prompt which has begun is still to take.
        has_prompts = any(other.is_prefill_chunk for other in self._running)
        return not has_prompts or self.has_room_without(request, ())

    def has_room_without(self, request: Request, victims: Collection[Request]) -> bool:
        freed = Counter(block for victim in victims for block in self._blocks_of(victim))
        pool = self._cache.block_pool.blocks
        hit, _, _ = self._cache.coordinator.find_longest_cache_hit(
            request.block_hashes, self._prefix_hit(request)
        )
        promised = sum(
            self._to_take(prompt, self._cache.coordinator.get_blocks(prompt.request_id), freed)
            for prompt in self._running
            if prompt.is_prefill_chunk and prompt not in victims
        )
        reserve = self._cache.watermark_blocks if len(victims) < len(self._running) else 0
        free = self._count_free() + sum(pool[id_].ref_cnt == count for id_, count in freed.items())
        return bool(self._to_take(request, hit, freed) + promised + reserve <= free)

    def _to_take(
        self, prompt: Request, tables: Sequence[Sequence[KVCacheBlock]], freed: Counter[int]
    ) -> int:
        """The most free blocks that it will hold at once, if it starts from these tables."""
        total = 0
        for group, table in zip(self._cache.coordinator.single_type_managers, tables, strict=True):
            blocks = [block for block in table if not block.is_null]
            unheld = sum(block.ref_cnt <= freed[block.block_id] for block in blocks)
            needed = blocks_for(prompt.num_tokens) - len(table) + unheld
            if most := group.max_admission_blocks_per_request:
                # A window reuses the blocks that it leaves, unless others hold them too.
                own = sum(block.ref_cnt == 1 for block in blocks) if prompt in self._running else 0
                needed = min(needed, most - own)
            total += needed
        return total

    def note_refusal(self, request_id: str) -> None:
        self._refused, self._free_at_refusal = request_id, self._count_free()

    def _count_free(self) -> int:
        return int(self._cache.block_pool.get_num_free_blocks())

    def _blocks_of(self, request: Request) -> list[int]:
        tables = self._cache.coordinator.get_blocks(request.request_id)
        return [block.block_id for table in tables for block in table if not block.is_null]
