"""The layout of the KV cache, and the kernel that writes to it.

Each head of each block is a page, stored as panels that are ready for `multiply`: keys as [tokens /
width, head size, width], and values as [head size / width, tokens, width]. An FP8 page ends
with a byte for each token: the exponent of its scale, as in the `eager` back end.
"""

import math

import torch

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I32, Value, Variable
from vllm_spyre.backend.cpu.lang.kernel import Field, Job, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.eager.paged_attention import FP8_TOP, LEAST_EXPONENT, MANTISSA_BITS
from vllm_spyre.shapes import BLOCK_SIZE

TOKENS_PER_STORE = 16  # a cache line of keys, so that threads seldom write to the same one


def panel_width(head_size: int) -> int:
    return math.gcd(head_size, 2 * processor().lanes)


def is_in_pairs(cache: Pointer) -> bool:
    return cache.dtype == torch.bfloat16 and processor().bf16_dots


def is_scaled(cache: Pointer) -> bool:
    return cache.dtype == torch.float8_e4m3fn


def page_at(cache: Pointer, page: Value, head_size: int) -> Pointer:
    return cache + page * (BLOCK_SIZE * (head_size + is_scaled(cache)))


def scales_at(page: Pointer, token: Value, head_size: int, count: int) -> Value:
    """The FP8 scales of `count` tokens of a page, starting at `token`."""
    exponents = _exponent_at(page, token, head_size).load(count).cast("zext", I32)
    return (exponents << MANTISSA_BITS).cast("bitcast", FLOAT)


def _exponent_at(page: Pointer, token: Value, head_size: int) -> Pointer:
    return (page + BLOCK_SIZE * head_size + token).view(torch.uint8)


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
    job: Job, keys: Rows, values: Rows, key_cache: Pointer, value_cache: Pointer, head_size: int
) -> None:
    lanes, width, heads = processor().lanes, panel_width(head_size), keys.width // head_size
    run = 2 if is_in_pairs(key_cache) else 1  # neighbours in depth that lie together
    for task in job.share(ir.ceil_div(job.rows, TOKENS_PER_STORE) * heads):
        first, head = task // heads * TOKENS_PER_STORE, task % heads
        for row in ir.loop(first, ir.minimum(first + TOKENS_PER_STORE, job.rows)):
            slot = job.per_row(Field.SLOT_MAPPING)[row]
            page, token = slot // BLOCK_SIZE * heads + head, slot % BLOCK_SIZE
            pages = [page_at(cache, page, head_size) for cache in (key_cache, value_cache)]
            sources = [matrix[row] + head * head_size for matrix in (keys, values)]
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
