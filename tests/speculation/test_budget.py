"""The choice of drafts, against figures worked by hand."""

import pytest

from vllm_spyre.shapes import PagedLimits
from vllm_spyre.speculation.acceptance import Acceptance
from vllm_spyre.speculation.budget import best_plan, drafts_to_send
from vllm_spyre.speculation.cache import DraftCache
from vllm_spyre.speculation.timing import CallTimes

pytestmark = pytest.mark.quick

CARD = CallTimes(PagedLimits(8192, 32, 32, 131072, 99, 512), [0.128] * 33, 0.0, 0.0)


@pytest.mark.parametrize(
    ("texts", "rate", "round_seconds", "depth", "speed"),
    [
        (1, 0.7, 0.015, 4, 2.7731 / 0.188),
        (1, 0.7, 0.05, 2, 2.19 / 0.228),
        (1, 0.1, 0.015, 0, 1 / 0.128),
        (10, 0.7, 0.015, 2, 21.9 / 0.158),  # a third draft each would need a second call
        (32, 0.7, 0.015, 0, 32 / 0.128),
    ],
)
def test_drafts_get_fewer_as_they_pay_less(texts, rate, round_seconds, depth, speed):
    plan = best_plan(
        texts, [rate] * texts, 4, lambda n: CARD.decode(texts + n, 0, 0), round_seconds
    )
    assert plan == (depth, pytest.approx(speed))


def test_the_likeliest_drafts_get_the_rows_that_are_left():
    chances = [[0.9, 0.8, 0.2], [0.5, 0.1], []]
    assert drafts_to_send(chances, lambda n: CARD.decode(29 + n, 0, 0), 250) == [2, 1, 0]


def test_a_draft_is_sent_only_if_it_is_likelier_than_its_row_is_dear():
    assert drafts_to_send([[0.9, 0.4, 0.2]], lambda n: 1 + 0.03 * n, tokens_per_second=10) == [2]


def test_long_rows_fill_a_call_sooner():
    assert CARD.decode(5, 30_000, 30_000) == pytest.approx(2 * 0.128)  # a call holds four


def test_one_stall_barely_moves_the_costs_and_a_lasting_change_does():
    times = CallTimes(CARD.limits, CARD.by_rows, 0.0, 0.0)
    times.note_decode([10], 100)
    assert times.decode(1, 10, 10) < 0.14
    for _ in range(60):
        times.note_decode([10], 0.5)
    assert times.decode(5, 10, 10) == pytest.approx(0.5, rel=0.01)


def test_chances_follow_what_was_seen_at_each_confidence():
    acceptance = Acceptance()
    own, hard = acceptance.for_a_text(), acceptance.for_a_text()
    for number in range(400):
        acceptance.observe(0.99, own, is_hit=True)
        acceptance.observe(0.2, own, is_hit=number % 4 == 0)
    assert acceptance.chance(0.99, own) > 0.95
    assert acceptance.chance(0.2, own) == pytest.approx(0.25, abs=0.03)
    for _ in range(30):
        acceptance.observe(0.5, hard, is_hit=False)
    assert acceptance.chance(0.99, hard) < 0.4


def test_a_released_block_is_found_until_it_is_needed():
    cache = DraftCache(num_blocks=4)
    blocks = [cache.take() for _ in range(3)]
    cache.publish(10, blocks[0])
    cache.publish(11, blocks[1])
    assert cache.share([10, 99, 11]) == blocks[:1]
    cache.release(blocks)
    assert (cache.room, cache.count_known([10, 11])) == (2, 2)  # the first is still shared
    assert [cache.take(), cache.take()] == [blocks[2], blocks[1]]
    assert (cache.room, cache.count_known([10, 11])) == (0, 1)
