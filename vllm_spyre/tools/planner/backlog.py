"""Requests that have arrived, but are too far down their queue for the scheduler to look at."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.trace import Entry


class Arrival(NamedTuple):
    row: int  # in the trace
    entry: Entry
    max_tokens: int


class Backlog:
    """The scheduler has a queue for each client and priority, and gets `depth` requests of each.

    So a light tenant is never hidden behind another's batch.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._count = depth, 0
        self._due: deque[Arrival] = deque()
        self._held: dict[tuple, deque[Arrival]] = defaultdict(deque)
        self._unfinished: Counter[tuple] = Counter()

    def __len__(self) -> int:
        return self._count

    def add(self, arrival: Arrival) -> None:
        queue = _queue_of(arrival.entry.sender)
        self._count += 1
        self._unfinished[queue] += 1
        (self._held[queue] if self._unfinished[queue] > self._depth else self._due).append(arrival)

    def take_due(self) -> Iterator[Arrival]:
        while self._due:
            self._count -= 1
            yield self._due.popleft()

    def note_end(self, sender: Sender) -> None:
        queue = _queue_of(sender)
        self._unfinished[queue] -= 1
        if held := self._held.get(queue):
            self._due.append(held.popleft())


def _queue_of(sender: Sender) -> tuple[str | None, int]:
    return sender.tenant, sender.priority
