"""The parts of a trace in which targets must hold, and smaller traces that stand for all of it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_spyre.tools.planner.trace import Entry

STRETCH = 500  # requests in a row
LEAD_IN, LEAD_OUT = 250, 50  # the requests around a stretch, which fill queues and caches
SAMPLE = 1000  # requests that stand for the average load


class Stretch(NamedTuple):
    start: int
    stop: int

    def __str__(self) -> str:
        return f"requests {self.start + 1:,} to {self.stop:,}"


def sums(values: np.ndarray) -> np.ndarray:
    """Over each stretch, by its start. A shorter trace is one stretch."""
    totals, size = np.append(0, np.cumsum(values)), min(STRETCH, len(values))
    return totals[size:] - totals[:-size]


def highest(scores: np.ndarray, requests: int, count: int) -> list[Stretch]:
    """The `count` stretches with the highest scores, of which none overlap."""
    scores, found = scores.astype(float), list[Stretch]()
    while len(found) < count and scores.max() > -np.inf:
        ties = np.append(scores[(first := int(scores.argmax())) :] == scores[first], False)
        start = first + (int(ties.argmin()) - 1) // 2  # so that what is late lies in its middle
        found.append(Stretch(start, min(start + STRETCH, requests)))
        scores[max(start - STRETCH + 1, 0) : start + STRETCH] = -np.inf
    return found


def busiest(trace: Sequence[Entry]) -> list[Stretch]:
    """Those with the most prompt tokens a second, and with the most output tokens."""
    prompts, outputs, arrivals = np.array([entry[:3] for entry in trace]).T
    seconds = sums(np.diff(arrivals, prepend=0)) + 1e-9
    found = [highest(sums(tokens) / seconds, len(trace), 1)[0] for tokens in (prompts, outputs)]
    return list(dict.fromkeys(found))


def surroundings(trace: Sequence[Entry], stretch: Stretch, lead_seconds: float) -> slice:
    earlier = trace[stretch.start].arrival - lead_seconds
    by_time = bisect_left(trace, earlier, key=lambda entry: entry.arrival)
    return slice(max(min(stretch.start - LEAD_IN, by_time), 0), stretch.stop + LEAD_OUT)


def with_hits(trace: Sequence[Entry], hits: Sequence[int] | np.ndarray) -> list[Entry]:
    """Requests that hit the cache for so many tokens, in any order and among any others."""
    return [
        entry._replace(shared=((0, int(hit)),) if hit else ())
        for entry, hit in zip(trace, hits, strict=True)
    ]


def sample(trace: Sequence[Entry], hits: Sequence[int] | np.ndarray) -> Sequence[Entry]:
    """Requests from all over the trace, in mixed order. Each length has its share."""
    if len(trace) <= SAMPLE:
        return trace
    by_size = sorted(with_hits(trace, hits), key=_size_and_tenant)
    places = (np.arange(SAMPLE) + 0.5) * len(trace) // SAMPLE
    return [by_size[int(place)] for place in np.random.default_rng(0).permutation(places)]


def _size_and_tenant(entry: Entry) -> tuple[int, int, str]:
    """Tenants that take turns with equal lengths would otherwise be sampled unevenly."""
    return entry.prompt_tokens, entry.output_tokens, entry.sender.tenant or ""
