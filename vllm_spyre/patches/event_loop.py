"""Keeps one request's work from holding the event loop, which all clients share."""

import asyncio
import copy
import gc
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter
from vllm.outputs import RequestOutput
from vllm.v1.engine.logprobs import LogprobsProcessor

from vllm_spyre.frontend.refusals import shorten
from vllm_spyre.frontend.request_budget import current_budget

# One thread, since each takes a copy of the tokenizer.
_logprobs_thread = ThreadPoolExecutor(1, "logprobs")
_REPLY_SECONDS = 0.05  # from a request's last output to the building of its reply
_CLOSING_SECONDS = 3  # the last events of a stream of /v1/responses each repeat its whole reply
_JSON: TypeAdapter[Any] = TypeAdapter(Any)


async def add_in_turn(add_request: Any, *args: Any, **kwargs: Any) -> Any:
    if budget := current_budget.get():
        async with budget.turn():
            return await add_request(*args, **kwargs)
    return await add_request(*args, **kwargs)


def shorten_error(sanitize: Any, message: str) -> Any:
    return sanitize(shorten(message))


async def prepare_pairs_in_thread(prepare: Any, serving: Any, processor: Any, context: Any) -> None:
    loop = asyncio.get_running_loop()
    inputs = await loop.run_in_executor(
        serving.renderer._executor, processor.get_request_factory_online, context
    )
    prepared = SimpleNamespace(
        get_request_factory_online=lambda _: inputs, render_async=processor.render_async
    )
    await prepare(serving, prepared, context)


@dataclass(frozen=True)
class _Deferred:
    """Stands in for a result that vLLM asks for where nothing can be awaited."""

    work: Callable[[], Any]


async def _resolve(result: Any) -> Any:
    if not isinstance(result, _Deferred):
        return result
    value = await asyncio.get_running_loop().run_in_executor(_logprobs_thread, result.work)
    _pause_collection()
    return value


def defer_decoding(update: Any, processor: LogprobsProcessor, tensors: Any) -> None:
    def decode(processor: LogprobsProcessor) -> Any:
        update(processor, tensors)
        return processor.prompt_logprobs

    processor.prompt_logprobs = _Deferred(partial(decode, copy.copy(processor)))


async def decode_in_thread(
    generate: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[RequestOutput]:
    async with aclosing(generate(*args, **kwargs)) as outputs:
        async for output in outputs:
            output.prompt_logprobs = await _resolve(output.prompt_logprobs)
            if output.finished and any(choice.logprobs for choice in output.outputs):
                _pause_collection()
            yield output


def _pause_collection() -> None:
    """The collector would triple the time that the loop takes to build a reply of logprobs."""
    if gc.isenabled():
        gc.disable()
        budget = current_budget.get()
        seconds = _CLOSING_SECONDS if budget and budget.ends_with_the_whole else _REPLY_SECONDS
        asyncio.get_running_loop().call_later(seconds, gc.enable)


def defer_reply(
    build: Any, serving: Any, outputs: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    reply = partial(build, serving, outputs, request, *args, **kwargs)
    return reply() if request.logprobs is None else _Deferred(reply)


async def reply_in_thread(complete: Any, *args: Any, **kwargs: Any) -> Any:
    return await _resolve(await complete(*args, **kwargs))


async def chat_reply_in_thread(
    build: Any, serving: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """vLLM awaits a chat's outputs, and then builds its reply without a pause."""
    if not request.logprobs:
        return await build(serving, request, outputs, *args, **kwargs)
    finished = [output async for output in outputs]

    async def replay() -> AsyncIterator[RequestOutput]:
        for output in finished:
            yield output

    return await _resolve(
        _Deferred(lambda: asyncio.run(build(serving, request, replay(), *args, **kwargs)))
    )


def render_json(render: Any, response: Any, content: Any) -> bytes:
    """The standard library takes several times as long over logprobs."""
    return _JSON.dump_json(content)
