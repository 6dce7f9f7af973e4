"""The fields of vLLM's SamplingParams that the runner, the rules and the prompt scorer read."""

from typing import Protocol

import numpy as np

from vllm_spyre.sampling.draw import DrawSettings


class Params(DrawSettings, Protocol):
    max_tokens: int  # vLLM has filled it in before a worker sees the request
    min_tokens: int
    all_stop_token_ids: set[int]
    allowed_token_ids: list[int] | None
    bad_words_token_ids: list[list[int]] | None
    logit_bias: dict[int, float] | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    structured_outputs: object | None
    prompt_logprobs: int | None
    prompt_logprob_token_ids: np.ndarray | None
    prompt_logprob_start: int | None
