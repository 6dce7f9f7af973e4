"""The inner loop that linear layers and attention share: a few rows times a panel.

A *panel* is a narrow matrix [depth, width], stored row after row. If the rows that multiply it are
bf16, it is stored in pairs, as [depth / 2, width, 2]. Each sum adds its terms in order, however
many rows there are, so a token's result never depends on its batch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Index, Value
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.cpu.processors.generic import Operands, Product, Tile

CACHE_LINE = 64


@dataclass(frozen=True)
class Panel:
    start: Pointer
    depth: Index
    width: int  # one vector or two
    run: int = field(default=1, kw_only=True)  # see `Operands`

    def row(self, index: Index) -> list[Value]:
        lanes, width = processor().lanes * self.run, self.width * self.run
        return [(self.start + index * width + at).load(lanes) for at in range(0, width, lanes)]

    @property
    def row_bytes(self) -> int:
        return self.width * self.run * self.start.dtype.itemsize

    def in_pairs(self) -> "Panel":
        """As words of two bf16 numbers."""
        return Panel(self.start.view(torch.int32), self.depth // 2, self.width, run=self.run)


class InterleavedPanel(Panel):
    """Of bf16 numbers. The two vectors' lanes alternate, so that a shift and a mask widen them."""

    def row(self, index: Index) -> list[Value]:
        pairs = (self.start + index * self.width).view(torch.int32)
        return processor().halves(pairs.load(processor().lanes))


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
        for line in range(0, size, processor().cache_line):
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
    for fixed in heights(height, processor().tile_height, multiple):
        places = [[sums[row] + at for at in range(0, panel.width, lanes)] for row in range(fixed)]
        tile = [[place.load(lanes) if accumulate else zeros for place in row] for row in places]
        if rows.first.dtype == torch.bfloat16:
            tile = _add_pairs(tile, rows, panel, ahead)
        else:
            tile = processor().accumulate(
                tile, _operands(Product.FLOATS, rows, panel, ahead, fixed)
            )
        for row_places, totals in zip(places, tile, strict=True):
            for place, total in zip(row_places, totals, strict=True):
                place.store(total)


def words_of(rows: Rows, dtype: torch.dtype) -> Callable[[int, Index, int], Value]:
    """Reads rows as words of 32 bits."""
    return lambda row, step, count: (rows[row].view(dtype) + step).load(count)


def _operands(
    product: Product, rows: Rows, panel: Panel, ahead: Prefetch | None, height: int
) -> Operands:
    def prefetch(turn: Value, steps: int) -> None:
        if ahead:
            ahead.fetch(turn, steps * panel.row_bytes, height)

    size, steps = panel.start.dtype.itemsize, panel.depth // panel.run
    words = words_of(rows, torch.int32 if product is Product.PAIRS else torch.float32)
    return Operands(product, steps, panel.row, words, prefetch, run=panel.run, is_widened=size < 4)


def _add_pairs(tile: Tile, rows: Rows, panel: Panel, ahead: Prefetch | None) -> Tile:
    pairs = panel.in_pairs()
    operands = _operands(Product.PAIRS, rows, pairs, ahead, len(tile))
    tile = processor().accumulate(tile, operands)
    if isinstance(panel.depth, int):
        return tile
    first_half = -65536 if processor().is_big_endian else 0xFFFF  # the other may be junk
    odd_one = Operands(
        Product.PAIRS,
        panel.depth % 2,
        weights=lambda _: [vector & first_half for vector in pairs.row(pairs.depth)],
        inputs=lambda row, _, count: operands.inputs(row, pairs.depth, count),
    )
    return processor().accumulate(tile, odd_one)
