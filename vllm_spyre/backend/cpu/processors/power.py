"""Power10 and later, little-endian, with the matrix unit (MMA).

Each of its eight accumulators is 4 x 4 sums. An instruction adds the outer product of two
registers to one: a word of four rows' inputs, times a word of four columns' weights.
"""

from llvmlite.ir import IntType, LiteralStructType

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I16, I32, Value, Variable
from vllm_spyre.backend.cpu.processors.generic import (
    Capabilities,
    NativeHalves,
    Operands,
    Processor,
    Product,
    Tile,
    by_register,
)

MMA = 0x00020000  # in AT_HWCAP2
OUTER_PRODUCTS = {
    Product.FLOATS: "xvf32gerpp",
    Product.PAIRS: "xvbf16ger2pp",
    Product.BYTES: "xvi8ger4pp",  # of signed bytes and unsigned ones
}
SIDE = 4
REGISTER, ACCUMULATOR = ir.vector(I8, 16), ir.vector(IntType(1), 512)


class Power10(NativeHalves):
    @classmethod
    def detect(cls, triple: str, capabilities: Capabilities) -> Processor | None:
        if not capabilities.hwcap2 & MMA:
            return None
        return cls(
            triple,
            "pwr10",
            # The loader of generated code lacks the relocations of PC-relative addressing.
            ("-pcrelative-memops",),
            bf16_dots=True,
            tile_height=2 * SIDE,
            byte_tile_height=2 * SIDE,
            unsigned_weights=True,
            cache_line=128,
            relocation="pic",
        )

    def accumulate(self, tile: Tile, operands: Operands) -> Tile:
        """The last row is repeated to fill an accumulator."""
        last, element = len(tile) - 1, tile[0][0].element
        bands = [[min(top + row, last) for row in range(SIDE)] for top in range(0, last + 1, SIDE)]
        registers = [_registers(vectors) for vectors in tile]
        accumulators = [
            [
                Variable(_assemble(column))
                for column in zip(*(registers[r] for r in band), strict=True)
            ]
            for band in bands
        ]
        instruction = f"llvm.ppc.mma.{OUTER_PRODUCTS[operands.product]}"
        for first, count in operands.turns(SIDE):
            inputs = [_by_step([operands.inputs(r, first, count) for r in band]) for band in bands]
            for index in range(count):
                weights = _registers(operands.weights(first + index))
                for own, words in zip(accumulators, inputs, strict=True):
                    for total, columns in zip(own, weights, strict=True):
                        sides = words[index].view(I8).code, columns.view(I8).code
                        total.set(ir.call(instruction, ACCUMULATOR, total.get().code, *sides))
        rows = [
            row
            for own in accumulators
            for row in zip(*(_disassemble(total.get()) for total in own), strict=True)
        ]
        return [ir.joined(list(row)).view(element).parts(self.lanes) for row in rows[: last + 1]]

    def from_fp16(self, bits: Value, is_finite: bool = False) -> Value:
        """LLVM would convert one lane at a time."""
        if bits.lanes == 1:
            return super().from_fp16(bits)
        return by_register(_from_fp16, bits.cast("zext", I32))


def _from_fp16(words: Value) -> Value:
    return ir.call("llvm.ppc.vsx.xvcvhpsp", ir.vector(FLOAT, 4), words.view(I16).code)


def _registers(vectors: list[Value]) -> list[Value]:
    return [part for vector in vectors for part in vector.parts(SIDE)]


def _by_step(rows: list[Value]) -> list[Value]:
    """From each row's words for some steps, to each step's words for the four rows."""
    if rows[0].lanes == 1:
        return [ir.joined(rows)]
    upper, lower = (
        [first.shuffle(order, second) for order in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for first, second in (rows[:2], rows[2:])
    )
    return [
        top.shuffle(order, bottom)
        for top, bottom in zip(upper, lower, strict=True)
        for order in ([0, 1, 4, 5], [2, 3, 6, 7])
    ]


def _assemble(rows: tuple[Value, ...]) -> Value:
    """It takes registers in the unit's own order, which is big-endian."""
    registers = (row.view(I8).code for row in reversed(rows))
    return ir.call("llvm.ppc.mma.assemble.acc", ACCUMULATOR, *registers)


def _disassemble(total: Value) -> list[Value]:
    rows = ir.call("llvm.ppc.mma.disassemble.acc", LiteralStructType([REGISTER] * SIDE), total.code)
    return [Value(ir.builder().extract_value(rows.code, row)) for row in range(SIDE)]
