"""NVFP4: numbers of four bits (E2M1), with an FP8 scale for each group of 16 in a head.

A byte holds two numbers of one token, so that no two threads write to the same one. Panels widen
them in registers. A number times its scale has six significant bits, so bf16 holds it exactly.
"""

from dataclasses import dataclass

import torch

from vllm_spyre.backend.cpu.kernels.tile import Panel
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I32, Index, Value
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.deployment import NVFP4_GROUP as GROUP

LARGEST = 6.0
SCALE = torch.float8_e4m3fn


def encode(group: Value, scale: Pointer) -> Value:
    """Stores a group's scale, and returns its codes. One NaN makes the whole group NaN."""
    sizes = ir.float_intrinsic("fabs", group)
    largest = ir.across(ir.maximum, sizes.view(I32)).view(FLOAT)  # as an integer, NaN is largest
    scale.store(largest / LARGEST)
    sizes = sizes / scale[0]
    sizes = ir.select(sizes < LARGEST, sizes, LARGEST)
    # The steps are halves up to 2, ones up to 4, and then twos.
    halves, ones, twos = (ir.nearest_integer(sizes * factor) for factor in (2.0, 1.0, 0.5))
    codes = ir.select(sizes < 2.0, halves, ir.select(sizes < 4.0, ones + 2, twos + 4))
    return codes | (group.view(I32) >> 28) & 8


def as_bytes(low: Value, high: Value) -> Value:
    return (low | high << 4).cast("trunc", I8)


@dataclass(frozen=True)
class _Nibbles(Panel):
    scales: Rows  # as floats: a row for each of the panel's groups, and a column for each token

    @property
    def row_bytes(self) -> int:
        return self.width // 2

    def in_pairs(self) -> Panel:
        return _Pairs(self.start, self.depth // 2, self.width, self)


class Keys(_Nibbles):
    """A column is a token, and a byte holds two rows of it."""

    def row(self, index: Index) -> list[Value]:
        lanes, row = processor().lanes, ir.value_of(index)
        start, shift = self.start + (row >> 1) * self.width, ((row & 1) * 4).cast("trunc", I32)
        scales = self.scales[row >> GROUP.bit_length() - 1]
        return [
            processor().from_fp4((start + column).load(lanes).cast("zext", I32) >> shift)
            * (scales + column).load(lanes)
            for column in range(0, self.width, lanes)
        ]


class Values(_Nibbles):
    """A row is a token. The low bits of its bytes hold its first half."""

    def row(self, index: Index) -> list[Value]:
        lanes = processor().lanes
        both = (self.start + index * self.row_bytes).load(self.row_bytes).cast("zext", I32)
        return [
            processor().from_fp4(codes) * self.scales[number * lanes // GROUP][index]
            for number, codes in enumerate(ir.joined([both, both >> 4]).parts(lanes))
        ]


@dataclass(frozen=True)
class _Pairs(Panel):
    """Each two rows of `floats`, as words of two bf16 numbers."""

    floats: Panel

    def row(self, index: Index) -> list[Value]:
        rows = [self.floats.row(index * 2 + each) for each in range(2)]
        lows, highs = reversed(rows) if processor().is_big_endian else rows
        return [
            low.view(I32) >> 16 | high.view(I32) & -65536
            for low, high in zip(lows, highs, strict=True)
        ]
