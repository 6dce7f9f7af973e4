"""The waiting queue: vLLM's order for one client, and a constant cost of leaving it."""

import random

import pytest
from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.request import Request, RequestStatus

from tests.support.scheduler_rig import continuous_rig

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("policy", SchedulingPolicy)
def test_one_clients_order_is_vllms(tiny_llama, policy):
    rig = continuous_rig(tiny_llama, scheduling_policy=policy.value)
    ours, theirs = rig.scheduler.waiting, create_request_queue(policy)
    rng = random.Random(0)
    for number in range(1000):
        if not theirs or rng.random() < 0.55:
            theirs.add_request(rig.add(str(number), 3, 1, priority=rng.randrange(-2, 3)))
        elif rng.random() < 0.5:
            theirs.remove_request(request := rng.choice(list(theirs)))
            rig.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        else:
            request = theirs.pop_request()
            assert ours.pop_request() is request
            for queue in (ours, theirs):
                queue.prepend_request(request)
        assert (list(ours), len(ours), bool(ours)) == (list(theirs), len(theirs), bool(theirs))


@pytest.fixture
def looks(monkeypatch):
    """How often a request has been hashed or compared."""
    count = [0]

    def counted(method):
        def counting(*arguments):
            count[0] += 1
            return method(*arguments)

        return counting

    for name in ("__hash__", "__eq__", "__lt__"):
        monkeypatch.setattr(Request, name, counted(getattr(Request, name)))
    return count


def cost_of_each_abort(rig, looks, count):
    names = [f"{count}-{index}" for index in range(count)]
    for name in names:
        rig.add(name, [1, 2, 3], 1)
    random.Random(0).shuffle(names)
    looks[0] = 0
    for name in names:
        rig.scheduler.finish_requests([name], RequestStatus.FINISHED_ABORTED)
    assert not rig.scheduler.waiting and not rig.scheduler.requests
    return looks[0] / count


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_mass_hang_up_costs_in_proportion(tiny_llama, looks, policy):
    rig = continuous_rig(tiny_llama, scheduling_policy=policy)
    assert 0 < cost_of_each_abort(rig, looks, 1000) < 1.2 * cost_of_each_abort(rig, looks, 100)


def test_vllms_own_queue_is_still_quadratic(tiny_llama, looks):
    rig = continuous_rig(tiny_llama)
    rig.scheduler.waiting = create_request_queue(SchedulingPolicy.FCFS)
    rig.scheduler.queue.note_end = lambda request: None
    assert cost_of_each_abort(rig, looks, 500) > 5 * cost_of_each_abort(rig, looks, 50)
