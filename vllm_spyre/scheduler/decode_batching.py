"""Keeps decode calls full. It ignores max_tokens, which says little about an answer's length."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from vllm_spyre.scheduler.request import Request
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, decode_volumes, spilled_rows


class RowSkipper:
    """Leaves requests out of a decode step, if there are more than rows, or if a few would cost a
    call of their own. They take turns at it."""

    def __init__(
        self, limits: PagedLimits, rows: int, by_rank: Callable[[list[Request]], list[Request]]
    ) -> None:
        self._limits, self._rows, self._by_rank = limits, rows, by_rank
        self._step = 0
        self._last_missed: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def seat(self, requests: list[Request]) -> list[Request]:
        """Begins a step, and gives its rows to the requests of the best rank."""
        self._step += 1
        if len(requests) <= self._rows:
            return requests
        ranked = self._by_rank(self._last_to_miss_first(requests))
        self._last_missed.update(dict.fromkeys(ranked[self._rows :], self._step))
        return ranked[: self._rows]

    def select(
        self, requests: list[Request], allows: Callable[[list[Request]], bool]
    ) -> list[Request]:
        """The seated requests that stay in the step: all of them, unless `allows` accepts fewer.

        None is left out that missed the step before.
        """
        widths = row_widths(requests)
        spilled = spilled_rows(widths, self._limits)
        if 2 * spilled > len(widths):
            return requests
        staying, left = self._last_to_miss_first(requests), []
        while spilled > 0 and self._last_missed.get(staying[-1], -1) < self._step - 1:
            left.append(leaving := staying.pop())
            spilled -= 1 + len(leaving.spec_token_ids)
            if not staying:
                return requests
        if spilled > 0 or self._cost_of_a_row(row_widths(staying)) >= self._cost_of_a_row(widths):
            return requests
        if not allows(staying):
            return requests
        self._last_missed.update(dict.fromkeys(left, self._step))
        return staying

    def _last_to_miss_first(self, requests: list[Request]) -> list[Request]:
        return sorted(requests, key=lambda request: -self._last_missed.get(request, -1))

    def _cost_of_a_row(self, widths: list[int]) -> float:
        volumes = decode_volumes(widths, self._limits)
        return (len(volumes) * self._limits.call_cost + sum(volumes)) / len(widths)


def row_widths(requests: list[Request]) -> list[int]:
    """Each row's width in blocks, in rising order. Each draft is a row of its own."""
    widths = [request.num_computed_tokens // BLOCK_SIZE + 1 for request in requests]
    for request in requests:
        if request.spec_token_ids:
            positions = range(request.num_tokens, request.num_tokens + len(request.spec_token_ids))
            widths += [position // BLOCK_SIZE + 1 for position in positions]
    return sorted(widths)
