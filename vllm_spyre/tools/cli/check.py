"""`vllm-spyre check`: will this start, and with what? With --run: does it answer rightly?"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from math import isfinite
from pathlib import Path
from typing import Any

from vllm_spyre.backend.sendnn.cards import named_cards
from vllm_spyre.backend.sendnn.manifest import installed_versions
from vllm_spyre.backend.sendnn.variables import SIMULATOR, compiler_variables
from vllm_spyre.config.limits.costs import Setup, save_costs
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.config.limits.unlisted import evidence_for
from vllm_spyre.config.summary import choices, programs, summarise
from vllm_spyre.config.tenants import read_tenants
from vllm_spyre.deployment import NARROW_HEAD, Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.frontend.launch import refuse_what_undoes_tenants
from vllm_spyre.settings import read_settings
from vllm_spyre.tools.cli.card_config import card_config
from vllm_spyre.tools.cli.check_run import run_acceptance_test
from vllm_spyre.tools.cli.engine_args import ONE_ENGINE, add_engine_arguments, engine_config
from vllm_spyre.tools.cli.engines import rehearse_start
from vllm_spyre.tools.cli.server_flags import check_server_flags
from vllm_spyre.tools.planner.choice import Choice

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="Print the findings as JSON.")
    add(
        "--for-card",
        action="store_true",
        help="Check a deployment on cards, from a host that has none. It needs only config.json.",
    )
    add = parser.add_argument_group("the acceptance test").add_argument
    add(
        "--run",
        action="store_true",
        help="Start the engine, and compare its results with those of plain PyTorch.",
    )
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="The largest difference that passes. The default depends on the precision.",
    )
    add(
        "--save-costs",
        type=Path,
        metavar="FILE",
        help="Save how long the calls took, for the --costs of `size` and `plan`.",
    )
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_own_flags(args)
    check_server_flags(args)
    refuse_what_undoes_tenants(args)
    tenants_file = read_settings().tenants_file
    tenants = list(read_tenants(tenants_file).names) if tenants_file else None
    if args.for_card:
        all_engines = Choice({name: getattr(args, name) for name in ONE_ENGINE})
        deployment = card_config(args, all_engines).deployment
        deployment = replace(deployment, sources={**deployment.sources, "backend": "--for-card"})
    else:
        config = engine_config(args)
        deployment = Deployment.stored_in(config.additional_config)
        if args.save_costs and not deployment.mode.generates:
            raise ConfigError("Costs can be measured for decoders only. Remove --save-costs.")
        rehearse_start(config, deployment)
    findings = {**_findings(deployment), "judging": _subject(args, deployment), "tenants": tenants}
    if not args.json:
        print(_as_text(findings, deployment), flush=True)

    verdict = run_acceptance_test(args, deployment) if args.run else None
    if args.json:
        print(json.dumps({**findings, "run": verdict and verdict.as_json()}, indent=2))
    else:
        print(verdict.as_text() if verdict else f"\n{_outlook(deployment)}")
    if args.save_costs and verdict:
        if verdict.costs and verdict.passed:
            save_costs(verdict.costs, Setup.of(deployment, deployment.limits), args.save_costs)
        else:
            print(f"{args.save_costs} was not written: no timings to trust.", file=sys.stderr)
    return int(verdict is not None and not verdict.passed)


def _subject(args: argparse.Namespace, deployment: Deployment) -> str:
    backend = deployment.backend
    if args.for_card:
        return "cards that are not here, from config.json. Other files and this host are left out."
    if backend.needs_sendnn:
        return "this host, for its cards."
    what = "an emulated card on this host's CPU" if backend.compiles else "this host's CPU"
    return f"{what}. For cards that are not here, add --for-card."


def _check_own_flags(args: argparse.Namespace) -> None:
    if args.run and args.for_card:
        raise ConfigError("--run needs the cards, which --for-card says are absent. Remove one.")
    if not args.run and (args.tolerance is not None or args.save_costs):
        raise ConfigError("--tolerance and --save-costs need --run.")
    if args.tolerance is not None and not (isfinite(args.tolerance) and args.tolerance > 0):
        raise ConfigError(f"--tolerance is {args.tolerance}, but must be a number above 0.")
    if (path := args.save_costs) and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ConfigError(f"--save-costs {path} must name a file in a folder that can be written.")


def _findings(deployment: Deployment) -> dict[str, Any]:
    budget = memory_budget(deployment, deployment.limits)
    for_compiler = compiler_variables(deployment, os.environ)
    return {
        "version": JSON_VERSION,
        "packages": installed_versions(),
        "backend": deployment.backend.name,
        "cards": named_cards(os.environ),
        "architecture": deployment.model.architecture,
        "evidence": evidence_for(deployment),
        "profile": deployment.profile,
        "mode": deployment.mode,
        "tensor_parallel": deployment.tensor_parallel,
        "choices": {name: {"value": v, "source": s} for name, v, s in choices(deployment)},
        "merged_adapter": deployment.settings.lora_adapter,
        "adapters": list(deployment.adapters.named) if deployment.adapters else [],
        "attention": deployment.attention,
        "dtype": deployment.dtype,
        "kv_dtype": deployment.kv_dtype,
        "programs": programs(deployment),
        "unlisted": list(deployment.unlisted),
        "compiler_variables": for_compiler if deployment.backend.compiles else {},
        "memory": {**asdict(budget), "total": budget.total, "available": deployment.memory},
        "draft_model": deployment.drafter and _drafter_findings(deployment.drafter),
    }


def _drafter_findings(drafter: Deployment) -> dict[str, Any]:
    budget = memory_budget(drafter, drafter.limits)
    return {
        "architecture": drafter.model.architecture,
        "weights": drafter.settings.cpu_weights or drafter.dtype,
        "threads": drafter.threads,
        "max_model_len": drafter.limits.max_model_len,
        "memory": {**asdict(budget), "total": budget.total},
    }


def _outlook(deployment: Deployment) -> str:
    is_narrow = deployment.mode.generates and deployment.head_size == NARROW_HEAD
    if deployment.backend.compiles and is_narrow:
        return "In doubt: the card's compiler has refused heads of 64. Nothing else was found."
    return "OK: nothing found that would stop a start."


def _needs_of_the_host(findings: dict[str, Any], deployment: Deployment) -> Iterator[str]:
    """What --for-card cannot judge, and is easy to overlook."""
    if not deployment.backend.needs_sendnn:
        return
    if (engines := deployment.engines_on_host) > 1:
        yield f"  {engines} engines need {deployment.ranks_on_host} cards in one host."
    if findings["compiler_variables"].get("FLEX_COMPUTE") == SIMULATOR:
        yield "  Set FLEX_COMPUTE=SENTIENT to use cards, and not IBM's simulator."


def _as_text(findings: dict[str, Any], deployment: Deployment) -> str:
    packages = [f"{name} {version or '-'}" for name, version in findings["packages"].items()]
    lists = {
        "Programs to compile": findings["programs"],
        "Compiler variables": [
            f"{name}={shlex.quote(value)}" for name, value in findings["compiler_variables"].items()
        ],
        "Not known to work on a card": findings["unlisted"],
        "Tenants": findings["tenants"],
    }
    return "\n".join(
        [
            f"Judging {findings['judging']}",
            f"Packages: {', '.join(packages)}",
            f"Cards: {', '.join(findings['cards']) or 'none named by the environment'}",
            *_needs_of_the_host(findings, deployment),
            f"Model: {findings['architecture']} on {deployment.tensor_parallel} rank(s)",
            f"Evidence on the card's path: {findings['evidence']}",
            f"Profile: {deployment.profile or 'none'}",
            summarise(deployment),
            *("\n  ".join([f"{title}:", *lines]) for title, lines in lists.items() if lines),
        ]
    )
