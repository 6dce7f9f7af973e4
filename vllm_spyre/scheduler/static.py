"""Static batching: a batch starts together in one warmed shape, and nobody joins until it ends."""

from itertools import islice

from vllm_spyre.deployment import Costs
from vllm_spyre.log import get_logger
from vllm_spyre.scheduler.base import PlannedScheduler, StepPlan
from vllm_spyre.scheduler.messages import CLIENT_ERROR
from vllm_spyre.scheduler.prices import Prices, ShapePrices
from vllm_spyre.scheduler.request import Request
from vllm_spyre.shapes import ShapeLimits, pick_shape, static_new_tokens

logger = get_logger(__name__)

LOOKAHEAD = 256  # how far down the queue to look for requests that fit beside its head


class StaticScheduler(PlannedScheduler):
    limits: ShapeLimits

    def choose_prices(self, costs: Costs) -> Prices:
        return ShapePrices(costs, self.limits)

    def add_request(self, request: Request) -> None:
        if params := request.sampling_params:
            # The runner picks its shape from the parameters, so both must carry the real limit.
            # The front end has refused a max_tokens that is too high, unless it was a default.
            offered = static_new_tokens(
                self.limits.static_shapes, request.num_prompt_tokens, None, self.max_model_len
            )
            request.max_tokens = params.max_tokens = min(request.max_tokens, offered)
        super().add_request(request)
        if not self._fit_one_shape([request]):
            self.fail(
                request.request_id, CLIENT_ERROR, "The request fits none of the static shapes."
            )

    def plan(self) -> StepPlan:
        if self.running:
            self.masks.wait_for_all(self.running)
            return StepPlan({request.request_id: 1 for request in self.running})
        queue = list(islice(self.admission.startable(self.queue), LOOKAHEAD))
        if not queue:
            return StepPlan()
        # The head of the queue always goes, so nobody starves.
        batch = self.choose_batch(queue)
        tokens = {request.request_id: request.num_tokens for request in batch}
        return StepPlan(tokens, starts=dict.fromkeys(tokens, 0))

    def choose_batch(self, queue: list[Request]) -> list[Request]:
        """A decoder's batch lasts long, so it takes all who fit, in the order of the queue."""
        batch: list[Request] = []
        for request in queue:
            if len(batch) >= min(self.rows.free, self.limits.max_batch):
                break
            if self._fit_one_shape([*batch, request]):
                batch.append(request)
        return batch

    def _fit_one_shape(self, batch: list[Request]) -> bool:
        prompt_len = max(request.num_tokens for request in batch)
        new_tokens = max(request.max_tokens if request.sampling_params else 0 for request in batch)
        return pick_shape(self.limits.static_shapes, prompt_len, new_tokens, len(batch)) is not None

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        if reset_running_requests and self.running:
            logger.warning("A static batch cannot be restarted: it may have outgrown every shape.")
            return False
        return bool(super().reset_prefix_cache(reset_running_requests, reset_connector))
