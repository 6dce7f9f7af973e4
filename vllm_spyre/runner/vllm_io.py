"""Turns vLLM's records of a step into the runner's, and the runner's result into vLLM's."""

from dataclasses import dataclass

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_spyre.runner.step import Image, RequestState, Row, Step, StepResult
from vllm_spyre.scheduler.messages import StepReport


class StepReader:
    """vLLM sends a request once, and then only what changes. So this keeps the running ones."""

    def __init__(self) -> None:
        self.requests: dict[str, RequestState] = {}

    def read(self, output: SchedulerOutput) -> Step:
        departed = output.finished_req_ids | (output.preempted_req_ids or set())
        for request_id in departed:
            self.requests.pop(request_id, None)

        rows = []
        for new in output.scheduled_new_reqs:
            request = self.requests[new.req_id] = _state_of(new)
            start = new.num_computed_tokens
            rows.append(Row(request, start, start + output.num_scheduled_tokens[new.req_id], []))
        started = [row.request for row in rows]

        cached = output.scheduled_cached_reqs
        for request_id, start, new_blocks in zip(
            cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True
        ):
            request = self.requests[request_id]
            if new_blocks:
                request.blocks += _interleaved(new_blocks)
            drafts = output.scheduled_spec_decode_tokens.get(request_id, [])
            end = start + output.num_scheduled_tokens[request_id] - len(drafts)
            rows.append(Row(request, start, end, drafts))
        num_tokens = output.total_num_scheduled_tokens
        return Step(rows, num_tokens, started, departed, output.ec_connector_metadata)


def _interleaved(tables: tuple[list[int], ...]) -> list[int]:
    return [block for blocks in zip(*tables, strict=True) for block in blocks]


def _state_of(new: NewRequestData) -> RequestState:
    places = [(image.identifier, image.mm_position) for image in new.mm_features]
    return RequestState(
        id=new.req_id,
        params=new.sampling_params,
        pooling_params=new.pooling_params,
        tokens=list(new.prefill_token_ids),
        prompt_len=new.prompt_len,
        prefill_len=len(new.prefill_token_ids),
        blocks=_interleaved(new.block_ids or ()),
        images=[Image(i, range(at.offset, at.offset + at.length), at.is_embed) for i, at in places],
        lora=new.lora_request,
    )


def read_bitmasks(grammar: GrammarOutput | None, max_drafts: int) -> dict[str, np.ndarray]:
    """Each request has one mask, and one for every draft that it could have, used or not."""
    if grammar is None:
        return {}
    stride = 1 + max_drafts
    return {
        request_id: grammar.grammar_bitmask[index * stride : (index + 1) * stride]
        for index, request_id in enumerate(grammar.structured_output_request_ids)
    }


@dataclass
class StepOutput(ModelRunnerOutput, StepReport):
    """vLLM passes it on unchanged, so our scheduler finds the report in it."""


def write_output(result: StepResult) -> StepOutput:
    output = StepOutput(
        req_ids=result.request_ids,
        sampled_token_ids=result.tokens,
        logprobs=result.logprobs and LogprobsLists(*result.logprobs),
        pooler_output=result.pooled,
        faults=result.faults,
        images=result.images,
        is_encoding=result.is_encoding,
    )
    for request_id, scorer in result.prompt_scores.items():
        if columns := scorer.logprobs():
            output.prompt_logprobs_dict[request_id] = LogprobsTensors(*columns)
        if (named := scorer.named_logprobs()) is not None:
            output.prompt_token_id_logprobs_dict[request_id] = named
    return output
