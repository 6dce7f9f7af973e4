"""What `vllm-spyre size` has found, as JSON and in words.

In the JSON, `report` is what `plan` prints for the chosen command. `highest_request_rate` is the
highest at which those cards met the targets. `decided_by` is the stretch in which one replica fewer
misses, or else the hardest. `average_load` is what would do if requests came evenly, `with_a_spare`
has one replica more, and `cards_by_costs` has the count under each preset.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vllm_spyre.config.limits.costs import CostSource
from vllm_spyre.tools.cli.card_config import describe
from vllm_spyre.tools.planner.arrivals import rate_of
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.report import JSON_VERSION, duration, percentiles
from vllm_spyre.tools.planner.sizing import Answer, Search
from vllm_spyre.tools.planner.stretches import STRETCH
from vllm_spyre.tools.planner.targets import FIRST_TOKEN, TOKEN_GAP

ANSWER_KEYS = (
    *("cards", "replicas", "tensor_parallel_size", "flags", "variables", "command", "report"),
    *("highest_request_rate", "decided_by", "average_load", "with_a_spare"),
)
SEVERAL_HOSTS = "\nThat puts every replica on one host. For several hosts, see docs/deployment.md."


def answer_as_json(best: Answer, served: Choice, model: str, source: CostSource) -> dict[str, Any]:
    """The ANSWER_KEYS. The rates and the average load take further replays."""
    cards = best.trials.candidate.tensor_parallel
    why_not_fewer, stretch, _ = best.with_one_fewer or (None, None, None)
    stretch = stretch or best.replay.hardest
    highest = best.highest_rate()
    highest_with_a_spare = best.highest_rate_with_a_spare(highest)
    average = best.for_the_average_load()
    requests = best.trials.question.trace[slice(*stretch)]
    waits, rate = best.replay.record.first_token_waits[slice(*stretch)], rate_of(requests)
    return {
        "cards": best.cards,
        "replicas": best.replicas,
        "tensor_parallel_size": cards,
        **asdict(served),
        "command": served.command(model, cards, best.replicas),
        "report": best.replay.report.as_json(best.trials.costs, source),
        "highest_request_rate": highest,
        "decided_by": {
            "first_request": stretch.start + 1,
            "last_request": stretch.stop,
            "start_seconds": round(requests[0].arrival, 6),
            "end_seconds": round(requests[-1].arrival, 6),
            "request_rate": rate and float(f"{rate:.6g}"),
            "mean_prompt_tokens": round(np.mean([entry.prompt_tokens for entry in requests])),
            "modelled_first_token_seconds": percentiles(waits),
            "with_one_replica_fewer": why_not_fewer,
        },
        "average_load": {"cards": average * cards, "replicas": average},
        "with_a_spare": {
            "cards": best.cards + cards,
            "replicas": best.replicas + 1,
            "highest_request_rate": highest_with_a_spare,
        },
    }


def as_json(
    search: Search, answer: dict[str, Any] | None, cards_by_costs: dict[str, int | None]
) -> dict[str, Any]:
    question = search.question
    return {
        "version": JSON_VERSION,
        "request_rate": question.rate,
        "targets": {f"{name}_seconds": x for name, x in asdict(question.targets).items()},
        **(answer or dict.fromkeys(ANSWER_KEYS)),
        "cards_by_costs": cards_by_costs,
        "runners_up": [{"settings": label, "why": why} for label, why in search.losers.items()],
        "out_of_reach": None if answer else _why_none(search),
    }


def as_text(model: str, search: Search, source: CostSource, data: dict[str, Any]) -> str:
    question, best = search.question, search.best
    flags = (FIRST_TOKEN, TOKEN_GAP) if question.targets.token_gap else (FIRST_TOKEN,)
    where = f", in any {STRETCH} requests in a row" if len(question.trace) > STRETCH else ""
    where += ", and for each tenant" if question.groups else ""
    parts = [
        f"{Path(model).name}, for {len(question.trace):,} requests at {question.rate:.3g} a "
        f"second\nTargets: {' and '.join(map(question.targets.in_words, flags))} at p99{where}"
    ]
    if best:
        deployment = best.trials.deployment
        parts += [
            f"{best.cards} card(s): {describe(deployment, best.replicas)}\n"
            f"They meet the targets up to {data['highest_request_rate']:.3g} requests a second.",
            _reasons(best, data),
            f"Serve with this, beside any other flags and variables that you gave:\n"
            f"  {data['command']}" + (SEVERAL_HOSTS if best.replicas > 1 else ""),
            best.replay.report.as_text(best.trials.costs, source, deployment.mode),
        ]
    else:
        parts.append("No count of cards will do.")
    if len(counts := data["cards_by_costs"]) > 1:
        rows = {name: f"{n or 'no count of'} card(s)" for name, n in counts.items()}
        rows[source.name] += ", on which this answer rests"
        parts.append(
            _table("A card's speed is inferred, and `check --run` measures it. By preset:", rows)
        )
    if search.losers:
        parts.append(_table("Runners-up:" if best else "Tried:", _folded(search.losers)))
    return "\n\n".join(parts)


def _reasons(best: Answer, data: dict[str, Any]) -> str:
    peak, spare = data["decided_by"], data["with_a_spare"]
    pace = f"{peak['request_rate']:.3g} a second" if peak["request_rate"] else "all at once"
    lines = {
        "Hardest stretch": f"requests {peak['first_request']:,} to {peak['last_request']:,}, "
        f"{peak['start_seconds']:,.0f} to {peak['end_seconds']:,.0f} s in: {pace}, with prompts of "
        f"{peak['mean_prompt_tokens']:,} tokens",
        "One replica fewer": (miss := best.with_one_fewer)
        and miss.why + (" there, which decides the count" if miss.stretch else ""),
        "Average load": f"{data['average_load']['cards']} card(s) would do, if the requests came "
        "evenly",
        "With a spare": f"{spare['cards']} card(s) let one replica fail. With all of them up, "
        f"they serve about {spare['highest_request_rate']:.3g} requests a second",
    }
    return "\n".join(f"{label:18}{text}" for label, text in lines.items() if text)


def _why_none(search: Search) -> str:
    targets = search.question.targets
    reasons = [
        f"{flag} is out of reach: even with a replica to itself, no request is sure of "
        f"{targets.in_words(flag)}. The best p99 is {duration(seconds)}, with {label}."
        for flag, (seconds, label) in (search.out_of_reach or {}).items()
    ]
    if not reasons and search.out_of_reach is None:
        label, why = next(iter(search.losers.items()))
        fix = " Shorten those, or take them out of the trace." if why.startswith("refuses") else ""
        reasons = [f"No setting serves every request: {label} {why.rstrip('.')}.{fix}"]
    elif not reasons:
        reasons = [f"No setting meets {FIRST_TOKEN} and {TOKEN_GAP} together. Loosen one."]
    if TOKEN_GAP in (search.out_of_reach or {}) and search.drafts_take_time:
        reasons.append("Drafting lengthens each gap, so try fewer drafts, or none.")
    return " ".join(["No count of cards will do.", *reasons])


def _folded(losers: dict[str, str]) -> dict[str, str]:
    """Leaves out each variation that lost for the same reason as its listed limits."""
    return {
        label: why
        for label, why in sorted(
            losers.items(), key=lambda loser: loser[0].split(", ")[0], reverse=True
        )
        if losers.get(label.rpartition(", ")[0]) != why
    }


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in rows.items())])
