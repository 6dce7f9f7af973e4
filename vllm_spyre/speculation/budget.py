"""How many drafts pay, for given chances and costs. The engine and the planner both use this."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

# Costs and chances are estimates, so drafting has to promise this much more than it costs.
LEAST_GAIN = 1.05

# The seconds of a step of the target, given how many drafts it holds beside one row for each text.
StepSeconds = Callable[[int], float]


class Plan(NamedTuple):
    depth: int  # drafts for each text
    tokens_per_second: float  # of the whole batch


def best_plan(
    texts: int, rates: Sequence[float], most: int, step: StepSeconds, round_seconds: float
) -> Plan:
    """`rates` has the rate of acceptance for each of the `texts` that can be drafted for.

    A round gives each of those one more draft. A draft counts only if all before it do.
    """
    undrafted = best = Plan(0, texts / step(0))
    tokens = float(texts)
    for depth in range(1, most + 1) if rates else ():
        tokens += sum(rate**depth for rate in rates)
        speed = tokens / (step(depth * len(rates)) + depth * round_seconds)
        if speed > max(best.tokens_per_second, LEAST_GAIN * undrafted.tokens_per_second):
            best = Plan(depth, speed)
    return best


def drafts_to_send(
    chances: Sequence[Sequence[float]], step: StepSeconds, tokens_per_second: float
) -> list[int]:
    """How many of each text's drafts to check: those that yield more than their time would.

    `chances` has, for each text, the chance that each draft is reached and accepted.
    """
    ranked = sorted((-chance, text) for text, own in enumerate(chances) for chance in own)
    tokens = accumulate((-chance for chance, _ in ranked), initial=0.0)
    gains = [more - step(count) * tokens_per_second for count, more in enumerate(tokens)]
    counts = [0] * len(chances)
    for _, text in ranked[: gains.index(max(gains))]:
        counts[text] += 1
    return counts
