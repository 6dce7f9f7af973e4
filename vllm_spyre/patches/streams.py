"""Patches on the way out of the engine: for slow readers, mass hang-ups and a server that stops."""

import asyncio
import traceback
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponseIncompleteEvent
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.output_processor import RequestOutputCollector

from vllm_spyre.frontend.drain import DRAINS
from vllm_spyre.frontend.request_budget import current_budget

PIECE_ENTRIES = 1024  # tokens and logprobs, which a route turns into events in about 10 ms
# The engine takes no step until its input is empty, so aborts must come slower than it ends them.
_ABORT_SECONDS = 0.001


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

    A task of its own does so, since the one that asks has been cancelled, and cannot wait. It takes
    the requests in turn, so that a small one does not run on while a large batch is dropped.
    """

    def __init__(self) -> None:
        self._backlogs: dict[int, deque[Any]] = {}  # one for each HTTP request
        self._worker: asyncio.Task[None] | None = None

    async def abort(
        self, abort: Any, client: AsyncLLM, request_id: Any, internal: bool = False
    ) -> None:
        if not internal:  # its caller may use the id again at once
            await abort(client, request_id)
            return
        backlog = self._backlogs.setdefault(id(current_budget.get()), deque())
        backlog.append(partial(abort, client, request_id, internal))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._backlogs:
            backlog = self._backlogs.pop(request := next(iter(self._backlogs)))
            abort = backlog.popleft()
            if backlog:
                self._backlogs[request] = backlog
            await abort()
            await asyncio.sleep(_ABORT_SECONDS)


abort_in_turn = AbortsInTurn().abort


async def merge_and_release(merge: Any, *streams: Any) -> AsyncIterator[Any]:
    """vLLM's frame and its tasks refer to each other. After a hang-up, that would keep all the
    request's outputs for a full garbage collection, which stops every stream."""
    merged = merge(*streams)
    frame = merged.ag_frame
    try:
        async with aclosing(merged):
            async for output in merged:
                yield output
    except asyncio.CancelledError as hang_up:
        # Its traceback has the frames of asyncio.wait, which hold the tasks too.
        traceback.clear_frames(hang_up.__traceback__)
        raise
    finally:
        frame.clear()


def end_background_response(serving: Any, response_id: str, task: asyncio.Task[None]) -> None:
    """If its task raised or was cancelled, vLLM leaves it queued, and its streams open for ever."""
    if not (task.cancelled() or task.exception()):
        return
    if not (response := serving.response_store.get(response_id)):
        return
    if not task.cancelled():
        response.status = "failed"
    if stream := serving.event_store.get(response_id):
        events, has_news = stream
        kind = "response.incomplete"  # the only unhappy event at which vLLM ends a stream
        events.append(
            ResponseIncompleteEvent(type=kind, sequence_number=len(events), response=response)
        )
        has_news.set()
