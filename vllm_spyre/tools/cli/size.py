"""`vllm-spyre size`: the fewest cards that serve some traffic within targets for latency."""

import argparse
import json
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

from tqdm import tqdm

from vllm_spyre.config.limits.costs import (
    KERNEL_TIMINGS,
    PRESETS,
    CostSource,
    Measurement,
    read_costs,
)
from vllm_spyre.config.limits.profiles import find_profile
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.settings import PREFIX, positive_float
from vllm_spyre.tools.cli.card_config import (
    describe,
    planned_config,
    plotter,
    quiet,
    refuse_unmodelled,
    try_planned_config,
)
from vllm_spyre.tools.cli.drafts import add_draft_arguments, served_drafts
from vllm_spyre.tools.cli.engine_args import add_engine_arguments, flag_type
from vllm_spyre.tools.cli.main import FAILED
from vllm_spyre.tools.cli.size_output import answer_as_json, as_json, as_text
from vllm_spyre.tools.cli.traffic import add_traffic_arguments, read_traffic
from vllm_spyre.tools.planner.arrivals import rate_of
from vllm_spyre.tools.planner.candidates import (
    Candidate,
    continuous_groups,
    listed_cards,
    shape_groups,
)
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.replay import frozen_heap
from vllm_spyre.tools.planner.report import duration
from vllm_spyre.tools.planner.sizing import Answer, Search
from vllm_spyre.tools.planner.stretches import Stretch
from vllm_spyre.tools.planner.targets import FIRST_TOKEN, TOKEN_GAP, Targets
from vllm_spyre.tools.planner.trials import Question, Show, show_nothing

logger = get_logger(__name__)

SEARCHED_FLAGS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")
FULL_BATCH_GAP = 1.4  # times a chunk plus a decode call: a gap with room for a full batch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the targets, at p99").add_argument
    positive = flag_type(positive_float)
    add(
        FIRST_TOKEN,
        type=positive,
        metavar="S",
        required=True,
        help="The longest wait for the first token, or for an embedder's or a reranker's answer.",
    )
    add(
        TOKEN_GAP,
        type=positive,
        metavar="S",
        help="The longest gap between two tokens. A model that generates text needs this.",
    )
    add_traffic_arguments(parser)
    add = parser.add_argument
    add(
        "--costs",
        metavar="NAME|FILE",
        help=f"How long the card's calls take: a preset ({', '.join(PRESETS)}), or a file from "
        f"`check --run --save-costs`. The default is {KERNEL_TIMINGS.name}.",
    )
    add("--json", action="store_true", help="Print the answer as JSON.")
    add("--plot", type=Path, metavar="FILE", help="Draw load and latency, as .png, .svg or .pdf.")
    add_draft_arguments(parser)
    add_engine_arguments(parser)
    parser.set_defaults(tensor_parallel_size=None, data_parallel_size=None)


@frozen_heap()
def run(args: argparse.Namespace) -> int:
    plot = args.plot and plotter(args.plot)
    if args.data_parallel_size is not None:
        raise ConfigError("size chooses --data-parallel-size. Remove it, or use `vllm-spyre plan`.")
    if not (args.request_rate or args.arrivals == "trace"):
        raise ConfigError("Give --request-rate, or --arrivals trace for the trace's own pace.")
    refuse_unmodelled(args)
    deployment = _smallest_deployment(args)
    source = read_costs(args.costs or deployment.settings.costs or KERNEL_TIMINGS.name)
    question = _question(args, deployment)
    groups = _candidates(args, deployment, source, question)
    search_under = partial(_search, args, deployment, question, groups)
    sources = [source] if isinstance(source, Measurement) else list(PRESETS.values())
    slow = [other for other in sources if other is not source and question.is_long]
    with _process_pool() as pool:
        futures = {other: pool.submit(_count_cards, search_under, other) for other in slow}
        with _progress() as show:
            search = search_under(source, show)
            search.trim()
            best = search.best
            answer, cards = None, None
            if best:
                served = _served(best, source) | served_drafts(args)
                answer = answer_as_json(best, served, args.model_name, source)
                cards = best.cards
            while wait(futures.values(), timeout=0.5).not_done:
                show("Waiting for the counts under the other presets")
            known = {source: cards, **{s: f.result() for s, f in futures.items()}}
            counts = {
                s.name: known[s] if s in known else _count_cards(search_under, s, show)
                for s in sources
            }

    data = as_json(search, answer, counts)
    print(
        json.dumps(data, indent=2) if args.json else as_text(args.model_name, search, source, data)
    )
    if not best:
        print(f"vllm-spyre size: {data['out_of_reach']}", file=sys.stderr)
        return FAILED
    _warn_of_doubts(args, best, source)
    if plot:
        setup = describe(best.trials.deployment, best.replicas)
        title = f"{Path(args.model_name).name} on {best.cards} card(s)\n{setup}"
        peak = Stretch(data["decided_by"]["first_request"] - 1, data["decided_by"]["last_request"])
        plot.plot_load(question.trace, best.replay.record, question.targets, peak, title, args.plot)
    return 0


@contextmanager
def _process_pool() -> Iterator[ProcessPoolExecutor]:
    """It forks on first use, so that vLLM is not imported again. Its processes end with it."""
    others = set(multiprocessing.active_children())
    fork, ignore_sigint = multiprocessing.get_context("fork"), (signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(len(PRESETS) - 1, fork, signal.signal, ignore_sigint) as pool:
        try:
            yield pool
        except BrokenExecutor:
            raise OSError("A search's process died, perhaps for want of memory.") from None
        finally:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()


@contextmanager
def _progress() -> Iterator[Show]:
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(bar_format="{elapsed} {desc}", mininterval=interval, miniters=1, leave=False) as bar:

        def show(text: str) -> None:
            bar.set_description_str(text, refresh=False)
            bar.update()

        yield show


def _search(
    args: argparse.Namespace,
    deployment: Deployment,
    question: Question,
    groups: Sequence[Sequence[Candidate]],
    source: CostSource,
    show: Show,
) -> Search:
    """Replays are slow, so the candidates that are likeliest to win go first."""

    def is_unlikely(candidate: Candidate) -> bool:
        shortest = _shortest_gap(source, deployment, candidate.tensor_parallel)
        return candidate.stalls_streams != (shortest > (question.targets.token_gap or inf))

    name = Path(source.name).name
    search = Search(
        replace(question, show=lambda text: show(f"{name}, {text}"), hard_stretches=[]),
        lambda candidate: try_planned_config(args, _choice(candidate, source)),
    )
    search.run([sorted(group, key=is_unlikely) for group in groups])
    return search


def _count_cards(
    search_under: Callable[[CostSource, Show], Search],
    source: CostSource,
    show: Show = show_nothing,
) -> int | None:
    search = search_under(source, show)
    if any(search.question.most_hits):  # only then can the whole trace need fewer than a stretch
        search.trim()
    return search.best.cards if search.best else None


def _shortest_gap(source: CostSource, deployment: Deployment, cards: int) -> float:
    """One chunk and one decode call: the shortest gap across which a prompt can advance."""
    placed = replace(deployment, tensor_parallel=cards)
    costs = source.costs_on(placed, deployment.limits.max_prefill_tokens)
    return costs.prefill_call_seconds + costs.decode_call_seconds


def _smallest_deployment(args: argparse.Namespace) -> Deployment:
    """On the fewest cards that start: a large model may need several."""
    given, refusals = args.tensor_parallel_size, []
    for cards in (1, 2, 4) if given is None else (given,):
        choice = Choice({"tensor_parallel_size": cards}, {f"{PREFIX}REQUIRE_KNOWN_CONFIG": "0"})
        if not isinstance(card := try_planned_config(args, choice), str):
            return card.deployment
        refusals.append(card)
    raise ConfigError(refusals[0])


def _question(args: argparse.Namespace, deployment: Deployment) -> Question:
    generates = deployment.mode.generates
    if generates and not args.token_gap_seconds:
        raise ConfigError(f"A decoder has two targets. Give {TOKEN_GAP} too.")
    if args.token_gap_seconds and not generates:
        logger.warning("%s has no effect: an encoder gives its answer whole.", TOKEN_GAP)
    if deployment.settings.token_gap_seconds or not deployment.settings.cp_interleave_steps:
        raise ConfigError(
            f"size chooses {PREFIX}TOKEN_GAP_SECONDS and {PREFIX}CP_INTERLEAVE_STEPS. Unset them."
        )
    trace = read_traffic(args, deployment)
    if not (rate := args.request_rate or rate_of(trace)):
        raise ConfigError(
            "The trace's requests all arrive at one time. Use --request-rate instead."
        )
    targets = Targets(args.first_token_seconds, args.token_gap_seconds if generates else None)
    return Question(trace, rate, targets)


def _candidates(
    args: argparse.Namespace, deployment: Deployment, source: CostSource, question: Question
) -> Sequence[Sequence[Candidate]]:
    with quiet(args, logging.WARNING):  # the winner's start-up gives any warning
        profile = find_profile(deployment.model, deployment.settings.model_config_file)
    sizes = listed_cards(profile, deployment.mode)
    given = {name: value for name in SEARCHED_FLAGS if (value := getattr(args, name))}
    # Such a file cannot be scaled to other cards or chunks.
    is_unlabelled = isinstance(source, Measurement) and source.setup is None
    if args.tensor_parallel_size:
        sizes = [args.tensor_parallel_size]
    elif is_unlabelled and len(sizes) > 1:
        raise ConfigError(
            f"{source.name} does not say on how many cards it was measured. Give that count as "
            "--tensor-parallel-size."
        )
    if not deployment.mode.is_paged:
        longest = max(entry.prompt_tokens for entry in question.trace)
        return [g for cards in sizes for g in shape_groups(deployment, profile, cards, longest)]
    if is_unlabelled or "VLLM_DT_CHUNK_LEN" in os.environ:
        given["max_num_batched_tokens"] = deployment.limits.chunk_size
    gap = args.token_gap_seconds
    return [group for cards in sizes for group in continuous_groups(profile, cards, given, gap)]


def _choice(candidate: Candidate, source: CostSource) -> Choice:
    cards = {"tensor_parallel_size": candidate.tensor_parallel}
    return Choice(cards, {f"{PREFIX}COSTS": source.name}) | candidate.choice


def _served(best: Answer, source: CostSource) -> Choice:
    """The settings to print. Only continuous batching reads costs, so others leave them out."""
    candidate = best.trials.candidate
    choice = _choice(candidate, source)
    if best.trials.deployment.mode.is_paged:
        return choice
    return Choice(choice.flags, candidate.choice.variables)


def _warn_of_doubts(args: argparse.Namespace, best: Answer, source: CostSource) -> None:
    with quiet(args):
        planned_config(args, _served(best, source))  # logs all that its start would warn of
    deployment, gap = best.trials.deployment, args.token_gap_seconds
    shortest = _shortest_gap(source, deployment, deployment.tensor_parallel)
    if deployment.mode.is_paged and shortest > gap and best.replicas > best.trials.least_replicas:
        logger.warning(
            "One chunk and one decode call take %s, so a gap of %s is met only where streams are "
            "seldom interrupted. A target of %s may need far fewer cards.",
            *(duration(shortest), duration(gap), duration(FULL_BATCH_GAP * shortest)),
        )
