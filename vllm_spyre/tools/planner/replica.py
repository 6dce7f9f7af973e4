"""One engine: the real scheduler, on a clock that the cost model advances.

Two short cuts change no schedule. A planned decode for which there are blocks is booked here, and
not by vLLM. And a decode that the scheduler is bound to plan again is repeated without asking.
Steps that hold drafts take neither.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, repeat
from math import inf

import torch
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_spyre.deployment import Costs
from vllm_spyre.scheduler.base import StepPlan
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.scheduler.rounds import BATCHES_IN_A_ROUND, ROUNDS_IN_SIGHT
from vllm_spyre.scheduler.static import LOOKAHEAD
from vllm_spyre.shapes import BLOCK_SIZE, blocks_for
from vllm_spyre.tools.planner.backlog import Arrival, Backlog
from vllm_spyre.tools.planner.calls import PagedCostModel, Prompt, StaticCostModel, Work
from vllm_spyre.tools.planner.drafting import ModelledDrafter
from vllm_spyre.tools.planner.prefixes import STOP, tokens_of
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.standalone import CardConfig, RequestMaker, create_scheduler
from vllm_spyre.tools.planner.trace import Entry

VECTOR = torch.zeros(1)


@dataclass(slots=True)
class _Client:
    index: int  # in the trace
    request: Request
    answer: list[int]
    length: int  # of the answer, or of as much as the server allows
    last_token_at: float
    sender: Sender
    received: int = 0
    has_started: bool = False
    # In the step that is being taken: one, and one more for each draft, or each accepted one.
    rows: int = 1
    gain: int = 1

    def sync_tokens(self) -> None:
        """Gives vLLM the tokens of short cuts. It needs them to hash a block, or to run a step."""
        if tokens := self.answer[self.request.num_output_tokens : self.received]:
            self.request.append_output_token_ids(tokens)


@dataclass(slots=True)
class _Repeats:
    """The decodes that follow unless a request arrives. The clock has not yet passed them."""

    clients: list[_Client]
    work: Work  # of the step before them
    starts: list[float]


class Replica:
    takes_short_cuts = True

    def __init__(self, card: CardConfig, costs: Costs, record: Record) -> None:
        self._scheduler = create_scheduler(card.vllm_config)
        self._mode, limits = self._scheduler.deployment.mode, self._scheduler.limits
        cost_model = PagedCostModel if self._mode.is_paged else StaticCostModel
        self._cost_model = cost_model(limits, costs)
        self._drafter = card.drafter and ModelledDrafter(card.drafter, limits, costs)
        self._make_request = RequestMaker(card.vllm_config)
        self._kv_token_seconds = costs.kv_token_seconds
        # No policy looks further down a queue, so the rest need not take up memory yet.
        in_sight, running = LOOKAHEAD, limits.max_batch
        if self._mode.is_paged:
            in_sight += ROUNDS_IN_SIGHT * BATCHES_IN_A_ROUND * limits.max_batch
            running = limits.max_num_seqs
        self._backlog = Backlog(running + in_sight)
        self._clients: dict[str, _Client] = {}
        self._record, self._steps = record, array("d")
        record.steps.append(self._steps)
        self._now = 0.0
        self._just_finished = 0  # in the last step
        self._decoded_all = False  # whether the last step decoded every request that could
        self._repeats: _Repeats | None = None
        self.next_event = inf  # when `advance` is due; a later arrival cannot change that step

    def submit(self, index: int, entry: Entry, max_tokens: int) -> None:
        if self._repeats:
            self._catch_up(self._repeats, until=entry.arrival)
        if self._now <= entry.arrival:
            self._now, self._just_finished = entry.arrival, 0
        self._backlog.add(Arrival(index, entry, max_tokens))
        self.next_event = self._now

    def load_at(self, time: float) -> float:
        """As vLLM's balancer scores it: requests in flight, and any queue at a full cache."""
        load: float = len(self._clients) + len(self._backlog)
        if self._now > time:
            load += self._just_finished
        if waiting := self._waiting:
            load += waiting * (6 * max(self._scheduler.get_kv_cache_usage() - 0.5, 0))
        return load

    def advance(self) -> int:
        """Runs the next step, or its repeats. Gives how many requests have ended."""
        if self._repeats:
            self._catch_up(self._repeats, until=inf)
        else:
            for arrival in self._backlog.take_due():
                self._send(*arrival)
            self._step()
        self.next_event = self._now if self._clients or self._backlog else inf
        if self._repeats:
            self.next_event = self._repeats.starts[-1]
        return self._just_finished

    @property
    def _waiting(self) -> int:
        return len(self._scheduler.waiting) + len(self._backlog)

    def _send(self, index: int, entry: Entry, max_tokens: int) -> None:
        prompt_len = entry.prompt_tokens
        # An open request stops at the context's end, however long its answer would have been.
        tokens = tokens_of(
            entry.shared, index, prompt_len + min(entry.output_tokens, max_tokens + 1)
        )
        if self._mode.generates:
            params = SamplingParams(max_tokens=max_tokens, stop_token_ids=[STOP], detokenize=False)
        else:
            params = PoolingParams(task="embed")
        tenant, weight, priority, *_ = entry.sender
        request = self._make_request(
            str(index),
            tokens[:prompt_len],
            params,
            arrival_time=index,
            priority=priority,
            trace_headers=Client.for_tenant(tenant, weight).as_headers() if tenant else None,
        )
        self._scheduler.add_request(request)
        answer = [*tokens[prompt_len:-1].tolist(), STOP]
        length = min(len(answer), request.max_tokens)
        client = _Client(index, request, answer, length, entry.arrival, entry.sender)
        self._clients[request.request_id] = client

    def _step(self) -> None:
        scheduler = self._scheduler
        plan = scheduler.begin_step()
        decoding = [request for request in scheduler.running if not request.is_prefill_chunk]
        rows = [self._clients[r.request_id] for r in decoding if r.request_id in plan.tokens]
        has_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() >= len(rows)
        is_plain = rows and sum(plan.tokens.values()) == len(rows)
        if not (is_plain and self.takes_short_cuts and (has_blocks or not self._mode.is_paged)):
            self._decoded_all = False
            self._step_through_vllm(plan, is_prefill=not rows)
            return

        work = self._cost_model.decode([client.request.num_computed_tokens for client in rows])
        self._advance_clock(work, rows)
        self._book_decodes(rows, 1)
        ended = [client.request.request_id for client in rows if client.received == client.length]
        for request_id in ended:  # one by one, since the order of freed blocks decides evictions
            scheduler.finish_requests(request_id, RequestStatus.FINISHED_STOPPED)
        self._finish(ended)
        if self._drafter:  # which may choose anew at any step
            self._draft(self._drafter, rows)
            return
        # After two steps that decoded every request, the scheduler plans the same again until a
        # request arrives, ends or enters a new block. Static calls grow, so they never repeat.
        decodes_all = len(rows) == len(decoding)
        may_repeat = decodes_all and self._decoded_all and self._mode.is_paged and not ended
        # But a client that waits may earn a row at any step, as the others are charged.
        may_repeat &= not scheduler.queue.has_rivals or len(rows) == len(scheduler.requests)
        if may_repeat and (count := min(map(_steps_unchanged, rows))):
            starts = accumulate(repeat(work.seconds, count - 1), initial=self._now)
            self._repeats = _Repeats(rows, work, list(starts))
        self._decoded_all = decodes_all

    def _step_through_vllm(self, plan: StepPlan, is_prefill: bool) -> None:
        """The step as an engine takes it."""
        for request in self._scheduler.running:
            self._clients[request.request_id].sync_tokens()
        output = self._scheduler.carry_out(plan)
        self._record.preemptions += len(output.preempted_req_ids)
        if self._drafter:
            self._note_starts(self._drafter, output)
            self._check_drafts(self._drafter, output.scheduled_spec_decode_tokens)
        ids = list(output.num_scheduled_tokens)
        rows = [self._clients[request_id] for request_id in ids]
        prompts = []
        for client, count in zip(rows, output.num_scheduled_tokens.values(), strict=True):
            request = client.request
            max_tokens = request.max_tokens if self._mode.generates else 0
            end = request.num_computed_tokens
            prompts.append(Prompt(end - count, end, max_tokens))
            if not client.has_started:
                self._record.cached_tokens[client.index], client.has_started = end - count, True
        receivers = [client for client in rows if not client.request.is_prefill_chunk]
        if rows and is_prefill:
            self._advance_clock(work := self._cost_model.prefill(prompts), receivers)
            self._charge_prefill(work, rows)
        elif rows:
            positions = [at for prompt in prompts for at in range(prompt.start, prompt.end)]
            self._advance_clock(self._cost_model.decode(positions), receivers)
        if self._mode.generates:
            tokens = [c.answer[c.received - c.gain : c.received] for c in receivers]
            result = ModelRunnerOutput(ids, sampled_token_ids=tokens or [[]] * len(ids))
        else:
            result = ModelRunnerOutput(ids, pooler_output=[VECTOR] * len(ids))
        self._scheduler.update_from_output(output, result)
        self._finish(list(self._scheduler.finished_req_ids))
        if self._drafter and rows:
            self._draft(self._drafter, receivers)

    def _note_starts(self, drafter: ModelledDrafter, output: SchedulerOutput) -> None:
        for request_id in output.preempted_req_ids:
            drafter.remove(request_id)
        for new in output.scheduled_new_reqs:
            client = self._clients[new.req_id]
            request, to_come = client.request, client.length - client.received
            max_len = request.num_prompt_tokens + request.max_tokens
            drafter.add(new.req_id, request.num_tokens, new.num_computed_tokens, max_len, to_come)

    def _check_drafts(self, drafter: ModelledDrafter, drafts: dict[str, list[int]]) -> None:
        for request_id, own in drafts.items():
            client, accepted = self._clients[request_id], drafter.accepted(request_id, len(own))
            client.rows, client.gain = 1 + len(own), 1 + accepted
            self._record.drafts += len(own)
            self._record.accepted_drafts += accepted

    def _draft(self, drafter: ModelledDrafter, receivers: list[_Client]) -> None:
        """Ends a step. Its tokens have been sent, and the card waits for the next one's drafts."""
        going_on = {c.request.request_id: c for c in receivers if c.received < c.length}
        for request_id, client in going_on.items():
            drafter.note_tokens(request_id, client.gain)
            client.rows = client.gain = 1
        counts, seconds = drafter.propose(going_on)
        for request_id, count in counts.items():
            going_on[request_id].sync_tokens()
            going_on[request_id].request.spec_token_ids = [STOP] * count  # only the count matters
        self._now += seconds
        self._steps[-1] = seconds  # the step's draft_seconds

    def _advance_clock(self, work: Work, receivers: list[_Client]) -> None:
        """Moves the clock on by a step, at whose end each of `receivers` gets its tokens."""
        now = self._now = self._now + work.seconds
        record, longest_first = self._record, 0.0
        if self._drafter:
            self._drafter.read_for(work.seconds)
        if record.tenants:
            waits = Counter[tuple[str | None, float]]()
            for client in receivers:
                if client.received:
                    waits[client.sender.tenant, now - client.last_token_at] += client.gain
            for (tenant, gap), count in waits.items():
                record.tenants[tenant].add_gaps(gap, count)
        gaps: dict[float, int] = {}
        for client in receivers:
            wait = now - client.last_token_at
            if client.received:
                gaps[wait] = gaps.get(wait, 0) + client.gain
                if wait > record.late_gap:
                    record.late_gaps[client.index] += client.gain
            else:
                record.first_token_waits[client.index] = wait
                longest_first = max(longest_first, wait)
            client.received += client.gain
            client.last_token_at = now
        for gap, count in gaps.items():
            record.token_gaps.extend((now, gap, count))
        if record.tenants and not work.is_prefill:
            self._charge_decodes(work, receivers, 1)
        self._record_step(work, longest_first, max(gaps, default=0))

    def _repeat(self, repeats: _Repeats, until: float) -> None:
        """Takes the steps that begin before `until`, and drops the rest."""
        self._repeats, gap, record = None, repeats.work.seconds, self._record
        if not (count := bisect_left(repeats.starts, until)):
            return
        self._now = repeats.starts[count - 1] + gap
        for client in repeats.clients:
            client.received += count
            client.last_token_at = self._now
            if gap > record.late_gap:
                record.late_gaps[client.index] += count
        self._book_decodes(repeats.clients, count)
        record.token_gaps.extend((self._now, gap, count * len(repeats.clients)))
        self._record_step(repeats.work.repeated(count), 0, gap)

    def _book_decodes(self, clients: list[_Client], count: int) -> None:
        """What vLLM does for `count` decode steps, of which only the first may need new blocks."""
        blocks, requests = self._scheduler.kv_cache_manager, [client.request for client in clients]
        positions = [request.num_computed_tokens for request in requests]
        self._scheduler.fairness.charge_decodes(requests, positions, count)
        for client in clients:
            request = client.request
            if request.num_computed_tokens % BLOCK_SIZE == 0:
                blocks.allocate_slots(request, 1)
            request.num_computed_tokens += count
            if request.num_computed_tokens % BLOCK_SIZE == 0:
                client.sync_tokens()
                blocks.cache_blocks(request, request.num_computed_tokens)

    def _catch_up(self, repeats: _Repeats, until: float) -> None:
        """Takes the repeats that begin before `until`, and books them to their tenants."""
        first, tenants = repeats.clients[0], self._record.tenants
        before = first.received
        self._repeat(repeats, until)
        if tenants and (steps := first.received - before):
            self._charge_decodes(repeats.work, repeats.clients, steps)
            for tenant, rows in Counter(c.sender.tenant for c in repeats.clients).items():
                tenants[tenant].add_gaps(repeats.work.seconds, steps * rows)

    def _charge_prefill(self, work: Work, rows: list[_Client]) -> None:
        if tenants := self._record.tenants:
            for client in rows:
                tenants[client.sender.tenant].seconds += work.seconds / len(rows)

    def _charge_decodes(self, work: Work, rows: list[_Client], steps: int) -> None:
        """Rows share the weights' time equally, and the KV cache's by the blocks that they read."""
        blocks = [blocks_for(c.request.num_prompt_tokens + c.received - 1) for c in rows]
        kv_seconds = work.padded_tokens * self._kv_token_seconds
        per_row = (work.seconds - kv_seconds) / work.rows
        per_block = kv_seconds / sum(c.rows * held for c, held in zip(rows, blocks, strict=True))
        for client, held in zip(rows, blocks, strict=True):
            usage = self._record.tenants[client.sender.tenant]
            usage.seconds += steps * client.rows * (per_row + held * per_block)

    def _record_step(self, work: Work, first_token: float, gap: float) -> None:
        running = len(self._scheduler.running)
        self._steps.extend((self._now, running, self._waiting, first_token, gap, *work, 0))

    def _finish(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            client = self._clients.pop(request_id)
            self._backlog.note_end(client.sender)
            if self._drafter:
                self._drafter.remove(request_id)
            self._record.cut_short += client.received < len(client.answer)
        self._just_finished = len(request_ids)
        self._record.finished += len(request_ids)


def _steps_unchanged(client: _Client) -> int:
    """The decode steps before the one that ends the request, or takes it into a new block."""
    left_in_block: int = -client.request.num_computed_tokens % BLOCK_SIZE
    return min(client.length - client.received - 1, left_in_block)
