"""All that the scheduling policies use of vLLM's requests, under vLLM's names."""

from collections.abc import Mapping
from typing import Protocol


class Lora(Protocol):
    lora_int_id: int
    lora_name: str
    lora_path: str


class Params(Protocol):
    max_tokens: int
    prompt_logprobs: int | None
    prompt_logprob_token_ids: object | None
    prompt_logprob_start: int | None


class StructuredOutput(Protocol):
    grammar: object  # None while it compiles, and an exception if that failed


class Request(Protocol):
    request_id: str
    arrival_time: float
    priority: int  # lower is more urgent
    trace_headers: Mapping[str, str] | None  # which name its client
    sampling_params: Params | None  # None under pooling
    structured_output_request: StructuredOutput | None
    lora_request: Lora | None
    max_tokens: int
    num_prompt_tokens: int
    num_output_tokens: int
    num_tokens: int  # the prompt and the output
    num_computed_tokens: int
    num_preemptions: int
    is_prefill_chunk: bool  # it is running, and has more chunks to prefill
    spec_token_ids: list[int]  # its drafts, which a policy may shorten
    block_hashes: list[bytes]
