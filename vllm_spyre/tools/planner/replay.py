"""Sends a trace to one or more engines, as the server's balancer would."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from heapq import nlargest
from math import inf

from vllm_spyre.deployment import Costs, Mode
from vllm_spyre.frontend.prefix_router import PrefixRouter, Prompt
from vllm_spyre.shapes import Limits, ShapeLimits, blocks_for, pick_shape, static_new_tokens
from vllm_spyre.tools.planner.prefixes import tokens_of
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.replica import Replica
from vllm_spyre.tools.planner.standalone import CardConfig
from vllm_spyre.tools.planner.trace import Entry


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps the garbage collector from walking all that vLLM imported, again and again."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def max_tokens_of(entry: Entry, card: CardConfig) -> int | None:
    """The request's max_tokens, or None if the server would refuse it."""
    limits, room = card.deployment.limits, card.max_model_len - entry.prompt_tokens
    if not entry.prompt_tokens:
        return None
    if not card.deployment.mode.generates:
        return 0 if room >= 0 else None
    max_tokens = room if entry.is_open else entry.output_tokens
    if not 0 < max_tokens <= room:
        return None
    if isinstance(limits, ShapeLimits):
        shapes, prompt_len = limits.static_shapes, entry.prompt_tokens
        new_tokens = static_new_tokens(shapes, prompt_len, max_tokens, card.max_model_len)
        return max_tokens if pick_shape(shapes, prompt_len, new_tokens) else None
    return max_tokens


def count_too_long(trace: Sequence[Entry], card: CardConfig) -> int:
    return sum(max_tokens_of(entry, card) is None for entry in trace if entry.prompt_tokens)


def describe_length_limit(card: CardConfig) -> str:
    if card.deployment.mode is Mode.STATIC:
        return f"the shapes {', '.join(map(str, card.deployment.limits.static_shapes))}"
    return f"{card.max_model_len:,} tokens"


class Replay:
    routes_by_prefix = True

    def __init__(
        self,
        card: CardConfig,
        costs: Costs,
        trace: Sequence[Entry],
        replicas: int = 1,
        late_gap: float = inf,
    ) -> None:
        self.record = Record(trace, replicas, late_gap, card.drafter)
        self._trace, self._card = trace, card
        if Replica.takes_short_cuts and not _can_hit_the_cache(card.deployment.limits, trace):
            card = card.without_prefix_caching()
        count = min(replicas, len(trace))  # any more would never get a request
        self._replicas = [Replica(card, costs, self.record) for _ in range(count)]
        self._turn = 0
        self._router = None
        may_route = self.routes_by_prefix and count > 1 and card.caches_prefixes
        if may_route and any(entry.shared for entry in trace):
            self._router = PrefixRouter(count, card.deployment.limits)

    def run(self) -> Iterator[int]:
        """Fills the record in. It yields how many requests are done, so that a caller can stop."""
        for index, entry in enumerate(self._trace):
            yield from self._run_until(entry.arrival)
            if (max_tokens := max_tokens_of(entry, self._card)) is None:
                self.record.refused += 1
            else:
                self._replicas[self._rank_for(index, entry)].submit(index, entry, max_tokens)
        yield from self._run_until(inf)

    def _run_until(self, time: float) -> Iterator[int]:
        for replica in self._replicas:
            while replica.next_event < time:
                if replica.advance():
                    yield self.record.finished + self.record.refused

    def _rank_for(self, index: int, entry: Entry) -> int:
        loads = [replica.load_at(entry.arrival) for replica in self._replicas]
        if not self._router:
            return self._least_loaded(loads)
        prompt = Prompt.of(tokens_of(entry.shared, index, entry.prompt_tokens))
        if (rank := self._router.choose(prompt, loads)) is None:
            rank = self._least_loaded(loads)
        self._router.note(prompt, rank)
        return rank

    def _least_loaded(self, loads: list[float]) -> int:
        """Replicas with equal loads take turns."""
        in_turn = [*range(self._turn, len(loads)), *range(self._turn)]
        self._turn = (self._turn + 1) % len(loads)
        return min(in_turn, key=loads.__getitem__)


def _can_hit_the_cache(limits: Limits, trace: Sequence[Entry]) -> bool:
    """If not, no block need be hashed. A request that is preempted may hit its own."""
    if isinstance(limits, ShapeLimits) or any(entry.shared for entry in trace):
        return True
    blocks = (blocks_for(entry.prompt_tokens + entry.output_tokens) for entry in trace)
    return bool(sum(nlargest(limits.max_num_seqs, blocks)) >= limits.num_blocks)
