"""The layout of the KV cache, and the kernel that writes to it.

Each head of each block is a page, stored as panels that are ready for `multiply`: keys as [tokens /
width, head size, width], and values as [head size / width, tokens, width]. An FP8 page ends
with a byte for each token: the exponent of its scale, as in the `eager` back end.

An NVFP4 page has the same panels in four bits, then its groups' scales as [head size / 16, tokens],
and then those exponents too. They keep the groups' scales within FP8's range.
"""

import math

import torch

from vllm_spyre.backend.cpu.kernels import nvfp4
from vllm_spyre.backend.cpu.kernels.tile import Panel
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I32, Index, Value, Variable
from vllm_spyre.backend.cpu.lang.kernel import Field, Job, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.eager.paged_attention import FP8_TOP, LEAST_EXPONENT, MANTISSA_BITS
from vllm_spyre.deployment import NVFP4, NVFP4_GROUP, nvfp4_bytes
from vllm_spyre.shapes import BLOCK_SIZE

TOKENS_PER_STORE = 16  # a cache line of keys, so that threads seldom write to the same one
NVFP4_BYTES = torch.uint8


def stored_as(kv_dtype: str) -> torch.dtype:
    return NVFP4_BYTES if kv_dtype == NVFP4 else getattr(torch, kv_dtype)


def panel_width(head_size: int) -> int:
    assert head_size % processor().lanes == 0, "a vector would overrun a head"
    return math.gcd(head_size, 2 * processor().lanes)


def is_in_pairs(cache: Pointer) -> bool:
    return cache.dtype in (torch.bfloat16, NVFP4_BYTES) and processor().bf16_dots


def is_scaled(cache: Pointer) -> bool:
    """Whether a panel's products are yet to be multiplied by their tokens' scales."""
    return cache.dtype == torch.float8_e4m3fn


def is_nvfp4(cache: Pointer) -> bool:
    return cache.dtype == NVFP4_BYTES


def _head_elements(cache: Pointer, head_size: int) -> int:
    return nvfp4_bytes(head_size) if is_nvfp4(cache) else head_size + is_scaled(cache)


class Pages:
    """Finds one layer's pages. `place` is as `kv_pool.place_of` gives it."""

    def __init__(self, heads: int, head_size: int, place: Pointer | None) -> None:
        self._heads, self._head_size = heads, head_size
        self._place = None if place is None else (place[0], place[1], place[2])

    def entry(self, entries: Pointer, index: Value) -> Value:
        """Of a block table, or of a slot mapping."""
        if self._place is None:
            return entries[index]
        group, groups, _ = self._place
        return entries[index * groups + group]

    def at(self, cache: Pointer, block: Value, head: Value) -> Pointer:
        size = BLOCK_SIZE * _head_elements(cache, self._head_size)
        if self._place is None:
            return cache + (block * self._heads + head) * size
        _, _, stride = self._place
        return cache + (block * stride + head * size)


def after(place: Pointer, numbers: Value) -> Pointer:
    """So many keys' or values' numbers further on."""
    return place + (numbers >> 1 if is_nvfp4(place) else numbers)


def key_panel(page: Pointer, token: Value, head_size: int) -> Panel:
    """The one that starts at this token."""
    start, width = after(page, token * head_size), panel_width(head_size)
    if not is_nvfp4(page):
        return Panel(start, head_size, width)
    scales = _whole_scales(page, head_size, 0, head_size, token, width)
    return nvfp4.Keys(start, head_size, width, scales)


def value_panel(page: Pointer, column: Value, tokens: Value, head_size: int) -> Panel:
    """The one that starts at this column, with the page's first `tokens`."""
    start, width = after(page, column * BLOCK_SIZE), panel_width(head_size)
    if not is_nvfp4(page):
        return Panel(start, tokens, width)
    scales = _whole_scales(page, head_size, column, width, ir.value_of(0), BLOCK_SIZE)
    return nvfp4.Values(start, tokens, width, scales)


def prefetch_scales(page: Pointer, head_size: int) -> None:
    """Those of an NVFP4 page, which are read before its panels."""
    start, stop = BLOCK_SIZE * head_size // 2, BLOCK_SIZE * nvfp4_bytes(head_size)
    for line in range(start, stop, processor().cache_line) if is_nvfp4(page) else ():
        (page + line).prefetch(read_once=False)


def _whole_scales(
    page: Pointer, head_size: int, column: Index, columns: int, token: Value, tokens: int
) -> Rows:
    """Each group's scale times its token's, as floats, in a part of an NVFP4 page."""
    lanes, groups = processor().lanes, columns // NVFP4_GROUP
    scales = Rows.on_stack(groups, tokens)
    for at in ir.loop(0, tokens, lanes):
        of_tokens = scales_at(page, token + at, head_size, lanes)
        for group in ir.loop(0, groups):
            own = _group_scale_at(page, column + group * NVFP4_GROUP, token + at, head_size)
            (scales[group] + at).store(own.load(lanes) * of_tokens)
    return scales


def _group_scale_at(page: Pointer, column: Value, token: Value, head_size: int) -> Pointer:
    return (page + (head_size // 2 + column // NVFP4_GROUP) * BLOCK_SIZE + token).view(nvfp4.SCALE)


def scales_at(page: Pointer, token: Value, head_size: int, count: int) -> Value:
    """The scales of `count` tokens of a page, starting at `token`."""
    exponents = _exponent_at(page, token, head_size).load(count).cast("zext", I32)
    return (exponents << MANTISSA_BITS).cast("bitcast", FLOAT)


def _exponent_at(page: Pointer, token: Value, head_size: int) -> Pointer:
    return (page + BLOCK_SIZE * (_head_elements(page, head_size) - 1) + token).view(torch.uint8)


def _store_scale(head: Pointer, page: Pointer, token: Value, head_size: int) -> Value:
    """Returns what the head is to be multiplied by."""
    lanes = processor().lanes
    sizes = Variable(ir.constants([0.0] * lanes))
    for column in ir.loop(0, head_size, lanes):
        sizes.set(ir.maximum(sizes.get(), ir.float_intrinsic("fabs", (head + column).load(lanes))))
    largest = ir.across(ir.maximum, sizes.get()).cast("bitcast", I32)
    exponent = ir.maximum((largest >> MANTISSA_BITS) - FP8_TOP, LEAST_EXPONENT)
    _exponent_at(page, token, head_size).store(exponent.cast("trunc", I8))
    return ir.value_of(1.0) / scales_at(page, token, head_size, 1)


@kernel
def store(
    job: Job,
    keys: Rows,
    values: Rows,
    key_cache: Pointer,
    value_cache: Pointer,
    head_size: int,
    place: Pointer | None = None,
) -> None:
    heads, write = keys.width // head_size, _write_nvfp4 if is_nvfp4(key_cache) else _write_floats
    layer, skipped = Pages(heads, head_size, place), job[Field.ROWS] - job.rows
    for task in job.share(ir.ceil_div(job.rows, TOKENS_PER_STORE) * heads):
        first, head = task // heads * TOKENS_PER_STORE, task % heads
        for row in ir.loop(first, ir.minimum(first + TOKENS_PER_STORE, job.rows)):
            slot = layer.entry(job.input(Field.SLOT_MAPPING), skipped + row)
            block, token = slot // BLOCK_SIZE, slot % BLOCK_SIZE
            pages = [layer.at(cache, block, head) for cache in (key_cache, value_cache)]
            sources = [matrix[row] + head * head_size for matrix in (keys, values)]
            write(sources, pages, token, head_size)


def _write_floats(
    sources: list[Pointer], pages: list[Pointer], token: Value, head_size: int
) -> None:
    lanes, width = processor().lanes, panel_width(head_size)
    run = 2 if is_in_pairs(pages[0]) else 1  # neighbours in depth that lie together
    factors = [
        _store_scale(source, own, token, head_size) if is_scaled(own) else 1.0
        for source, own in zip(sources, pages, strict=True)
    ]
    key_start = pages[0] + token // width * (head_size * width) + token % width * run
    value_start = pages[1] + token // run * (run * width) + token % run
    for column in ir.loop(0, head_size, lanes):
        key, value = (
            (source + column).load(lanes) * factor
            for source, factor in zip(sources, factors, strict=True)
        )
        (key_start + column * width).scatter(key, width * run, run)
        place = value_start + column // width * (BLOCK_SIZE * width) + column % width * run
        (place.store_alternate if run == 2 else place.store)(value)


def _write_nvfp4(
    sources: list[Pointer], pages: list[Pointer], token: Value, head_size: int
) -> None:
    width = panel_width(head_size)
    factors = [_store_scale(*each, token, head_size) for each in zip(sources, pages, strict=True)]

    def encode(side: int, column: Value) -> Value:
        """A panel's width of the key or of the value."""
        codes = []
        for at in range(0, width, NVFP4_GROUP):
            group = (sources[side] + column + at).load(NVFP4_GROUP) * factors[side]
            scale = _group_scale_at(pages[side], column + at, token, head_size)
            codes.append(nvfp4.encode(group, scale))
        return ir.joined(codes)

    key_start = after(pages[0], token // width * (head_size * width)) + token % width
    for column in ir.loop(0, head_size, width):
        key, value = encode(0, column), encode(1, column)
        evens, odds = (key.shuffle([*range(first, width, 2)]) for first in range(2))
        after(key_start, column * width).scatter(nvfp4.as_bytes(evens, odds), width, 1)
        place = after(pages[1], column * BLOCK_SIZE + token * width)
        place.store(nvfp4.as_bytes(*value.parts(width // 2)))
