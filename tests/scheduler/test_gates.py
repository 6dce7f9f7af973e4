"""Each gate on vLLM's scheduler is needed, and the closing check notices one that fails."""

import pytest
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from tests.support.scheduler_rig import continuous_rig, drafts, static_rig
from vllm_spyre.scheduler.base import PlannedScheduler

pytestmark = pytest.mark.quick


def ignoring_writes(value):
    return property(lambda self: value, lambda self, _: None)


def prefill_beside_a_decode(model):
    rig = continuous_rig(model)
    rig.add("decoding", 10, 5)
    rig.add("next", 20, 5)
    return rig


def prompt_with_a_short_first_chunk(model):
    rig = continuous_rig(model)
    rig.add("padded", 150, 2)
    return rig


def batch_that_passes_one_over(model):
    rig = static_rig(model, (64, 4, 2), (64, 8, 1))
    for name, new_tokens in [("first", 2), ("too long", 8), ("third", 2)]:
        rig.add(name, 10, new_tokens)
    return rig


def hit_that_is_given_back(model):
    rig = continuous_rig(model, speculative_config=drafts(2))
    for name in ("first", "again"):
        rig.add(name, [7] * 129, 1)
    return rig


GATES = {
    "sit out": (prefill_beside_a_decode, Request, "next_decode_eligible_step", ignoring_writes(0)),
    "budget": (
        prompt_with_a_short_first_chunk,
        PlannedScheduler,
        "max_num_scheduled_tokens",
        ignoring_writes(128),
    ),
    "admission": (
        batch_that_passes_one_over,
        PlannedScheduler,
        "_next_waiting_queue",
        Scheduler._next_waiting_queue,
    ),
    "start": (
        hit_that_is_given_back,
        PlannedScheduler,
        "_get_local_prefix_cache_hit",
        Scheduler._get_local_prefix_cache_hit,
    ),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_that_stops_working_is_noticed(tiny_llama, monkeypatch, gate):
    scenario, owner, name, without_effect = GATES[gate]
    scenario(tiny_llama).finish()
    monkeypatch.setattr(owner, name, without_effect, raising=False)
    with pytest.raises(RuntimeError, match="in place of"):
        scenario(tiny_llama).finish()
