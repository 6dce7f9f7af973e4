"""The timed emulator, on a clock that moves only when it is told to."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from harness.reference import random_tokens
from tests.support.card_rig import PAGED, Rig, static_limits
from vllm_spyre.backend import meter
from vllm_spyre.backend.emulator.pacing import Pacer
from vllm_spyre.backend.inputs import EncoderInputs
from vllm_spyre.deployment import Costs
from vllm_spyre.shapes import StaticShape
from vllm_spyre.tools.planner.calls import PagedCostModel, Prompt, StaticCostModel

COSTS = Costs(8, 1, kv_token_seconds=2**-8, prefill_kv_token_seconds=2**-6)


class Clock:
    """Each call takes `computing` seconds to compute."""

    def __init__(self, rig, monkeypatch, computing):
        self.now, self.computing, self.sleeps = 0.0, computing, []
        self._meter, device = rig.backend.meter, rig.backend.device
        rig.backend.pacer.clock, rig.backend.pacer.sleep = lambda: self.now, self._sleep
        monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: self.now))
        hand_over = device._hand_over

        def compute(*arguments):
            self.now += self.computing
            return hand_over(*arguments)

        monkeypatch.setattr(device, "_hand_over", compute)

    def _sleep(self, seconds):
        self.sleeps.append(seconds)
        self.now += seconds

    def metered(self):
        return [call.seconds for call in self._meter.take()]


def test_paged_calls_last_what_the_planner_says(one_layer, monkeypatch):
    limits = replace(PAGED, min_batch=2)
    rig, planner = Rig(one_layer, limits, emulator_costs=COSTS), PagedCostModel(limits, COSTS)
    clock = Clock(rig, monkeypatch, computing=0.25)
    rig.warm_up()
    assert clock.metered() == [0.25, 0.25, 0.25, 10, 10, 1.5]  # tracing is not timed

    tokens, blocks = random_tokens(304), [1, 2, 3, 4, 5]
    rig.assert_right(rig.prefill(tokens[:300], blocks), tokens[:300])
    planned = [planner.prefill([Prompt(0, end, 1)]).seconds for end in (64, 192, 300)]
    assert clock.metered() == planned == [10, 12, 14]

    rig.decoder.decode(tokens[300:], range(300, 304), [blocks] * 4)  # over one call's volume
    seconds = clock.metered()
    assert len(seconds) == 2
    assert sum(seconds) == planner.decode(range(300, 304)).seconds
    rig.decoder.decode(tokens[300:301], [300], [blocks])  # its row is repeated
    assert clock.metered() == [planner.decode([300]).seconds] == [3.5]


def test_static_calls_last_what_the_planner_says(one_layer, monkeypatch):
    shape = StaticShape(64, 3, 2)
    limits = static_limits(shape, StaticShape(128, 2, 2))
    rig, planner = Rig(one_layer, limits, emulator_costs=COSTS), StaticCostModel(limits, COSTS)
    clock = Clock(rig, monkeypatch, computing=0.25)
    rig.warm_up().backend.meter.take()
    rig.decoder.prefill(shape, [[1, 2]])
    rig.decoder.decode([3])
    planned = [planner.prefill([Prompt(0, 2, 3)]).seconds, planner.decode([2]).seconds]
    assert clock.metered() == planned == [4.5, 1 + 130 / 256]


def test_an_encoder_pays_for_its_share_of_the_largest_shape():
    limits, sleeps = static_limits(StaticShape(64, 0, 2), StaticShape(128, 0, 4)), []
    pacer = Pacer(COSTS, limits.max_prefill_tokens, clock=lambda: 0, sleep=sleeps.append)
    with pacer.call(EncoderInputs(torch.ones(2, 64), torch.ones(2, 64))):
        pass
    assert sleeps == [StaticCostModel(limits, COSTS).prefill([Prompt(0, 9, 0)]).seconds] == [2.25]


def test_a_served_call_that_overruns_is_reported_once_for_each_phase(one_layer, monkeypatch, log):
    rig, tokens = Rig(one_layer, emulator_costs=COSTS), random_tokens(5)
    clock = Clock(rig, monkeypatch, computing=20)
    rig.warm_up()
    assert "should last" not in log.text
    for _ in range(2):
        rig.prefill(tokens, [1])
        rig.decoder.decode([7], [5], [[1]])
    prefill, decode = (message for message in log.messages if "should last" in message)
    assert "20000.0 ms for a call (prefill, 1 x 128 tokens, context 128)" in prefill
    assert "should last 10000.0 ms" in prefill
    assert "should last 1250.0 ms" in decode
    assert clock.sleeps == []
