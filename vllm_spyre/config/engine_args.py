"""The first look at a command line, before vLLM builds its config from it."""

from argparse import Namespace
from dataclasses import MISSING, fields
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_spyre.config.checkpoint.repository import screen_checkpoint, screen_draft_model
from vllm_spyre.config.flags.engine_flags import REFUSED, SERVED, WITHOUT_EFFECT
from vllm_spyre.config.flags.given import GIVEN_KEY, OFFLINE_KEY
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger

logger = get_logger(__name__)

NAMED_KEY = "spyre_named_flags"  # in additional_config: given flags that EngineArgs cannot show


def note_command_line(args: EngineArgs, command_line: Namespace) -> None:
    """EngineArgs drops the server's flags, and takes --max-loras 1 for its own default.

    These go in additional_config, since LLM.from_engine_args fails on any attribute of ours.
    """
    noted = args.additional_config = dict(args.additional_config)
    if named := [f for f in ("chat_template", "max_loras") if getattr(command_line, f, None)]:
        noted[NAMED_KEY] = named
    for module in getattr(command_line, "lora_modules", None) or ():
        paths = dict(noted.get("lora_modules", {}))
        if module.name in (*paths, *(args.served_model_name or [args.model])):
            raise ConfigError(f"--lora-modules repeats the name {module.name}. Give each its own.")
        noted["lora_modules"] = paths | {module.name: module.path}


def screen_engine_args(args: EngineArgs, is_offline: bool) -> None:
    """Refuse or report flags, note which ones were given, and look at the checkpoint.

    vLLM goes on to fill in its own defaults, which differ between the server and LLM(...). After
    that, a flag can no longer be told from a default.
    """
    if GIVEN_KEY in args.additional_config:  # a second config: the first left its defaults behind
        return
    given = _given_flags(args)
    if args.max_loras is None:
        args.max_loras = EngineArgs.max_loras
    # The launcher of several API servers has judged their flags, and then filled some in.
    is_judged = args._api_process_count > 1 and args._api_process_rank >= 0
    for name, value in () if is_judged else given.items():
        flag = "--" + name.replace("_", "-")
        if name in REFUSED and value:
            feature, reason = REFUSED[name]
            raise ConfigError(f"{feature} ({flag}) is not supported: {reason}. Remove the flag.")
        if name not in SERVED and name not in REFUSED:
            reason = WITHOUT_EFFECT.get(name, "it came to vLLM after this plugin's release")
            logger.warning("%s has no effect: %s.", flag, reason)
    screen_checkpoint(args)
    screen_draft_model(args)
    names = sorted({*given, *args.additional_config.get(NAMED_KEY, ())})
    args.additional_config = args.additional_config | {GIVEN_KEY: names, OFFLINE_KEY: is_offline}


def _given_flags(args: EngineArgs) -> dict[str, Any]:
    given = {}
    for flag in fields(args):
        default = flag.default if flag.default_factory is MISSING else flag.default_factory()
        value = getattr(args, flag.name)
        if value not in (None, "", default):  # the parser and the class differ on "unset"
            given[flag.name] = value
    if not args.enable_lora:  # vLLM has already turned its default of None into False
        given.pop("enable_lora", None)
    return given
