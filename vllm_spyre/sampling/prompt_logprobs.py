"""Scores a prompt's own tokens, a few positions at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput

from vllm_spyre.sampling.scores import Scores, ranked_ids, reported_values, score, stack


def wants_prompt_scores(params: SamplingParams) -> bool:
    return params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None


class PromptScorer:
    """Takes the logits of `positions` in any order, and keeps only what the reply needs."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], logprobs_mode: str) -> None:
        # The logits at one position score the token at the next.
        self.positions = range(params.prompt_logprob_start or 0, len(prompt) - 1)
        self._prompt = prompt
        self._logprobs_mode = logprobs_mode
        self._num_alternatives: int | None = params.prompt_logprobs
        self._named_ids: np.ndarray | None = params.prompt_logprob_token_ids
        self._scores: dict[int, Scores] = {}
        self._named_values: dict[int, np.ndarray] = {}

    def add(self, first_position: int, logits: torch.Tensor) -> None:
        """Rows outside `positions` are passed over."""
        for position, row in enumerate(logits.numpy(), first_position):
            if position not in self.positions:
                continue
            values = reported_values(row, self._logprobs_mode)
            if self._num_alternatives is not None:
                alternatives = ranked_ids(row, self._num_alternatives)
                token = self._prompt[position + 1]
                self._scores[position] = score(row, values, token, alternatives)
            if self._named_ids is not None:
                ids = self._named_ids[position - self.positions.start]
                # -1 pads a short row of ids.
                self._named_values[position] = np.where(ids < 0, -np.inf, values[ids])

    def write(self, output: ModelRunnerOutput, request_id: str) -> None:
        """Call once every position has been added."""
        if not self.positions:
            return
        if self._num_alternatives is not None:
            columns = stack([self._scores[position] for position in self.positions])
            tensors = LogprobsTensors(*map(torch.from_numpy, columns))
            output.prompt_logprobs_dict[request_id] = tensors
        if self._named_ids is not None:
            values = np.stack([self._named_values[position] for position in self.positions])
            output.prompt_token_id_logprobs_dict[request_id] = torch.from_numpy(values)
