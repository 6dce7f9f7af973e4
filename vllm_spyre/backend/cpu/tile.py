"""The inner loop that linear layers and attention share: a few rows times a panel.

A *panel* is a narrow matrix [depth, width], stored row after row. If the rows that multiply it are
bf16, it is stored in pairs, as [depth / 2, width, 2]. Each sum adds its terms in order, however
many rows there are, so a token's result never depends on its batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

import torch

from vllm_spyre.backend.cpu import ir
from vllm_spyre.backend.cpu.dots import dot_pairs, halves
from vllm_spyre.backend.cpu.ir import Index, Value, Variable
from vllm_spyre.backend.cpu.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor

CACHE_LINE = 64
UNROLLED_STEPS = 4


@dataclass(frozen=True)
class Panel:
    start: Pointer
    depth: Index
    width: int  # one vector or two

    def row(self, index: Index) -> list[Value]:
        lanes, start = processor().lanes, self.start + index * self.width
        return [(start + column).load(lanes) for column in range(0, self.width, lanes)]


class InterleavedPanel(Panel):
    """Of bf16 numbers. The two vectors' lanes alternate, so that a shift and a mask widen them."""

    def row(self, index: Index) -> list[Value]:
        return halves((self.start + index * self.width).view(torch.int32).load(processor().lanes))


@dataclass(frozen=True)
class Prefetch:
    """Memory to fetch while a panel is read, at `pace` bytes for each 1,024 of the panel's."""

    start: Pointer
    pace: Index = 1024

    @classmethod
    def part(cls, start: Pointer, size: int, index: Value, count: Value) -> "Prefetch":
        """One of `count` parts of `size` bytes."""
        return cls(start, ir.ceil_div(1024, count)).after(index * size)

    def after(self, read: Value) -> "Prefetch":
        return Prefetch(self.start.view(torch.uint8) + (read * self.pace >> 10), self.pace)

    def fetch(self, step: Value, size: int, height: int) -> None:
        """Keep up with a tile that reads `size` bytes in each step."""
        place = self.after(step * size).start
        for line in range(0, size, CACHE_LINE):
            (place + line).prefetch(read_once=height < processor().tile_height * 3 // 4)


def heights(height: Value, tallest: int, multiple: int = 1) -> Iterator[int]:
    """Write the loop's body once for each height, since a tile's sums stay in registers."""
    for fixed in range(multiple, tallest + 1, multiple):
        with ir.when((height >= fixed) & (height < fixed + 1)):
            yield fixed


def multiply(
    rows: Rows,
    height: Value,
    panel: Panel,
    sums: Rows,
    ahead: Prefetch | None,
    accumulate: bool = False,
    multiple: int = 1,
) -> None:
    """sums = rows @ panel, for up to a tile of rows. `height` is a multiple of `multiple`."""
    lanes = processor().lanes
    zeros = ir.constants([0.0] * lanes)
    add_products = _add_pairs if rows.first.dtype == torch.bfloat16 else _add_floats
    for fixed in heights(height, processor().tile_height, multiple):
        places = [[sums[row] + at for at in range(0, panel.width, lanes)] for row in range(fixed)]
        tile = [[Variable(p.load(lanes) if accumulate else zeros) for p in r] for r in places]
        add_products(tile, rows, panel, ahead)
        for row_places, totals in zip(places, tile, strict=True):
            for place, total in zip(row_places, totals, strict=True):
                place.store(total.get())


def _add_floats(
    tile: list[list[Variable]], rows: Rows, panel: Panel, ahead: Prefetch | None
) -> None:
    # With few rows, a loop's own counting and prefetching would take as long as its products.
    steps = gcd(panel.depth, UNROLLED_STEPS) if isinstance(panel.depth, int) else 1
    for turn in ir.loop(0, panel.depth // steps):
        if ahead:
            ahead.fetch(turn, steps * panel.width * panel.start.dtype.itemsize, len(tile))
        part = replace(panel, start=panel.start + turn * (steps * panel.width))
        inputs = rows.from_(0, turn * steps)
        for index in range(steps):
            vectors = part.row(index)
            for row, totals in enumerate(tile):
                factor = inputs[row][index]
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(ir.fma(factor, vector, total.get()))


def _add_pairs(
    tile: list[list[Variable]], rows: Rows, panel: Panel, ahead: Prefetch | None
) -> None:
    pairs = Panel(panel.start.view(torch.int32), panel.depth // 2, panel.width)

    def add(index: Value, vectors: list[Value]) -> None:
        factors = rows.first + index * 2
        for row, totals in enumerate(tile):
            factor = (factors + row * rows.stride).view(torch.int32)[0].spread(processor().lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.set(dot_pairs(total.get(), vector, factor))

    for index in ir.loop(0, pairs.depth):
        if ahead:
            ahead.fetch(index, 4 * panel.width, len(tile))
        add(index, pairs.row(index))
    if isinstance(panel.depth, Value):
        with ir.when(panel.depth % 2 > 0):  # the other half of the last pair may be junk
            last = panel.depth // 2
            add(last, [vector & 0xFFFF for vector in pairs.row(last)])
