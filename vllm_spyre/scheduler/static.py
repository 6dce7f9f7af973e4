"""Static batching: a batch starts together in one warmed shape, and nobody joins until it ends."""

from itertools import islice

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_spyre.log import get_logger
from vllm_spyre.scheduler.base import Plan, PlannedScheduler
from vllm_spyre.shapes import StaticShape, pick_shape, static_new_tokens

logger = get_logger(__name__)

LOOKAHEAD = 256  # how far down the queue to look for requests that fit beside its head
CALL_COST = 64  # of an encoder's call beside its tokens, in tokens: an estimate


class StaticScheduler(PlannedScheduler):
    def add_request(self, request: Request) -> None:
        if params := request.sampling_params:
            # The runner picks its shape from the parameters, so both must carry the real limit.
            request.max_tokens = params.max_tokens = static_new_tokens(
                self.limits.static_shapes,
                request.num_prompt_tokens,
                request.max_tokens,
                self.max_model_len,
            )
        super().add_request(request)
        if not self._fit_one_shape([request]):
            self.fail(request, "validation_error", "The request fits none of the static shapes.")

    def plan(self) -> Plan:
        if self.running:
            return Plan({request.request_id: 1 for request in self.running})
        queue = list(islice(self.ready_requests(), LOOKAHEAD))
        if not queue or self.free_slots <= 0:
            return Plan()
        # The head of the queue always goes, so nobody starves.
        batch = self._densest_batch(*queue) if queue[0].pooling_params else self._first_batch(queue)
        tokens = {request.request_id: request.num_tokens for request in batch}
        return Plan(tokens, starts=dict.fromkeys(tokens, 0))

    def _densest_batch(self, head: Request, *others: Request) -> list[Request]:
        """Fill each shape with the longest inputs that it holds, and take the best-filled one."""
        longest_first = sorted(others, key=lambda request: -request.num_tokens)

        def fill(shape: StaticShape) -> list[Request]:
            fitting = (r for r in longest_first if r.num_tokens <= shape.prompt_len)
            return [head, *islice(fitting, min(shape.batch_size, self.free_slots) - 1)]

        def density(shape: StaticShape) -> float:
            return int(sum(r.num_tokens for r in fill(shape))) / (shape.volume + CALL_COST)

        shapes = (s for s in self.limits.static_shapes if head.num_tokens <= s.prompt_len)
        return fill(max(shapes, key=density))

    def _first_batch(self, queue: list[Request]) -> list[Request]:
        """A decoder's batch lasts long, so it takes all who fit, in the order that they came."""
        batch: list[Request] = []
        for request in queue:
            if len(batch) >= min(self.free_slots, self.limits.max_batch):
                break
            if self._fit_one_shape([*batch, request]):
                batch.append(request)
        return batch

    def _fit_one_shape(self, batch: list[Request]) -> bool:
        prompt_len = max(request.num_tokens for request in batch)
        new_tokens = max(request.max_tokens if request.sampling_params else 0 for request in batch)
        return pick_shape(self.limits.static_shapes, prompt_len, new_tokens, len(batch)) is not None

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.vllm_config.model_config.runner_type != "pooling":
            return super().update_from_output(scheduler_output, model_runner_output)
        results = model_runner_output.pooler_output or ()
        for request_id, result in zip(model_runner_output.req_ids, results, strict=True):
            if result is None and (request := self.requests.get(request_id)):
                message = (
                    "The model gave no finite result for this input. The server's log says why."
                )
                self.fail(request, "pooling_error", message)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client in outputs.values():
            for output in client.outputs:
                if output.error:  # LLM(...) drops the error, and cannot do without a tensor
                    output.pooling_output = torch.tensor([torch.nan])
        return outputs

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        if reset_running_requests and self.running:
            logger.warning("A static batch cannot be restarted: it may have outgrown every shape.")
            return False
        return bool(super().reset_prefix_cache(reset_running_requests, reset_connector))
