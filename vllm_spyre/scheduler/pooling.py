"""Pooling: static batches that last one step."""

from itertools import islice

from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.static import StaticScheduler
from vllm_spyre.shapes import StaticShape

CALL_COST = 64  # an estimate of an encoder call's fixed overhead, in tokens


class PoolingScheduler(StaticScheduler):
    def choose_batch(self, queue: list[Request]) -> list[Request]:
        """Fill each shape with the longest inputs that it holds, and take the best-filled one."""
        head, *others = queue
        tickets = self.queue.tickets

        def preference(request: Request) -> tuple[int, bool, int]:
            """The call is the turn of the head's lane. Others only fill what it leaves."""
            account, lane = tickets[request]
            return account.shares.priority, lane is not tickets[head].lane, -request.num_tokens

        others.sort(key=preference)

        def fill(shape: StaticShape) -> list[Request]:
            fitting = (r for r in others if r.num_tokens <= shape.prompt_len)
            return [head, *islice(fitting, min(shape.batch_size, self.rows.free) - 1)]

        def density(shape: StaticShape) -> float:
            return sum(r.num_tokens for r in fill(shape)) / (shape.volume + CALL_COST)

        shapes = (s for s in self.limits.static_shapes if head.num_tokens <= s.prompt_len)
        return fill(max(shapes, key=density))
