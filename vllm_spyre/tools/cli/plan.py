"""`vllm-spyre plan`: the work that a trace would send to the card."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import count
from pathlib import Path

from tqdm import tqdm

from vllm_spyre.config.limits.costs import (
    KERNEL_TIMINGS,
    PRESETS,
    ROOFLINE,
    CostSource,
    Measurement,
    Setup,
    read_costs,
)
from vllm_spyre.config.limits.sizing import CARD_MAX_CONTEXT
from vllm_spyre.deployment import Costs, Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.cli.card_config import (
    describe,
    planned_config,
    plotter,
    quiet,
    refuse_unmodelled,
    try_planned_config,
)
from vllm_spyre.tools.cli.drafts import add_draft_arguments, served_drafts
from vllm_spyre.tools.cli.engine_args import add_engine_arguments
from vllm_spyre.tools.cli.traffic import add_traffic_arguments, read_traffic
from vllm_spyre.tools.planner.arrivals import rate_of
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.replay import (
    Replay,
    count_too_long,
    describe_length_limit,
    frozen_heap,
)
from vllm_spyre.tools.planner.report import Report
from vllm_spyre.tools.planner.standalone import CardConfig
from vllm_spyre.tools.planner.suggest import Suggester
from vllm_spyre.tools.planner.trace import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suggest", action="store_true", help="Also search for the cheapest settings.")
    add("--json", action="store_true", help="Print the figures as JSON.")
    add("--plot", type=Path, metavar="FILE", help="Draw the schedule, as .png, .svg or .pdf.")
    add_traffic_arguments(parser)
    add = parser.add_argument_group("how long the card's calls take").add_argument
    add(
        "--costs",
        metavar="NAME|FILE",
        help=f"A preset ({', '.join(PRESETS)}), or a file from `check --run --save-costs`. The "
        f"default is {ROOFLINE.name}, which is a best case, or {KERNEL_TIMINGS.name} if the token "
        "gap has a target. The flags below override its parts.",
    )
    for flag, meaning in {
        "--prefill-call-seconds": "The fixed time of a prefill call.",
        "--decode-call-seconds": "The fixed time of a decode call.",
        "--kv-token-seconds": "The time that each padded token of context adds to a decode call.",
        "--prefill-kv-token-seconds": "The time that each token of context adds to a prefill call.",
    }.items():
        add(flag, type=float, metavar="S", help=meaning)
    add_draft_arguments(parser)
    add_engine_arguments(parser)


@frozen_heap()
def run(args: argparse.Namespace) -> int:
    plot = args.plot and plotter(args.plot)
    replicas = args.data_parallel_size
    if replicas < 1:
        raise ConfigError("--data-parallel-size must be 1 or more.")
    refuse_unmodelled(args)
    with quiet(args):
        card = planned_config(args)
    deployment = card.deployment
    if args.suggest and not deployment.mode.generates:
        raise ConfigError(
            "--suggest is for decoders. `vllm-spyre size` chooses an encoder's shape."
        )
    trace = read_traffic(args, deployment)
    source = _cost_source(args, deployment)
    _require_a_served_request(card, trace)

    record = _replay(card, source, trace, replicas, "Replaying")
    report = Report.of(record, trace)
    costs = source.costs_on(deployment, deployment.limits.max_prefill_tokens)
    heading = f"{Path(args.model_name).name}: {describe(deployment, replicas)}"
    data = report.as_json(costs, source)
    text = f"{heading}\n\n{report.as_text(costs, source, deployment.mode)}"
    if source is ROOFLINE:
        text += f"\n\nReal cards are slower: try --costs {KERNEL_TIMINGS.name}."
    if args.suggest:
        data["suggestion"], advice = _suggest(args, card, source, trace)
        text += f"\n\n{advice}"
    print(json.dumps(data, indent=2) if args.json else text)
    if plot:
        plot.plot_schedule(record, deployment.limits, heading, args.plot)
    return 0


def _cost_source(args: argparse.Namespace, deployment: Deployment) -> CostSource:
    settings, setup = deployment.settings, Setup.of(deployment, deployment.limits)
    default = KERNEL_TIMINGS if settings.token_gap_seconds else ROOFLINE
    source = read_costs(args.costs or settings.costs or default.name)
    if given := {f.name: x for f in fields(Costs) if (x := getattr(args, f.name)) is not None}:
        costs = replace(source.costs_on(deployment, setup.prefill_tokens), **given)
        return Measurement("flags", costs, setup)
    if isinstance(source, Measurement):
        return replace(source, setup=source.setup or setup)
    return source


def _require_a_served_request(card: CardConfig, trace: Sequence[Entry]) -> None:
    mode = card.deployment.mode
    real = [entry for entry in trace if entry.prompt_tokens]
    if count_too_long(real, card) < len(real):
        return
    prompt, output, *_ = min(real, key=lambda entry: entry.prompt_tokens + entry.output_tokens)
    answer = f" and an answer of {output:,}" if mode.generates else ""
    fix = "Set longer shapes with VLLM_SPYRE_WARMUP_*, if the model takes them"
    if mode.is_paged:
        fix = f"Raise --max-model-len, to {CARD_MAX_CONTEXT} at most, or --tensor-parallel-size"
    raise ConfigError(
        f"Every request is over {describe_length_limit(card)}, and would be refused. The shortest "
        f"has a prompt of {prompt:,} tokens{answer}. {fix}."
    )


def _replay(
    card: CardConfig, source: CostSource, trace: Sequence[Entry], replicas: int, title: str
) -> Record:
    deployment = card.deployment
    costs = source.costs_on(deployment, deployment.limits.max_prefill_tokens)
    if deployment.settings.token_gap_seconds and not deployment.settings.costs:
        card = card.with_scheduler_costs(costs)  # the target is held at the plan's own costs
    replay = Replay(card, costs, trace, replicas)
    wait = 0.2 if sys.stderr.isatty() else 10
    with tqdm(desc=title, total=len(trace), unit="req", mininterval=wait, leave=False) as bar:
        for done in replay.run():
            bar.update(done - bar.n)
    return replay.record


def _suggest(
    args: argparse.Namespace, card: CardConfig, source: CostSource, trace: Sequence[Entry]
) -> tuple[dict, str]:
    present, replicas = card.deployment, args.data_parallel_size
    numbers = count(1)

    def evaluate(choice: Choice) -> Report | None:
        if isinstance(trial := try_planned_config(args, choice), str):
            return None
        title = f"Trying setting {next(numbers)} (--limit makes this quicker)"
        return Report.of(_replay(trial, source, trace, replicas, title), trace)

    suggester = Suggester(evaluate, timed=rate_of(trace) is not None)
    if present.mode.is_paged:
        best = suggester.continuous(present.limits)
    else:
        best = suggester.static(trace, min(card.max_model_len, CARD_MAX_CONTEXT))
    with quiet(args):
        planned_config(args, best.choice)  # warns if no profile lists the winner
    served = best.choice | served_drafts(args)
    command = served.command(args.model_name, present.tensor_parallel, replicas)
    data = {**asdict(served), "command": command, "report": best.report.figures()}
    return data, (
        f"The best settings for these {len(trace):,} requests:\n{suggester.table(best)}\n\n"
        f"Use, beside any other flags and variables that you gave:\n  {command}"
    )
