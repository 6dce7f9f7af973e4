"""All that a runner asks of a source of drafts."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.sampling.draw import DrawSettings


@dataclass(frozen=True, eq=False)
class Text:
    """A request that has started, or has resumed after a preemption."""

    id: str
    tokens: list[int]  # the runner's own list, which only grows
    prompt_len: int
    max_len: int
    seed: int | None = None  # the sampler's, or None if it is greedy
    draw: DrawSettings | None = None
    has_images: bool = False
    cached: int = 0  # the tokens that the target found in its prefix cache
    first_block: int = 0  # in the target's cache


class Usage(NamedTuple):
    """Totals since start-up."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    waited_seconds: float = 0.0  # by the engine, between steps
    failures: int = 0


class Proposer(Protocol):
    def propose(self, ids: list[str]) -> dict[str, list[int]]:
        """Drafts for the next step of each of these texts, which have just grown."""
        return {}

    def add(self, text: Text) -> None:
        return None

    def remove(self, text_id: str) -> None:
        """It may never have been added."""
        return None

    def beside_step(self, positions: list[int]) -> AbstractContextManager[object]:
        """Around the target's calls: a decode with a row at each position, or else a prefill."""
        return nullcontext()

    def warm_up(self, target: PagedDecoder) -> None:
        """The target is idle. Its ranks must all make the same calls."""
        return None

    def usage(self) -> Usage:
        return Usage()

    def close(self) -> None:
        return None


class NoDrafts(Proposer):
    pass
