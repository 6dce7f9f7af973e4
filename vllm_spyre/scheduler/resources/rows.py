"""A row of the batch."""

from collections.abc import Callable, Collection

from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.shapes import RUNNING_PER_ROW


class Rows(Resource):
    """A request that deserves a row starts even if none is free, and others then sit steps out.

    Those keep their blocks, so no work is lost or repeated.
    """

    is_needed_by_all = True

    def __init__(self, limit: Callable[[], int], deserves: Callable[[Request, int], bool]) -> None:
        """`limit` gives the number of rows that may be filled, which a pause lowers to 0."""
        self._limit, self._deserves = limit, deserves
        self._rows = self._running = self.free = 0

    def begin_step(self, running: list[Request]) -> None:
        self._rows, self._running = self._limit(), len(running)
        self.free = max(self._rows - self._running, 0)

    def has_room(self, request: Request) -> bool:
        return self.has_room_without(request, ())

    def has_room_without(self, request: Request, victims: Collection[Request]) -> bool:
        if self.free:
            return True
        is_within_bound = self._running - len(victims) < RUNNING_PER_ROW * self._rows
        return self._rows > 0 and is_within_bound and self._deserves(request, self._rows)
