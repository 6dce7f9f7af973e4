"""A processor as the kernels see it. This form compiles for any target of LLVM.

A kernel's *vector* is `lanes` floats. Where a register holds fewer, LLVM uses two for each.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from llvmlite import binding

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I16, I32, Index, Value, Variable

Tile = list[list[Value]]  # sums: for each row, a vector or two


class Capabilities(NamedTuple):
    """Linux's two words of flags for the processor."""

    hwcap: int
    hwcap2: int


class Product(Enum):
    """What a word of 32 bits holds. A step adds the products of one word of each side."""

    FLOATS = auto()  # one
    PAIRS = auto()  # two bf16 numbers
    BYTES = auto()  # four integers. No input is -128


@dataclass(frozen=True)
class Operands:
    """The two sides of a tile's inner loop."""

    product: Product
    steps: Index
    weights: Callable[[Index], list[Value]]  # a step's vectors, with a word for each column
    inputs: Callable[[int, Index, int], Value]  # of a row, from a step on, so many words
    prefetch: Callable[[Value, int], None] = lambda turn, steps: None
    offset: int = 0  # by which each weight of BYTES is stored too high
    # The words of a column that lie together. A step is so many words, and its vectors are longer.
    run: int = 1
    is_widened: bool = False  # whether `weights` computes, and so needs registers of its own

    def turns(self, size: int) -> Iterator[tuple[Value, int]]:
        """Loops over the steps, `size` at a time and then singly. Gives the first and the count."""
        whole = self.steps // size
        for turn in ir.loop(0, whole):
            self.prefetch(turn, size)
            yield turn * size, size
        if size > 1 and (isinstance(self.steps, Value) or self.steps % size):
            for step in ir.loop(whole * size, self.steps):
                yield step, 1


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str = "generic"  # as LLVM names it
    features: tuple[str, ...] = ()  # as LLVM spells them, with a + or a -
    bf16_dots: bool = False  # whether to multiply in bf16: possible anywhere, but seldom fast
    lanes: int = 8
    tile_height: int = 4  # rows of sums, two vectors each, that fit the registers beside operands
    byte_tile_height: int = 2
    # Whether its products of bytes take weights unsigned, as they are stored.
    unsigned_weights: bool = False
    cache_line: int = 64
    spins: int = 100_000  # of a waiting thread, in about 100 microseconds
    relocation: str = "default"

    @classmethod
    def detect(cls, triple: str, capabilities: Capabilities) -> "Processor | None":
        """None if the host lacks what this kind of processor is for."""
        return None

    @cached_property
    def is_big_endian(self) -> bool:
        return str(self.machine().target_data).startswith("E")

    def machine(self) -> binding.TargetMachine:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        name = "" if self.name == "generic" else self.name
        return binding.Target.from_triple(self.triple).create_target_machine(
            name, ",".join(self.features), reloc=self.relocation, jit=True
        )

    def plainer(self) -> "Processor | None":
        """What to try if a kernel fails its self-test."""
        return None if type(self) is Processor else Processor(self.triple)

    def weights_run(self, product: Product) -> int:
        """How many of a column's words a linear layer's weights keep together."""
        return 1

    def accumulate(self, tile: Tile, operands: Operands) -> Tile:
        """Adds each step's products to the tile, in order, and keeps the tile in registers."""
        totals = [[Variable(total) for total in row] for row in tile]
        for first, count in operands.turns(self.steps_in_a_turn(operands)):
            for index in range(count):
                vectors = operands.weights(first + index)
                for row, own in enumerate(totals):
                    word = operands.inputs(row, first + index, 1).spread(self.lanes)
                    for total, vector in zip(own, vectors, strict=True):
                        total.set(self._step(operands, total.get(), vector, word))
        return [[total.get() for total in row] for row in totals]

    def steps_in_a_turn(self, operands: Operands) -> int:
        """With few rows, a loop's own counting and prefetching take as long as its products."""
        return 4 if operands.product is Product.FLOATS and isinstance(operands.steps, int) else 1

    def _step(self, operands: Operands, total: Value, weights: Value, inputs: Value) -> Value:
        if operands.product is Product.FLOATS:
            return ir.fma(inputs, weights, total)
        if operands.product is Product.PAIRS:
            return self.dot_pairs(total, weights, inputs)
        signed = weights.view(I8) - operands.offset
        return self.dot_bytes(total, weights if self.unsigned_weights else signed.view(I32), inputs)

    def dot_pairs(self, total: Value, weights: Value, inputs: Value) -> Value:
        for factors in reversed([*zip(self.halves(weights), self.halves(inputs), strict=True)]):
            total = ir.fma(*factors, total)
        return total

    def dot_bytes(self, total: Value, weights: Value, inputs: Value) -> Value:
        for shift in range(0, 32, 8):
            left, right = ((words << shift).signed_shift(24) for words in (weights, inputs))
            total += left * right
        return total

    def halves(self, pairs: Value) -> list[Value]:
        """Each word's first bf16 number in memory and its second, as floats."""
        low, high = (bits.cast("bitcast", FLOAT) for bits in (pairs << 16, pairs & -65536))
        return [high, low] if self.is_big_endian else [low, high]

    def from_fp16(self, bits: Value, is_finite: bool = False) -> Value:
        """The fields move into a float's, and a product corrects the exponent."""
        moved = (bits.cast("sext", I32) << 13) & ~0x70000000
        value = moved.cast("bitcast", FLOAT) * 2.0**112
        if is_finite:
            return value
        return ir.select((bits & 0x7C00) < 0x7C00, value, (moved | 0x70000000).view(FLOAT))

    def from_fp4(self, codes: Value) -> Value:
        """Of the E2M1 number in each word's lowest four bits. Its fields move into an fp16's."""
        bits = (codes.cast("trunc", I16) << 12).signed_shift(3) & ~0x7000
        return self.from_fp16(bits, is_finite=True) * 2.0**14

    def to_fp16(self, value: Value) -> Value:
        """`value` is in range, or NaN."""
        size = ir.float_intrinsic("fabs", value)
        normal = ir.round_off(size.view(I32), 13) - ((127 - 15) << 10)
        subnormal = ir.nearest_integer(size * 2.0**24)
        code = ir.select(size >= 0.0, ir.select(size < 2.0**-14, subnormal, normal), 0x7E00)
        return (code | (value.view(I32) >> 16) & 0x8000).cast("trunc", I16)

    def to_bf16(self, value: Value) -> Value:
        return ir.round_off(value.view(I32), 16).cast("trunc", I16)

    def pause(self) -> None:
        """In each spin of a waiting thread."""

    @property
    def streams_past_caches(self) -> bool:
        """Whether memory that is read once comes faster if it is prefetched past the caches."""
        return False


class NativeHalves(Processor):
    """For processors on which LLVM converts vectors of fp16 in one instruction."""

    def from_fp16(self, bits: Value, is_finite: bool = False) -> Value:
        return bits.cast("bitcast", ir.HALF).cast("fpext", FLOAT)

    def to_fp16(self, value: Value) -> Value:
        return value.cast("fptrunc", ir.HALF).cast("bitcast", I16)


def by_register(operation: Callable[..., Value], *operands: Value) -> Value:
    """For an instruction on registers of four words."""
    return ir.joined([*map(operation, *(operand.parts(4) for operand in operands))])
