"""The calls that a runner would make for a step, and their price."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vllm_spyre.deployment import Costs
from vllm_spyre.shapes import (
    BLOCK_SIZE,
    PagedLimits,
    ShapeLimits,
    decode_volumes,
    pick_shape,
    round_up,
)


class Work(NamedTuple):
    """Of one step, or of several decode steps together."""

    is_prefill: bool
    calls: int
    rows: int
    tokens: int  # a prefill's new tokens, or the KV tokens that a decode reads
    padded_tokens: int
    seconds: float

    def repeated(self, steps: int) -> "Work":
        """The next `steps` decodes of the same rows, in calls of the same size."""
        _, calls, rows, tokens, padded, seconds = self
        read = steps * tokens + rows * steps * (steps + 1) // 2
        return Work(False, steps * calls, steps * rows, read, steps * padded, steps * seconds)


class Prompt(NamedTuple):
    """A request's share of a prefill: its tokens [start, end)."""

    start: int
    end: int
    max_tokens: int  # 0 for pooling


class PagedCostModel:
    def __init__(self, limits: PagedLimits, costs: Costs) -> None:
        self._chunk_size, self._costs = limits.chunk_size, costs
        # A row stays at one width for 64 steps. A drafter asks about each depth.
        self._volumes = lru_cache(1 + 4 * limits.max_drafts)(
            lambda widths: decode_volumes(widths, limits)
        )

    def prefill(self, prompts: Sequence[Prompt]) -> Work:
        seconds = self._costs.prefill_seconds(round_up(prompts[0].end, self._chunk_size))
        return _prefill(prompts, self._chunk_size, seconds)

    def decode(self, positions: Sequence[int]) -> Work:
        widths = sorted([position // BLOCK_SIZE + 1 for position in positions])
        return _decode(positions, self._volumes(tuple(widths)), self._costs)


class StaticCostModel:
    """Every row of the shape is computed until the batch's last request ends."""

    def __init__(self, limits: ShapeLimits, costs: Costs) -> None:
        self._limits, self._costs = limits, costs
        self._rows = self._context = 0

    def prefill(self, prompts: Sequence[Prompt]) -> Work:
        prompt_len = max(prompt.end for prompt in prompts)
        new_tokens = max(prompt.max_tokens for prompt in prompts)
        shape = pick_shape(self._limits.static_shapes, prompt_len, new_tokens, len(prompts))
        assert shape, "the scheduler admits only batches that fit a shape"
        self._rows, self._context = shape.batch_size, shape.prompt_len
        size = shape.batch_size * shape.prompt_len
        share = size / self._limits.max_prefill_tokens
        return _prefill(prompts, size, self._costs.prefill_seconds(shape.prompt_len, share))

    def decode(self, positions: Sequence[int]) -> Work:
        self._context += 1
        return _decode(positions, [self._rows * self._context], self._costs)


def _prefill(prompts: Sequence[Prompt], size: int, seconds: float) -> Work:
    return Work(True, 1, len(prompts), sum(p.end - p.start for p in prompts), size, seconds)


def _decode(positions: Sequence[int], volumes: list[int], costs: Costs) -> Work:
    rows, seconds = len(positions), costs.decode_seconds(volumes)
    return Work(False, len(volumes), rows, sum(positions) + rows, sum(volumes), seconds)
