"""Drives vLLM's engine for `check` and `precompile`: tries its start, runs it, and asks it."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from pathlib import Path
from typing import Any

from vllm import CompletionOutput, PoolingParams, SamplingParams, envs
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue, ShmRingBuffer
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_spyre.backend.meter import DeviceCall
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.config.checkpoint.download import weights_on_disk
from vllm_spyre.config.drafter import draft_checkpoint
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.encoder import load_encoder
from vllm_spyre.models.loading.vision_tower import check_tower
from vllm_spyre.models.loading.weights import StoredWeights
from vllm_spyre.models.registry import decoder_of, encoder_of, vision_model_of
from vllm_spyre.tools.acceptance.answers import TOP, Answer, Logprobs
from vllm_spyre.tools.acceptance.cases import Case, Request
from vllm_spyre.tools.cli.variables import variables

logger = get_logger(__name__)


def rehearse_start(config: VllmConfig, deployment: Deployment) -> None:
    """Take the steps of a worker's start that need no download of weights and no card."""
    if deployment.backend.compiles:
        with variables({}):  # undoes the compiler's variables, which a back end exports
            create_backend(deployment)
    if config.parallel_config.distributed_executor_backend == "mp":
        _check_shared_memory()
    if folder := weights_on_disk(config):
        logger.info("Reading the weights in %s.", folder)
        _check_weights(folder, config.model_config, deployment)
    elif config.load_config.load_format != "dummy":
        logger.warning("The weights are not downloaded yet, so they were not checked.")
    if (draft := draft_checkpoint(config)) and (folder := weights_on_disk(draft)):
        StoredWeights(decoder_of(draft.model_config.hf_config), folder)


def _check_shared_memory() -> None:
    """Under tensor parallel, vLLM refuses to start unless /dev/shm can hold its largest queue."""
    defaults = {name: p.default for name, p in signature(MessageQueue).parameters.items()}
    chunk = max(envs.VLLM_MQ_MAX_CHUNK_BYTES_MB << 20, defaults["max_chunk_bytes"])
    try:
        ShmRingBuffer(1, chunk, defaults["max_chunks"])
    except RuntimeError as error:
        raise ConfigError(str(error)) from None


def _check_weights(folder: Path, model: ModelConfig, deployment: Deployment) -> None:
    """An encoder is small enough to load. A decoder's headers show cut files and wrong keys."""
    hf_config = model.hf_config
    if not deployment.mode.generates:
        load_encoder(encoder_of(hf_config), folder, deployment)
        return
    StoredWeights(decoder_of(hf_config), folder)
    if deployment.model.takes_images and model.supports_multimodal_inputs:
        check_tower(vision_model_of(hf_config), folder)


@contextmanager
def running(config: VllmConfig) -> Iterator[LLMEngine]:
    """The engine has a process of its own, so the card and the memory are free afterwards."""
    # By default SIGTERM would end this process at once, and leave the engine's behind.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        engine = _start(config)
        try:
            yield engine
        finally:
            engine.engine_core.shutdown()
    finally:
        signal.signal(signal.SIGTERM, handler)


def _start(config: VllmConfig) -> LLMEngine:
    logger.info("Starting an engine in a process of its own.")
    try:
        return LLMEngine.from_vllm_config(config, disable_log_stats=True)
    except RuntimeError as error:
        raise ConfigError(f"The engine did not start. {error}") from error


def ask(config: VllmConfig, cases: Sequence[Case]) -> list[tuple[list[Answer], list[DeviceCall]]]:
    """Each case's answers and device calls. If the engine dies, the later cases are missing."""
    results = []
    with running(config) as engine, suppress(EngineDeadError):
        for case in cases:
            logger.info("Asking the engine: %s.", case.name)
            answers = _answers(engine, case)
            calls = engine.collective_rpc("take_served_calls")[0]
            results.append((answers, [DeviceCall(*call) for call in calls]))
    return results


def _answers(engine: LLMEngine, case: Case) -> list[Answer]:
    answers: list[Answer] = []
    task = min(engine.get_supported_tasks(), key=lambda task: task.startswith("token_"))
    for wave in case.waves:
        for number, request in enumerate(wave):
            prompt = {"type": "token", "prompt_token_ids": request.prompt}
            lora = request.adapter and LoRARequest(*request.adapter)
            engine.add_request(str(number), prompt, _parameters(request, task), lora_request=lora)
        finished: dict[str, Any] = {}
        while engine.has_unfinished_requests():
            finished |= {output.request_id: output for output in engine.step() if output.finished}
        for number, request in enumerate(wave):
            outputs = finished[str(number)].outputs
            answers.append(_steps(outputs[0], request) if request.new_tokens else outputs.data)
    return answers


def _parameters(request: Request, task: str) -> SamplingParams | PoolingParams:
    if not request.new_tokens:
        # An embedding is compared at unit length, and a score before it is squashed.
        return PoolingParams(task=task, use_activation=task.endswith("embed"))
    return SamplingParams(
        temperature=0,
        max_tokens=request.new_tokens,
        allowed_token_ids=[request.answer],
        logprobs=TOP,
        ignore_eos=True,
        detokenize=False,
    )


def _steps(completion: CompletionOutput, request: Request) -> list[Logprobs] | None:
    steps = (completion.logprobs or [])[: request.new_tokens]
    if len(steps) < request.new_tokens:
        return None
    return [{t: entry.logprob for t, entry in step.items() if entry.rank <= TOP} for step in steps]
