import asyncio
import gc
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.scheduler_rig import continuous_rig
from vllm_spyre.frontend.body_limits import judge
from vllm_spyre.frontend.http_quota import current_exchange
from vllm_spyre.frontend.request_budget import Budget, current_budget
from vllm_spyre.patches import event_loop
from vllm_spyre.patches.quotas import Meter
from vllm_spyre.scheduler import garbage

pytestmark = pytest.mark.quick

# In a Python of its own, since the tests' set-up slows the collector down.
PROGRAM = """
import gc
from vllm_spyre.scheduler.garbage import LONG_QUEUE, pace_collections

for queued in (LONG_QUEUE, LONG_QUEUE - 1):
    pace_collections(queued)
    gc.collect()
    before = gc.get_stats()[2]["collections"]
    queue = [[] for _ in range(300_000)]
    print(gc.get_stats()[2]["collections"] > before)
    del queue
"""


def test_full_collections_wait_only_while_the_queue_is_long():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.split() == ["False", "True"]


@pytest.fixture
def full_collections_wait(monkeypatch):
    """From a queue of two on."""
    monkeypatch.setattr(garbage, "LONG_QUEUE", 2)
    thresholds = gc.get_threshold()
    yield lambda: gc.get_threshold()[2] > 100
    gc.set_threshold(*thresholds)


def test_the_engine_reports_its_queue(tiny_llama, full_collections_wait):
    rig = continuous_rig(tiny_llama)
    rig.add("first", 10, 1)
    assert not full_collections_wait()
    rig.add("second", 10, 8)
    assert full_collections_wait()
    rig.finish()
    assert not full_collections_wait()


@pytest.mark.parametrize("hangs_up", [True, False])
def test_the_api_server_reports_its_queue(full_collections_wait, hangs_up):
    meter, processor = Meter(), SimpleNamespace(request_states={"a": Mock(), "b": Mock()})
    token = current_exchange.set(Mock())
    for name in "ab":
        assert not full_collections_wait()
        meter.begin(Mock(), processor, Mock(request_id=name))
    current_exchange.reset(token)
    assert full_collections_wait()
    if hangs_up:
        meter.abort(Mock(return_value=["a"]))
    else:
        del processor.request_states["a"]
        meter.count(Mock(), processor, [Mock(request_id="a", new_token_ids=[1])])
    assert not full_collections_wait()


def test_a_pause_ends_on_time_though_another_is_asked_for():
    async def pause_twice():
        garbage.pause_collections(0.01)
        garbage.pause_collections(60)
        was_paused = not gc.isenabled()
        await asyncio.sleep(0.02)
        return was_paused, gc.isenabled()

    assert asyncio.run(pause_twice()) == (True, True)


@pytest.mark.parametrize(("body", "seconds"), [({"input": "Hi"}, 3), ({"prompt": "Hi"}, 0.05)])
def test_only_the_responses_route_gets_the_long_pause(monkeypatch, body, seconds):
    monkeypatch.setattr(event_loop, "pause_collections", pause := Mock())

    async def generate():
        yield Mock(finished=True, outputs=[Mock(logprobs=[{}])])

    async def reply():
        judge(body, 2048, budget := Budget(), False)
        current_budget.set(budget)
        return [output async for output in event_loop.decode_in_thread(generate)]

    asyncio.run(reply())
    pause.assert_called_once_with(seconds)
