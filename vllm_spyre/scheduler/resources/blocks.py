"""Blocks of the KV cache. vLLM allocates them, and leaves the step empty if there are too few."""

from collections import Counter
from collections.abc import Callable, Collection

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.shapes import blocks_for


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
        shared = sum(block.ref_cnt > freed[block.block_id] for block in hit[0])
        promised = sum(
            blocks_for(prompt.num_tokens) - blocks_for(prompt.num_computed_tokens)
            for prompt in self._running
            if prompt.is_prefill_chunk and prompt not in victims
        )
        reserve = self._cache.watermark_blocks if len(victims) < len(self._running) else 0
        free = self._count_free() + sum(pool[id_].ref_cnt == count for id_, count in freed.items())
        return bool(blocks_for(request.num_tokens) - shared + promised + reserve <= free)

    def note_refusal(self, request_id: str) -> None:
        self._refused, self._free_at_refusal = request_id, self._count_free()

    def _count_free(self) -> int:
        return int(self._cache.block_pool.get_num_free_blocks())

    def _blocks_of(self, request: Request) -> list[int]:
        return list(self._cache.get_block_ids(request.request_id)[0])
