"""The calls that vLLM's executor makes on each rank, in the order that start-up makes them."""

import time
from typing import Any

import torch
from vllm.profiler.wrapper import WorkerProfiler, create_worker_profiler
from vllm.tasks import SupportedTask
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    ManagerConfig,
)
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_spyre import ranks
from vllm_spyre.backend import create_backend
from vllm_spyre.deployment import Deployment
from vllm_spyre.envs import read_settings
from vllm_spyre.log import get_logger
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.create import create_runner
from vllm_spyre.shapes import BLOCK_SIZE

logger = get_logger(__name__)


class SpyreWorker(WorkerBase):
    runner: ModelRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deployment = Deployment.stored_in(self.vllm_config.additional_config)
        self.settings = read_settings()
        self._profiler: WorkerProfiler | None = None

    def init_device(self) -> None:
        ranks.set_up_process(self.parallel_config, self.deployment, self.settings)
        if self.deployment.tensor_parallel > 1:
            ranks.join_ranks(self.parallel_config, self.settings, self.distributed_init_method)
        self.device = torch.device("cpu")
        self.backend = create_backend(self.deployment, self.settings)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        started = time.perf_counter()
        self.runner, self.model = create_runner(self.vllm_config, self.backend)
        logger.info("Loaded the model in %.1f s.", time.perf_counter() - started)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Only the paged cache has blocks for vLLM to manage."""
        deployment = self.deployment
        if deployment.mode != "continuous":
            return {}
        spec = AttentionSpec(
            block_size=BLOCK_SIZE,
            num_kv_heads=deployment.kv_heads_per_rank,
            head_size=deployment.head_size,
            dtype=getattr(torch, deployment.kv_dtype),
        )
        manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        layers = range(deployment.model.layers)
        return {f"layers.{layer}": KVCacheLayerConfig(manager, spec) for layer in layers}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return self.deployment.limits.num_blocks * self.deployment.block_bytes

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """The runner already holds its cache, so vLLM must have come to the same size."""
        ours = self.deployment.limits.num_blocks
        if kv_cache_config.kv_cache_groups and kv_cache_config.num_blocks != ours:
            raise RuntimeError(f"vLLM planned {kv_cache_config.num_blocks} blocks, not {ours}.")

    def compile_or_warm_up_model(self) -> CompilationTimes:
        started = time.perf_counter()
        self.runner.warm_up()
        self.backend.seal()
        return CompilationTimes(language_model=time.perf_counter() - started, encoder=0.0)

    def get_supported_tasks(self) -> tuple[SupportedTask, ...]:
        return self.runner.tasks

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if self._profiler:
            self._profiler.step()
        return self.runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        return self.runner.sample_tokens(grammar_output)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.runner.take_drafts()

    def probe_forward(self) -> str | None:
        try:
            self.runner.probe()
        except Exception as error:  # vLLM wants it returned, so that every rank replies
            logger.exception("The health probe failed.")
            return repr(error)
        return None

    def profile(
        self, is_start: bool = True, profile_prefix: str | None = None, **steps: Any
    ) -> None:
        if not is_start:
            if self._profiler:
                self._profiler.stop()
            return
        if self.vllm_config.profiler_config.profiler is None:
            raise RuntimeError("Profiling is off. Start the engine with --profiler-config.")
        name = "_".join(filter(None, [profile_prefix, f"rank{self.rank}"]))
        self._profiler = self._profiler or create_worker_profiler(
            self.vllm_config.profiler_config, worker_name=name, local_rank=self.local_rank
        )
        self._profiler.set_output_name(name)
        self._profiler.set_profiler_kwargs(steps.pop("profiler_kwargs", None))
        self._profiler.start(**steps)

    def get_model(self) -> torch.nn.Module:
        return self.model

    def reset_encoder_cache(self) -> None:
        self.runner.reset_encoder_cache()

    def shutdown(self) -> None:
        if self._profiler:
            self._profiler.shutdown()
