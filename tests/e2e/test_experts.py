"""Experts through whole engines and servers, together with the other features."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.adapters import assert_scores_match_peft, lora_requests, save_adapter
from harness.commands import SMALL_FLAGS
from harness.drafts import drafted_by, fix_costs
from harness.engines import (
    NGRAM,
    SMALL,
    assert_matches_transformers,
    generate,
    greedy,
    make_config,
    make_llm,
)
from harness.gemma import WITH_EXPERTS, save_gemma_text
from harness.reference import assert_greedy, random_tokens
from harness.server import serve
from harness.tiny_models import EXPERT_FAMILIES, save_decoder

MASKED = {"VLLM_SPYRE_MASKED_EXPERTS": "1"}
EXACT = {"cpu": {"dtype": "float32"}, "emulator": {}}  # rounding may change a close choice


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("moe"), **EXPERT_FAMILIES["granite_moe_shared"])


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_gemma_text(tmp_path_factory.mktemp("gemma"), **WITH_EXPERTS)


def counters(llm):
    return {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_prefix_hits_preemption_drafts_and_adapters(granite, tmp_path, backend, log):
    paths = {"tuned": save_adapter(granite, tmp_path, target_modules=["v_proj", "output_linear"])}
    flags = {
        "num_gpu_blocks_override": 16,
        "speculative_config": {**NGRAM, "num_speculative_tokens": 1},
        "enable_lora": True,
        "additional_config": {"lora_modules": paths},
        "disable_log_stats": False,
    }
    llm = make_llm(granite, backend, MASKED, **SMALL, **flags, **EXACT[backend])
    assert "module by module" not in log.text and "self-test" not in log.text
    shared = random_tokens(270, below=8)
    outputs = generate(llm, [shared]) + generate(llm, [[*shared[:200], 9, 9], [*shared, 9]])
    assert all(output.num_cached_tokens for output in outputs[1:])
    outputs += generate(llm, [random_tokens(180, seed, 8) for seed in range(4)], greedy(90))
    plain, tuned = generate(llm, [shared] * 2, lora=[None, *lora_requests(paths)])
    assert_matches_transformers(granite, [*outputs, plain])
    (reply,) = tuned.outputs
    logprobs = [step[t].logprob for step, t in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert_scores_match_peft(granite, paths["tuned"], shared, reply.token_ids, logprobs)
    counts = counters(llm)
    assert counts["vllm:num_preemptions"] and counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.large
def test_a_draft_model_with_experts(granite):
    flags = {"speculative_config": drafted_by(granite), "disable_log_stats": False}
    llm = make_llm(granite, "cpu", **SMALL, **flags, **EXACT["cpu"])
    fix_costs(llm)
    assert_matches_transformers(granite, generate(llm, [random_tokens(100)], greedy(40)))
    assert counters(llm)["vllm:spec_decode_num_accepted_tokens"]


@pytest.mark.large
@pytest.mark.parametrize(
    ("model", "backend", "parallel"),
    [
        ("granite", "cpu", "-tp"),
        ("granite", "emulator", "-tp"),
        ("gemma", "cpu", "-tp"),
        ("granite", "cpu", "-dp"),
    ],
)
def test_two_ranks_or_engines(request, model, backend, parallel):
    model, prompts = request.getfixturevalue(model), [random_tokens(n) for n in (2, 65, 200)]
    flags = [*SMALL_FLAGS, parallel, 2, *(["--dtype", "float32"] if backend == "cpu" else [])]
    body = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    with serve(model, *flags, backend=backend, env=MASKED) as server, ThreadPoolExecutor() as pool:

        def complete(prompt):
            asked = {**body, "prompt": prompt, "temperature": 0}
            return requests.post(f"{server.url}/v1/completions", json=asked).json()["choices"][0]

        for prompt, reply in zip(prompts, pool.map(complete, prompts), strict=True):
            assert_greedy(model, prompt, reply["token_ids"], reply["logprobs"]["token_logprobs"])


def test_data_parallel_engines_step_apart(granite):
    assert not make_config(granite, data_parallel_size=2).model_config.is_moe
    with pytest.raises(ValueError, match="each holds all"):
        make_config(granite, data_parallel_size=2, data_parallel_rank=0)


def test_ranks_must_divide_an_expert(tmp_path):
    model = save_decoder(tmp_path, **EXPERT_FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 30})
    with pytest.raises(ValueError, match=r"30 or 128 MLP columns\. Use 1, 2\."):
        make_config(model, tensor_parallel_size=4)
