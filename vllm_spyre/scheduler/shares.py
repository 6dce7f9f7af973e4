"""Shares the card between the clients of one priority, by the work that each has been given.

This is VTC (Sheng et al., "Fairness in Serving Large Language Models", OSDI 2024). Each client has
a counter of its work over its weight, and the waiting client with the lowest counter goes next.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter

from vllm_spyre.scheduler.clients import Client
from vllm_spyre.scheduler.request import Request

CROWD = 8  # waiting clients
SMALL_REQUEST = 16  # sequences, as for the `n` answers to one prompt
KEPT_IDLE_ACCOUNTS = 64


class Order:
    """The order within a lane. This default is that of arrival."""

    def arrange(self, lane: "Lane") -> None:
        """Called when a request could start. Every request must reach the front in the end."""


class Lane:
    """A line of waiting requests, which any of them can leave at a constant cost."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def append(self, request: Request) -> None:
        self._requests[request] = None

    def move_to_front(self, requests: list[Request]) -> None:
        for request in reversed(requests):
            self._requests.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._requests[request]

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __len__(self) -> int:
        return len(self._requests)


@dataclass(eq=False)
class Account:
    """One client's, at one priority."""

    shares: "Shares"
    lane: Lane
    weight: float = 1.0
    counter: float = -float("inf")
    requests: int = 0  # in the engine
    waiting: int = 0
    # Since it last had no requests:
    arrivals: int = 0
    served: float = 0.0  # seconds of work
    repeated: float = 0.0  # the part of that which made up for evictions


class Shares:
    """Each client has a lane of its own, except in a crowd.

    Clients that have only just come are equally light, so VTC would take them in order of arrival,
    and would part the answers to one prompt. When many wait, they share a common lane instead,
    where the `Order` can group their prompts by length and by prefix.
    """

    def __init__(
        self,
        priority: int,
        make_order: Callable[[], Order],
        estimate: Callable[[Request], float],
        head_start: float,
    ) -> None:
        """`estimate` prices a waiting request. `head_start` is the most work that a client may be
        owed when it begins to wait, and is what puts a light one ahead of busy ones."""
        self.priority, self._make_order = priority, make_order
        self._estimate, self._head_start = estimate, head_start
        self._accounts: dict[str, Account] = {}
        self.active: set[Account] = set()  # those with requests
        self._active_weight = 0.0
        self._lanes: dict[Lane, Account] = {}  # the clients' own, if not empty
        self._common = Lane(make_order())
        self._common_counters: deque[float] = deque()  # as they stood on arrival, oldest first
        self.running: dict[Request, Account] = {}
        self._clock = self._highest = 0.0  # the counter of a client that gets just its share

    @property
    def waiting_clients(self) -> int:
        return len(self._lanes) + len(self._common)

    def open(self, client: Client) -> tuple[Account, Lane]:
        """The account of a new request, and the lane in which it waits."""
        if not (account := self._accounts.get(client.name)):
            self._forget_idle_accounts()
            account = self._accounts[client.name] = Account(self, Lane(self._make_order()))
        if account.requests:
            self._active_weight -= account.weight
        account.weight = client.weight  # which a new tenants file may have changed
        self._active_weight += account.weight
        self.active.add(account)
        account.requests += 1
        account.arrivals += 1
        is_new = account.arrivals <= SMALL_REQUEST and account.counter <= self._clock
        joins_crowd = is_new and not account.lane and self.waiting_clients >= CROWD
        return account, self._common if joins_crowd else account.lane

    def close(self, account: Account) -> None:
        """One of its requests has ended."""
        account.requests -= 1
        if not account.requests:
            self.active.remove(account)
            self._active_weight = self._active_weight - account.weight if self.active else 0.0
            account.arrivals, account.served, account.repeated = 0, 0.0, 0.0

    def enqueue(self, request: Request, account: Account, lane: Lane, at_front: bool) -> None:
        self.running.pop(request, None)
        if not account.waiting:  # idle time earns no credit
            floor = self._read_clock() - self._head_start / account.weight
            account.counter = max(account.counter, floor)
        account.waiting += 1
        lane.append(request)
        if at_front:
            lane.move_to_front([request])
        if lane is not self._common:
            self._lanes[lane] = account
        elif at_front and self._common_counters:
            self._common_counters.appendleft(self._common_counters[0])
        else:
            self._common_counters.append(account.counter)

    def dequeue(self, request: Request, account: Account, lane: Lane) -> None:
        account.waiting -= 1
        lane.remove(request)
        if lane is self._common:  # whoever leaves has used the oldest turn
            self._common_counters.popleft()
        elif not lane:
            del self._lanes[lane]

    def charge(self, bills: dict[Account, float]) -> None:
        """The seconds that each client had of a step."""
        for account, seconds in bills.items():
            account.served += seconds
            account.counter += seconds / account.weight
            self._highest = max(self._highest, account.counter)
        # In VTC the clock is the lowest counter that waits. A stream of new clients would hold that
        # back for ever, and starve older ones. So it moves on while such a client is first in line.
        unopposed = sum(seconds for account, seconds in bills.items() if not account.waiting)
        if unopposed and not self._is_led_by_a_running_client():
            self._clock += unopposed / self._active_weight

    def first_lane(self) -> Lane:
        return min(self._fronts(), key=itemgetter(0))[1]

    def __iter__(self) -> Iterator[Request]:
        """The waiting requests, in the order in which they would start at their estimates."""
        if len(lanes := [lane for _, lane in self._fronts()]) == 1:
            return iter(lanes[0])
        turns = (zip(self._counters_along(lane), lane, strict=False) for lane in lanes)
        return map(itemgetter(1), heapq.merge(*turns, key=itemgetter(0)))

    def _is_led_by_a_running_client(self) -> bool:
        first = self._lanes.get(self.first_lane()) if self._lanes else None
        return first is not None and first.requests > first.waiting

    def _fronts(self) -> list[tuple[float, Lane]]:
        own = [(account.counter, lane) for lane, account in self._lanes.items()]
        return [*own, (self._common_counters[0], self._common)] if self._common else own

    def _counters_along(self, lane: Lane) -> Iterable[float]:
        if not (account := self._lanes.get(lane)):
            return self._common_counters
        steps = (self._estimate(request) / account.weight for request in lane)
        return accumulate(steps, initial=account.counter)

    def _read_clock(self) -> float:
        """It keeps up with the lowest counter of the clients that wait for a row or a chunk. If
        none does, then nobody has been served at another's cost, and every debt is forgiven."""
        counters = [counter for counter, _ in self._fronts()]
        counters += [account.counter for r, account in self.running.items() if r.is_prefill_chunk]
        self._clock = max(self._clock, min(counters, default=self._highest))
        return self._clock

    def _forget_idle_accounts(self) -> None:
        """Of the idle ones, keeps those that owe the most. Each HTTP request may be a client."""
        if len(self._accounts) < 2 * (len(self.active) + KEPT_IDLE_ACCOUNTS):
            return
        by_debt = sorted(self._accounts.items(), key=lambda pair: -pair[1].counter)
        idle = [name for name, account in by_debt if not account.requests]
        for name in idle[KEPT_IDLE_ACCOUNTS:]:
            del self._accounts[name]
