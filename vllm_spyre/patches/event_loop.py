"""Keeps one request's work from holding the event loop, which all clients share."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter
from vllm.entrypoints.openai.completion.protocol import CompletionResponse
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.outputs import RequestOutput
from vllm.v1.engine.logprobs import LogprobsProcessor

from vllm_spyre.frontend.refusals import shorten
from vllm_spyre.frontend.request_budget import CHAT_LOGPROBS, current_budget
from vllm_spyre.scheduler.garbage import pause_collections

# One thread, since each takes a copy of the tokenizer.
_logprobs_thread = ThreadPoolExecutor(1, "logprobs")
_REPLY_SECONDS = 0.05  # from a request's last output to the building of its reply
_RESPONSES_SECONDS = 3  # that route builds, writes and repeats its reply over several turns
_REST_SECONDS = 0.05  # after a reply with as many logprobs as a chat may have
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
    _pause_for_reply()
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
                _pause_for_reply()
            yield output


def _pause_for_reply() -> None:
    """The collector would triple the time that the loop takes to build a reply of logprobs."""
    budget = current_budget.get()
    pause_collections(_RESPONSES_SECONDS if budget and budget.is_responses else _REPLY_SECONDS)


class _WrittenReply(CompletionResponse):
    """A reply that is already JSON. vLLM's route hands its `model_dump()` to `render_json`."""

    _json: bytes

    def model_dump(self, **_: Any) -> Any:
        return self._json


def _written(reply: CompletionResponse) -> _WrittenReply:
    fields = reply.model_copy(update={"choices": []}).model_dump()
    written = _WrittenReply.model_construct(**fields)
    # The encoder holds the GIL, except while it asks a generator for the next choice.
    written._json = _JSON.dump_json(fields | {"choices": (choice for choice in reply.choices)})
    return written


def defer_reply(
    build: Any, serving: Any, outputs: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    reply = partial(build, serving, outputs, request, *args, **kwargs)
    return reply() if request.logprobs is None else _Deferred(lambda: _written(reply()))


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


async def rest_after_reply(
    build: Any, serving: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """A reply of /v1/responses can only be built on the loop. Others run before it is written."""
    reply = await build(serving, request, *args, **kwargs)
    if request.is_include_output_logprobs() and isinstance(reply, ResponsesResponse):
        logprobs = reply.usage.output_tokens * (1 + request.top_logprobs)
        await asyncio.sleep(_REST_SECONDS * logprobs / CHAT_LOGPROBS.most)
    return reply


def render_json(render: Any, response: Any, content: Any) -> bytes:
    """The standard library takes several times as long over logprobs."""
    return content if isinstance(content, bytes) else _JSON.dump_json(content)
