"""The half of a generating step that both batching modes share: from logits to output."""

from abc import abstractmethod

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput

from vllm_spyre.deployment import Deployment
from vllm_spyre.log import get_logger
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.requests import RequestState, RequestTable, Row, departed
from vllm_spyre.sampling.prompt_logprobs import PromptScorer, wants_prompt_scores
from vllm_spyre.sampling.sampler import Sampler

logger = get_logger(__name__)


class GenerationRunner(ModelRunner):
    tasks = ("generate",)
    _logits: torch.Tensor

    def __init__(self, config: VllmConfig, deployment: Deployment) -> None:
        self.limits = limits = deployment.limits
        self.scorers: dict[str, PromptScorer] = {}  # until the request's first token
        self._logprobs_mode = config.model_config.logprobs_mode
        self._requests = RequestTable()
        self._rows: list[Row] = []
        self._has_peers = deployment.tensor_parallel > 1
        # One rank samples and tells the others, so that their caches cannot drift apart.
        leads = not self._has_peers or dist.get_rank() == 0
        max_rows = limits.max_num_seqs * (1 + limits.max_drafts)
        self._sampler = Sampler(config, max_rows) if leads else None

    @abstractmethod
    def forward(self, rows: list[Row]) -> torch.Tensor:
        """The logits after each row's last token and after each of its drafts, in order."""

    def execute_model(self, output: SchedulerOutput) -> ModelRunnerOutput | None:
        for request_id in departed(output):
            self._forget(request_id)
        self._rows = self._requests.advance(output)
        for row in self._rows[: len(output.scheduled_new_reqs)]:
            self._start(row.request)
        if not self._rows:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._logits = self.forward(self._rows)
        return None if self._rows[0].samples else self._unfinished_prefill(self._rows[0].request)

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        ids = [row.request.id for row in self._rows]
        output = ModelRunnerOutput(req_ids=ids)
        if self._sampler:
            drafts = {row.request.id: row.drafts for row in self._rows if row.drafts}
            sampled = self._sampler.sample(ids, self._logits, drafts, grammar)
            output.sampled_token_ids, output.logprobs = sampled.tokens, sampled.logprobs
            if sampled.dead_ends:  # a count of 0 tells the scheduler that the model did no wrong
                output.num_nans_in_logits = dict.fromkeys(sampled.dead_ends, 0)
        if self._has_peers:
            message = [output.sampled_token_ids]
            dist.broadcast_object_list(message, src=0)
            output.sampled_token_ids = message[0]

        for row, tokens in zip(self._rows, output.sampled_token_ids, strict=True):
            row.request.tokens += tokens
            if tokens and row.request.id in self.scorers:
                self.scorers.pop(row.request.id).write(output, row.request.id)
        return output

    def take_drafts(self) -> DraftTokenIds | None:
        if self._sampler is None:
            return None
        ids = [row.request.id for row in self._rows if row.samples]
        return DraftTokenIds(ids, [self._sampler.propose(request_id) for request_id in ids])

    def _start(self, request: RequestState) -> None:
        if self._sampler:
            self._sampler.add(request.id, request.params, request.tokens, request.prompt_len)
        # One that resumes after its first token has already had its prompt's scores.
        if wants_prompt_scores(request.params) and request.prefill_len == request.prompt_len:
            prompt = request.tokens[: request.prompt_len]
            self.scorers[request.id] = PromptScorer(request.params, prompt, self._logprobs_mode)

    def _forget(self, request_id: str) -> None:
        self.scorers.pop(request_id, None)
        if self._sampler:
            self._sampler.remove(request_id)

    def _unfinished_prefill(self, request: RequestState) -> ModelRunnerOutput:
        output = ModelRunnerOutput(req_ids=[request.id], sampled_token_ids=[[]])
        if nans := int(self._logits.isnan().sum()):
            logger.error("Request %s ends: a chunk of its prompt gave NaN logits.", request.id)
            output.num_nans_in_logits = {request.id: nans}
        return output
