"""Weights of 8 or 4 bits, for integer dot products with inputs that are rounded to 8 bits.

A panel holds, for each group of weights, its columns' scales and then [group / 4, width, 4] codes,
or [group / 8, width, 8] for a processor that takes two words of a column at once.
A code is a weight plus half its range. Of 4-bit codes, a byte holds one from each of the vectors.

A row of inputs holds, for each of its own groups, the bytes, their scale and their first sum.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from torch.nn.functional import pad

from vllm_spyre.backend.cpu.kernels.formats import Format, as_bytes, in_runs, panel_width
from vllm_spyre.backend.cpu.kernels.tile import Prefetch, heights, words_of
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I32, Index, Value
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.cpu.processors.generic import Operands, Product, Tile
from vllm_spyre.models.quantization import SMALLEST_GROUP
from vllm_spyre.shapes import round_up

TRAILER = 8  # the bytes that follow a group of inputs


@dataclass(frozen=True)
class Integers(Format):
    bits: int
    group: int  # weights to a scale: a multiple of `input_group`
    scale_dtype: torch.dtype
    rotated: bool  # see `QuantizedMatrix`

    input_dtype = torch.uint8

    @property
    def input_group(self) -> int:
        """Small, so that an outlier coarsens few inputs. A rotation leaves no outliers."""
        return self.group if self.rotated else SMALLEST_GROUP

    @property
    def input_width(self) -> int:
        return self._input_groups * (self.input_group + TRAILER)

    @property
    def tile_height(self) -> int:
        return processor().byte_tile_height

    @property
    def panel_bytes(self) -> int:
        return -(-self.depth // self.group) * self._group_bytes

    @property
    def _input_groups(self) -> int:
        return -(-self.depth // self.input_group)

    @property
    def _offset(self) -> int:
        return 1 << self.bits - 1

    @property
    def _run(self) -> int:
        return processor().weights_run(Product.BYTES)

    @property
    def _step(self) -> int:
        """The weights of a column that lie together."""
        return 4 * self._run

    @property
    def _step_bytes(self) -> int:
        return panel_width() * self._step * self.bits // 8

    @property
    def _group_bytes(self) -> int:
        return panel_width() * (self.scale_dtype.itemsize + self.group * self.bits // 8)

    def pack(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        assert scales is not None
        values = pad(values, (0, round_up(self.depth, self.group) - values.shape[-1]))
        codes = values.view(torch.uint8) + self._offset
        if self.bits == 4:
            low, high = codes.chunk(2, dim=1)
            codes = low | high << 4
        steps = in_runs(codes, self._run).unflatten(1, (-1, self.group // self._step))
        return torch.cat([as_bytes(scales.mT, 2), as_bytes(steps, 2)], dim=2).flatten(1)

    def prepare(self, source: Pointer, target: Pointer) -> None:
        lanes, size = processor().lanes, self.input_group

        def quantize(group: Index, count: int) -> None:
            start, place = source + group * size, target + group * (size + TRAILER)
            vectors = [(start + at).load_first(count - at, lanes) for at in range(0, size, lanes)]
            vectors = _hadamard(vectors) if self.rotated else vectors
            # As integers, sizes keep their order and NaN is the largest, so it reaches the scale.
            sizes = [vector.view(I32) & 0x7FFFFFFF for vector in vectors]
            largest = ir.across(ir.maximum, reduce(ir.maximum, sizes)).view(FLOAT)
            factor = ir.value_of(127.0) / ir.maximum(largest, 1e-30)
            codes = [ir.nearest_integer(vector * factor) for vector in vectors]
            for index, vector in enumerate(codes):
                (place + index * lanes).store(vector.cast("trunc", I8))
            total = ir.across(Value.__add__, reduce(Value.__add__, codes))
            (place + size).view(torch.float32).store(largest * (1 / 127))
            # What a sum starts from, if the weights go in as they are stored: too high.
            excess = self._offset if processor().unsigned_weights else 0
            (place + size + 4).view(torch.int32).store(total * -excess)

        whole, rest = divmod(self.depth, size)
        for group in ir.loop(0, whole):
            quantize(group, size)
        if rest:
            quantize(whole, rest)

    def multiply(
        self, rows: Rows, height: Value, panel: Pointer, sums: Rows, ahead: Prefetch
    ) -> None:
        lanes, size = processor().lanes, self.input_group
        for fixed in heights(height, self.tile_height):
            for row in range(fixed):
                sums[row].store(ir.constants([0.0] * panel_width()))
            for group in ir.loop(0, self._input_groups):
                scales, codes = self._locate(panel, group * size)
                inputs = rows.from_(0, group * (size + TRAILER))
                lead = ahead.after(codes.address - panel.address)
                tile = self._dot(inputs, fixed, codes, lead)
                factors = [(scales + half).load(lanes) for half in (0, lanes)]
                for row, totals in enumerate(tile):
                    scale = (inputs[row] + size).view(torch.float32)[0]
                    for half, total, factor in zip((0, lanes), totals, factors, strict=True):
                        place, product = sums[row] + half, total.cast("sitofp", FLOAT)
                        place.store(ir.fma(product, factor * scale, place.load(lanes)))

    def read_column(self, panel: Pointer, column: Value, target: Pointer) -> None:
        lanes, size = processor().lanes, self.input_group
        restored = Pointer.on_stack(self._input_groups * size)
        for first in ir.loop(0, self.depth, size):
            scales, codes = self._locate(panel, first)
            own = codes + (column % lanes if self.bits == 4 else column) * self._step
            for step in ir.loop(0, size // self._step):
                word = (own + step * self._step_bytes).view(torch.int32).load(self._run)
                if self.bits == 4:
                    word = (word >> (column // lanes * 4).cast("trunc", I32)) & 0x0F0F0F0F
                weights = (word.view(I8) - self._offset).cast("sitofp", FLOAT)
                (restored + first + step * self._step).store(weights * scales[column])
            if self.rotated:
                places = [restored + first + at for at in range(0, size, lanes)]
                vectors = _hadamard([place.load(lanes) for place in places])
                for place, vector in zip(places, vectors, strict=True):
                    place.store(vector)
        super().prepare(restored, target)

    def _locate(self, panel: Pointer, index: Value) -> tuple[Pointer, Pointer]:
        """The scales and the codes at this depth."""
        scales = (panel + index // self.group * self._group_bytes).view(self.scale_dtype)
        codes = (scales + panel_width()).view(torch.uint8)
        return scales, codes + index % self.group // self._step * self._step_bytes

    def _dot(self, inputs: Rows, height: int, codes: Pointer, ahead: Prefetch) -> Tile:
        """One group of inputs in each row, times the weights that they meet."""
        lanes, size = processor().lanes, self.input_group

        def weights(step: Index) -> list[Value]:
            words, count = (codes + step * self._step_bytes).view(torch.int32), lanes * self._run
            if self.bits == 4:
                return [(words.load(count) >> shift) & 0x0F0F0F0F for shift in (0, 4)]
            return [(words + half).load(count) for half in (0, count)]

        def prefetch(turn: Value, steps: int) -> None:
            ahead.fetch(turn, steps * self._step_bytes, height)

        firsts = [(inputs[row] + size + 4).view(torch.int32)[0] for row in range(height)]
        words, steps = words_of(inputs, torch.int32), size // self._step
        operands = Operands(Product.BYTES, steps, weights, words, prefetch, self._offset, self._run)
        return processor().accumulate([[first.spread(lanes)] * 2 for first in firsts], operands)


def _hadamard(vectors: list[Value]) -> list[Value]:
    """Sums and differences of ever farther neighbours: first within a vector, and then across."""
    lanes = vectors[0].lanes
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        signs = ir.constants([-1.0 if lane & bit else 1.0 for lane in range(lanes)])
        partners = [lane ^ bit for lane in range(lanes)]
        vectors = [ir.fma(vector, signs, vector.shuffle(partners)) for vector in vectors]
    for bit in (1 << power for power in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[index ^ bit] - vector if index & bit else vector + vectors[index ^ bit]
            for index, vector in enumerate(vectors)
        ]
    return vectors
