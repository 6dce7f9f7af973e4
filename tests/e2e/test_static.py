import pytest
from vllm.exceptions import VLLMValidationError

from tests.support.engines import assert_matches_transformers, generate, greedy, worker_of
from tests.support.reference import random_tokens


def test_mixed_lengths_and_early_finishers(engines, backend, tiny_llama):
    sizes = [(1, 8), (2, 3), (63, 12), (64, 1), (65, 7), (128, 12), (129, 6), (320, 2), (5, 2)]
    outputs = generate(
        engines("static", backend),
        [random_tokens(length) for length, _ in sizes],
        [greedy(new_tokens) for _, new_tokens in sizes],
    )
    assert [len(output.outputs[0].token_ids) for output in outputs] == [n for _, n in sizes]
    assert_matches_transformers(tiny_llama, outputs)


def test_tokens_equal_the_continuous_modes(engines, backend):
    prompts = [random_tokens(length, seed=1) for length in (4, 64, 100)]
    sampled = greedy(temperature=0.8, seed=7)
    static, continuous = (
        [
            output.outputs[0].token_ids
            for output in generate(engines(kind, backend), prompts, sampled)
        ]
        for kind in ("static", "continuous")
    )
    assert static == continuous


@pytest.mark.parametrize(
    ("requests", "rows", "prompt_len"),
    [([(10, 2)], 2, 64), ([(10, 2)] * 3, 4, 128), ([(10, 9)], 4, 128), ([(70, 2)], 1, 320)],
)
def test_a_batch_runs_in_the_cheapest_shape(engines, requests, rows, prompt_len):
    llm = engines("static", "emulator")
    counters = worker_of(llm).backend.device.counters
    before = counters.padded_kv_tokens
    generate(llm, [random_tokens(n) for n, _ in requests], [greedy(n) for _, n in requests])
    decodes = range(1, requests[0][1])
    assert counters.padded_kv_tokens - before == sum(rows * (prompt_len + t) for t in decodes)


def test_an_aborted_row_becomes_padding(engines, backend, tiny_llama):
    engine = engines("static", backend).llm_engine
    for name in "abc":
        engine.add_request(name, {"prompt_token_ids": random_tokens(20, seed=name)}, greedy(12))
    engine.step()
    engine.abort_request(["a"])
    finished = []
    while engine.has_unfinished_requests():
        finished += [output for output in engine.step() if output.finished]
    assert [output.request_id for output in finished] == ["b", "c"]
    assert_matches_transformers(tiny_llama, finished)


def test_an_open_max_tokens_gets_the_most_that_a_shape_offers(engines):
    outputs = generate(engines("static", "eager"), [[1] * 10, [1] * 200], greedy(None))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [12, 6]


@pytest.mark.parametrize(
    ("length", "params", "field"),
    [
        (321, greedy(1), "prompt"),
        (10, greedy(13), "max_tokens"),
        (200, greedy(7), "max_tokens"),
        (10, greedy(None, min_tokens=13), "min_tokens"),
    ],
)
def test_a_request_that_fits_no_shape_is_refused_with_the_shapes(engines, length, params, field):
    with pytest.raises(VLLMValidationError, match="prompt 128, 12 new tokens, batch 4") as error:
        generate(engines("static", "eager"), [random_tokens(length)], params)
    assert error.value.parameter == field


def test_the_health_probe_runs(engines, backend):
    assert worker_of(engines("static", backend)).probe_forward() is None
