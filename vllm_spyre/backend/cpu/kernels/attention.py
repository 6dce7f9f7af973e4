"""Attention that reads the paged cache where it lies.

The context is cut into segments, at the same places for every query. Each segment has a softmax of
its own, and these are merged in order. So one thread or many may compute them, to the same bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from vllm_spyre.backend.cpu.kernels.formats import Format
from vllm_spyre.backend.cpu.kernels.kv_cache import (
    Pages,
    after,
    is_in_pairs,
    is_scaled,
    key_panel,
    panel_width,
    prefetch_scales,
    scales_at,
    value_panel,
)
from vllm_spyre.backend.cpu.kernels.tile import Prefetch, multiply
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Index, Value, Variable
from vllm_spyre.backend.cpu.lang.kernel import COUNTER_WORDS, Field, Job, add_to, kernel, wait_for
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.shapes import BLOCK_SIZE

QUERIES_PER_TASK = 48  # these share one read of each segment
SEGMENT = 4 * BLOCK_SIZE
MOST_SPLIT = 128  # with more spans than this, each is one task
LOWEST = -1e30  # a score that weighs nothing beside any other, and that can be subtracted
SPAN_WORDS = 4  # of an encoder's span: its first row, its rows, its text's first block and length


def scratch(group: int, head_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Where threads that share a span meet: whose turn it is, and what was merged so far."""
    floats = _span_tokens(group) * group * _Softmax.floats(head_size)
    return torch.zeros(MOST_SPLIT, COUNTER_WORDS).long(), torch.empty(MOST_SPLIT, floats)


def cache_dtype_for(linears: Format) -> torch.dtype:
    """An encoder's keys and values need be no finer than the inputs of its linear layers."""
    return torch.float32 if linears.input_dtype == torch.float32 else torch.bfloat16


def _span_tokens(group: int) -> int:
    return max(QUERIES_PER_TASK // group, 1)


@kernel
def attend(
    job: Job,
    queries: Rows,
    target: Rows,
    key_cache: Pointer,
    value_cache: Pointer,
    kv_heads: int,
    scale: float | None,
    sinks: Pointer | None,
    window: int,
    head_size: int,
    turns: Pointer,
    merged: Pointer,
    place: Pointer | None = None,
    causal: bool = True,
) -> None:
    """A task is one KV head's queries in a span of tokens: and one segment, if spans are few.

    A token sees `window` keys, its own among them, or all if that is 0. A head's sink is one more
    score, which has no value. If not `causal`, a token also sees all the later ones of its call.
    """
    group = queries.width // head_size // kv_heads
    heads = _Heads(key_cache, value_cache, kv_heads, group, head_size, window, causal, place)
    span_tokens, tokens = _span_tokens(group), job.rows // job[Field.SEQUENCES]
    per_head = ir.ceil_div(tokens, span_tokens)
    spans = job[Field.SEQUENCES] * kv_heads * per_head
    is_split = spans < ir.minimum((job[Field.THREADS] - 1) * 4, MOST_SPLIT)
    parts = ir.ceil_div(job[Field.TABLE_WIDTH] * BLOCK_SIZE, SEGMENT)
    if window and causal:
        parts = ir.minimum(parts, (window + span_tokens) // SEGMENT + 2)
    for task in job.share(spans * ir.select(is_split, parts, 1), one_by_one=True):
        part, number = task // spans, task % spans
        sequence, head = number // (kv_heads * per_head), number // per_head % kv_heads
        first = (per_head - 1 - number % per_head) * span_tokens  # the longest first
        left_pad = job.input(Field.LEFT_PADDED_PROMPT_MASK)[sequence]
        first_entry = sequence * job[Field.TABLE_WIDTH] + left_pad // BLOCK_SIZE
        block_at = heads.table_from(job.input(Field.BLOCK_TABLE), first_entry)
        seen = job.input(Field.CURRENT_TKV_MASK)[sequence] - left_pad - tokens + first + 1
        count = ir.minimum(tokens - first, span_tokens) * group
        row, later = sequence * tokens + first, tokens - first - 1
        span = _Span(heads, head, row, count, seen, block_at, later)

        lowest, stop = span.passed(0) // SEGMENT, ir.ceil_div(span.seen_by(count - 1), SEGMENT)
        shared = merged + number * (heads.capacity * heads.total.records.width)
        address = ir.select(is_split, shared.address, heads.total.records.first.address)
        total, turn = (
            _Softmax(Pointer.at(address, torch.float32), head_size),
            turns + number * COUNTER_WORDS,
        )
        start = lowest + part
        with ir.when(start < stop):
            span.load(queries, scale)
            with ir.when(part < 1):
                span.begin(total, sinks)
            end = ir.select(is_split, start + 1, stop)
            for segment in ir.loop(start, end):
                span.weigh_segment(segment * SEGMENT)
                with ir.when(is_split):  # earlier parts were claimed earlier, so they are under way
                    wait_for(turn, part)
                span.merge_into(total)
            with ir.when(end >= stop):
                span.finish(total, target)
            with ir.when(is_split):
                add_to(turn, ir.select(end < stop, 1, 0 - part))


@kernel
def attend_both_ways(
    job: Job,
    queries: Rows,
    target: Rows,
    key_cache: Pointer,
    value_cache: Pointer,
    head_size: int,
    scale: float | None,
) -> None:
    """An encoder's. The block table lists spans, and each text's blocks follow one another."""
    count = queries.width // head_size
    heads = _Heads(key_cache, value_cache, count, 1, head_size, window=0, causal=False)
    spans = job[Field.SEQUENCES]
    for task in job.share(spans * count):  # head by head, whose keys then stay in the caches
        words = job.input(Field.BLOCK_TABLE) + task % spans * SPAN_WORDS
        row, rows, first_block, length = (words[index] for index in range(SPAN_WORDS))
        span = _Span(heads, task // spans, row, rows, length, first_block.__add__)
        span.load(queries, scale)
        span.begin(heads.total, None)
        for start in ir.loop(0, length, SEGMENT):
            span.weigh_segment(start)
            span.merge_into(heads.total)
        span.finish(heads.total, target)


class _Softmax:
    """For each query: its highest score, and sums of exp(score - that) with and without values."""

    def __init__(self, start: Pointer, head_size: int) -> None:
        self.records = self.sums = Rows(start, self.floats(head_size), self.floats(head_size))
        self.totals = self.records.from_(0, head_size)  # a vector, whose lanes are yet to be added
        self.peaks = self.totals.from_(0, processor().lanes)

    @staticmethod
    def floats(head_size: int) -> int:
        return head_size + 2 * processor().lanes


class _Heads:
    """What all of a kernel's tasks have in common, and the room that a thread needs for one."""

    def __init__(
        self,
        keys: Pointer,
        values: Pointer,
        count: int,
        group: int,
        size: int,
        window: int,
        causal: bool,
        place: Pointer | None = None,
    ) -> None:
        self.keys, self.values, self.group, self.size = keys, values, group, size
        self.pages = Pages(count, size, place)
        self.window, self.causal = window, causal
        self.capacity = _span_tokens(group) * group
        factors = torch.bfloat16 if is_in_pairs(keys) else torch.float32
        self.queries = Rows.on_stack(self.capacity, size, factors)
        self.scores = Rows.on_stack(processor().tile_height, SEGMENT + 16)
        self.weights = Rows.on_stack(processor().tile_height, SEGMENT + 32, factors)
        self.segment, self.total = (
            _Softmax(Pointer.on_stack(self.capacity * _Softmax.floats(size)), size)
            for _ in range(2)
        )

    def table_from(self, table: Pointer, first: Value) -> Callable[[Value], Value]:
        return lambda index: self.pages.entry(table, first + index)


@dataclass(frozen=True)
class _Span:
    """The queries that read one KV head, in some tokens of one sequence that follow each other."""

    heads: _Heads
    head: Value
    row: Value  # of the first token
    count: Value
    seen: Value  # the tokens up to the last that the first query sees
    block_at: Callable[[Value], Value]
    later: Index = 0  # the tokens after those, which all queries see if they are not causal

    def seen_by(self, query: Index) -> Value:
        return self.seen + (query // self.heads.group if self.heads.causal else self.later)

    def passed(self, query: Index) -> Value:
        """The tokens that lie before a query's window."""
        window, own = self.heads.window, self.seen + query // self.heads.group
        return ir.maximum(own - window, 0) if window else ir.value_of(0)

    def load(self, queries: Rows, scale: float | None) -> None:
        heads, lanes = self.heads, processor().lanes
        for query in ir.loop(0, self.count):
            source = self._own(queries, query)
            for column in range(0, heads.size, lanes):
                value = (source + column).load(lanes) * (
                    heads.size**-0.5 if scale is None else scale
                )
                (heads.queries[query] + column).store(value)

    def begin(self, total: _Softmax, sinks: Pointer | None) -> None:
        group, lanes = self.heads.group, processor().lanes
        for query in ir.loop(0, self.count):
            sink = LOWEST if sinks is None else sinks[self.head * group + query % group]
            total.peaks[query].store(ir.maximum(sink, LOWEST))
            total.totals[query].store(ir.constants([1.0] + [0.0] * (lanes - 1)))
            total.sums[query].store(ir.constants([0.0] * self.heads.size))

    def weigh_segment(self, start: Value) -> None:
        heads, tallest = self.heads, processor().tile_height
        width, multiple = panel_width(heads.size), math.gcd(heads.group, tallest)
        for top in ir.loop(0, self.count, tallest):
            height = ir.minimum(self.count - top, tallest)
            # Only these are read: tokens after the tile's last, and blocks before it, may be junk.
            first = ir.maximum(self.passed(top) // BLOCK_SIZE * BLOCK_SIZE - start, 0)
            stop = ir.minimum(self.seen_by(top + height - 1) - start, SEGMENT)
            for token in ir.loop(first, stop, width):
                keys = self._page(heads.keys, start + token)
                ahead = self._ahead(heads.keys, heads.values, start, token, stop, start + first)
                rows, scores = heads.queries.from_(top), heads.scores.from_(0, token)
                panel = key_panel(keys, token % BLOCK_SIZE, heads.size)
                multiply(rows, height, panel, scores, Prefetch(ahead), False, multiple)
            for row in ir.loop(0, height):
                self._weigh(top + row, row, start, first, stop)
            for token in ir.loop(first, stop, BLOCK_SIZE):
                values = self._page(heads.values, start + token)
                ahead = self._ahead(heads.values, heads.keys, start, token, stop, start + SEGMENT)
                for column in ir.loop(0, heads.size, width):
                    tokens = ir.minimum(stop - token, BLOCK_SIZE)
                    panel = value_panel(values, column, tokens, heads.size)
                    prefetch = Prefetch(after(ahead, column * BLOCK_SIZE))
                    rows, sums = (
                        heads.weights.from_(0, token),
                        heads.segment.sums.from_(top, column),
                    )
                    multiply(rows, height, panel, sums, prefetch, True, multiple)

    def merge_into(self, total: _Softmax) -> None:
        lanes, segment = processor().lanes, self.heads.segment
        for query in ir.loop(0, self.count):
            before, peak = total.peaks[query][0], segment.peaks[query][0]
            total.peaks[query].store(ir.maximum(before, peak))
            shrink = ir.exp(ir.float_intrinsic("fabs", before - peak) * -1.0)
            old, new = ir.select(before < peak, shrink, 1.0), ir.select(before < peak, 1.0, shrink)
            for column in range(0, self.heads.size + lanes, lanes):  # the sums, and the totals
                place, added = total.sums[query] + column, segment.sums[query] + column
                place.store(ir.fma(added.load(lanes), new, place.load(lanes) * old))

    def finish(self, total: _Softmax, target: Rows) -> None:
        lanes = processor().lanes
        for query in ir.loop(0, self.count):
            result = self._own(target, query)
            weight = ir.across(Value.__add__, total.totals[query].load(lanes))
            for column in range(0, self.heads.size, lanes):
                value = (total.sums[query] + column).load(lanes)
                (result + column).store(value * (ir.value_of(1.0) / weight))

    def _weigh(self, query: Value, row: Value, start: Value, first: Value, stop: Value) -> None:
        """Turn a row of scores into weights."""
        heads, lanes = self.heads, processor().lanes
        scores, segment = heads.scores[row], heads.segment
        low, high = (bound - start for bound in (self.passed(query), self.seen_by(query)))
        edges = [(ir.maximum(high // lanes * lanes, first), stop)]
        edges += [(first, ir.minimum(low, stop))] if heads.window else []
        if is_scaled(heads.keys):
            for token in ir.loop(first, stop, lanes):
                place = scores + token
                place.store(self._scaled(place.load(lanes), heads.keys, start + token))
        for edge in edges:  # the vectors that hold a token which the query does not see
            for token in ir.loop(*edge, lanes):
                numbers = ir.constants([*range(lanes)]) + token.cast("trunc", ir.I32)
                visible = numbers < high.cast("trunc", ir.I32)
                visible &= numbers >= low.cast("trunc", ir.I32)
                (scores + token).store(ir.select(visible, (scores + token).load(lanes), -math.inf))
        highest = Variable(ir.constants([LOWEST] * lanes))
        for token in ir.loop(first, stop, lanes):
            highest.set(ir.maximum(highest.get(), (scores + token).load(lanes)))
        peak, total = ir.across(ir.maximum, highest.get()), Variable(ir.constants([0.0] * lanes))
        degree = 3 if is_in_pairs(heads.keys) else 5  # bf16 is coarser than either
        for token in ir.loop(first, stop, lanes):
            weights = ir.exp_of_negative((scores + token).load(lanes) - peak, degree)
            scaled = self._scaled(weights, heads.values, start + token)
            (heads.weights[row] + token).store(scaled, fits=True)
            total.set(total.get() + weights)
        segment.peaks[query].store(peak)
        segment.totals[query].store(total.get())
        segment.sums[query].store(ir.constants([0.0] * heads.size))

    def _own(self, matrix: Rows, query: Value) -> Pointer:
        group = self.heads.group
        column = (self.head * group + query % group) * self.heads.size
        return matrix[self.row + query // group] + column

    def _scaled(self, vector: Value, cache: Pointer, token: Value) -> Value:
        """Times the scales of the tokens from this one on, if the cache has any."""
        if not is_scaled(cache):
            return vector
        page = self._page(cache, token)
        return vector * scales_at(page, token % BLOCK_SIZE, self.heads.size, vector.lanes)

    def _page(self, cache: Pointer, token: Value) -> Pointer:
        return self.heads.pages.at(cache, self.block_at(token // BLOCK_SIZE), self.head)

    def _ahead(
        self, cache: Pointer, other: Pointer, start: Value, token: Value, stop: Value, then: Value
    ) -> Pointer:
        """What is read a block later: more of `cache`, or else `other` from the token `then`."""
        goes_on = token // BLOCK_SIZE * BLOCK_SIZE + BLOCK_SIZE < stop
        later = ir.select(goes_on, start + token + BLOCK_SIZE, then + token % BLOCK_SIZE)
        base = Pointer.at(ir.select(goes_on, cache.address, other.address), cache.dtype)
        later = ir.select(later < self.seen_by(self.count - 1), later, start + token)
        page = self._page(base, later)
        prefetch_scales(page, self.heads.size)
        return after(page, later % BLOCK_SIZE * self.heads.size)
