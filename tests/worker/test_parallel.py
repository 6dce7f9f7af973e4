"""Several ranks and several engines, as real processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import requests

from harness.commands import SMALL_FLAGS, wait_for
from harness.drafts import drafted_by
from harness.engines import static_shapes
from harness.reference import TOLERANCE, assert_greedy, random_tokens, reference_logprobs
from harness.server import free_port, serve


def complete(server, prompt, **params):
    body = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True, **params}
    reply = server.post("/v1/completions", prompt=prompt, **body)
    assert reply.ok, reply.text
    (choice,) = reply.json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def assert_serves_right(server, lengths):
    # Ids from both halves of the vocabulary, which FMS shards.
    prompts = [random_tokens(length, below=320) for length in lengths]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda prompt: complete(server, prompt, temperature=0), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_greedy(server.model, prompt, *reply, tie=0.01)
    # A rank that fed back a token of its own would spoil the logprobs of all later ones.
    tokens, logprobs = complete(server, prompts[0], temperature=2)
    rows = reference_logprobs(server.model, prompts[0] + tokens)[lengths[0] - 1 :]
    assert logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)


def assert_has_drafted(server):
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert server.metric("vllm:spyre_drafter_seconds_total") > 0
    assert server.metric("vllm:spyre_drafter_failures_total") == 0


def test_two_ranks_on_the_emulator_until_one_dies(tiny_llama, tmp_path):
    env = {
        "VLLM_SPYRE_MAX_LOAD_PROCESSES": "1",
        "VLLM_SPYRE_WORKER_LOG_REDIRECT_DIR": str(tmp_path),
    }
    flags = [*SMALL_FLAGS, "-tp", 2, "--speculative-config", json.dumps(drafted_by(tiny_llama))]
    with serve(tiny_llama, *flags, backend="emulator", env=env) as server:
        assert_serves_right(server, (2, 64, 65, 200))
        assert_has_drafted(server)
        assert server.get("/health_generate").ok
        assert "traced 2 graphs" in (tmp_path / "rank-1.log").read_text()

        family = psutil.Process(server.process.pid).children(recursive=True)
        next(member for member in family if "Worker_TP1" in "".join(member.cmdline())).kill()
        with suppress(requests.ConnectionError):  # if the server has already gone
            assert server.post("/v1/completions", prompt=[1]).status_code >= 500
        server.process.wait(timeout=120)
        _, alive = psutil.wait_procs(family, timeout=30)
        assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []


def test_four_ranks_in_static_batches(tiny_llama):
    with serve(tiny_llama, "-tp", 4, backend="cpu", env=static_shapes((128, 8, 2))) as server:
        assert_serves_right(server, (2, 64, 100))


def test_data_parallel_over_two_nodes(tiny_llama):
    shared = [*SMALL_FLAGS, "-dp", 3, "--data-parallel-address", "127.0.0.1"]
    shared += ["--data-parallel-rpc-port", free_port(), "--data-parallel-size-local"]
    head = [*shared, 2, "--api-server-count", 1]
    other = [*shared, 1, "--headless", "--data-parallel-start-rank", 2]
    with (
        serve(tiny_llama, *other, backend="eager", wait=False),
        serve(tiny_llama, *head, backend="eager") as server,
    ):
        body = {"prompt": [1, 2], "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        first_samples = set()
        for rank in range(3):
            headers = {"X-data-parallel-rank": str(rank)}
            reply = requests.post(f"{server.url}/v1/completions", json=body, headers=headers)
            first_samples.add(tuple(reply.json()["choices"][0]["token_ids"]))
        assert len(first_samples) == 3
        assert_serves_right(server, (2, 64, 65, 200))

        def tokens_by_engine():
            lines = server.get("/metrics").text.splitlines()
            counts = [line for line in lines if line.startswith("vllm:generation_tokens_total{")]
            return [float(line.split()[-1]) for line in counts]

        # Statistics are recorded just after the reply is sent. Eight requests of eight tokens.
        wait_for(lambda: sum(tokens_by_engine()) == 64)
        assert [count > 0 for count in tokens_by_engine()] == [True] * 3


def test_a_conversation_returns_to_its_rank_through_any_api_server(tiny_llama):
    flags = [*SMALL_FLAGS, "-dp", 2, "--enable-prompt-tokens-details"]
    flags += ["--speculative-config", json.dumps(drafted_by(tiny_llama, max_model_len=256))]
    with serve(tiny_llama, *flags, backend="eager") as server:

        def cached_tokens(prompt, **headers):
            """Each request has a new connection, which either API server may accept."""
            body = {"prompt": prompt, "max_tokens": 1}
            reply = requests.post(f"{server.url}/v1/completions", json=body, headers=headers)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        chats = [random_tokens(500, seed) for seed in range(4)]
        for chat, rank in zip(chats, "0110", strict=True):
            assert cached_tokens(chat[:330], **{"X-data-parallel-rank": rank}) == 0
        assert [cached_tokens(chat[:390]) for chat in chats] == [320] * 4
        assert [cached_tokens(chat[:450]) for chat in chats] == [384] * 4
        assert cached_tokens(chats[0], **{"X-data-parallel-rank": "1"}) == 0
        assert_serves_right(server, (2, 5, 9, 300))
        assert_has_drafted(server)
