"""64-bit Arm: NEON, with its dot products and matrix products where it has them.

A matrix instruction adds to a register of 2 x 2 sums: two words of two rows' inputs, times two
words of two columns' weights.
"""

from llvmlite.ir import Type

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import I8, Value, Variable
from vllm_spyre.backend.cpu.processors.generic import (
    Capabilities,
    NativeHalves,
    Operands,
    Processor,
    Product,
    Tile,
    by_register,
)

ASIMDDP = 1 << 20  # in AT_HWCAP
I8MM, BF16 = 1 << 13, 1 << 14  # in AT_HWCAP2
NEON = "llvm.aarch64.neon"
MATRIX_FEATURES = {Product.PAIRS: "+bf16", Product.BYTES: "+i8mm"}


class Arm(NativeHalves):
    @classmethod
    def detect(cls, triple: str, capabilities: Capabilities) -> Processor | None:
        hwcap, hwcap2 = capabilities
        has = {"dotprod": hwcap & ASIMDDP, "i8mm": hwcap2 & I8MM, "bf16": hwcap2 & BF16}
        return cls(
            triple,
            features=tuple(f"+{feature}" for feature in has if has[feature]),
            bf16_dots=bool(has["bf16"]),
            tile_height=6,
            byte_tile_height=6 if has["dotprod"] else 2,
            unsigned_weights=bool(has["i8mm"]),
        )

    def weights_run(self, product: Product) -> int:
        return 2 if MATRIX_FEATURES.get(product) in self.features else 1

    def accumulate(self, tile: Tile, operands: Operands) -> Tile:
        """An odd last row is repeated, which costs no more than its dot products would."""
        if operands.run == 1:
            return super().accumulate(tile, operands)
        last, width = len(tile) - 1, self.lanes * len(tile[0])
        bands = [(top, min(top + 1, last)) for top in range(0, last + 1, 2)]
        squares = [[Variable(s) for s in _squares(tile[top], tile[low])] for top, low in bands]
        for step, _ in operands.turns(1):
            inputs = [ir.joined([operands.inputs(row, step * 2, 2) for row in b]) for b in bands]
            for index, columns in enumerate(ir.joined(operands.weights(step)).parts(4)):
                for own, words in zip(squares, inputs, strict=True):
                    own[index].set(_matrix(operands.product, own[index].get(), columns, words))
        wholes = [ir.joined([square.get() for square in own]) for own in squares]
        rows = [whole.shuffle([*range(row, 2 * width, 2)]) for whole in wholes for row in (0, 1)]
        return [row.parts(self.lanes) for row in rows[: last + 1]]

    def steps_in_a_turn(self, operands: Operands) -> int:
        return 1 if operands.is_widened else min(super().steps_in_a_turn(operands), 2)

    def dot_pairs(self, total: Value, weights: Value, inputs: Value) -> Value:
        if "+bf16" not in self.features:
            return super().dot_pairs(total, weights, inputs)
        return _dot("bfdot.v4f32.v8bf16", ir.BFLOAT, total, weights, inputs)

    def dot_bytes(self, total: Value, weights: Value, inputs: Value) -> Value:
        if self.unsigned_weights:
            return _dot("usdot.v4i32.v16i8", I8, total, weights, inputs)
        if "+dotprod" in self.features:
            return _dot("sdot.v4i32.v16i8", I8, total, weights, inputs)
        return super().dot_bytes(total, weights, inputs)


def _squares(upper: list[Value], lower: list[Value]) -> list[Value]:
    """For each two columns, a register with the first one's two sums and then the second's."""
    return [
        top.shuffle(order, bottom)
        for top, bottom in zip(ir.joined(upper).parts(4), ir.joined(lower).parts(4), strict=True)
        for order in ([0, 4, 1, 5], [2, 6, 3, 7])
    ]


def _matrix(product: Product, total: Value, weights: Value, inputs: Value) -> Value:
    if product is Product.PAIRS:
        return _dot("bfmmla", ir.BFLOAT, total, weights, inputs)
    return _dot("usmmla.v4i32.v16i8", I8, total, weights, inputs)


def _dot(name: str, element: Type, total: Value, weights: Value, inputs: Value) -> Value:
    def instruction(total: Value, *factors: Value) -> Value:
        codes = (factor.view(element).code for factor in factors)
        return ir.call(f"{NEON}.{name}", total.code.type, total.code, *codes)

    return by_register(instruction, total, weights, inputs)
