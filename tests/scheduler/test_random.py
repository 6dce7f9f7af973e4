"""Seeded storms of everything that can happen to a scheduler. The rig checks each step."""

import os
import random
from dataclasses import replace

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from harness.gemma import LARGE_KIND, save_gemma_text
from harness.tiny_models import save_decoder
from tests.support.scheduler_rig import (
    AnyText,
    Rig,
    continuous_rig,
    drafts,
    longest_stalls,
    static_rig,
)
from vllm_spyre.deployment import Costs, Deployment

SEEDS = int(os.environ.get("SCHEDULER_TEST_SEEDS", "60"))
REQUESTS = 30


def near_an_edge(rng, most):
    edge = rng.choice([0, 64, 128, 192, 256, 512, most, rng.randrange(most)])
    return min(max(edge + rng.randint(-2, 2), 1), most)


def storm(rig, rng, draw_lengths):
    scheduler, cut_off = rig.scheduler, set()

    def sometimes_abort():
        if scheduler.requests and rng.random() < 0.015:
            cut_off.add(name := rng.choice(list(scheduler.requests)))
            scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    arrival_rate = rng.choice([0.1, 0.3, 0.9])
    while len(rig.answers) < REQUESTS or scheduler.requests:
        assert len(rig.steps) < 20_000, "the scheduler never finishes"
        while len(rig.answers) < REQUESTS and rng.random() < arrival_rate:
            prompt_len, new_tokens = draw_lengths()
            shared = rng.choice([0, prompt_len, rng.randint(0, prompt_len)])
            prompt = [rng.choice([10, 11])] * shared
            rig.add(
                f"r{len(rig.answers)}",
                prompt + [100 + len(rig.answers)] * (prompt_len - shared),
                new_tokens,
                open_ended=rng.random() < 0.5,
                grammar=rng.random() < 0.15,
                priority=rng.randrange(3),
            )
        for name, grammar in rig.grammars.items():
            if not grammar.done() and rng.random() < 0.1:
                if rng.random() < 0.3:
                    cut_off.add(name)
                    grammar.set_exception(ValueError("a bad grammar"))
                else:
                    grammar.set_result(AnyText())
        if rng.random() < (0.01 if scheduler.pause_state == PauseState.UNPAUSED else 0.3):
            scheduler.set_pause_state(rng.choice(list(PauseState)))
        if rng.random() < 0.005:
            scheduler.reset_prefix_cache(reset_running_requests=rng.random() < 0.5)
        sometimes_abort()
        unsampled = {r.request_id for r in scheduler.running if rng.random() < 0.001}
        cut_off |= unsampled
        step = rig.step(sometimes_abort, unsampled)
        for name in step.spans if getattr(rig.limits, "max_drafts", 0) else ():
            if name in scheduler.requests:
                right = rng.randint(0, rig.limits.max_drafts)
                rig.propose(name, right, wrong=rng.randint(0, rig.limits.max_drafts - right))
    rig.finish(cut_off)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_continuous_batching(tiny_llama, seed):
    rng = random.Random(seed)
    length, min_batch = rng.choice([256, 512, 1024]), rng.choice([1, 1, 2])
    rows, policy = rng.choice([2, 4, 16]), rng.choice(["fcfs", "fcfs", "priority"])
    max_drafts, interleave = rng.choice([0, 0, 1, 3]), rng.random() < 0.8
    fewest_blocks = -(-(1 + length // 64) // rows) * rows
    config = continuous_rig(
        tiny_llama,
        rng.choice(["emulator", "emulator", "emulator", "eager"]),
        volume=length * rng.choice([min_batch, 2, 4, 16]),
        rows=rows,
        env={"VLLM_SPYRE_CP_INTERLEAVE_STEPS": str(interleave)},
        max_model_len=length,
        max_num_seqs=rng.choice([1, 3, 8, 16]),
        max_num_batched_tokens=rng.choice([64, 128, 256]),
        num_gpu_blocks_override=fewest_blocks * rng.choice([1, 1, 2, 8]),
        scheduling_policy=policy,
        enable_prefix_caching=rng.random() < 0.8,
        speculative_config=drafts(max_drafts) if max_drafts else None,
        watermark=rng.choice([0.0, 0.0, 0.2]),
        scheduler_reserve_full_isl=rng.random() < 0.8,
        cache_aware_admission_window=rng.choice([0, 0, 4]) if policy == "fcfs" else 0,
    ).scheduler.vllm_config
    deployment = Deployment.stored_in(config.additional_config)
    limits = replace(deployment.limits, min_batch=min_batch)  # as FP8 has it
    replace(deployment, limits=limits).store_in(config.additional_config)
    if interleave and seed % 2:  # from a target that no chunk meets, to one that a burst does
        settings = replace(deployment.settings, token_gap_seconds=rng.choice([1, 2.2, 3, 6]))
        costs = Costs(1, 1, 0.0005, 0.001)
        deployment = replace(deployment, limits=limits, settings=settings, costs=costs)
        deployment.store_in(config.additional_config)
    rig = Rig(config)

    def draw_lengths():
        prompt_len = near_an_edge(rng, length - 1)
        return prompt_len, min(rng.choice([1, 2, 5, 20, 70]), length - prompt_len)

    storm(rig, rng, draw_lengths)
    less_urgent = {name for name, rank in rig.priorities.items() if rank and policy == "priority"}
    missed, chunks = longest_stalls(rig.steps, excused=less_urgent)
    assert missed <= 1
    if interleave:
        assert chunks <= 8


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Three groups of layers, and one."""
    return [
        save_gemma_text(tmp_path_factory.mktemp("gemma"), **LARGE_KIND),
        save_decoder(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=100),
    ]


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_windows_that_give_blocks_back(windowed, seed):
    rng = random.Random(seed)
    model, max_drafts = rng.choice(windowed), rng.choice([0, 0, 3])
    flags = {
        "hf_overrides": {"sliding_window": rng.choice([2, 64, 65, 66, 200])},
        "max_num_batched_tokens": rng.choice([64, 128, 256]),
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
        "enable_prefix_caching": rng.random() < 0.8,
        "speculative_config": drafts(max_drafts) if max_drafts else None,
        "watermark": rng.choice([0.0, 0.0, 0.2]),
        "scheduler_reserve_full_isl": rng.random() < 0.8,
        "env": {"VLLM_SPYRE_CP_INTERLEAVE_STEPS": str(rng.random() < 0.8)},
    }
    fewest = continuous_rig(model, "eager", max_num_seqs=1, **flags).limits.num_blocks
    assert fewest < 1024 // 64
    blocks = fewest * rng.choice([1, 1, 2, 4])
    rig = continuous_rig(model, "eager", num_gpu_blocks_override=blocks, **flags)

    def draw_lengths():
        prompt_len = near_an_edge(rng, 1023)
        return prompt_len, min(rng.choice([1, 2, 5, 20, 140]), 1024 - prompt_len)

    storm(rig, rng, draw_lengths)


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_static_batching(tiny_llama, seed):
    rng = random.Random(seed)
    warmed = [
        (rng.choice([64, 128, 512]), rng.choice([2, 8, 30]), rng.choice([1, 2, 4, 8]))
        for _ in range(rng.randint(1, 3))
    ]
    policy = rng.choice(["fcfs", "priority"])
    rig = static_rig(
        tiny_llama, *warmed, scheduling_policy=policy, max_num_seqs=rng.choice([None, 3])
    )

    def draw_lengths():
        prompt_len, new_tokens, _ = rng.choice(warmed)
        return near_an_edge(rng, prompt_len), rng.randint(1, new_tokens)

    storm(rig, rng, draw_lengths)
    assert not any(step.preempted for step in rig.steps)
