"""The hooks through which vLLM meets the plugin.

vLLM loads this module while it is still importing itself, so each hook imports what it needs.
"""

import os
import resource
from typing import TYPE_CHECKING

import vllm.envs
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_spyre.frontend.launch import refuse_the_rust_front_end
from vllm_spyre.log import get_logger
from vllm_spyre.worker.lifetime import follow_parents

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

# vLLM wraps each around the one before, and the user's --middleware around them all.
MIDDLEWARE = (
    "vllm_spyre.frontend.http_turns.TakeTurns",
    "vllm_spyre.frontend.http_screen.BodyScreen",
    "vllm_spyre.frontend.http_quota.QuotaScreen",
    "vllm_spyre.frontend.http_drain.DrainScreen",
    "vllm_spyre.frontend.api_key.KeyScreen",
    "vllm_spyre.frontend.http_quota.RefusalCounter",
    "vllm_spyre.patches.server.PatchedLifespan",
)
MOST_FILES, ENOUGH_FILES = 65_535, 8192  # a connection takes one


class SpyrePlatform(Platform):
    _enum = PlatformEnum.OOT
    # Tensors stay on the host, and vLLM builds torch devices from both of these.
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        """vLLM makes one in each process, as it is imported there."""
        follow_parents()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "spyre"

    @classmethod
    def get_compile_backend(cls) -> str:
        """vLLM compiles only its own models, and runs none here. It warns of any other answer."""
        return "inductor"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "vllm_spyre.scheduler.resources.blocks.GivenGroups"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are for GPUs."""

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        """Declare our variables, which vLLM would report as unknown. We check them ourselves."""
        for name in os.environ:
            if name.startswith(("VLLM_SPYRE_", "VLLM_DT_")):
                vllm.envs.environment_variables.setdefault(name, lambda name=name: os.getenv(name))
        super().validate_environ(hard_fail)

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        from vllm_spyre.patches.flags import PluginLoader

        refuse_the_rust_front_end()
        if parser is None:  # as vLLM starts to build a config
            return
        if "--device" not in parser._option_string_actions:
            parser.add_argument(
                "--device",
                choices=["spyre"],
                help="Accepted for clarity: installing vllm-spyre is what selects the platform.",
            )
        parser.set_defaults(max_loras=None)  # so that a 1 that was asked for can be told
        if (others := parser.get_default("middleware")) is not None:  # only a server has it
            parser.set_defaults(middleware=list(dict.fromkeys([*MIDDLEWARE, *others])))
            parser.set_defaults(spyre_plugin_loader=PluginLoader())

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_spyre.config.vllm_config import configure
        from vllm_spyre.deployment import Deployment
        from vllm_spyre.frontend.registries import register_front_end
        from vllm_spyre.metrics.exporter import choose_folder
        from vllm_spyre.patches.apply import apply_patches
        from vllm_spyre.patches.table import Stage
        from vllm_spyre.worker.device_extension import keep_device_extension_from_workers

        if vllm_config.model_config is None:  # vLLM also builds empty configs, for defaults
            return
        is_first = not Deployment.is_stored_in(vllm_config.additional_config)
        deployment = configure(vllm_config)
        register_front_end(vllm_config.model_config.tokenizer_mode)
        apply_patches(Stage.FRONT_END)
        if is_first:
            _allow_more_files()
            choose_folder(vllm.envs.VLLM_RPC_BASE_PATH)
            start_method = vllm.envs.VLLM_WORKER_MULTIPROC_METHOD
            keep_device_extension_from_workers(deployment.tensor_parallel, start_method)

    @classmethod
    def validate_request(
        cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams"
    ) -> None:
        from vllm_spyre.frontend.admission import check_request

        check_request(processed_inputs, params)


def _allow_more_files() -> None:
    """If the hard limit is lower than vLLM asks for, it leaves the soft one where it was."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard < MOST_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if 0 < hard < ENOUGH_FILES:
        get_logger(__name__).warning("Only %d files may be open. Raise `ulimit -Hn`.", hard)
