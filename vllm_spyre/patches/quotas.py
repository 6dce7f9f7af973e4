"""Holds each request to its ticket on its way into the engine, and counts what it used."""

import asyncio
from typing import Any

from vllm.exceptions import RetryableRequestError
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_spyre.frontend.http_quota import current_exchange
from vllm_spyre.frontend.quota import Ticket
from vllm_spyre.frontend.request_budget import current_budget
from vllm_spyre.scheduler.garbage import pace_collections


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
        pace_collections(len(self._sequences))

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
        pace_collections(len(self._sequences))
        return result

    def abort(self, abort: Any, *args: Any, **kwargs: Any) -> Any:
        aborted = abort(*args, **kwargs)
        for name in aborted:
            if sequence := self._sequences.pop(name, None):
                ticket, state = sequence
                if state.is_prefilling:
                    ticket.prompt_aborted(state.prompt_len)
                ticket.sequence_ended()
        pace_collections(len(self._sequences))
        return aborted


def _count_prompt(ticket: Ticket, state: Any) -> None:
    if (stats := state.stats) and not stats.scheduled_ts:  # the engine ended it while it waited
        return
    ticket.prompt_done(state.prompt_len, state.num_cached_tokens)
    if stats:
        ticket.series.queue_time.observe(stats.scheduled_ts - stats.queued_ts)
        ticket.series.time_to_first_token.observe(stats.first_token_latency)


meter = Meter()
