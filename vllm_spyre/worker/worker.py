"""The calls that vLLM's executor makes on each rank, in the order that start-up makes them."""

import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
import vllm.envs
from vllm.lora.request import LoRARequest
from vllm.profiler.wrapper import WorkerProfiler, create_worker_profiler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_spyre import host
from vllm_spyre.backend.meter import KEPT_CALLS, DeviceCall
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.deployment import Deployment
from vllm_spyre.grammars import fork_server
from vllm_spyre.log import get_logger
from vllm_spyre.metrics.files import SeriesFiles
from vllm_spyre.metrics.steps import StepMetrics, publish_start_up
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.vllm_io import StepReader, read_bitmasks, write_output
from vllm_spyre.scheduler.resources.blocks import describe_groups
from vllm_spyre.worker import lifetime, ranks
from vllm_spyre.worker.loader import create_runner

logger = get_logger(__name__)


class SpyreWorker(WorkerBase):
    runner: ModelRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deployment = Deployment.stored_in(self.vllm_config.additional_config)
        self.reader = StepReader()
        self._profiler: WorkerProfiler | None = None
        self._metrics: StepMetrics | None = None  # all ranks make the same calls, so one counts
        self._served_calls: deque[DeviceCall] = deque(maxlen=KEPT_CALLS)

    def init_device(self) -> None:
        lifetime.follow_parent_without_python()
        self._start_fork_server()
        ranks.set_up_process(self.parallel_config, self.deployment)
        if self.deployment.tensor_parallel > 1:
            ranks.join_ranks(
                self.parallel_config, self.deployment.settings, self.distributed_init_method
            )
        self.device = torch.device("cpu")
        self.backend = create_backend(self.deployment)

    def _start_fork_server(self) -> None:
        """Its imports overlap with loading. In the user's process, the first grammar starts it."""
        model = self.model_config
        takes_grammars = model.runner_type == "generate" and not model.skip_tokenizer_init
        if takes_grammars and self.deployment.backend.runs_programs and host.is_vllm_child():
            fork_server.start()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        logger.info("Loading the model, after downloading any weights that are missing.")
        started = time.perf_counter()
        self.runner, self.model = create_runner(self.vllm_config, self.backend)
        logger.info("Loaded the model in %.1f s.", time.perf_counter() - started)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Only the paged cache has blocks for vLLM to manage."""
        return describe_groups(self.deployment) if self.deployment.mode.is_paged else {}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return self.deployment.limits.pool_blocks * self.deployment.pool_block_bytes

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """The runner already holds its cache, so vLLM must have come to the same size."""
        if not kv_cache_config.kv_cache_groups:
            return
        if kv_cache_config.num_blocks != (ours := self.deployment.limits.pool_blocks):
            raise RuntimeError(f"vLLM planned {kv_cache_config.num_blocks} blocks, not {ours}.")

    def compile_or_warm_up_model(self) -> CompilationTimes:
        started = time.perf_counter()
        self.runner.warm_up()
        self.backend.seal()
        seconds = time.perf_counter() - started
        # After warm-up, since a compile may take any time. It must never end the user's process.
        if host.has_own_process():
            self.backend.meter.watchdog.start(vllm.envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
        if self.rank == 0 and (folder := host.server_folder()):
            self._start_metrics(Path(folder), seconds)
        return CompilationTimes(language_model=seconds, encoder=0.0)

    def _start_metrics(self, folder: Path, warm_up_seconds: float) -> None:
        try:
            files = SeriesFiles(
                folder,
                model_name=self.model_config.served_model_name,
                engine=str(self.parallel_config.data_parallel_index),
            )
        except OSError as error:
            logger.warning(
                "/metrics will lack the device's series: %s cannot hold them (%s). Make room "
                "there, or set VLLM_RPC_BASE_PATH to another folder.",
                folder,
                error.strerror,
            )
            return
        publish_start_up(files, self.deployment, warm_up_seconds)
        self._metrics = StepMetrics(files, self.deployment)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.runner.tasks

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if self._profiler:
            self._profiler.step()
        self.backend.meter.take()  # warm-up and health probes are not traffic
        step = self.reader.read(scheduler_output)
        result = self.runner.execute(step)
        calls = self.backend.meter.take()
        self._served_calls += calls
        if self._metrics:
            self._metrics.record(step, calls)
            self._metrics.record_drafting(self.runner.proposer.usage())
        return result and write_output(result)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        bitmasks = read_bitmasks(grammar_output, self.vllm_config.num_speculative_tokens)
        result = self.runner.sample(bitmasks)
        if self._metrics:
            self._metrics.note_sampled(result.request_ids)
        return write_output(result)

    def take_served_calls(self) -> list[DeviceCall]:
        """For `collective_rpc`: the latest calls on behalf of requests."""
        calls = list(self._served_calls)
        self._served_calls.clear()
        return calls

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        drafts = self.runner.take_drafts()
        return DraftTokenIds(list(drafts), list(drafts.values())) if drafts else None

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return bool(self.runner.adapters and self.runner.adapters.add(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return bool(self.runner.adapters and self.runner.adapters.remove(lora_id))

    def pin_lora(self, lora_id: int) -> bool:
        return bool(self.runner.adapters and self.runner.adapters.pin(lora_id))

    def list_loras(self) -> set[int]:
        return self.runner.adapters.ids if self.runner.adapters else set()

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

    def sleep(self, level: int = 1) -> None:
        raise RuntimeError(
            "Sleep mode is not supported: no known call frees a card's memory. vLLM has paused "
            "the engine all the same, so call wake_up() to go on."
        )

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nothing slept."""

    def get_model(self) -> torch.nn.Module:
        return self.model

    def reset_encoder_cache(self) -> None:
        self.runner.drop_images()

    def shutdown(self) -> None:
        if hasattr(self, "runner"):  # or start-up failed
            self.runner.drop_images()
            self.runner.proposer.close()
        if self._profiler:
            self._profiler.shutdown()
