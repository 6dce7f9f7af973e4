"""Pooling: requests to hidden states to vLLM's poolers."""

from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from vllm_spyre.backend.base import Backend
from vllm_spyre.execute.encoder import BatchEncoder, Text
from vllm_spyre.execute.warmup import random_prompt, warm_up_programs
from vllm_spyre.log import get_logger
from vllm_spyre.models.encoder import TOKEN_TYPES
from vllm_spyre.runner.base import ModelRunner, shape_for
from vllm_spyre.runner.poolers import reads_first_token
from vllm_spyre.runner.step import RequestState, Step, StepResult
from vllm_spyre.scheduler.messages import Fault
from vllm_spyre.shapes import ShapeLimits

logger = get_logger(__name__)


class PoolingRunner(ModelRunner):
    def __init__(self, pooler: DispatchPooler, encoder: BatchEncoder, backend: Backend) -> None:
        self._backend = backend
        self._limits: ShapeLimits = backend.deployment.limits
        self._pooler = pooler
        self._encoder = encoder
        self.tasks = tuple(sorted(self._pooler.get_supported_tasks()))

    def warm_up(self) -> None:
        if not self._backend.deployment.backend.compiles:
            warm_up_programs(self._backend, "the encoder", self.probe)
            return
        shapes = self._limits.static_shapes
        for number, shape in enumerate(shapes, start=1):
            tokens = random_prompt(self._backend, min(shape.prompt_len, self._limits.max_model_len))
            run = partial(self._encoder.encode, shape, [Text(tokens)] * shape.batch_size)
            warm_up_programs(self._backend, f"shape {number} of {len(shapes)} {shape}", run)

    def probe(self) -> None:
        self._encoder.encode(
            shape_for(self._limits, 1, 0, 1), [Text(random_prompt(self._backend, 1))]
        )

    def execute(self, step: Step) -> StepResult:
        if not step.started:
            return StepResult([])
        ids = [request.id for request in step.started]
        results = self._results(step.started)
        faults = {i: Fault.NO_RESULT for i, r in zip(ids, results, strict=True) if r is None}
        return StepResult(ids, pooled=results, faults=faults)

    def _results(self, requests: list[RequestState]) -> list[torch.Tensor | None]:
        """None for each request that failed."""
        try:
            return list(map(_if_finite, requests, self._pool(requests)))
        except Exception:
            logger.exception("Pooling failed for %s.", ", ".join(r.id for r in requests))
        if len(requests) > 1:
            return [result for request in requests for result in self._results([request])]
        self.probe()  # if this fails too, the device is at fault, and the engine must end
        return [None]

    @torch.no_grad()
    def _pool(self, requests: list[RequestState]) -> list[torch.Tensor]:
        params: list[PoolingParams] = [request.pooling_params for request in requests]
        batch = [Text(r.tokens, _second_text(r.pooling_params)) for r in requests]
        lengths = [len(item.tokens) for item in batch]
        shape = shape_for(self._limits, max(lengths), 0, len(batch))
        first_only = all(reads_first_token(self._pooler, each.task) for each in params)
        hidden = self._encoder.encode(shape, batch, first_only)
        tokens = [torch.tensor(item.tokens) for item in batch]
        metadata = PoolingMetadata(
            prompt_lens=torch.tensor(lengths),
            prompt_token_ids=None,
            prompt_token_ids_cpu=pad_sequence(tokens, batch_first=True),
            pooling_params=params,
            pooling_states=[PoolingStates() for _ in requests],
        )
        metadata.build_pooling_cursor(np.array(lengths), metadata.prompt_lens, hidden.device)
        return list(self._pooler(hidden, metadata))


def _second_text(params: PoolingParams) -> range:
    """The tokens of a pair's second text."""
    return range(*(params.extra_kwargs or {}).get(TOKEN_TYPES, (0, 0)))


def _if_finite(request: RequestState, result: torch.Tensor) -> torch.Tensor | None:
    if result.isfinite().all():
        return result
    logger.error("The model's output for %s holds NaN or infinity.", request.id)
    return None
