"""Requests that between them reach every layout that a deployment has."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_spyre.deployment import Deployment
from vllm_spyre.models.loading.lora import Stamp
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, StaticShape

NEW_TOKENS = 4
ECHO = 8  # how many of a prompt's earlier tokens its end repeats


class Adapter(NamedTuple):
    name: str
    id: int
    path: str


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int  # 0 for pooling
    answer: int  # is forced at each step, so that two engines cannot drift apart over a tie
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Case:
    name: str
    waves: list[list[Request]]  # a wave is sent at once, when the last one has ended


def cases_for(deployment: Deployment) -> list[Case]:
    writer = _Writer(deployment.model.vocab_size, deployment.limits.max_model_len)
    if deployment.mode.is_paged:
        return [*_paged_cases(deployment.limits, writer), *_adapter_cases(deployment, writer)]
    return [_shape_case(shape, writer) for shape in deployment.limits.static_shapes]


class _Writer:
    """Prompts are random tokens whose end repeats an earlier stretch. A trained model goes on to
    copy that stretch, so its answer rests on keys far back in the cache."""

    def __init__(self, vocab_size: int, longest: int) -> None:
        self.longest = longest
        self._random = random.Random(0)
        self._ordinary = range(vocab_size // 16, vocab_size // 2)  # special ones lie at the ends

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._ordinary, k=count)

    def request(self, length: int, new_tokens: int, prefix: Iterable[int] = ()) -> Request:
        length = max(min(length, self.longest - new_tokens), 1)
        echo = min(ECHO, length // 3)
        body = [*prefix, *self.tokens(length)][: length - echo]
        start = self._random.randrange(max(len(body) // 2 - echo, 1))
        prompt = body + body[start : start + echo]
        return Request(prompt, min(new_tokens, self.longest - length), body[start + echo])


def _paged_cases(limits: PagedLimits, writer: _Writer) -> Iterator[Case]:
    chunk, longest = limits.chunk_size, limits.max_model_len
    rows = min(limits.max_num_seqs, limits.max_batch)

    def alone(*lengths: int) -> list[list[Request]]:
        return [[writer.request(length, NEW_TOKENS)] for length in lengths]

    yield Case("block edges", alone(1, 2, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1))
    yield Case("chunk edges", alone(chunk - 1, chunk, chunk + 1, 2 * chunk + BLOCK_SIZE + 1))

    # Rows join one by one, so each must decode for long enough to meet the last.
    lengths = [5 + 53 * row % (3 * BLOCK_SIZE) for row in range(rows)]
    new_tokens = min(3 * rows + NEW_TOKENS, longest // 2)
    yield Case("mixed lengths", [[writer.request(length, new_tokens) for length in lengths]])

    shared = writer.tokens(chunk + BLOCK_SIZE)
    first = writer.request(len(shared) + 20, NEW_TOKENS, shared)
    later = [writer.request(hit + 30, NEW_TOKENS, shared[:hit]) for hit in (BLOCK_SIZE, chunk)]
    yield Case("cache hits", [[first], [first, *later]])

    # A full batch reaches the widest call that is allowed. If the context goes on, it outgrows it.
    edge = min(longest, limits.max_volume // rows // BLOCK_SIZE * BLOCK_SIZE)
    length = max(edge - rows - NEW_TOKENS, 1)
    new_tokens = min(2 * (rows + NEW_TOKENS), longest - length)
    shared = writer.tokens(length)
    full = [writer.request(length, new_tokens, shared) for _ in range(rows)]
    yield Case("volume limit", [[writer.request(length, 1, shared)], full])

    yield Case("longest context", alone(longest))


def _adapter_cases(deployment: Deployment, writer: _Writer) -> Iterator[Case]:
    """All get the same prompt, so that a block or a row taken from another shows."""
    named = deployment.adapters.named if deployment.adapters else {}
    base = writer.request(deployment.limits.chunk_size + BLOCK_SIZE + 5, NEW_TOKENS)
    requests = []
    for number, (name, stamp) in enumerate(named.items(), start=1):
        folder, _, invocation = Stamp.parse(stamp)
        prompt = list(base.prompt)
        start = max(len(prompt) - ECHO - len(invocation), 0)
        prompt[start : start + len(invocation)] = invocation  # or an activated LoRA would not act
        requests.append(replace(base, prompt=prompt, adapter=Adapter(name, number, str(folder))))
        yield Case(f"adapter {name}", [[requests[-1]]])
    if requests:
        yield Case("adapters in one batch", [[base, *requests]])


def _shape_case(shape: StaticShape, writer: _Writer) -> Case:
    """A full batch whose first request fills the shape, then a long and a short prompt alone."""
    width, new_tokens = shape.prompt_len, shape.new_tokens
    others = [
        writer.request(width - 1 - 23 * row % BLOCK_SIZE, min(new_tokens, 1 + row % NEW_TOKENS))
        for row in range(shape.batch_size - 1)
    ]
    waves = [[writer.request(width, new_tokens), *others]]
    waves += [[writer.request(length, min(new_tokens, NEW_TOKENS))] for length in (width - 1, 2)]
    return Case(f"shape {shape}", waves)
