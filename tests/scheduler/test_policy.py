"""What the continuous policy saves, and the bounds that docs/batching.md states."""

import random
from collections import Counter

import pytest

from tests.support.scheduler_rig import continuous_rig, drafts, longest_stalls

pytestmark = pytest.mark.quick

MIXED = {"a": 500, "b": 20, "c": 300, "d": 10, "e": 700}


def kinds(rig):
    return "".join(step.kind[0] for step in rig.steps)


def test_a_queue_starts_in_rounds_that_go_up_and_down_in_length(tiny_llama):
    rig = continuous_rig(tiny_llama)
    for turn in "12":
        for name, length in MIXED.items():
            rig.add(name + turn, length, 2)
        rig.finish()
    assert " ".join(rig.start_order()) == "d1 b1 c1 a1 e1 e2 a2 c2 b2 d2"


@pytest.mark.parametrize(
    "settings",
    [{"scheduling_policy": "priority"}, {"cache_aware_admission_window": 4}],
)
def test_the_queue_is_not_sorted_under_another_order(tiny_llama, settings):
    rig = continuous_rig(tiny_llama, **settings)
    for name, length in MIXED.items():
        rig.add(name, length, 2)
    rig.finish()
    assert rig.start_order() == list(MIXED)


def test_a_long_prompt_is_overtaken_by_less_than_a_round(tiny_llama):
    rig = continuous_rig(tiny_llama, max_num_seqs=2)
    rig.add("long", 900, 2)
    for number in range(100):
        rig.add(str(number), 20, 3)
        if number > 30:
            rig.step()
    rig.finish()
    assert rig.start_order().index("long") == 8 * 2 - 1


def test_a_row_that_spills_sits_out_and_all_take_turns(tiny_llama):
    rig = continuous_rig(tiny_llama, volume=1024, max_num_seqs=5)  # four rows of 256 fit
    for name in "abcde":
        rig.add(name, 200, 50)
    rig.run_until(lambda: all(rig.heard[name] for name in "abcde"))
    steps = [rig.step() for _ in range(20)]
    assert {(len(step.spans), step.calls) for step in steps} == {(4, 1)}
    assert Counter(name for step in steps for name in step.spans) == dict.fromkeys("abcde", 16)
    rig.finish()
    assert longest_stalls(rig.steps)[0] == 1


def test_nobody_sits_out_the_step_after_an_empty_one(tiny_llama):
    """Or the one request left in it, whose drafts need a block, could only preempt itself."""
    pool = {"max_model_len": 448, "num_gpu_blocks_override": 8}
    rig = continuous_rig(tiny_llama, volume=512, rows=4, speculative_config=drafts(3), **pool)
    for name, length in {"a": 9, "b": 189, "c": 190}.items():
        rig.add(name, length, 30)
    rig.run_until(lambda: rig.heard["c"])
    rig.propose("c", right=0, wrong=3)
    assert rig.step().spans.keys() == {"a", "b"}  # so it is their turn to sit out
    rig.add("d", 200, 2)
    assert rig.step().kind == "empty"
    assert rig.step().spans.keys() == {"a", "b"}
    rig.finish()


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_a_cpu_gets_the_cards_schedule(tiny_llama, backend):
    card, host = (
        continuous_rig(tiny_llama, name, volume=2048, max_num_seqs=8)
        for name in ("emulator", backend)
    )
    for rig in (card, host):
        for turn in "12":
            for name, length in MIXED.items():
                rig.add(name + turn, length, 50)
        rig.finish()
    assert host.steps == card.steps
    assert max(step.calls for step in host.steps) > 1


def test_a_long_request_gets_its_own_call_and_shrinks_nobodys_batch(tiny_llama):
    rig = continuous_rig(tiny_llama, volume=1024, max_num_seqs=8)
    rig.add("long", 900, 40)
    for name in "abcdefg":
        rig.add(name, 10, 40)
    rig.run_until(lambda: rig.heard["long"])
    step = rig.step()
    assert (len(step.spans), step.calls) == (8, 2)
    rig.finish()


@pytest.mark.parametrize(
    ("prompts", "settings", "expected"),
    [
        (1, {}, "pdpdpdpd"),
        (2, {}, "ppdppdpp"),
        (6, {}, "ppppdppp"),
        (6, {"max_num_seqs": 2}, "pdpdpdpd"),
        (6, {"max_num_batched_tokens": 1024}, "ppdppdpd"),
        (1, {"env": {"VLLM_SPYRE_CP_INTERLEAVE_STEPS": "0"}}, "pppppppp"),
    ],
)
def test_each_prompt_with_a_free_seat_earns_a_chunk_between_decodes(
    tiny_llama, prompts, settings, expected
):
    rig = continuous_rig(tiny_llama, **{"max_num_seqs": 8, **settings})
    rig.add("chat", 10, 100)
    rig.run_until(lambda: kinds(rig) == "pd")
    for number in range(prompts):
        rig.add(str(number), 1000, 10)
    rig.finish()
    assert kinds(rig)[2:10] == expected


def crowded_rig(model, **settings):
    """Rounds of 16, and a cache that holds about two prompts."""
    return continuous_rig(model, max_num_seqs=2, num_gpu_blocks_override=18, **settings)


def prefills(rig):
    return sum(step.kind == "prefill" for step in rig.steps)


def test_prompts_that_share_a_prefix_start_together_even_from_beyond_the_round(tiny_llama):
    ours, plain = crowded_rig(tiny_llama), crowded_rig(tiny_llama, scheduling_policy="priority")
    for rig in (ours, plain):
        for number in range(34):  # the first four come again, 30 places later
            rig.add(str(number), [10 + number % 30] * 384 + [100 + number] * 128, 1)
        rig.finish()
    assert (prefills(ours), prefills(plain)) == (30 * 4 + 4, 34 * 4)


def test_a_cached_prefix_is_used_before_it_is_evicted(tiny_llama):
    rig = crowded_rig(tiny_llama)
    rig.add("first", [7] * 384, 1)
    rig.finish()
    for number in range(6):
        rig.add(str(number), 600, 1)
    rig.add("again", [7] * 384 + [8] * 10, 1)  # the shortest, in a round that goes down
    assert rig.step().spans == {"again": (384, 394)}
    rig.finish()


@pytest.mark.parametrize("families", [5, 20, 60])
def test_sharing_keeps_the_bound_on_overtaking(tiny_llama, families):
    rig, rng = crowded_rig(tiny_llama), random.Random(families)
    for number in range(150):
        shared = [10 + rng.randrange(families)] * 256
        rig.add(str(number), shared + [100 + number] * rng.randint(1, 200), 1)
    rig.finish()
    order = list(map(int, rig.start_order()))
    assert max(sum(other > own for other in order[:i]) for i, own in enumerate(order)) < 16
