"""Adapters that act only from their invocation on, against PEFT."""

from functools import cache, partial
from unittest import mock

import pytest
import requests
import torch
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams

from harness.adapters import (
    INVOCATION,
    activated,
    assert_scores_match_peft,
    invoking,
    lora_requests,
    peft_generated_logprobs,
    peft_logprobs,
    save_adapter,
)
from harness.commands import SMALL_FLAGS
from harness.drafts import drafted_by, fix_costs
from harness.engines import (
    NGRAM,
    SMALL,
    generate,
    greedy,
    make_llm,
    scheduler_of,
    worker_of,
)
from harness.gemma import SMALL_KIND, save_gemma_text
from harness.reference import random_tokens, reference_logprobs
from harness.server import serve
from harness.tiny_models import FAMILIES, save_decoder

PROMPT = random_tokens(250)  # its chunks are [0, 128) and [128, 250)
BACKENDS = ["cpu", "emulator", pytest.param("eager", marks=pytest.mark.large)]
ECHO = 303  # the invocation of the adapter "echo", which a request can be made to generate


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def loras(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    options = {
        "guard": activated(),
        "judge": activated() | {"target_modules": ["k_proj", "v_proj", "lm_head"]},
        "echo": activated([ECHO]),
        "plain": {},
    }
    paths = {
        name: save_adapter(base, folder / name, seed, **options[name])
        for seed, name in enumerate(options)
    }
    return dict(zip(paths, lora_requests(paths), strict=True))


@pytest.fixture(scope="module")
def engines(base, loras):
    named = {"lora_modules": {name: lora.lora_path for name, lora in loras.items()}}
    flags = {**SMALL, "enable_lora": True, "speculative_config": NGRAM}
    engine = cache(lambda backend: make_llm(base, backend, **flags, additional_config={**named}))
    yield engine
    engine.cache_clear()


@pytest.fixture(params=BACKENDS)
def llm(engines, request):
    llm = engines(request.param)
    llm.reset_prefix_cache()
    return llm


def assert_matches(base, lora, output):
    prompt = list(output.prompt_token_ids)
    for answer in output.outputs:
        tokens = list(answer.token_ids)
        scores = [step[t].logprob for step, t in zip(answer.logprobs, tokens, strict=True)]
        if lora:
            expected = peft_generated_logprobs(base, lora.lora_path, prompt, tokens)
            torch.testing.assert_close(torch.tensor(scores), expected, atol=0.02, rtol=0)
        else:
            assert_scores_match_peft(base, None, prompt, tokens, scores, 0.02)


def hit(llm, base, prompt, lora=None, **params):
    """The number of cached tokens, once the answer has proved right."""
    (output,) = generate(llm, [prompt], greedy(3, **params), lora)
    assert_matches(base, lora, output)
    return output.num_cached_tokens


def test_the_place_of_the_invocation_shows_in_pefts_answers(base, loras):
    """Or a mistake of one token would pass the other tests."""
    prompt = invoking(PROMPT, 100)
    adapted = peft_logprobs(base, loras["guard"].lora_path, prompt)
    gaps = (adapted - reference_logprobs(base, prompt)).abs().mean(-1)
    assert gaps[:100].max() < 1e-4 and gaps[100:].min() > 0.1


@pytest.mark.parametrize(
    "starts",
    [(0,), (30,), (63,), (64,), (126,), (128,), (200,), (247,), (), (10, 130, 133)],
    ids=str,
)
def test_wherever_the_invocation_falls(llm, base, loras, starts):
    prompt, guard = invoking(PROMPT, *starts), loras["guard"]
    shared = max(starts, default=250) // 64 * 64
    (output,) = generate(llm, [prompt], greedy(3, prompt_logprobs=0), guard)
    scores = [output.prompt_logprobs[i][prompt[i]].logprob for i in range(1, len(prompt))]
    assert_scores_match_peft(base, guard.lora_path, prompt[:1], prompt[1:], scores, 0.02)
    # The base model and another adapter read what the guard has filled.
    askers = [None, loras["judge"], guard, loras["plain"]]
    assert [hit(llm, base, prompt, lora) for lora in askers] == [shared, shared, 192, 0]
    llm.reset_prefix_cache()
    assert [hit(llm, base, prompt, lora) for lora in (loras["judge"], None)] == [0, shared]


def test_equal_blocks_that_are_adapted_from_different_places(llm, base, loras):
    """The second invocation crosses the end of the block, and only one prompt completes it."""
    twice = invoking(PROMPT, 70, 126)
    once = [*twice[:128], *PROMPT[128:]]
    assert [hit(llm, base, prompt, loras["guard"]) for prompt in (twice, once)] == [0, 64]


def test_only_the_same_salt_shares_blocks(llm, loras):
    def cached(salt, lora):
        prompt = {"prompt_token_ids": invoking(PROMPT, 200), "cache_salt": salt}
        (output,) = llm.generate(prompt, greedy(1), lora_request=lora, use_tqdm=False)
        return output.num_cached_tokens

    askers = [("a", None), ("b", loras["guard"]), ("a", loras["guard"]), ("b", None), ("c", None)]
    assert [cached(*asker) for asker in askers] == [0, 0, 192, 192, 0]


def test_one_batch_with_n_and_drafts(llm, base, loras):
    askers = [None, *loras.values()]
    prompts = [[*invoking(PROMPT, 140), ECHO]] * len(askers)
    params = greedy(12, n=2, temperature=1, seed=0, allowed_token_ids=[1, 2])  # so that drafts hit
    for lora, output in zip(askers, generate(llm, prompts, params, askers), strict=True):
        assert_matches(base, lora, output)


@pytest.mark.parametrize("start", [[], [ECHO]], ids=["absent", "present"])
def test_a_generated_invocation_moves_nothing_even_after_a_preemption(llm, base, loras, start):
    engine, echo, prompt = llm.llm_engine, loras["echo"], [*PROMPT[:70], *start, *PROMPT[70:110]]
    params = greedy(40, allowed_token_ids=[ECHO])
    engine.add_request("echo", {"prompt_token_ids": prompt}, params, lora_request=echo)
    (request,) = scheduler_of(llm).requests.values()
    while request.num_output_tokens < 25:
        engine.step()
    assert llm.reset_prefix_cache(reset_running_requests=True) and request.num_preemptions
    while engine.has_unfinished_requests():
        outputs = engine.step()
    assert_matches(base, echo, outputs[0])
    # In a prompt, the same tokens do move it.
    text = [*prompt, *outputs[0].outputs[0].token_ids][:128]
    assert hit(llm, base, [*text, 1], echo) == 64


def test_a_missing_invocation_is_logged_once(engines, base, tmp_path, log):
    (late,) = lora_requests({"late": save_adapter(base, tmp_path, **activated())})
    late.lora_int_id = 9
    generate(engines("cpu"), [invoking(PROMPT, 9)], lora=late)
    assert "lacks its alora_invocation_tokens" not in log.text
    generate(engines("cpu"), [PROMPT, INVOCATION[:2]], lora=late)
    assert log.text.count("late lacks its alora_invocation_tokens") == 1


def test_beam_search_is_refused(engines, loras):
    llm, prompts = engines("cpu"), [{"prompt_token_ids": INVOCATION}]
    with pytest.raises(VLLMValidationError, match="Beam search cannot use guard"):
        llm.beam_search(prompts, BeamSearchParams(2, 2), loras["guard"])
    assert llm.beam_search(prompts, BeamSearchParams(2, 2), loras["plain"])
    assert generate(llm, [INVOCATION], greedy(1, detokenize=False), loras["guard"])


def test_a_check_after_a_long_prompt_costs_one_prefill_call_and_not_eight(base, loras):
    limits = {"max_model_len": 4096, "max_num_seqs": 2, "max_num_batched_tokens": 512}
    llm = make_llm(base, "cpu", **limits, enable_lora=True)
    decoder, prompt = worker_of(llm).runner._decoder, random_tokens(4000)

    def calls_for(tokens, lora, new_tokens):
        with mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prefill:
            (output,) = generate(llm, [tokens], greedy(new_tokens), lora)
        return prefill.call_count, output

    calls, answer = calls_for(prompt, None, 50)
    check = [*prompt, *answer.outputs[0].token_ids, *INVOCATION]
    guard_calls, verdict = calls_for(check, loras["guard"], 2)
    assert (calls, guard_calls, calls_for(check, loras["plain"], 2)[0]) == (8, 1, 8)
    assert_matches(base, loras["guard"], verdict)


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(partial(save_gemma_text, **SMALL_KIND), id="gemma_4"),
        *(
            pytest.param(partial(save_decoder, **FAMILIES[name]), id=name, marks=pytest.mark.large)
            for name in ("granite", "gpt_bigcode")
        ),
    ],
)
def test_other_families_with_a_draft_model(tmp_path, save):
    """The adapter is on all linear layers, and Gemma 4 has one outside its layers."""
    base = save(tmp_path / "base")
    (guard,) = lora_requests({"guard": save_adapter(base, tmp_path / "guard", **activated())})
    llm = make_llm(base, "cpu", **SMALL, enable_lora=True, speculative_config=drafted_by(base, 3))
    fix_costs(llm)
    for lora, cached in [(guard, 0), (None, 128), (guard, 192)]:
        (output,) = generate(llm, [invoking(PROMPT, 150)], greedy(12), lora)
        assert output.num_cached_tokens == cached
        assert_matches(base, lora, output)


@pytest.mark.large
@pytest.mark.parametrize(("backend", "parallel"), [("emulator", "-tp"), ("cpu", "-dp")])
def test_a_server_with_two_ranks(base, loras, backend, parallel):
    flags = (*SMALL_FLAGS, parallel, 2, "--enable-prompt-tokens-details", "--enable-lora")
    flags += ("--lora-modules", f"guard={loras['guard'].lora_path}")
    flags += ("--api-server-count", 1)  # with more, vLLM loads no adapter at run time
    env, prompt = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, invoking(PROMPT, 200)

    def cached(name, **fields):
        body = {"prompt": prompt, "max_tokens": 3, "ignore_eos": True, "logprobs": 0, **fields}
        reply = server.post("/v1/completions", model=name, return_token_ids=True, **body).json()
        (choice,), path = reply["choices"], loras[name].lora_path if name in loras else None
        scores = choice["logprobs"]["token_logprobs"]
        assert_scores_match_peft(base, path, prompt, choice["token_ids"], scores, 0.02)
        return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    with serve(base, *flags, backend=backend, env=env) as server:
        for salt in "abc":
            assert [cached(name, cache_salt=salt) for name in (base, "guard")] == [0, 192]
        refusal = server.post("/v1/completions", model="guard", prompt=[1], use_beam_search=True)
        assert refusal.status_code == 400 and "activated LoRA" in refusal.text
        if backend == "cpu":
            body = {"lora_name": "judge", "lora_path": loras["judge"].lora_path}
            assert requests.post(f"{server.url}/v1/load_lora_adapter", json=body, timeout=60).ok
            assert cached("judge", cache_salt="b") == 192
