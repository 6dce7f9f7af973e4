"""What each request's part of a step costs the card, in seconds. Cached tokens take no step."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from vllm_spyre.deployment import Costs
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, ShapeLimits, round_up


class Prices(Protocol):
    def prefill(self, start: int, end: int) -> float:
        """Of a prompt's tokens [start, end)."""

    def decode(self, positions: Sequence[int], rows: int) -> list[float]:
        """Of the row at each position, in a step of `rows` rows."""


class PagedPrices:
    def __init__(self, costs: Costs, limits: PagedLimits) -> None:
        self._costs, self._limits = costs, limits
        self._row = cache(self._price_a_row)

    def prefill(self, start: int, end: int) -> float:
        size = self._limits.chunk_size
        chunks = round_up(end - start, size) // size
        mean_context = round_up(end, size) - (chunks - 1) * size // 2
        return chunks * self._costs.prefill_seconds(mean_context)

    def decode(self, positions: Sequence[int], rows: int) -> list[float]:
        return [self._row(position // BLOCK_SIZE + 1, rows) for position in positions]

    def _price_a_row(self, width: int, rows: int) -> float:
        """Its own keys and values, and its share of reading the weights."""
        sharing = min(rows, self._limits.rows_at(width))
        own = width * BLOCK_SIZE * self._costs.kv_token_seconds
        return own + self._costs.decode_call_seconds / sharing


class ShapePrices:
    def __init__(self, costs: Costs, limits: ShapeLimits) -> None:
        self._costs = costs
        self._token = costs.prefill_call_seconds / limits.max_prefill_tokens

    def prefill(self, start: int, end: int) -> float:
        return round_up(end - start, BLOCK_SIZE) * self._token

    def decode(self, positions: Sequence[int], rows: int) -> list[float]:
        call, kv_token = self._costs.decode_call_seconds, self._costs.kv_token_seconds
        return [call / rows + position * kv_token for position in positions]
