"""Shows the plugin the flags as they were given."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import configure_logging_if_needed
from vllm.plugins import load_general_plugins
from vllm.usage.usage_lib import UsageContext

from vllm_spyre.frontend.launch import refuse_grpc_with_a_key, refuse_what_undoes_tenants
from vllm_spyre.log import get_logger
from vllm_spyre.settings import read_settings

logger = get_logger(__name__)

_WITHOUT_KEYS = (UsageContext.LLM_CLASS, UsageContext.OPENAI_BATCH_RUNNER)


@dataclass
class PluginLoader:
    """Goes among a server's flags, and loads the plugins as a spawned API server unpickles those.

    vLLM would load them there only inside `from_cli_args`, which is too late to patch that.
    """

    def __post_init__(self) -> None:
        load_general_plugins()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PluginLoader, ()


def read_command_line(from_cli_args: Any, cls: type[EngineArgs], args: Namespace) -> EngineArgs:
    # Not at the top, here or below: `vllm serve --help` imports this file too.
    from vllm_spyre.config.engine_args import note_command_line

    refuse_grpc_with_a_key(args)
    refuse_what_undoes_tenants(args)
    engine_args = from_cli_args(cls, args)
    note_command_line(engine_args, args)
    return engine_args


def screen_flags(
    create_config: Any, args: EngineArgs, usage_context: Any = None, headless: bool = False
) -> Any:
    from vllm_spyre.config.engine_args import screen_engine_args

    configure_logging_if_needed(args.create_logging_config())  # or our warnings would be lost
    if usage_context in _WITHOUT_KEYS and read_settings().tenants_file:
        logger.warning("VLLM_SPYRE_TENANTS_FILE has no effect: only the HTTP server has tenants.")
    screen_engine_args(args, is_offline=usage_context is UsageContext.LLM_CLASS)
    return create_config(args, usage_context, headless)
