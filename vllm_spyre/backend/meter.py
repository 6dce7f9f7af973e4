"""Counts the calls that are made to the device."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class CallMeter:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def call(self, phase: str, rows: int, width: int, context: int) -> Iterator[None]:
        """Around a call of `rows` x `width` tokens over `context` keys, padding included."""
        started = time.perf_counter()
        yield
        self.calls[phase] += 1
        self.seconds[phase] += time.perf_counter() - started
