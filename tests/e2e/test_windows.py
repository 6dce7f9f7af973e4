"""Sliding windows through whole engines, where blocks are shared, lost and rewritten."""

from collections import Counter
from unittest import mock

import pytest
import torch
from vllm.distributed.kv_events import BlockStored
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash

from harness.adapters import activated, assert_scores_match_peft, invoking, save_adapter
from harness.engines import (
    NGRAM,
    SMALL,
    assert_matches_transformers,
    generate,
    greedy,
    make_llm,
    scheduler_of,
)
from harness.gemma import LARGE_KIND, SMALL_KIND, save_gemma_text
from harness.reference import assert_greedy, random_tokens
from harness.server import serve
from harness.tiny_models import FAMILIES, save_decoder
from tests.support.freed_blocks import spoil_freed_blocks

MODELS = {
    "granite_swa": {**FAMILIES["granite_swa"], "sliding_window": 100},
    "mistral": {"model_type": "mistral", "sliding_window": 100},
}


@pytest.mark.parametrize(
    ("family", "backend"), [("granite_swa", "emulator"), ("granite_swa", "cpu"), ("mistral", "cpu")]
)
def test_prefix_hits_preemption_and_drafts(tmp_path, family, backend):
    model = save_decoder(tmp_path, **MODELS[family])
    drafts = {**NGRAM, "num_speculative_tokens": 1}
    flags = {
        "num_gpu_blocks_override": 16 if backend == "emulator" else 8,
        "speculative_config": drafts,
        "disable_log_stats": False,
    }
    llm = make_llm(model, backend, **SMALL, **flags)
    if backend == "cpu":
        spoil_freed_blocks(llm)
    shared = random_tokens(270, below=8)
    outputs = generate(llm, [shared]) + generate(llm, [[*shared[:200], 9, 9], [*shared, 9]])
    assert all(output.num_cached_tokens for output in outputs[1:])
    outputs += generate(llm, [random_tokens(180, seed, 8) for seed in range(4)], greedy(90))
    assert_matches_transformers(model, outputs)
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] and counts["vllm:spec_decode_num_draft_tokens"]


# Ten blocks would hold 576 tokens of whole contexts.
LONG = {**SMALL, "max_model_len": 1024, "num_gpu_blocks_override": 10, "dtype": "float32"}
EXACT = {"tolerance": 0.002}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((SMALL_KIND, "cpu"), id="shared caches on cpu"),
        pytest.param((LARGE_KIND, "eager"), id="eager"),
    ],
)
def shared_gemma(request, tmp_path_factory):
    kind, backend = request.param
    layers = {"num_hidden_layers": len(kind["layer_types"]) + 2}
    layers["layer_types"] = kind["layer_types"][:2] + kind["layer_types"]
    model = save_gemma_text(tmp_path_factory.mktemp("gemma"), **kind | layers)
    flags = {"speculative_config": NGRAM, "enable_lora": True}
    return spoil_freed_blocks(make_llm(model, backend, **LONG, **flags))


@pytest.fixture
def gemma(shared_gemma):
    assert shared_gemma.reset_prefix_cache()
    return shared_gemma


def hit_of(llm, prompt, tokens=4):
    outputs = generate(llm, [prompt], greedy(tokens))
    assert_matches_transformers(llm.model_config.model, outputs, **EXACT)
    return outputs[0].num_cached_tokens


def test_a_hit_needs_the_window_before_it(gemma):
    prompt = random_tokens(900, below=8)
    assert hit_of(gemma, prompt) == 0
    assert hit_of(gemma, [*prompt, 9], tokens=123) == 896  # to the end of the context
    assert hit_of(gemma, [*prompt[:300], 9]) == 0  # though the global layer still has it


def test_a_hit_may_end_in_an_answer(gemma):
    (first,) = generate(gemma, [prompt := random_tokens(100)], greedy(100))
    assert hit_of(gemma, [*prompt, *first.outputs[0].token_ids, 9]) == 192


def test_requests_that_compete_for_blocks(gemma):
    scheduler, prompts = scheduler_of(gemma), [random_tokens(180, seed, 8) for seed in range(3)]
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy:
        outputs = generate(gemma, prompts, greedy(150))
    assert spy.called
    assert_matches_transformers(gemma.model_config.model, outputs, **EXACT)


def test_several_answers_to_one_prompt(gemma):
    prompt = random_tokens(700)
    (output,) = generate(gemma, [prompt], greedy(8, n=3, temperature=1, seed=0))
    for reply in output.outputs:
        logprobs = [
            step[t].logprob for step, t in zip(reply.logprobs, reply.token_ids, strict=True)
        ]
        model = gemma.model_config.model
        assert_greedy(model, prompt, reply.token_ids, logprobs, tie=torch.inf, **EXACT)


def test_an_activated_lora_shares_the_last_window(gemma, tmp_path):
    model, prompt = gemma.model_config.model, invoking(random_tokens(800), 780)
    adapter = save_adapter(model, tmp_path, **activated())
    hit_of(gemma, prompt[:775])
    (output,) = generate(gemma, [prompt], greedy(4), LoRARequest("guard", 1, adapter))
    assert output.num_cached_tokens == 768
    (reply,) = output.outputs
    logprobs = [step[t].logprob for step, t in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert_scores_match_peft(model, adapter, prompt, list(reply.token_ids), logprobs)


def test_events_add_up_to_each_groups_cache(gemma):
    scheduler, copies = scheduler_of(gemma), Counter()
    pool = scheduler.kv_cache_manager.block_pool
    with (
        mock.patch.object(pool, "enable_kv_cache_events", True),
        mock.patch.object(scheduler.kv_event_publisher, "publish") as publish,
    ):
        hit_of(gemma, random_tokens(900))
    for event in (event for call in publish.call_args_list for event in call.args[0].events):
        change = copies.update if isinstance(event, BlockStored) else copies.subtract
        change((event.group_idx, block) for block in event.block_hashes)
    keys = [block.block_hash for block in pool.blocks if block.block_hash]
    cached = ((get_group_id(key), maybe_convert_block_hash(get_block_hash(key))) for key in keys)
    assert copies == Counter(cached) and 0 in copies.values()


@pytest.mark.large
def test_two_ranks_and_a_windowed_draft_model(tmp_path):
    model, prompt = save_gemma_text(tmp_path, **LARGE_KIND), random_tokens(900)
    flags = ["-tp", 2, "--max-model-len", 1024, "--max-num-batched-tokens", 128]
    flags += ["--dtype", "float32", "--max-num-seqs", 4, "--num-gpu-blocks-override", 12]
    flags += ["--spec-method", "draft_model", "--spec-model", model, "--spec-tokens", 2]
    with serve(model, *flags, backend="cpu") as server:
        body = {"max_tokens": 80, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", prompt=prompt, temperature=0, **body)
    (choice,) = reply.json()["choices"]
    assert_greedy(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], **EXACT)
