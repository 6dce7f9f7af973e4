"""The short form of the random traffic."""

import pytest

from tests.support.traffic import Traffic

ALWAYS = {"batched_steps", "aborts", "failures", "grammars", "scored_prompts"}
PAGED = {"preemptions", "prefix_hits", "split_steps"}


@pytest.mark.parametrize(
    ("kind", "situations"),
    [
        ("tight", {*PAGED, "evictions"}),
        ("drafting", {*PAGED, "accepted_drafts"}),
        ("static", set()),
        ("adapters", {*PAGED, "accepted_drafts", "adapted"}),
    ],
)
def test_random_traffic(engines, solo, kind, situations):
    seen = Traffic(engines(kind, "emulator"), solo, seed=kind).run(steps=600)
    assert set(+seen) >= ALWAYS | situations
