"""The order in which waiting prompts start, within a bound on how often each is overtaken."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain, islice
from statistics import fmean

from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.shares import Lane, Order
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits

BATCHES_IN_A_ROUND = 8
ROUNDS_IN_SIGHT = 4  # how far down the queue to look for prompts that share a prefix
# A prefix that is used this often while the cache fills once stays there in any order.
USES_TO_STAY_CACHED = 4


class Rounds(Order):
    """A round is the front of a lane, and prompts from further back that share its prefixes.

    The whole round starts before any other prompt, sorted by length so that decode calls hold
    little padding. Rounds alternate between rising and falling order, so that each begins near the
    length at which the last one ended. Prompts that share a prefix start together.
    """

    def __init__(self, limits: PagedLimits, cached_tokens: Callable[[Request], int]) -> None:
        self._limits, self._cached_tokens = limits, cached_tokens
        self._size = BATCHES_IN_A_ROUND * limits.max_batch
        self._members: set[str] = set()
        self._overtaken: dict[str, int] = {}  # how many later arrivals have overtaken each request
        self._direction = 1

    def arrange(self, lane: Lane) -> None:
        head = next(iter(lane))
        if not head.num_preemptions and head.request_id not in self._members:
            self._begin_round(lane)

    def _begin_round(self, lane: Lane) -> None:
        seen = list(islice(lane, ROUNDS_IN_SIGHT * self._size))
        prefixes = _Prefixes(seen, self._limits, self._cached_tokens)
        # The whole round may overtake a request, so it shrinks by the overtakes counted so far.
        room = self._size - max(self._overtaken.get(request.request_id, 0) for request in seen)
        front = max(room // 2, self._size // 4)  # by arrival alone, so that the queue moves on
        places = sorted(range(len(seen)), key=lambda i: max(prefixes.first_relative[i], front - 1))
        places = sorted(places[:room])
        members = [seen[place] for place in prefixes.ordered(places, self._direction)]
        self._members = {request.request_id for request in members}
        self._direction = -self._direction

        passed_over, later_members = {}, len(members)
        for request in seen[: places[-1] + 1]:
            if request.request_id in self._members:
                later_members -= 1
            else:
                passed_over[request] = self._overtaken.get(request.request_id, 0) + later_members
        lane.move_to_front(members)
        beyond = {r: self._overtaken.get(r.request_id, 0) for r in seen[places[-1] + 1 :]}
        self._overtaken = {r.request_id: count for r, count in (passed_over | beyond).items()}


class _Prefixes:
    """The prefixes for which the order of the prompts decides between a cache hit and a miss.

    A prompt's `place` is its index in `requests`. Prefixes are whole chunks: less saves no call.
    """

    def __init__(
        self, requests: list[Request], limits: PagedLimits, cached_tokens: Callable[[Request], int]
    ) -> None:
        self._lengths = [request.num_tokens for request in requests]
        stride = limits.chunk_size // BLOCK_SIZE
        hashes = [request.block_hashes[stride - 1 :: stride] for request in requests]
        uses = Counter(chain.from_iterable(hashes))
        often = USES_TO_STAY_CACHED * sum(self._lengths) / (limits.num_blocks * BLOCK_SIZE)
        self._cached: set[bytes] = set()
        self._paths: list[list[bytes]] = []  # each prompt's prefixes, from the shortest
        # For each prompt, the first place that shares half of it. 0 if that half is cached.
        self.first_relative: list[int] = []
        relatives: dict[bytes, int] = {}
        for place, (request, own) in enumerate(zip(requests, hashes, strict=True)):
            if own and uses[own[-1]] < often:
                self._cached.update(own[: cached_tokens(request) // limits.chunk_size])
            path = [h for h in own if uses[h] < often and (uses[h] > 1 or h in self._cached)]
            first = place
            if path and (half := own[(len(own) - 1) // 2]) in path:
                first = 0 if half in self._cached else relatives.get(half, place)
            for prefix in path:
                relatives.setdefault(prefix, first)
            self._paths.append(path)
            self.first_relative.append(first)

    def ordered(self, places: list[int], direction: int) -> list[int]:
        """Cached prefixes go first. Prompts that share a prefix sort by their mean length."""
        families = defaultdict(list)
        for place in places:
            for prefix in self._paths[place]:
                families[prefix].append(place)

        def rank(family: list[int], is_cached: bool = False) -> tuple[bool, float, int]:
            return not is_cached, direction * fmean(self._lengths[i] for i in family), family[0]

        ranks = {prefix: rank(them, prefix in self._cached) for prefix, them in families.items()}
        return sorted(places, key=lambda i: [*map(ranks.__getitem__, self._paths[i]), rank([i])])
