"""Who gives way to whom among the running requests, and the bill for each step."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vllm_spyre.scheduler.prices import Prices
from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.shares import CROWD, Account, Shares
from vllm_spyre.scheduler.waiting import FairQueue
from vllm_spyre.shapes import BLOCK_SIZE

# An eviction wastes work. So its victim's client must hold this many times its share of the rows,
EVICTION_MARGIN = 2
# and at most this part of that client's work may have gone on making up for earlier evictions.
MOST_WASTE = 0.05


class Rank(NamedTuple):
    """The lowest goes first. Each client's first request ranks above anyone's second."""

    priority: int
    ahead: float  # the running requests of its client that come before it, over the weight


class Fairness:
    def __init__(self, queue: FairQueue, prices: Prices, heavy_seconds: float) -> None:
        """A client is heavy beside another once it has had `heavy_seconds` more of the card."""
        self._queue, self._prices, self._heavy_seconds = queue, prices, heavy_seconds
        self._ranks: dict[Request, Rank] = {}  # of the running requests, if they have rivals
        self._running: list[Request] = []  # the same, by rank
        self._held: Counter[Account] = Counter()
        self._evicted: set[Request] = set()

    def begin_step(self, running: list[Request]) -> None:
        """Sorts `running` by rank, since vLLM preempts from its end when blocks run out."""
        self._ranks, self._held = self._rank(running if self._queue.has_rivals else ())
        if self._ranks:
            running.sort(key=self._ranks.__getitem__)
        self._running = list(running) if self._ranks else []

    def by_rank(self, requests: list[Request]) -> list[Request]:
        """Each client's requests count in the order given, which also breaks ties."""
        return sorted(requests, key=self._rank(requests)[0].__getitem__)

    def deserves_a_row(self, request: Request, rows: int) -> bool:
        """Whether a waiting request should start though all the rows are taken."""
        if len(self._running) < rows:
            return False
        rank, last = self._rank_of(request), self._ranks[self._running[rows - 1]]
        if rank != last or rank.ahead:
            return rank < last
        # Every client has one row. A new one joins the turns if that does not make a crowd.
        account = self._account_of(request)
        level, heavy = account.shares, account.served + self._heavy_seconds
        is_crowd = level.waiting_clients + len(self._running) - rows >= CROWD
        return not is_crowd and any(other.served > heavy for other in level.running.values())

    def outranks_any(self, request: Request) -> bool:
        """Whether it is more urgent than a running request, or its client is much lighter."""
        return bool(self._running) and self._outranks(request, self._running[-1])

    def evictable_by(self, request: Request) -> list[Request]:
        """The running requests whose blocks or adapter's turn it may take, by rank."""
        if not self.outranks_any(request):
            return []

        def may_evict(other: Request) -> bool:
            account = self._account_of(other)
            is_urgent = self._rank_of(request).priority < account.shares.priority
            return is_urgent or account.repeated <= MOST_WASTE * account.served

        return [r for r in self._running if self._outranks(request, r) and may_evict(r)]

    def finish_of(self, prompt: Request, start: int) -> tuple[int, float]:
        """Its client's counter once it is prefilled. The prompt with the lowest goes first."""
        account = self._account_of(prompt)
        rest = self._prices.prefill(start, prompt.num_tokens)
        return account.shares.priority, account.counter + rest / account.weight

    def may_interrupt(self, request: Request, prompts: list[Request]) -> bool:
        """Whether a waiting request may compete for chunks with prompts that have begun."""
        account = self._account_of(request)
        peers = [p for p in prompts if self._account_of(p).shares is account.shares]
        if peers and account.shares.waiting_clients >= CROWD:
            return False
        return not any(self._account_of(p) is account or _waits_for(request, p) for p in peers)

    def charge_prefill(self, request: Request, start: int, end: int) -> None:
        account, seconds = self._account_of(request), self._prices.prefill(start, end)
        account.shares.charge({account: seconds})
        if request in self._evicted:
            account.repeated += seconds
            if end == request.num_tokens:
                self._evicted.remove(request)

    def charge_decodes(self, rows: list[Request], positions: list[int], steps: int = 1) -> None:
        """A request is in `rows` once more for each of its drafts."""
        bills: dict[Shares, dict[Account, float]] = defaultdict(lambda: defaultdict(float))
        tickets = self._queue.tickets
        for request, seconds in zip(rows, self._prices.decode(positions, len(rows)), strict=True):
            account = tickets[request].account
            bills[account.shares][account] += steps * seconds
        for shares, own in bills.items():
            shares.charge(own)

    def note_eviction(self, victim: Request) -> None:
        self._evicted.add(victim)

    def note_end(self, request: Request) -> None:
        self._evicted.discard(request)

    def _account_of(self, request: Request) -> Account:
        return self._queue.tickets[request].account

    def _rank(self, requests: Iterable[Request]) -> tuple[dict[Request, Rank], Counter[Account]]:
        ranks, held = {}, Counter[Account]()
        for request in requests:
            account = self._account_of(request)
            ranks[request] = Rank(account.shares.priority, held[account] / account.weight)
            held[account] += 1
        return ranks, held

    def _rank_of(self, request: Request) -> Rank:
        """For a waiting request, the rank that it would have."""
        account = self._account_of(request)
        waiting = Rank(account.shares.priority, self._held[account] / account.weight)
        return self._ranks.get(request, waiting)

    def _outranks(self, request: Request, other: Request) -> bool:
        priority, ahead = self._rank_of(request)
        is_rival = self._account_of(request) is not self._account_of(other)
        return is_rival and Rank(priority, EVICTION_MARGIN * ahead) < self._ranks[other]


def _waits_for(request: Request, prompt: Request) -> bool:
    """Whether the prompt's next block is one that the request would then find in the cache."""
    block = prompt.num_computed_tokens // BLOCK_SIZE
    own = request.block_hashes[block : block + 1]
    return bool(own) and own == prompt.block_hashes[block : block + 1]
