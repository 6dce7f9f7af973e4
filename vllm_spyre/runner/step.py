"""What a runner is given for a step, and what it returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from vllm_spyre.sampling.params import Params
from vllm_spyre.sampling.prompt_logprobs import PromptScorer
from vllm_spyre.sampling.scores import Logprobs
from vllm_spyre.scheduler.messages import StepReport, TowerWork
from vllm_spyre.scheduler.request import Lora


class Image(NamedTuple):
    identifier: str
    span: range  # its positions in the prompt
    is_embed: torch.Tensor | None  # which of them take embeddings, if not all


@dataclass(slots=True)
class RequestState:
    id: str
    params: Params  # unless it is for pooling
    pooling_params: object  # for vLLM's poolers
    tokens: list[int]  # the prompt, then what was generated
    prompt_len: int
    prefill_len: int  # more than the prompt after a preemption
    blocks: list[int]  # as `PagedDecoder` takes them
    images: list[Image]
    lora: Lora | None
    adapter: int = 0  # its slot, from its first chunk on
    adapted_from: int = 0  # an activated LoRA leaves the tokens before this position alone
    scorer: PromptScorer | None = None  # until its first token, if it wants prompt logprobs


class Row(NamedTuple):
    """One request's share of a step: its tokens [start, end), and then any drafts."""

    request: RequestState
    start: int
    end: int
    drafts: list[int]

    @property
    def is_prefill(self) -> bool:
        return self.start < self.request.prefill_len

    @property
    def samples(self) -> bool:
        return self.end >= self.request.prefill_len


class Step(NamedTuple):
    rows: list[Row]
    num_tokens: int  # of all rows, with their drafts
    started: list[RequestState]  # those of the first rows
    departed: set[str]  # finished or preempted. A preempted request later starts as a new one.
    tower_work: TowerWork | None


@dataclass
class StepResult(StepReport):
    request_ids: list[str]
    tokens: list[list[int]] = field(default_factory=list)
    logprobs: Logprobs | None = None
    prompt_scores: dict[str, PromptScorer] = field(default_factory=dict)
    pooled: list[torch.Tensor | None] | None = None
