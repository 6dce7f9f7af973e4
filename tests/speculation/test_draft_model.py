"""Real engines with a draft model. Costs are fixed, so that no choice depends on the clock."""

import itertools
import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from harness.drafts import drafted_by, drafter_of, fix_costs, save_similar
from harness.engines import (
    assert_matches_transformers,
    deployment_of,
    generate,
    greedy,
    make_config,
    make_llm,
    scheduler_of,
    static_shapes,
    worker_of,
)
from harness.reference import random_tokens
from harness.tiny_models import save_decoder
from harness.vision import chat, picture, save_docling
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.sampling.sampler import Sampler
from vllm_spyre.speculation.acceptance import Acceptance, HitRate
from vllm_spyre.speculation.proposer import Text

FLAGS = {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 128}
EXACT = {"dtype": "float32", **FLAGS}


@pytest.fixture(scope="module")
def similar(tiny_llama, tmp_path_factory):
    return save_similar(tiny_llama, tmp_path_factory.mktemp("similar"), noise=0.03)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return make_llm(tiny_llama, "cpu", **EXACT)


@pytest.fixture(scope="module")
def engine(tiny_llama, similar):
    asked = drafted_by(similar, max_model_len=512)
    return make_llm(tiny_llama, "cpu", **EXACT, speculative_config=asked, disable_log_stats=False)


@pytest.fixture
def llm(engine):
    """With costs at which drafts always pay, and no memory of earlier tests."""
    fix_costs(engine)
    drafter_of(engine)._acceptance = {kind: Acceptance() for kind in (False, True)}
    engine.reset_prefix_cache()
    return engine


@contextmanager
def drafts_of(llm):
    """For each decode step, how many drafts each of its requests had."""
    scheduler, steps = scheduler_of(llm), []
    schedule = scheduler.schedule

    def spy(*arguments):
        output = schedule(*arguments)
        ids = list(output.num_scheduled_tokens)
        if ids and scheduler.requests[ids[0]].num_output_tokens:
            steps.append([len(output.scheduled_spec_decode_tokens.get(i, ())) for i in ids])
        return output

    with mock.patch.object(scheduler, "schedule", spy):
        yield steps


def model_calls(llm, name):
    model = drafter_of(llm).model
    return mock.patch.object(model, name, wraps=getattr(model, name))


def tokens(outputs):
    return [list(choice.token_ids) for output in outputs for choice in output.outputs]


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def test_greedy_text_and_logprobs_are_those_of_transformers(llm, tiny_llama):
    prompts = [random_tokens(length, seed=length) for length in (3, 63, 64, 65, 200)]
    with drafts_of(llm) as steps:
        outputs = generate(llm, prompts, greedy(70))
    assert_matches_transformers(tiny_llama, outputs)
    assert sum(map(len, steps)) < 5 * 69 / 1.5


def test_vllms_counters_count_what_was_sent_and_what_was_accepted(llm):
    names = [f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    before = [counter(llm, name) for name in names]
    with drafts_of(llm) as steps:
        generate(llm, [random_tokens(10)], greedy(50))
    sent = [count for (count,) in steps]
    counted = [counter(llm, name) - old for name, old in zip(names, before, strict=True)]
    assert counted == [sum(map(bool, sent)), sum(sent), 49 - len(steps)]
    assert 0 < counted[2] < counted[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "seed": 1},
        {"temperature": 1.5, "seed": 2, "top_p": 0.8, "top_k": 30, "n": 3},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 1, "seed": 3, "stop": ["a", "e", "7"], "min_tokens": 20},
        {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex="[!-~]{40}")},
    ],
)
def test_an_answer_is_the_same_as_without_drafts(llm, plain, settings):
    params = SamplingParams(max_tokens=60, **settings)
    prompts = [random_tokens(length, seed=length) for length in (5, 130)]
    with drafts_of(llm) as steps:
        assert tokens(generate(llm, prompts, params)) == tokens(generate(plain, prompts, params))
    assert any(map(any, steps))


def test_at_a_high_temperature_a_similar_model_still_guesses_right(llm):
    """Hundreds of tokens are about as likely, so only the sampler's own noise can find the one."""
    params = SamplingParams(max_tokens=200, temperature=2, ignore_eos=True)
    with drafts_of(llm) as steps:
        generate(llm, [random_tokens(5)], params)
    assert len(steps) < 200 / 2


def accept_any_plausible_draft(reply):
    """A rule that sounds right, and favours the draft model's choice."""

    def lenient(sampler, request_id, rows, argmaxes, drafts, bitmasks):
        for row, draft in zip(rows, drafts, strict=False):
            row[draft] += 100 * ((row > row[draft]).sum() < 3)
        return reply(sampler, request_id, rows, argmaxes, drafts, bitmasks)

    return lenient


def test_sampled_tokens_follow_the_targets_distribution(tiny_llama, tmp_path):
    unlike = save_similar(tiny_llama, tmp_path, noise=0.03, sharpness=4)
    llm = make_llm(tiny_llama, "cpu", **EXACT, speculative_config=drafted_by(unlike))
    fix_costs(llm, draft=0)
    prompt, reference = random_tokens(4), AutoModelForCausalLM.from_pretrained(tiny_llama).float()
    chances = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + list(start) for start in chances])).logits
        best = logits[:, -1].topk(3)
        chances = {
            (*start, token): chance * share
            for (start, chance), ids, shares in zip(
                chances.items(), best.indices.tolist(), best.values.softmax(1).tolist(), strict=True
            )
            for token, share in zip(ids, shares, strict=True)
        }

    def p_value(count=800):
        params = SamplingParams(max_tokens=4, top_k=3, ignore_eos=True, n=count)
        with drafts_of(llm) as steps:
            seen = Counter(tuple(answer[:3]) for answer in tokens(generate(llm, [prompt], params)))
        assert sum(map(bool, itertools.chain(*steps))) > count / 2
        assert seen.keys() <= chances.keys()
        expected = [count * chance / sum(chances.values()) for chance in chances.values()]
        return chisquare([seen[answer] for answer in chances], expected).pvalue

    assert p_value() > 1e-3
    with mock.patch.object(Sampler, "_reply", accept_any_plausible_draft(Sampler._reply)):
        assert p_value() < 1e-6


def test_drafts_get_fewer_as_the_batch_fills(llm):
    fix_costs(llm, call=1, row=0.25, draft=0.05)
    means = []
    for count in (1, 3, 8):
        with drafts_of(llm) as steps:
            generate(llm, [random_tokens(8, seed=seed) for seed in range(count)], greedy(80))
        full = [sum(step) / count for step in steps if len(step) == count]
        means.append(sum(full) / len(full))
    assert means[0] > means[1] > means[2]


def test_the_model_is_not_run_where_it_costs_more_than_it_saves(llm):
    fix_costs(llm, draft=1.1)
    with model_calls(llm, "run_a_round") as rounds, model_calls(llm, "prefill_a_block") as blocks:
        generate(llm, [random_tokens(5), random_tokens(100)], greedy(40))
    assert not (rounds.called or blocks.called)


def test_a_prompt_is_prefilled_only_for_an_answer_that_repays_it(llm):
    fix_costs(llm, draft_prefill_token=0.05)  # 300 tokens cost as much as 15 steps
    for new_tokens, blocks in ((20, 0), (150, 5)):
        with model_calls(llm, "prefill_a_block") as calls:
            generate(llm, [random_tokens(300, seed=new_tokens)], greedy(new_tokens))
        assert calls.call_count == blocks


def test_a_model_that_guesses_wrong_is_soon_left_alone(llm):
    model = drafter_of(llm).model
    fix_costs(llm, draft=0.2, row=0.05)
    with (
        mock.patch.object(model, "_guess", lambda draft, row: draft.guess(319, 0.9)),
        model_calls(llm, "run_a_round") as rounds,
    ):
        params = SamplingParams(max_tokens=150, ignore_eos=True, seed=0)
        for seed in range(12):
            generate(llm, [random_tokens(5, seed)], params)
    assert 0.2 * rounds.call_count < 0.02 * 12 * 150


def test_drafting_comes_back_once_guesses_would_hit_again(llm):
    fix_costs(llm, draft=0.25, draft_prefill_token=0.02)
    for _ in range(300):
        drafter_of(llm)._acceptance[True].observe(0.9, HitRate(0, 1, 1), is_hit=False)
    steps_taken = []
    for seed in range(12):
        with drafts_of(llm) as steps:
            generate(llm, [random_tokens(150, seed)], greedy(200))
        steps_taken.append(len(steps))
    assert steps_taken[0] > 190 and steps_taken[-1] < 150


def test_a_quote_is_drafted_without_the_model(llm):
    looping = greedy(100, allowed_token_ids=[7])
    with drafts_of(llm) as steps, model_calls(llm, "run_a_round") as rounds:
        generate(llm, [[7] * 10], looping)
    assert len(steps) < 100 / 3.5 and rounds.call_count < 20


def test_the_first_token_does_not_wait_for_the_models_prefill(llm):
    engine = llm.llm_engine
    with model_calls(llm, "prefill_a_block") as blocks:
        engine.add_request("0", {"prompt_token_ids": random_tokens(400)}, greedy(100))
        while not engine.step():
            assert not blocks.called
        assert not blocks.called
        while engine.has_unfinished_requests():
            before = blocks.call_count
            engine.step()
            assert blocks.call_count <= before + 1
    assert blocks.called


def test_the_models_cache_is_shared_just_where_the_targets_is(llm):
    def blocks_prefilled(salt):
        prompt = {"prompt_token_ids": random_tokens(300), "cache_salt": salt}
        with model_calls(llm, "prefill_a_block") as calls:
            llm.generate(prompt, greedy(60), use_tqdm=False)
        return calls.call_count

    assert [blocks_prefilled(salt) for salt in ("a", "a", "b")] == [5, 1, 5]


def test_a_block_that_the_target_has_given_to_another_salt_shares_nothing(llm):
    drafter, tokens = drafter_of(llm), random_tokens(200)

    def keys(name, cached):
        drafter.add(Text(name, tokens, 200, 300, cached=cached, first_block=1), 200)
        keys = drafter._drafts[name].block_keys(192)
        drafter.remove(name)
        return keys

    first, again, refilled = keys("first", 0), keys("again", 192), keys("refilled", 0)
    assert first == again and set(first).isdisjoint(refilled)


def test_past_the_models_context_a_request_goes_on_without_it(llm, tiny_llama):
    outputs = generate(llm, [random_tokens(480), random_tokens(600, seed=1)], greedy(80))
    assert_matches_transformers(tiny_llama, outputs)
    generate(llm, [[1]], greedy(2))  # whose step tells the drafter that those have ended
    cache = drafter_of(llm).model._cache
    assert not worker_of(llm).runner.proposer.usage().failures
    assert cache.room >= drafter_of(llm).model.limits.num_blocks - 2


def test_a_request_with_an_image_runs_without_the_model(tmp_path):
    target = save_docling(tmp_path / "target")
    size = AutoConfig.from_pretrained(target).get_text_config().vocab_size
    drafter = save_decoder(tmp_path / "drafter", vocab_size=size)
    AutoTokenizer.from_pretrained(target).save_pretrained(drafter)
    llm = make_llm(target, "eager", **FLAGS, speculative_config=drafted_by(drafter))
    fix_costs(llm)
    for messages, is_drafted in ((chat(picture(64, 64), "Hi"), False), (chat("Hi"), True)):
        with model_calls(llm, "_guess") as guesses:
            (output,) = llm.chat(messages, greedy(20), use_tqdm=False)
        assert (len(output.outputs[0].token_ids), guesses.called) == (20, is_drafted)


def test_beside_a_card_it_prefills_and_guesses_during_the_cards_calls(tiny_llama):
    """Each call of the card lasts until the drafter has nothing left to do."""
    llm = make_llm(tiny_llama, "emulator", **FLAGS, speculative_config=drafted_by(tiny_llama))
    fix_costs(llm, call=1000)
    runner = worker_of(llm).runner
    model, call, during = drafter_of(llm).model, runner._decoder._call, Counter()

    def slow_call(inputs):
        runner.proposer._submit(int).result()
        return call(inputs)

    def counting(name, method):
        def counted(*arguments):
            during[name, is_in_a_step.is_set()] += 1
            return method(*arguments)

        return mock.patch.object(model, name, counted)

    is_in_a_step, forward = threading.Event(), runner.forward

    def watched_forward(rows):
        is_in_a_step.set()
        logits = forward(rows)
        is_in_a_step.clear()
        return logits

    with (
        mock.patch.object(runner._decoder, "_call", slow_call),
        mock.patch.object(runner, "forward", watched_forward),
        counting("prefill_a_block", model.prefill_a_block),
        counting("run_a_round", model.run_a_round),
    ):
        outputs = generate(llm, [random_tokens(300)], greedy(100))
    assert_matches_transformers(tiny_llama, outputs)
    assert (during["prefill_a_block", True], during["prefill_a_block", False]) == (5, 0)
    assert during["run_a_round", True] > 2 * during["run_a_round", False]

    # A block that outlasts a decode call cannot run beside it while another text needs drafts.
    fix_costs(llm, call=1e-6, draft=1e-8, draft_prefill_token=2e-8)
    with model_calls(llm, "prefill_a_block") as blocks:
        generate(llm, [random_tokens(5), random_tokens(500, seed=1)], greedy(100))
    assert blocks.call_count >= 8


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_if_the_model_fails_serving_goes_on_and_says_so(tiny_llama, fault):
    llm = make_llm(tiny_llama, "cpu", **EXACT, speculative_config=drafted_by(tiny_llama))
    fix_costs(llm)
    proposer, released = worker_of(llm).runner.proposer, threading.Event()
    proposer._patience = 0.2 if fault == "hangs" else 60
    effect = MemoryError if fault == "raises" else lambda drafts: released.wait()
    with (
        mock.patch.object(drafter_of(llm).model, "run_a_round", side_effect=effect),
        mock.patch("vllm_spyre.speculation.threaded.logger") as log,
    ):
        for _ in range(2):
            assert_matches_transformers(tiny_llama, generate(llm, [random_tokens(5)], greedy(20)))
    released.set()
    assert log.error.call_count == proposer.usage().failures == 1


def test_a_tokenizer_that_differs_is_refused_with_the_difference(tiny_llama, tmp_path):
    file = Path(shutil.copytree(tiny_llama, tmp_path / "other"), "tokenizer.json")
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match=r"in 2 id\(s\): 64 is 'b' in it, and 'a' in the target's"):
        make_config(tiny_llama, speculative_config=drafted_by(file.parent))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_model_len": 1}, "must be 64 or more"),
        ({"prompt_lookup_max": 4}, "does not take prompt_lookup_max"),
        ({"draft_sample_method": "probabilistic"}, "does not take draft_sample_method"),
        ({"draft_load_config": {"load_format": "tensorizer"}}, "tensorizer is not supported"),
    ],
)
def test_fields_that_would_have_no_effect_are_refused(tiny_llama, fields, message):
    with pytest.raises(ValueError, match=message):
        make_config(tiny_llama, speculative_config=drafted_by(tiny_llama, **fields))


def test_a_model_that_is_not_served_is_refused_as_the_draft_model(tiny_llama, tmp_path):
    with pytest.raises(ValueError, match=r"The draft model .*no config\.json"):
        make_config(tiny_llama, speculative_config=drafted_by(tmp_path))
    other = save_decoder(tmp_path, "gemma", head_dim=16)
    with pytest.raises(ValueError, match=r"The draft model .*GemmaForCausalLM"):
        make_config(tiny_llama, speculative_config=drafted_by(other))


def test_static_batching_takes_no_draft_model(tiny_llama):
    with pytest.raises(ValueError, match="--speculative-config"):
        make_config(
            tiny_llama, env=static_shapes((64, 8, 2)), speculative_config=drafted_by(tiny_llama)
        )


def test_the_models_memory_is_taken_from_the_hosts(tiny_llama):
    def resolved(free, **flags):
        with mock.patch("vllm_spyre.host.available_memory", return_value=free):
            return deployment_of(make_config(tiny_llama, "cpu", **FLAGS, **flags))

    both = resolved(2**32, speculative_config=drafted_by(tiny_llama))
    needed = memory_budget(both.drafter, both.drafter.limits).total
    assert both.drafter.settings.cpu_weights == "int8" and not both.settings.cpu_weights
    assert resolved(2**32).memory - both.memory == needed > 0
    with pytest.raises(ValueError, match="The draft model needs"):
        resolved(2**30 + needed - 1, speculative_config=drafted_by(tiny_llama))
