"""A reader that sleeps, and a client that hangs up: the work between two turns of the others."""

import asyncio
import inspect
import json
import socket
from functools import partial
from http.client import HTTPConnection
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from starlette.responses import StreamingResponse
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.output_processor import RequestOutputCollector

from harness.commands import wait_for
from tests.support.hang_ups import outputs_held_after_a_hang_up
from vllm_spyre.frontend.http_turns import TURN_BYTES, TakeTurns
from vllm_spyre.frontend.request_budget import Budget, current_budget
from vllm_spyre.patches import streams

TOKENS, WIDTH = 2000, 21
MANY = {"prompt": ["x"] * 50, "n": 4, "max_tokens": 400, "ignore_eos": True, "stream": True}


def most_between_turns(work):
    """`work` is given a function, which it calls with the size of each thing that it does."""
    turn, done = [0], []

    async def others():
        while True:
            turn[0] += 1
            await asyncio.sleep(0)

    async def both():
        task = asyncio.create_task(others())
        await work(lambda size: done.append((turn[0], size)))
        task.cancel()

    asyncio.run(both())
    return max(sum(size for _, size in sizes) for _, sizes in groupby(done, lambda each: each[0]))


def missed(collector_class):
    collector = collector_class(RequestOutputKind.DELTA, "id")
    for token in range(TOKENS):
        logprobs = [dict.fromkeys(range(token, token + WIDTH), Logprob(-1.0))]
        choice = CompletionOutput(token % 2, f"{token} ", [token], None, logprobs)
        collector.put(RequestOutput("id", "", [], None, [choice], finished=token == TOKENS - 1))
    return collector


@pytest.mark.parametrize(
    ("collector_class", "most"),
    [(streams.PiecewiseCollector, 47), (RequestOutputCollector, TOKENS)],  # 47 x 22 passes 1,024
    ids=["ours", "vLLM's, which still needs it"],
)
def test_what_a_reader_missed_comes_whole_and_in_pieces(collector_class, most):
    choices = []

    async def read(note):
        collector, finished = missed(collector_class), False
        while not finished:
            output = collector.get_nowait() or await collector.get()
            note(sum(len(choice.token_ids) for choice in output.outputs) * (not output.finished))
            choices.extend(output.outputs)
            finished = output.finished

    assert most_between_turns(read) <= most
    assert max(len(choice.token_ids) for choice in choices) == (most + 1) // 2
    for index in (0, 1):
        own, tokens = [c for c in choices if c.index == index], list(range(index, TOKENS, 2))
        assert [token for choice in own for token in choice.token_ids] == tokens
        assert [min(place) for choice in own for place in choice.logprobs] == tokens
        assert all(choice.text.split() == list(map(str, choice.token_ids)) for choice in own)


def test_an_error_does_not_wait_behind_the_pieces():
    collector = missed(streams.PiecewiseCollector)
    collector.put(ValueError("the engine died"))
    with pytest.raises(ValueError, match="the engine died"):
        collector.get_nowait()


def test_a_fast_reader_takes_turns():
    async def app(scope, receive, send):
        for _ in range(100):
            await send({"body": bytes(TURN_BYTES // 4)})

    async def serve(note):
        async def send(message):
            note(len(message["body"]))

        await TakeTurns(app)({}, None, send)

    assert most_between_turns(serve) == TURN_BYTES


def test_a_hang_up_during_a_turn_reaches_the_streams_generator():
    ends = []

    async def events():
        try:
            while True:
                yield bytes(TURN_BYTES)
                await asyncio.sleep(0)
        except BaseException as error:
            ends.append(type(error))
            raise

    async def serve(turns):
        async def receive():
            for _ in range(turns):
                await asyncio.sleep(0)
            return {"type": "http.disconnect"}

        await TakeTurns(StreamingResponse(events()))({"type": "http"}, receive, AsyncMock())

    for turns in range(2, 6):
        asyncio.run(serve(turns))
    assert ends == [asyncio.CancelledError] * 4


@pytest.mark.parametrize(("is_ours", "most"), [(True, 1), (False, 100)])
def test_a_server_that_is_behind_its_engine_takes_turns(is_ours, most):
    get = inspect.unwrap(AsyncMPClient.get_output_async)

    async def catch_up(note):
        queue = asyncio.Queue()
        client = SimpleNamespace(outputs_queue=queue, _ensure_output_queue_task=lambda: None)
        for _ in range(100):
            queue.put_nowait(1)
        for _ in range(100):
            note(await (streams.get_output_in_turn(get, client) if is_ours else get(client)))

    assert most_between_turns(catch_up) == most


@pytest.mark.parametrize(("is_ours", "most"), [(True, 1), (False, 100)])
def test_aborts_take_turns(is_ours, most):
    abort, aborts, aborted = inspect.unwrap(AsyncLLM.abort), streams.AbortsInTurn(), []

    async def hang_up(note):
        async def tell_engine(ids):
            note(len(ids))
            aborted.extend(ids)

        client = SimpleNamespace(
            output_processor=SimpleNamespace(abort_requests=lambda ids, internal: ids),
            engine_core=SimpleNamespace(abort_requests_async=tell_engine),
            log_requests=False,
        )
        for name in map(str, range(100)):
            await (
                aborts.abort(abort, client, name, True) if is_ours else abort(client, name, True)
            )
        async with asyncio.timeout(10):
            while len(aborted) < 100:
                await asyncio.sleep(0)

    assert most_between_turns(hang_up) == most
    assert aborted == list(map(str, range(100)))


def test_an_abort_does_not_wait_for_those_of_a_batch():
    aborts, abort = streams.AbortsInTurn(), AsyncMock()

    async def hang_up(budgets):
        for budget, names in zip(budgets, ("abc", "x"), strict=True):
            current_budget.set(budget)
            for name in names:
                await aborts.abort(abort, None, name, True)
        async with asyncio.timeout(10):
            while abort.await_count < 4:
                await asyncio.sleep(0)

    asyncio.run(hang_up([Budget(), Budget()]))
    assert [call.args[1] for call in abort.await_args_list] == ["a", "x", "b", "c"]


def test_a_sleeping_reader_gets_the_same_stream_and_one_that_leaves_is_dropped(serve):
    server = serve()
    body = {"prompt": "Hello", "max_tokens": 400, "n": 2, "seed": 0, "logprobs": 20}
    body |= {"ignore_eos": True, "return_token_ids": True}
    whole = server.post("/v1/completions", **body).json()["choices"]
    client = HTTPConnection("127.0.0.1", server.port)
    client.connect()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
    # Each event repeats the id, so that the sockets' buffers are soon full.
    body |= {"stream": True, "request_id": "x" * 100_000}
    client.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    wait_for(lambda: server.metric("vllm:generation_tokens_total") == 1600)
    *events, _ = filter(None, client.getresponse().read().split(b"\n"))
    pieces = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    assert 1 < max(len(piece["token_ids"]) for piece in pieces) <= 50
    for choice in whole:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        logprobs = [value for piece in own for value in piece["logprobs"]["token_logprobs"]]
        assert logprobs == pytest.approx(choice["logprobs"]["token_logprobs"], abs=0.05)
        assert own[-1]["finish_reason"] == "length"

    client.request(
        "POST", "/v1/completions", json.dumps(MANY), {"Content-Type": "application/json"}
    )
    wait_for(lambda: server.metric("vllm:num_requests_waiting") > 100)
    client.close()
    gauges = ("vllm:num_requests_waiting", "vllm:num_requests_running")
    wait_for(lambda: not any(map(server.metric, gauges)))
    assert server.metric("vllm:generation_tokens_total") < 1600 + 200 * 400


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_hang_up_frees_the_outputs_of_a_batch_at_once(is_writing):
    merge = partial(streams.merge_and_release, inspect.unwrap(merge_async_iterators))
    assert outputs_held_after_a_hang_up(merge, is_writing) <= 1  # the last one that was read
