"""What a model's calls take on this host: measured at start-up, and corrected as it serves."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.execute.warmup import random_prompt
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, blocks_for, chunk_end

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
# On a processor, time grows in step with rows from here on. On a card, the batch's limit decides.
MOST_ROWS_ON_A_HOST = 16
SHORT_CONTEXT, LONG_CONTEXT = 4, 256
REPEATS = 2
CORRECTION_STEP = 0.1


@dataclass
class CallTimes:
    """Start-up fixes how time grows with rows and context. Serving only moves the scale, since a
    size of call that was once seen to be slow would never be tried again."""

    limits: PagedLimits
    by_rows: list[float]  # from 0 rows up to the largest call
    kv_token_seconds: float
    prefill_token_seconds: float
    scale: float = 1.0

    def decode(self, rows: int, mean_context: float, longest: int) -> float:
        calls = -(-rows // max(self.limits.rows_at(longest // BLOCK_SIZE + 1), 1))
        weights = calls * self.by_rows[-(-rows // calls)]
        return self.scale * (weights + rows * mean_context * self.kv_token_seconds)

    def prefill(self, start: int, end: int) -> float:
        per_token = self.prefill_token_seconds + (start + end) / 2 * self.kv_token_seconds
        return self.scale * (end - start) * per_token

    def note_decode(self, positions: list[int], seconds: float) -> None:
        rows = len(positions)
        error = seconds / self.decode(rows, sum(positions) / rows, max(positions))
        self.scale *= min(max(error, 0.5), 2) ** CORRECTION_STEP  # one stall says little


def time_calls(decoder: PagedDecoder) -> CallTimes:
    """The rows are one text's drafts. The calls depend on the limits alone, as ranks must agree."""
    backend = decoder.backend
    limits: PagedLimits = backend.deployment.limits
    context = max(min(LONG_CONTEXT, limits.max_model_len // 2), 1)
    most = min(limits.rows_at(blocks_for(2 * context)), context)
    if not backend.deployment.backend.compiles:
        most = min(most, MOST_ROWS_ON_A_HOST)
    sizes = sorted({*(rows for rows in ROWS if rows < most), max(min(most, ROWS[-1]), 1)})
    tokens = random_prompt(backend, context + sizes[-1])
    blocks = decoder.scratch_blocks(blocks_for(len(tokens)))

    def prefill(length: int) -> None:
        start = 0
        while start < length:
            end = chunk_end(length, start, limits.chunk_size)
            decoder.prefill(tokens, start, end, blocks)
            start = end

    def decode(start: int, rows: int) -> float:
        call = tokens[start : start + rows], range(start, start + rows), [blocks] * rows
        return min(_seconds(lambda: decoder.decode(*call)) for _ in range(REPEATS))

    prefill(short := min(SHORT_CONTEXT, context))
    # More rows never take less time, so a larger call also bounds a smaller one.
    times = np.minimum.accumulate([decode(short, rows) for rows in sizes][::-1])[::-1]
    prefill_seconds = _seconds(lambda: prefill(context))
    attention = max(decode(context, sizes[-1]) - times[-1], 0)
    all_rows = np.arange(limits.max_batch + 1)
    by_rows = np.interp(all_rows, sizes, times) * np.maximum(all_rows / sizes[-1], 1)
    return CallTimes(
        limits, by_rows.tolist(), attention / (sizes[-1] * context), prefill_seconds / context
    )


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
