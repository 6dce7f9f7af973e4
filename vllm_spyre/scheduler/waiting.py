"""The queue of waiting requests: the most urgent first, and fair shares within each priority."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from vllm_spyre.scheduler.clients import Client
from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.shares import Account, Lane, Shares

_PRIORITY = attrgetter("priority")


class Ticket(NamedTuple):
    """A request keeps it until it ends, so after a preemption it returns to the same lane."""

    account: Account
    lane: Lane


class FairQueue:
    """It stands in for vLLM's `RequestQueue`, of which it has the methods that vLLM calls on it."""

    def __init__(self, make_shares: Callable[[int], Shares], has_priorities: bool) -> None:
        self._make_shares, self._has_priorities = make_shares, has_priorities
        self._by_priority: dict[int, Shares] = {}
        self._levels: list[Shares] = []  # the most urgent first
        self.tickets: dict[Request, Ticket] = {}
        self._length = 0

    @property
    def has_rivals(self) -> bool:
        """Whether the engine has requests of more than one client, or priority."""
        return len(self._levels) > 1 or any(len(level.active) > 1 for level in self._levels)

    def add_request(self, request: Request) -> None:
        level = self._level_of(request.priority if self._has_priorities else 0)
        ticket = Ticket(*level.open(Client.from_headers(request.trace_headers)))
        self.tickets[request] = ticket
        level.enqueue(request, *ticket, at_front=False)
        self._length += 1

    def prepend_request(self, request: Request) -> None:
        self.remove_requests([request])
        ticket = self.tickets[request]
        ticket.account.shares.enqueue(request, *ticket, at_front=True)
        self._length += 1

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def remove_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if (ticket := self.tickets.get(request)) and request in ticket.lane:
                ticket.account.shares.dequeue(request, *ticket)
                self._length -= 1

    def note_start(self, request: Request) -> None:
        account = self.tickets[request].account
        account.shares.running[request] = account

    def note_end(self, request: Request) -> None:
        """It has left its lane by now."""
        account = self.tickets.pop(request).account
        level = account.shares
        level.running.pop(request, None)
        level.close(account)
        if not level.active and self._has_priorities:  # a client may use any number of them
            del self._by_priority[level.priority]
            del self._levels[bisect_left(self._levels, level.priority, key=_PRIORITY)]

    def peek_request(self) -> Request:
        return next(iter(self._first_lane()))

    def pop_request(self) -> Request:
        self.remove_requests([request := self.peek_request()])
        return request

    def arrange(self) -> None:
        """Called when a request could start."""
        lane = self._first_lane()
        lane.order.arrange(lane)

    def __iter__(self) -> Iterator[Request]:
        if self._length:
            # Merging many lanes takes long, and the head is usually all that is wanted.
            yield self.peek_request()
            yield from islice(chain.from_iterable(self._levels), 1, None)

    def __len__(self) -> int:
        return self._length

    def _first_lane(self) -> Lane:
        return next(level for level in self._levels if level.waiting_clients).first_lane()

    def _level_of(self, priority: int) -> Shares:
        if priority not in self._by_priority:
            self._by_priority[priority] = self._make_shares(priority)
            insort(self._levels, self._by_priority[priority], key=_PRIORITY)
        return self._by_priority[priority]
