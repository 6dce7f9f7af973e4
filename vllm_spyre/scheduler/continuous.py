"""Continuous batching: a step is one prefill chunk or one decode batch, and the two take turns."""

from itertools import chain, islice
from typing import Any

from vllm_spyre.deployment import Costs
from vllm_spyre.scheduler.base import PlannedScheduler, StepPlan
from vllm_spyre.scheduler.decode_batching import RowSkipper
from vllm_spyre.scheduler.prices import PagedPrices, Prices
from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.resources.adapters import AdapterTurns
from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.scheduler.resources.blocks import Blocks
from vllm_spyre.scheduler.resources.images import ImageRoom, image_spans
from vllm_spyre.scheduler.rounds import Rounds
from vllm_spyre.scheduler.shares import Order
from vllm_spyre.scheduler.token_gap import TokenGapLimiter
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, chunk_end, end_outside, round_up

# The longest run of chunks between two decode steps, and the most tokens that it may hold.
BURST_CHUNKS = 4
BURST_TOKENS = 2048


class ContinuousScheduler(PlannedScheduler):
    limits: PagedLimits

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chunks_in_a_row = 0
        self._longest_burst = min(BURST_CHUNKS, BURST_TOKENS // self.limits.chunk_size)
        self._skipper = RowSkipper(self.limits, self.max_rows, self.fairness.by_rank)
        target, costs = self.deployment.settings.token_gap_seconds, self.deployment.costs
        self._gaps = TokenGapLimiter(target, costs, self.limits) if target and costs else None

    def choose_prices(self, costs: Costs) -> Prices:
        return PagedPrices(costs, self.limits)

    def choose_order(self) -> Order:
        may_reorder = self.scheduler_config.policy == "fcfs" and not self.cache_aware_window
        return Rounds(self.limits, self._prefix_hit) if may_reorder else super().choose_order()

    def choose_resources(self) -> list[Resource]:
        blocks = Blocks(self.kv_cache_manager, self._prefix_hit)
        resources = [*super().choose_resources(), blocks]
        if self.deployment.model.takes_images:
            self.images = ImageRoom(self.encoder_cache_manager, self._next_token, self.fail)
            resources.append(self.images)
        if adapters := self.deployment.adapters:
            resources.append(AdapterTurns(adapters.per_batch, self.limits.max_num_seqs))
        return resources

    def deserves_a_row(self, request: Request, rows: int) -> bool:
        # Sitting out breaks a target for the gap, so it then takes a strong claim.
        is_strong_enough = not self._gaps or self.fairness.outranks_any(request)
        return is_strong_enough and self.fairness.deserves_a_row(request, rows)

    def plan(self) -> StepPlan:
        decoding = [request for request in self.running if not request.is_prefill_chunk]
        if decoding and self._decode_is_due(len(decoding)):
            return self._plan_decode(decoding)
        if request := self._next_prefill():
            start, end = self._next_chunk(request)
            if self._has_time_for(request, end, decoding):
                return self._plan_chunk(request, start, end, decoding)
        return self._plan_decode(decoding) if decoding else StepPlan()

    def _decode_is_due(self, decoding: int) -> bool:
        """A decode call costs about the same with empty rows, so one chunk runs first for each
        request that could fill a row."""
        if self.last_step_was_empty:  # a chunk found no blocks, and only decodes can free some
            return True
        joining = len(self.running) - decoding + min(self.rows.free, len(self.queue))
        if self._has_pressing_prompt():
            joining = self._longest_burst
        burst = max(min(joining, self._longest_burst), 1)
        return self.limits.interleave and self._chunks_in_a_row >= burst

    def _has_pressing_prompt(self) -> bool:
        if not self.queue.has_rivals:
            return False
        prompts = [request for request in self.running if request.is_prefill_chunk]
        return any(map(self.fairness.outranks_any, chain(prompts, islice(self.queue, 1))))

    def _has_time_for(self, prompt: Request, end: int, decoding: list[Request]) -> bool:
        if not (decoding and self._gaps) or self._gaps.allows_chunk(prompt, end, decoding):
            return True
        # Others may keep the batch as full as the target allows, for as long as they like.
        return not self._chunks_in_a_row and self.fairness.outranks_any(prompt)

    def _next_prefill(self) -> Request | None:
        """A client's prompts go one by one. Those of different clients take turns at chunks."""
        begun = [request for request in self.running if request.is_prefill_chunk]
        ready = list(filter(self.admission.is_prepared, begun))
        if self.queue and self.fairness.may_interrupt(self.queue.peek_request(), begun):
            request = next(self.admission.startable(self.queue), None)
            if request and self.fairness.may_interrupt(request, begun):
                ready.append(request)
        if len(ready) > 1:
            return min(ready, key=lambda r: self.fairness.finish_of(r, self._next_token(r)))
        return ready[0] if ready else None

    def _next_token(self, request: Request) -> int:
        """Where its prefill goes on, or would begin."""
        if self.is_running(request):
            return request.num_computed_tokens
        return self._prefix_hit(request)

    def _next_chunk(self, request: Request) -> tuple[int, int]:
        start = self._next_token(request)
        # num_tokens, because a preempted request also recomputes what it generated.
        end = chunk_end(request.num_tokens, start, self.limits.chunk_size)
        if (first := _first_scored(request)) is not None:
            # A call gives logits for its last block only, so each scored block is a chunk.
            end = min(end, round_up(max(start, first) + 1, BLOCK_SIZE))
        if self.deployment.model.two_way_images:
            end = end_outside(image_spans(request), start, end, self.limits.chunk_size)
        return start, end

    def _plan_chunk(
        self, request: Request, start: int, end: int, decoding: list[Request]
    ) -> StepPlan:
        self._chunks_in_a_row += 1
        if self._gaps:
            self._gaps.note_chunk(end, decoding)
        starts = {} if self.is_running(request) else {request.request_id: start}
        return StepPlan({request.request_id: end - start}, starts)

    def _prefix_hit(self, request: Request) -> int:
        # Under speculation, vLLM would add drafts to a prefill of a single token.
        leave = 2 if self.limits.max_drafts else 1
        return self.cached_tokens(request, at_most=max(request.num_tokens - leave, 0))

    def _plan_decode(self, requests: list[Request]) -> StepPlan:
        requests = self.masks.select_ready(requests)
        for request in requests:
            if request.spec_token_ids:
                tokens_left = min(
                    self.limits.max_model_len - request.num_tokens,
                    request.max_tokens - request.num_output_tokens,
                )
                request.spec_token_ids = request.spec_token_ids[: tokens_left - 1]
        requests = staying = self._skipper.seat(requests)
        # After an empty step, blocks may be so few that all who stayed would be preempted.
        if not self.last_step_was_empty:
            staying = self._skipper.select(requests, lambda few: self._may_sit_out(few, requests))
        if self._gaps:
            self._gaps.note_decode(staying, requests)
        self._chunks_in_a_row = 0
        return StepPlan(
            {request.request_id: 1 + len(request.spec_token_ids) for request in staying}
        )

    def _may_sit_out(self, staying: list[Request], decoding: list[Request]) -> bool:
        if not self._gaps:
            return True
        prompt = self._next_prefill()
        chunk = (prompt, self._next_chunk(prompt)[1]) if prompt else None
        return self._gaps.allows_sitting_out(staying, decoding, chunk)


def _first_scored(request: Request) -> int | None:
    """The first position of its prompt logprobs, if it wants them and has not had them yet."""
    if not (params := request.sampling_params) or request.num_output_tokens:
        return None
    asked = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    return (params.prompt_logprob_start or 0) if asked else None
