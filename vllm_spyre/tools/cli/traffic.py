"""The flags that describe traffic, for `plan` and `size`."""

import argparse

from vllm_spyre.config.tenants import read_tenants
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.settings import positive_float, positive_int
from vllm_spyre.tools.cli.engine_args import flag_type
from vllm_spyre.tools.planner import arrivals
from vllm_spyre.tools.planner.columns import USER_ROLES
from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.times import DATE_ORDERS, TIME_UNITS, Clock
from vllm_spyre.tools.planner.trace import Entry, read_trace, typical_trace

logger = get_logger(__name__)

TYPICAL_REQUESTS = 500  # with typical lengths and no --limit
_LENGTHS = ("prompt_tokens", "output_tokens", "cached_tokens")


def add_traffic_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the traffic: a trace, or typical lengths").add_argument
    whole = flag_type(positive_int)
    add("--trace", metavar="FILE", help="A CSV or JSON Lines file with one row for each request.")
    add(
        "--limit",
        type=whole,
        metavar="N",
        help=f"Replay only the first N requests. With no trace, the default is {TYPICAL_REQUESTS}.",
    )
    add(
        "--prompt-tokens", type=whole, metavar="N", help="With no trace, the length of each prompt."
    )
    add(
        "--output-tokens", type=whole, metavar="N", help="With no trace, the length of each answer."
    )
    add(
        "--cached-tokens",
        type=whole,
        metavar="N",
        help="With no trace, the length of a prefix that all prompts share.",
    )
    add(
        "--request-rate",
        type=flag_type(positive_float),
        metavar="R",
        help="The average number of requests a second. They arrive at random, or with the trace's "
        "own bursts if you add --arrivals trace.",
    )
    add(
        "--arrivals",
        choices=["trace", "at-once"],
        help="Send requests at the trace's times, or queue them all at once. `plan` queues them by "
        "default, and `size` needs `trace` or --request-rate.",
    )
    add(
        "--time-unit",
        choices=list(TIME_UNITS),
        help="The unit of the trace's times, if they are numbers. Spreadsheets count in days.",
    )
    add("--date-order", choices=DATE_ORDERS, help="How to read a date such as 01/02/2025.")
    add(
        "--column",
        type=flag_type(_column),
        action="append",
        metavar="NAME=ROLE",
        help=f"Say what a column of the trace holds. ROLE is one of {', '.join(USER_ROLES)}. "
        "Repeat the flag for each column.",
    )
    add(
        "--hash-block-tokens",
        type=whole,
        metavar="N",
        help="How many tokens each of the trace's hash_ids stands for.",
    )
    add(
        "--max-tokens",
        choices=["exact", "open"],
        default="exact",
        help="Whether each request sets max_tokens to the length of its answer (the default), or "
        "leaves it open.",
    )


def _column(text: str) -> tuple[str, str]:
    name, _, role = text.rpartition("=")
    if not name or role not in USER_ROLES:
        raise ValueError(f"use NAME=ROLE, with one of {', '.join(USER_ROLES)}")
    return name, role


def read_traffic(args: argparse.Namespace, deployment: Deployment) -> list[Entry]:
    timed, generates = args.arrivals == "trace", deployment.mode.generates
    tenants_file = deployment.settings.tenants_file
    if args.request_rate and args.arrivals == "at-once":
        raise ConfigError("--request-rate and --arrivals at-once disagree. Remove one.")
    roles = dict(args.column or ())
    about_times = {
        "--time-unit": args.time_unit,
        "--date-order": args.date_order,
        "--column NAME=arrival": "arrival" in roles.values(),
    }
    for flag, value in about_times.items():
        if value and not timed:
            raise ConfigError(f"{flag} is for the trace's own times. Add --arrivals trace.")
    if args.trace:
        _refuse(args, "gives a typical length, in place of --trace", *_LENGTHS)
        trace = read_trace(
            args.trace,
            args.limit,
            Clock(args.time_unit, args.date_order, bool(args.request_rate)) if timed else None,
            roles=roles,
            hash_block_tokens=args.hash_block_tokens,
            generates=generates,
            tenants=_listed_senders(tenants_file) if tenants_file else None,
        )
        if not any(entry.prompt_tokens and entry.output_tokens for entry in trace):
            raise ConfigError("Every request has a length of 0. Check the trace's columns.")
        # A request that failed or was aborted before its first token still brings its prompt.
        trace = [entry._replace(output_tokens=entry.output_tokens or 1) for entry in trace]
        if args.scheduling_policy != "priority":
            trace = _without_priorities(trace)
    else:
        trace = _typical(args, args.limit or TYPICAL_REQUESTS, generates)
    if tenants_file and not any(entry.sender.tenant for entry in trace):
        logger.warning("The tenants file has no effect here: no request names a tenant.")
    if args.max_tokens == "open":
        trace = [entry._replace(is_open=True) for entry in trace]
    if args.request_rate:
        return arrivals.at_rate(trace if timed else arrivals.at_random(trace), args.request_rate)
    return trace


def _listed_senders(tenants_file: str) -> dict[str, Sender]:
    return {
        tenant.name: Sender(
            tenant.name,
            tenant.weight,
            cache=tenant.salt(None),
            has_rate_limits=bool(tenant.max_concurrent_requests or tenant.tokens_per_minute),
        )
        for tenant in read_tenants(tenants_file).by_digest.values()
    }


def _without_priorities(trace: list[Entry]) -> list[Entry]:
    if not any(entry.sender.priority for entry in trace):
        return trace
    logger.warning("The trace's priorities have no effect without --scheduling-policy priority.")
    return [entry._replace(sender=entry.sender._replace(priority=0)) for entry in trace]


def _typical(args: argparse.Namespace, count: int, generates: bool) -> list[Entry]:
    if not (args.prompt_tokens and (args.output_tokens or not generates)):
        lengths = "--prompt-tokens and --output-tokens" if generates else "--prompt-tokens"
        raise ConfigError(f"Describe the traffic, with --trace FILE or with {lengths}.")
    if args.arrivals == "trace" or args.hash_block_tokens or args.column:
        raise ConfigError("--arrivals trace, --column and --hash-block-tokens need --trace.")
    if not generates:
        _refuse(args, "is not for an encoder", *_LENGTHS[1:])
    if (cached := args.cached_tokens or 0) > args.prompt_tokens:
        raise ConfigError("--cached-tokens is a part of --prompt-tokens, so it cannot be more.")
    return typical_trace(count, args.prompt_tokens, args.output_tokens or 1, cached)


def _refuse(args: argparse.Namespace, reason: str, *names: str) -> None:
    for name in names:
        if getattr(args, name):
            raise ConfigError(f"--{name.replace('_', '-')} {reason}. Remove it.")
