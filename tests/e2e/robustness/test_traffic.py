"""The short form of the random traffic."""

import pytest

from harness.engines import worker_of
from tests.support.traffic import Traffic

ALWAYS = {"batched_steps", "aborts", "failures", "grammars", "scored_prompts"}
PAGED = {"preemptions", "prefix_hits", "split_steps"}


@pytest.mark.parametrize(
    ("kind", "situations"),
    [
        ("tight", {*PAGED, "evictions"}),
        ("drafting", {*PAGED, "accepted_drafts"}),
        ("static", set()),
        ("draft model", {*PAGED, "accepted_drafts", "adapted", "evictions"}),
    ],
)
def test_random_traffic(engines, solo, kind, situations):
    seen = Traffic(llm := engines(kind, "emulator"), solo, seed=kind).run(steps=600)
    assert not worker_of(llm).runner.proposer.usage().failures
    assert set(+seen) >= ALWAYS | situations
