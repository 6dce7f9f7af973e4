"""Which data-parallel rank should get a prompt: one that holds its prefix, unless it is too busy.

The API servers and the planner both use this. All costs are in chunks, since a card takes as long
over a chunk that is mostly padding as over a full one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from mmap import mmap
from typing import NamedTuple

import numpy as np

from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, blocks_for

# The wait for one more request in flight, as a share of the mean prefill. Most are past theirs.
WAIT_SHARE = 0.25
_RECENT_REQUESTS = 32  # the mean prefill is of about so many
_SLOTS_FOR_A_BLOCK = 2
# `used_at` is the rank's count of new blocks then. `waited` is what its hits have cost so far.
_SLOT = np.dtype([("key", "u8"), ("used_at", "i8"), ("waited", "f8")])


class Prompt(NamedTuple):
    keys: np.ndarray  # of each full block, together with all that comes before it
    length: int

    @classmethod
    def of(
        cls, tokens: Sequence[int] | np.ndarray, marks: Iterable[tuple[int, object]] = ()
    ) -> "Prompt":
        """A mark divides the cache from a token on, as a salt, an adapter or an image does."""
        marks_in = defaultdict(list)
        for position, mark in marks:
            marks_in[position // BLOCK_SIZE].append((position, mark))
        whole = np.asarray(tokens, np.int32)[: len(tokens) // BLOCK_SIZE * BLOCK_SIZE]
        digest, keys = hashlib.blake2b(digest_size=8), []
        for place, block in enumerate(whole.reshape(-1, BLOCK_SIZE)):
            if place in marks_in:
                digest.update(ascii(marks_in[place]).encode())
            digest.update(block.data)
            keys.append(digest.digest())
        return cls(np.frombuffer(b"".join(keys), np.uint64), len(tokens))


class PrefixRouter:
    """Remembers where prompts went, and takes each rank to hold the latest that fit its cache.

    Routers that are given the same memory agree. They take no lock: a lost write costs one hit.
    """

    def __init__(
        self, ranks: int, limits: PagedLimits, memory: Callable[[int], bytearray | mmap] = bytearray
    ) -> None:
        self._capacity, self._chunk_blocks = limits.num_blocks, limits.chunk_size // BLOCK_SIZE
        self._width = np.uint64(_SLOTS_FOR_A_BLOCK * limits.num_blocks)
        slots = ("slots", _SLOT, (ranks, int(self._width)))
        layout = np.dtype([("mean_chunks", "f8"), ("new_blocks", "i8", (ranks,)), slots])
        state = np.frombuffer(memory(layout.itemsize), layout)
        self._mean_chunks = state["mean_chunks"]
        self._new_blocks, self._slots = state["new_blocks"][0], state["slots"][0]

    def choose(self, prompt: Prompt, loads: Sequence[float]) -> int | None:
        """`loads` are requests in flight. None leaves the choice to load alone."""
        hits = self._hits(prompt, slice(None))
        chunks = self._chunks(prompt, hits)
        saved = chunks.max() - chunks
        if not saved.any():
            return None
        waits = (np.array(loads) - min(loads)) * WAIT_SHARE * self._mean_chunks
        # The waits for one prefix add up, until a copy on another rank would have cost less. So a
        # system prompt soon spreads. A conversation's hit ends further on with each turn.
        ends = np.arange(len(loads)), prompt.keys[hits - 1] % self._width
        waited = np.where((saved > 0) & (waits > 0), self._slots["waited"][ends], 0)
        rank = int(np.lexsort((self._new_blocks, waits, waits + waited - saved))[0])
        if not saved[rank]:
            return None
        self._slots["waited"][rank, ends[1][rank]] += waits[rank]
        return rank

    def note(self, prompt: Prompt, rank: int) -> None:
        """The prompt went to this rank, whoever chose it."""
        (hit,) = hits = self._hits(prompt, slice(rank, rank + 1))
        self._mean_chunks += (self._chunks(prompt, hits) - self._mean_chunks) / _RECENT_REQUESTS
        self._new_blocks[rank] += blocks_for(prompt.length) - hit
        slots, places = self._slots[rank], prompt.keys % self._width
        slots["waited"][places[hit:]] = 0
        slots["key"][places] = prompt.keys
        slots["used_at"][places] = self._new_blocks[rank]

    def _hits(self, prompt: Prompt, ranks: slice) -> np.ndarray:
        """In blocks. The last key that is found decides, as others may have lost their slots."""
        slots = self._slots[ranks, prompt.keys % self._width]
        ages = self._new_blocks[ranks, None] - slots["used_at"]
        is_held = (slots["key"] == prompt.keys) & (ages < self._capacity)
        hits: np.ndarray = (is_held * np.arange(1, len(prompt.keys) + 1)).max(axis=1, initial=0)
        return hits

    def _chunks(self, prompt: Prompt, hits: np.ndarray) -> np.ndarray:
        """The last token is always computed."""
        return np.maximum(-((hits - blocks_for(prompt.length)) // self._chunk_blocks), 1)
