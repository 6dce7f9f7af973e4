"""Made-up tokens, which are equal just where a trace says that its prompts share a prefix."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

Runs = tuple[tuple[int, int], ...]  # a shared token and where it ends, from a request's start
BLOCK_SIZES = (512, 16, 64, 32, 128, 256, 1024, 2048, 4096, 8)  # those of public traces first
STOP = 0  # the token that ends an answer, and appears nowhere else


def tokens_of(shared: Runs, request: int, length: int) -> np.ndarray:
    """A prompt and its answer. Shared tokens are odd, and a request's own are even."""
    tokens = [*(2 * token + 1 for token, _ in shared), 2 * request + 2]
    ends = np.minimum([0, *(end for _, end in shared), length], length)
    return np.repeat(np.array(tokens, np.int32), np.diff(ends))


def block_size_of(prompts: Sequence[tuple[int, int]]) -> int | None:
    """The size that fits each prompt's length and its count of ids."""
    for size in BLOCK_SIZES:
        if all(count in (length // size, -(-length // size)) for length, count in prompts):
            return size
    return None


def from_blocks(blocks: Sequence[int], size: int, end: int) -> Runs:
    return tuple((token, min(size * place, end)) for place, token in enumerate(blocks, start=1))


def from_counts(requests: Sequence[tuple[int, int, int, str]]) -> list[Runs]:
    """Each has its cached, prompt and output tokens, which do not say who else had that prefix.

    It is taken to be the latest prompt that is long enough, or else the longest request so far,
    among those that name the same cache.
    """
    if not any(cached for cached, *_ in requests):
        return [()] * len(requests)
    shared: list[Runs] = []
    prompts_in: dict[str, list[tuple[int, Runs]]] = defaultdict(list)  # each longer than all later
    longest_in: dict[str, Runs] = {}
    for token, (cached, prompt, output, cache) in enumerate(requests):
        prompts, longest = prompts_in[cache], longest_in.get(cache, ())
        source = next((runs for length, runs in reversed(prompts) if length >= cached), longest)
        starts = [0, *(end for _, end in source)]
        runs = (
            *((t, min(end, cached)) for (t, end), at in zip(source, starts) if at < cached),  # noqa: B905
            (token, prompt + output),
        )
        shared.append(runs)
        while prompts and prompts[-1][0] <= prompt:
            prompts.pop()
        prompts.append((prompt, runs))
        if not longest or prompt + output >= longest[-1][1]:
            longest_in[cache] = runs
    return shared


def most_hits(prompts: Sequence[tuple[Runs, int]]) -> list[int]:
    """Each prompt's tokens, of so many, that one cache would hold if it never evicted any."""
    seen: dict[int, int] = {}  # how far each shared token has reached
    hits = []
    for shared, length in prompts:
        hit = 0
        for token, end in shared:
            hit = max(hit, min(end, seen.get(token, 0)))
            if hit < end:
                break
        hits.append(min(hit, length))
        seen.update((token, max(end, seen.get(token, 0))) for token, end in shared)
    return hits
