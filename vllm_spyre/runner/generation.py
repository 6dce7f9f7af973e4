"""The half of a generating step that both batching modes share: from logits to output."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from vllm_spyre.backend.base import Backend
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.invocation import first_adapted
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.step import RequestState, Row, Step, StepResult
from vllm_spyre.sampling.prompt_logprobs import PromptScorer, wants_prompt_scores
from vllm_spyre.sampling.sampler import Sampler
from vllm_spyre.scheduler.messages import Fault
from vllm_spyre.speculation.proposer import Proposer, Text

logger = get_logger(__name__)


@dataclass(frozen=True)
class TokenChoice:
    """One rank samples and tells the others, so that their caches cannot drift apart."""

    sampler: Sampler | None
    proposer: Proposer
    logprobs_mode: str


class GenerationRunner(ModelRunner):
    tasks = ("generate",)
    _logits: torch.Tensor

    def __init__(self, choice: TokenChoice, backend: Backend) -> None:
        self._backend, self.limits = backend, backend.deployment.limits
        self._sampler, self.proposer = choice.sampler, choice.proposer
        self._logprobs_mode = choice.logprobs_mode
        self._rows: list[Row] = []
        self._has_peers = backend.deployment.tensor_parallel > 1

    @abstractmethod
    def forward(self, rows: list[Row]) -> torch.Tensor:
        """The logits after each row's last token and after each of its drafts, in order."""

    def execute(self, step: Step) -> StepResult | None:
        for request_id in step.departed:
            self._forget(request_id)
        self._rows = step.rows
        for request, start, _, _ in step.rows[: len(step.started)]:
            self._start(request, cached=start)
            if self.adapters and request.lora:  # only under continuous batching, so it starts alone
                prompt = request.tokens[: request.prompt_len]
                request.adapted_from = first_adapted(request.lora.lora_path, prompt)
                request.adapter = self.adapters.take_for(request.id, request.lora)
                if not request.adapter:
                    return self._without_token(Fault.NO_ADAPTER)
        if not self._rows:
            return StepResult([])
        self._logits = self.forward(self._rows)
        if self._rows[0].samples:
            return None
        if not self._logits.isnan().any():
            return self._without_token()
        logger.error("Request %s ends: its prompt gave NaN logits.", self._rows[0].request.id)
        return self._without_token(Fault.NO_TOKEN)

    def sample(self, bitmasks: dict[str, np.ndarray]) -> StepResult:
        ids = [row.request.id for row in self._rows]
        result = StepResult(ids)
        if self._sampler:
            drafts = {row.request.id: row.drafts for row in self._rows if row.drafts}
            sampled = self._sampler.sample(ids, self._logits, drafts, bitmasks)
            result.tokens, result.logprobs = sampled.tokens, sampled.logprobs
            result.faults = {
                request_id: Fault.DEAD_END if request_id in sampled.dead_ends else Fault.NO_TOKEN
                for request_id, tokens in zip(ids, sampled.tokens, strict=True)
                if not tokens
            }
        if self._has_peers:
            message = [result.tokens]
            dist.broadcast_object_list(message, src=0)
            result.tokens = message[0]

        for row, tokens in zip(self._rows, result.tokens, strict=True):
            request = row.request
            request.tokens += tokens
            if tokens and request.scorer:
                result.prompt_scores[request.id], request.scorer = request.scorer, None
        return result

    def take_drafts(self) -> dict[str, list[int]]:
        ids = [row.request.id for row in self._rows if row.samples]
        return self.proposer.propose(ids) if ids else {}

    def _start(self, request: RequestState, cached: int) -> None:
        if self._sampler:
            self._sampler.add(request.id, request.params, request.tokens, request.prompt_len)
            self.proposer.add(self._text_of(request, self._sampler.seed_of(request.id), cached))
        # A request that resumes after its first token has already had its prompt's scores.
        if wants_prompt_scores(request.params) and request.prefill_len == request.prompt_len:
            prompt = request.tokens[: request.prompt_len]
            request.scorer = PromptScorer(request.params, prompt, self._logprobs_mode)

    def _text_of(self, request: RequestState, seed: int | None, cached: int) -> Text:
        return Text(
            request.id,
            request.tokens,
            request.prompt_len,
            max_len=min(self.limits.max_model_len, request.prompt_len + request.params.max_tokens),
            seed=seed,
            draw=request.params,
            has_images=bool(request.images),
            cached=cached,
            first_block=request.blocks[0] if request.blocks else 0,
        )

    def _forget(self, request_id: str) -> None:
        if self.adapters:
            self.adapters.release(request_id)
        if self._sampler:
            self._sampler.remove(request_id)
            self.proposer.remove(request_id)

    def _without_token(self, fault: Fault | None = None) -> StepResult:
        """The result of a chunk that failed, or that is not its prompt's last."""
        (row,), self._rows = self._rows, []
        faults = {row.request.id: fault} if fault else {}
        return StepResult([row.request.id], tokens=[[]], faults=faults)
