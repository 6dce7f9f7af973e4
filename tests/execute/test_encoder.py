"""Which shapes the card is asked to run, and with what in them."""

from unittest import mock

import pytest
import torch
from vllm import PoolingParams

from harness.encoders import assert_close, embedding, save_encoder, text
from harness.engines import make_llm, worker_of
from vllm_spyre.scheduler.clients import Client


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Its default shapes are 64 x 1, 64 x 4 and 128 x 1."""
    model = save_encoder(tmp_path_factory.mktemp("roberta"), "RobertaModel")
    return make_llm(model, "emulator", max_num_batched_tokens=256)


@pytest.fixture
def calls(llm):
    program = worker_of(llm).runner._encoder._program
    with mock.patch.object(program, "forward", wraps=program.forward) as spy:
        yield lambda: [call.kwargs for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("words", "shapes"),
    [
        ([3], [(1, 64)]),
        ([63], [(1, 128)]),
        ([30, 90, 30, 30, 80, 30], [(4, 64), (1, 128), (1, 128)]),
        ([30] * 5, [(4, 64), (1, 64)]),
    ],
)
def test_inputs_are_grouped_into_the_cheapest_shapes(llm, calls, words, shapes):
    texts = [text(count, seed) for seed, count in enumerate(words)]
    outputs = llm.embed(texts, use_tqdm=False)
    assert [call["input_ids"].shape for call in calls()] == shapes
    expected = torch.stack([embedding(llm.model_config.model, words) for words in texts])
    assert_close([output.outputs.embedding for output in outputs], expected)


def test_a_call_follows_the_card_s_contract(llm, calls):
    llm.embed([{"prompt_token_ids": [7] * length} for length in (3, 64, 64)], use_tqdm=False)
    (call,) = calls()
    assert call.keys() == {"input_ids", "position_ids", "attention_mask"}
    assert call["input_ids"][0].tolist() == [1] * 61 + [7, 7, 7]
    assert call["position_ids"][0].tolist() == [0] * 61 + [2, 3, 4]
    assert call["attention_mask"][0].tolist() == [0] * 61 + [1, 1, 1]
    assert not call["input_ids"][3].any() and call["attention_mask"][3].all()


def test_a_stream_of_better_batches_starves_nobody(llm):
    engine, finished = llm.llm_engine, []

    def add(name, length):
        prompt = {"type": "token", "prompt_token_ids": [7] * length}
        engine.add_request(name, prompt, PoolingParams(task="embed"))

    add("tiny", 1)
    add("long", 65)
    for step in range(2):
        for row in range(8):
            add(f"full {step} {row}", 64)
        finished += [output.request_id for output in engine.step()]
    assert {"tiny", "long"} <= set(finished)
    while engine.has_unfinished_requests():
        finished += [output.request_id for output in engine.step()]
    assert len(finished) == 18


def test_a_light_clients_inputs_share_the_next_call(llm):
    engine = llm.llm_engine

    def add(client, count, length):
        prompt = {"type": "token", "prompt_token_ids": [7] * length}
        headers = Client(client).as_headers()
        for row in range(count):
            params = PoolingParams(task="embed")
            engine.add_request(f"{client} {row}", prompt, params, trace_headers=headers)

    add("batch", 20, 64)
    engine.step()
    add("light", 3, 10)
    assert {output.request_id for output in engine.step()} > {"light 0", "light 1", "light 2"}
    while engine.has_unfinished_requests():
        engine.step()
