"""Gives waiting requests the resources that they need, in the order of the queue.

To start, a request takes a row, blocks and its adapter's turn, all at once or not at all. A grammar
and images take seconds to prepare, and holding a row for that long would stall other requests. So
it reserves room for those two earlier, again all at once or not at all.

This cannot deadlock. A prepared request waits only for what running requests hold, and those end.
A preempted request that lost its images waits only for room that the others will release.

A request that is urgent, or whose client is light, may evict running ones to get what it lacks.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.resources.base import Resource
from vllm_spyre.scheduler.waiting import FairQueue

SHORT_WALK = 256  # requests


@dataclass
class _Preparation:
    needs: list[Resource]
    has_begun: bool = False
    # The resources that it found full. Later requests may not take those first, or it could starve.
    lacked: set[Resource] = field(default_factory=set)


class Admission:
    def __init__(
        self,
        resources: list[Resource],
        lookahead: int,
        has_failed: Callable[[Request], bool],
        evictable_by: Callable[[Request], list[Request]],
    ) -> None:
        """Requests are prepared until `lookahead` of them are ready to start."""
        self.resources, self._evictable_by = resources, evictable_by
        self._lookahead, self._has_failed = lookahead, has_failed
        at_start = [resource for resource in resources if not resource.needs_preparing]
        self._for_all = [resource for resource in at_start if resource.is_needed_by_all]
        self._for_some = [resource for resource in at_start if not resource.is_needed_by_all]
        self._preparations: dict[Request, _Preparation] = {}
        self._to_prepare, self._to_start = _QueueWalker(), _QueueWalker()

    @property
    def is_working(self) -> bool:
        return any(resource.is_working for resource in self.resources)

    def add(self, request: Request) -> None:
        if needs := [r for r in self.resources if r.needs_preparing and r.is_needed_by(request)]:
            self._preparations[request] = _Preparation(needs)

    def remove(self, request: Request) -> None:
        self._preparations.pop(request, None)
        for resource in self.resources:
            resource.remove(request)

    def begin_step(self, running: list[Request], queue: FairQueue) -> None:
        for resource in self.resources:
            resource.begin_step(running)
        if self._preparations:
            # A running prompt needs its images again if their cache has been reset.
            prompts = (request for request in running if request.is_prefill_chunk)
            self._prepare(chain(prompts, self._to_prepare.walk(queue)))

    def is_prepared(self, request: Request) -> bool:
        if self._has_failed(request):
            return False
        if not (preparation := self._preparations.get(request)):
            return True
        return preparation.has_begun and all(r.is_ready(request) for r in preparation.needs)

    def startable(self, queue: FairQueue) -> Iterator[Request]:
        """The waiting requests that could start now, each taken alone, in order."""
        awaited: set[Resource] = set()  # by an earlier request
        if not queue:
            return
        if self._blocks_the_queue(head := queue.peek_request()) and not self.victims_of(head):
            return
        queue.arrange()
        for request in self._to_start.walk(queue):
            if self.victims_of(request):
                yield request
                continue
            if self._blocks_the_queue(request):
                return
            needs = [resource for resource in self._for_some if resource.is_needed_by(request)]
            # A request that is not prepared yet keeps no resource from later ones.
            if self.is_prepared(request) and not _must_queue(request, needs, awaited):
                lacking = [resource for resource in needs if not resource.has_room(request)]
                awaited.update(lacking)
                if not lacking:
                    yield request

    def victims_of(self, request: Request) -> list[Request]:
        """The running requests to evict so that it can start. None, if that would not help."""
        if not ((victims := self._evictable_by(request)) and self.is_prepared(request)):
            return []
        needs = [r for r in (*self._for_all, *self._for_some) if r.is_needed_by(request)]

        def fits(victims: list[Request]) -> bool:
            return all(resource.has_room_without(request, victims) for resource in needs)

        if fits([]) or not fits(victims):
            return []
        for spared in list(victims):  # from the best rank down
            if fits(fewer := [victim for victim in victims if victim is not spared]):
                victims = fewer
        return victims

    def start(self, request: Request) -> None:
        """Takes the resources of a request that `startable` gave in this step."""
        for resource in (*self._for_all, *self._for_some):
            if resource.is_needed_by(request):
                resource.take(request)

    def _blocks_the_queue(self, request: Request) -> bool:
        return not all(resource.has_room(request) for resource in self._for_all)

    def _prepare(self, requests: Iterable[Request]) -> None:
        awaited: set[Resource] = set()  # by an earlier request
        ready, has_seen_out_of_turn = 0, False
        for request in requests:
            is_in_turn = all(r.has_room(request) for r in self._for_some if r.is_needed_by(request))
            # Preparing requests that wait for an adapter's turn would take room from those that
            # could start. The first one is prepared anyway, so that it can claim the next turn.
            may_begin = is_in_turn or not has_seen_out_of_turn
            has_seen_out_of_turn |= not is_in_turn
            if (preparation := self._preparations.get(request)) and not self._has_failed(request):
                # Once begun it never yields to earlier requests, which may wait for what it holds.
                if preparation.has_begun or (
                    may_begin and not _must_queue(request, preparation.needs, awaited)
                ):
                    _take_all_or_none(request, preparation)
                if preparation.has_begun or may_begin:
                    awaited |= preparation.lacked
            ready += is_in_turn and self.is_prepared(request)
            if ready > self._lookahead:
                return


class _QueueWalker:
    """Walks the queue. After one full walk of a long queue, the next few stop at SHORT_WALK.

    So a step's average cost does not grow with the queue, and every request is still reached.
    """

    def __init__(self) -> None:
        self._short_walks = 0

    def walk(self, queue: FairQueue) -> Iterator[Request]:
        is_short = self._short_walks > 0
        self._short_walks -= is_short
        yield from islice(queue, SHORT_WALK if is_short else None)
        if not is_short:
            self._short_walks = len(queue) // SHORT_WALK


def _take_all_or_none(request: Request, preparation: _Preparation) -> None:
    if lacking := [resource for resource in preparation.needs if not resource.has_room(request)]:
        preparation.lacked.update(lacking)
        for resource in preparation.needs:
            resource.give_back(request)
        return
    for resource in preparation.needs:
        resource.take(request)
    preparation.has_begun = True
    preparation.lacked.clear()


def _must_queue(request: Request, needs: list[Resource], awaited: set[Resource]) -> bool:
    return any(resource in awaited and not resource.may_overtake(request) for resource in needs)
