"""The flags that describe drafts, for `plan` and `size`."""

import argparse
from contextlib import suppress
from math import inf
from typing import Any

from vllm_spyre.config.checkpoint.repository import DRAFT_FIELDS, NGRAM
from vllm_spyre.errors import ConfigError
from vllm_spyre.settings import positive_float
from vllm_spyre.tools.cli.engine_args import flag_type
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.drafting import DrafterFigures

ACCEPTANCE, SPEED = "--draft-acceptance", "--draft-tokens-per-second"
PROMPT_SPEED = "--draft-prompt-tokens-per-second"
PROMPT_SPEEDUP = 10  # unless it is given: how much faster a drafter reads than it writes
SHORT_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def add_draft_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafts, with --speculative-config").add_argument
    positive = flag_type(positive_float)
    add(
        ACCEPTANCE,
        type=flag_type(_chance),
        metavar="RATE",
        help="The chance, from 0 to 1, that a draft is accepted once those before it have been.",
    )
    add(
        SPEED,
        type=positive,
        metavar="N",
        help="How fast the draft model generates for one request.",
    )
    add(
        PROMPT_SPEED,
        type=positive,
        metavar="N",
        help=f"How fast it reads a prompt. The default is {PROMPT_SPEEDUP} times {SPEED}.",
    )


def read_drafter(args: argparse.Namespace) -> DrafterFigures | None:
    asked, speed = _asked(args), args.draft_tokens_per_second
    speeds = {SPEED: speed, PROMPT_SPEED: args.draft_prompt_tokens_per_second}
    if not asked:
        figures = {ACCEPTANCE: args.draft_acceptance, **speeds}
        _refuse(figures, "needs --speculative-config. Add that, as `vllm serve` would get it")
        return None
    if not _is_ngram(asked):
        _check_draft_model(asked)
    if args.draft_acceptance is None:
        raise ConfigError(
            f"Lengths do not say which drafts hit. Give {ACCEPTANCE} too, such as 0.7"
            + ("." if speed or _is_ngram(asked) else f", and {SPEED}.")
        )
    if _is_ngram(asked):
        _refuse(speeds, "is for a draft model, and n-gram drafts take no time. Remove it")
        return DrafterFigures(args.draft_acceptance)
    if not speed:
        raise ConfigError(f"A draft model takes time. Give {SPEED} too: its speed for one text.")
    prompt_speed = speeds[PROMPT_SPEED] or PROMPT_SPEEDUP * speed
    context = asked.get("max_model_len", inf)
    return DrafterFigures(args.draft_acceptance, speed, prompt_speed, context)


def served_drafts(args: argparse.Namespace) -> Choice:
    """For a command that serves what was planned."""
    return Choice({"speculative_config": asked} if (asked := _asked(args)) else {})


def without_a_draft_model(args: argparse.Namespace) -> Choice:
    """N-gram drafts give the card the same rows and limits, and need no files."""
    if not (asked := _asked(args)) or _is_ngram(asked):
        return Choice()
    ngram = {"method": "ngram", "num_speculative_tokens": asked["num_speculative_tokens"]}
    return Choice({"speculative_config": ngram, **dict.fromkeys(SHORT_FLAGS)})


def _asked(args: argparse.Namespace) -> dict[str, Any]:
    if not isinstance(given := args.speculative_config or {}, dict):
        raise ConfigError("--speculative-config must be a JSON object.")
    asked = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    for name, key in SHORT_FLAGS.items():
        if (value := getattr(args, name)) is not None:
            if key in asked:
                flag = f"--{name.replace('_', '-')}"
                raise ConfigError(f"{flag} and --speculative-config both set {key}. Remove one.")
            asked[key] = value
    return asked


def _is_ngram(asked: dict[str, Any]) -> bool:
    return asked.get("method", asked.get("model")) in NGRAM


def _check_draft_model(asked: dict[str, Any]) -> None:
    """What start-up would refuse without opening the draft model."""
    if (method := asked.get("method", "draft_model")) != "draft_model":
        raise ConfigError(f"Drafts by {method} are not supported. Use draft_model or ngram.")
    if missing := [key for key in ("model", "num_speculative_tokens") if key not in asked]:
        raise ConfigError(f"--speculative-config lacks {' and '.join(missing)}. Add that.")
    harmless = {"draft_tensor_parallel_size": 1}
    if unserved := [k for k, x in asked.items() if k not in DRAFT_FIELDS and harmless.get(k) != x]:
        raise ConfigError(
            f"Remove {', '.join(unserved)} from --speculative-config. With a draft model it takes "
            f"{', '.join(DRAFT_FIELDS)}."
        )
    for key in ("num_speculative_tokens", "max_model_len"):
        if type(value := asked.get(key, 1)) is not int or value < 1:
            raise ConfigError(f"{key} in --speculative-config must be a whole number, 1 or more.")


def _refuse(flags: dict[str, float | None], reason: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise ConfigError(f"{flag} {reason}.")


def _chance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("use a number from 0 to 1, as in 0.7")
