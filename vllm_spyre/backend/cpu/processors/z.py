"""IBM z15 and later, with the vector facility. It is big-endian, and has no fp16."""

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import I8, I16, Value
from vllm_spyre.backend.cpu.processors.generic import (
    Capabilities,
    Operands,
    Processor,
    by_register,
)

VXRS_EXT2 = 1 << 15  # in AT_HWCAP: the second vector enhancements, which came with z15


class Z15(Processor):
    @classmethod
    def detect(cls, triple: str, capabilities: Capabilities) -> Processor | None:
        if not capabilities.hwcap & VXRS_EXT2:
            return None
        return cls(triple, "z15", tile_height=6, byte_tile_height=4, cache_line=256)

    def steps_in_a_turn(self, operands: Operands) -> int:
        return 1 if operands.is_widened else min(super().steps_in_a_turn(operands), 2)

    def dot_bytes(self, total: Value, weights: Value, inputs: Value) -> Value:
        return by_register(_dot_bytes, total, weights, inputs)


def _dot_bytes(total: Value, weights: Value, inputs: Value) -> Value:
    """Even bytes and then odd ones multiply into 16 bits, which hold two such products."""
    factors, halfwords = (weights.view(I8).code, inputs.view(I8).code), ir.vector(I16, 8)
    evens = ir.call("llvm.s390.vmeb", halfwords, *factors)
    twos, ones = (
        ir.call("llvm.s390.vmaob", halfwords, *factors, evens.code),
        Value(I16(1)).spread(8),
    )
    for name in ("llvm.s390.vmaeh", "llvm.s390.vmaoh"):
        total = ir.call(name, total.code.type, twos.code, ones.code, total.code)
    return total
