"""A reply of logprobs leaves the event loop free, and is the one that vLLM would send."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from vllm.entrypoints.openai.completion import protocol
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.logprobs import Logprob

from vllm_spyre.patches import event_loop

pytestmark = pytest.mark.quick


def test_a_completion_written_in_a_thread_is_vllms_own_json():
    choices = [
        protocol.CompletionResponseChoice(
            index=index,
            text='é"\n',
            logprobs=protocol.CompletionLogProbs(token_logprobs=[None, -0.5], tokens=["a", "é"]),
            prompt_logprobs=[None, {7: Logprob(-0.5, 1, "é")}],
        )
        for index in range(2)
    ]
    reply = protocol.CompletionResponse(model="m", choices=choices, usage=protocol.UsageInfo())

    async def complete():
        return event_loop.defer_reply(Mock(return_value=reply), None, [], Mock(logprobs=1))

    async def route():
        written = await event_loop.reply_in_thread(complete)
        await asyncio.sleep(0.1)  # until the collector is on again
        return event_loop.render_json(None, None, written.model_dump())

    vllms = json.dumps(reply.model_dump(), ensure_ascii=False, separators=(",", ":"))
    assert asyncio.run(route()).decode() == vllms


def response_of(tokens):
    return ResponsesResponse.model_construct(usage=SimpleNamespace(output_tokens=tokens))


@pytest.mark.parametrize(
    ("has_logprobs", "reply", "rests"),
    [
        (True, response_of(9000), [0.05]),
        (True, response_of(9), [0.00005]),
        (False, response_of(9000), []),
        (True, "an error", []),
    ],
)
def test_the_loop_rests_after_a_response_by_its_logprobs(monkeypatch, has_logprobs, reply, rests):
    monkeypatch.setattr(event_loop.asyncio, "sleep", sleep := AsyncMock())
    request = SimpleNamespace(is_include_output_logprobs=lambda: has_logprobs, top_logprobs=9)
    route = event_loop.rest_after_reply(AsyncMock(return_value=reply), None, request)
    assert asyncio.run(route) is reply
    assert [call.args[0] for call in sleep.await_args_list] == pytest.approx(rests)
