"""The config that cards would get, on any host: for `plan`, `size` and `check --for-card`."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from vllm_spyre.backend.sendnn import CARD
from vllm_spyre.config.flags.given import ABSENT_CARDS_KEY
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.settings import PREFIX
from vllm_spyre.tools.cli.drafts import read_drafter, without_a_draft_model
from vllm_spyre.tools.cli.engine_args import ONE_ENGINE, engine_config
from vllm_spyre.tools.cli.main import explain
from vllm_spyre.tools.cli.variables import variables
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.standalone import CardConfig

# Without these, vLLM would open the tokenizer or the image processor. They change no limit.
CONFIG_ONLY = {"skip_tokenizer_init": True, "language_model_only": True, "reasoning_parser": ""}


def card_config(args: argparse.Namespace, choice: Choice | None = None) -> CardConfig:
    """Of one engine. `choice` overrides the user's flags and variables."""
    choice = choice or Choice()
    marked = {**args.additional_config, ABSENT_CARDS_KEY: True}
    card = {f"{PREFIX}DYNAMO_BACKEND": CARD.name, f"{PREFIX}EMULATOR_COSTS": None}
    with variables({**card, **choice.variables}):
        flags = {**CONFIG_ONLY, **ONE_ENGINE, **choice.flags}
        return CardConfig(engine_config(args, additional_config=marked, **flags))


def planned_config(args: argparse.Namespace, choice: Choice | None = None) -> CardConfig:
    """For a replay, which knows a drafter by its figures alone."""
    drafter = read_drafter(args)
    card = card_config(args, (choice or Choice()) | without_a_draft_model(args))
    return CardConfig(card.vllm_config, drafter)


def try_planned_config(args: argparse.Namespace, choice: Choice) -> CardConfig | str:
    """For a search: it logs no warnings, and returns start-up's reason if that refuses."""
    try:
        with quiet(args, logging.WARNING):
            return planned_config(args, choice)
    except ValueError as refusal:  # a ConfigError, which pydantic may have wrapped
        return explain(refusal)


@contextmanager
def quiet(args: argparse.Namespace, level: int = logging.INFO) -> Iterator[None]:
    """Drops logs up to `level`, unless the user has set a level."""
    logging.disable(logging.NOTSET if "log_level" in args else level)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def refuse_unmodelled(args: argparse.Namespace) -> None:
    unmodelled = {
        "--max-num-queued-reqs": args.max_num_queued_reqs,
        "--max-num-queued-tokens": args.max_num_queued_tokens,
    }
    for flag, is_set in unmodelled.items():
        if is_set:
            raise ConfigError(
                f"{flag} cannot be planned: a plan queues every request. Remove the flag."
            )


def describe(deployment: Deployment, replicas: int) -> str:
    limits = deployment.limits
    cards = (
        f"{replicas} replica{'s' if replicas > 1 else ''} of {deployment.tensor_parallel} card(s)"
    )
    if not deployment.mode.is_paged:
        return f"{cards}, static shapes {', '.join(map(str, limits.static_shapes))}"
    target = deployment.settings.token_gap_seconds
    return (
        f"{cards}, {limits.max_num_seqs} sequences of up to {limits.max_model_len:,} tokens"
        + (f", with up to {limits.max_drafts} drafts each" if limits.max_drafts else "")
        + (f", holding token gaps to {target:g} s" if target else "")
        + f"\nChunks of {limits.chunk_size}, {limits.num_blocks:,} blocks, decode calls of up to "
        f"{limits.max_batch} rows and {limits.max_volume:,} KV tokens"
    )


def plotter(destination: Path) -> ModuleType:
    """Checks --plot before the replay, which may take minutes."""
    if find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")
    from vllm_spyre.tools.planner import plot

    plot.check_destination(destination)
    return plot
