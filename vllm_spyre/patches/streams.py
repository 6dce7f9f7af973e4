"""Patches on requests in flight: for quotas, slow readers, hang-ups and a server that stops."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from vllm.exceptions import RetryableRequestError
from vllm.outputs import RequestOutput
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.output_processor import RequestOutputCollector

from vllm_spyre.frontend.drain import DRAINS
from vllm_spyre.frontend.http_quota import current_exchange
from vllm_spyre.frontend.quota import Ticket
from vllm_spyre.frontend.request_budget import current_budget

PIECE_ENTRIES = 1024  # tokens and logprobs, which a route turns into events in about 10 ms


def drain_first(shutdown: Any, client: AsyncLLM, timeout: float | None = None) -> None:
    """The drain runs where vLLM stops its engines, since by then their exit is no fault."""
    if drain := DRAINS.get(client):
        drain.manager.shutdown = drain.finish_and_stop
        client.engine_core.resources.engine_manager = drain.manager
    shutdown(client, timeout)


async def get_output_in_turn(get_output: Any, client: AsyncMPClient) -> Any:
    """Once it has fallen behind the engine, vLLM would not pause until it had caught up."""
    if not client.outputs_queue.empty():
        await asyncio.sleep(0)
    return await get_output(client)


class PiecewiseCollector(RequestOutputCollector):
    """vLLM merges all that a reader has missed into one output, and so into one event."""

    output: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._full: deque[RequestOutput] = deque()  # these come before vLLM's `output`
        self._entries = 0  # of that `output`

    def put(self, output: Any) -> None:
        if isinstance(output, Exception):
            self._full.clear()
        elif self.aggregate and isinstance(output, RequestOutput):
            if isinstance(self.output, RequestOutput) and self._entries >= PIECE_ENTRIES:
                self._full.append(self.output)
                self.output = None
            self._entries = _entries(output) + (0 if self.output is None else self._entries)
        super().put(output)

    def get_nowait(self) -> Any:
        return None if self._full else super().get_nowait()

    async def get(self) -> Any:
        if self._full:
            await asyncio.sleep(0)
        await self.ready.wait()
        return self._full.popleft() if self._full else await super().get()


def _entries(output: RequestOutput) -> int:
    return sum(len(each.token_ids) + sum(map(len, each.logprobs or ())) for each in output.outputs)


class AbortsInTurn:
    """vLLM aborts all the prompts of a request at once. Others get a turn between any two.

    A task of its own does so, since the one that asks has been cancelled, and cannot wait.
    """

    def __init__(self) -> None:
        self._backlog: deque[Any] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def abort(
        self, abort: Any, client: AsyncLLM, request_id: Any, internal: bool = False
    ) -> None:
        if not internal:  # its caller may use the id again at once
            await abort(client, request_id)
            return
        self._backlog.append(partial(abort, client, request_id, internal))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._backlog:
            await self._backlog.popleft()()
            await asyncio.sleep(0)


abort_in_turn = AbortsInTurn().abort


def look_ahead(check: Any, client: AsyncLLM, n: int = 1, request_id: str | None = None) -> None:
    """In place of vLLM's caps on the queue. Most routes ask this before they tokenize."""
    if (exchange := current_exchange.get()) and (budget := current_budget.get()):
        exchange.ticket.look_ahead(max(n, budget.prompts))
        _heed(exchange.ticket)


async def add_with_ticket(
    add: Any, client: AsyncLLM, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (exchange := current_exchange.get()):
        return await add(client, request_id, prompt, params, *args, **kwargs)
    length = len(prompt.get("prompt_token_ids") or ()) if isinstance(prompt, dict) else 0
    n, max_tokens = getattr(params, "n", 1), getattr(params, "max_tokens", 0)  # pooling lacks both
    async with exchange.ticket.adding(length, n, max_tokens):
        await exchange.flush()
        _heed(exchange.ticket)
        return await add(client, request_id, prompt, params, *args, **kwargs)


def _heed(ticket: Ticket) -> None:
    """Routes pass this kind of error on without a traceback. The screen then words the reply."""
    if ticket.refusal:
        if task := asyncio.current_task():  # nobody awaits that of a background response
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        raise RetryableRequestError(ticket.refusal.message)


class Meter:
    """Tells each ticket what becomes of its sequences. Most routes see only their last output."""

    def __init__(self) -> None:
        self._sequences: dict[str, tuple[Ticket, Any]] = {}  # each with vLLM's RequestState

    def begin(self, add: Any, processor: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        add(processor, request, *args, **kwargs)
        name = request.request_id
        if (exchange := current_exchange.get()) and name not in self._sequences:
            self._sequences[name] = exchange.ticket, processor.request_states[name]
            exchange.ticket.sequence_began()

    def count(self, process: Any, processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        ours, cut_short = {}, []
        for output in outputs:
            if sequence := self._sequences.get(output.request_id):
                ticket, state = sequence
                ours[output.request_id] = ticket, state, state.is_prefilling
                ticket.generated(len(output.new_token_ids))
                if ticket.is_overdrawn and output.new_token_ids and not output.finished:
                    output.finish_reason = FinishReason.LENGTH
                    cut_short.append(output.request_id)
        result = process(processor, outputs, *args, **kwargs)
        result.reqs_to_abort.extend(cut_short)
        for name, (ticket, state, was_prefilling) in ours.items():
            if was_prefilling and not state.is_prefilling:
                _count_prompt(ticket, state)
            if name not in processor.request_states:
                del self._sequences[name]
                ticket.sequence_ended()
        return result

    def abort(self, abort: Any, *args: Any, **kwargs: Any) -> Any:
        aborted = abort(*args, **kwargs)
        for name in aborted:
            if sequence := self._sequences.pop(name, None):
                ticket, state = sequence
                if state.is_prefilling:
                    ticket.prompt_aborted(state.prompt_len)
                ticket.sequence_ended()
        return aborted


def _count_prompt(ticket: Ticket, state: Any) -> None:
    if (stats := state.stats) and not stats.scheduled_ts:  # the engine ended it while it waited
        return
    ticket.prompt_done(state.prompt_len, state.num_cached_tokens)
    if stats:
        ticket.series.queue_time.observe(stats.scheduled_ts - stats.queued_ts)
        ticket.series.time_to_first_token.observe(stats.first_token_latency)


meter = Meter()
