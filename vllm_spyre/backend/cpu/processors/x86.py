"""x86-64, with AVX2 or AVX-512, and their dot products where it has them."""

from collections.abc import Mapping

from llvmlite import binding

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import I8, I16, I32, Value
from vllm_spyre.backend.cpu.processors.generic import Capabilities, NativeHalves, Processor

DOT_PRODUCTS = ("avx512bf16", "avx512vnni", "avxvnni")
FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class X86(NativeHalves):
    @classmethod
    def detect(cls, triple: str, capabilities: Capabilities) -> Processor | None:
        """Linux has no flags for these. LLVM asks the processor, and whether Linux enables them."""
        has = binding.get_host_cpu_features()
        is_fit = all(has.get(feature) for feature in ("avx2", "fma", "f16c"))
        return cls.of(triple, binding.get_host_cpu_name(), has) if is_fit else None

    @classmethod
    def of(cls, triple: str, name: str, has: Mapping[str, bool]) -> "X86":
        """A virtual machine may hide features that the name implies, so those are listed too."""
        is_wide = bool(has.get("avx512bw"))
        has_vnni, height = bool(has.get("avx512vnni" if is_wide else "avxvnni")), 6 + 6 * is_wide
        return cls(
            triple,
            name,
            tuple(f"{'+' if has[feature] else '-'}{feature}" for feature in sorted(has)),
            bf16_dots=bool(has.get("avx512bf16")),
            lanes=16 if is_wide else 8,
            tile_height=height,
            byte_tile_height=height if has_vnni else height * 2 // 3,
            unsigned_weights=has_vnni,
            spins=4000,
        )

    def plainer(self) -> Processor | None:
        if not (self.bf16_dots or self.unsigned_weights):
            return None
        has = {feature[1:]: feature[0] == "+" for feature in self.features}
        return self.of(self.triple, self.name, has | dict.fromkeys(DOT_PRODUCTS, False))

    def dot_pairs(self, total: Value, weights: Value, inputs: Value) -> Value:
        if "+avx512bf16" not in self.features:
            return super().dot_pairs(total, weights, inputs)
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
        return ir.call(name, total.code.type, total.code, weights.code, inputs.code)

    def dot_bytes(self, total: Value, weights: Value, inputs: Value) -> Value:
        lanes = total.lanes
        if self.unsigned_weights:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            return ir.call(name, total.code.type, total.code, weights.code, inputs.code)
        # Two products of an unsigned and a signed byte fit 16 bits only if both are at most 128.
        signed, factors = weights.view(I8), inputs.view(I8)
        sizes = ir.select(signed < 0, 0 - signed, signed)
        if lanes == 8:
            factors = ir.call("llvm.x86.avx2.psign.b", factors.code.type, factors.code, signed.code)
            of_bytes, of_words = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
        else:
            factors = ir.select(signed < 0, 0 - factors, factors)
            of_bytes, of_words = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
        twos = ir.call(of_bytes, ir.vector(I16, 2 * lanes), sizes.code, factors.code)
        ones = Value(I16(1)).spread(2 * lanes)
        return total + ir.call(of_words, ir.vector(I32, lanes), twos.code, ones.code)

    def from_fp4(self, codes: Value) -> Value:
        """A permutation looks them up, and ignores the higher bits."""
        if codes.lanes == 16:
            table = ir.constants([*FP4_SIZES, *(-size for size in FP4_SIZES)]).code
            return ir.call("llvm.x86.avx512.permvar.sf.512", table.type, table, codes.code)
        table = ir.constants([*FP4_SIZES]).code
        sizes = ir.call("llvm.x86.avx2.permps", table.type, table, codes.code)
        return (sizes.view(I32) | (codes & 8) << 28).view(ir.FLOAT)

    def to_bf16(self, value: Value) -> Value:
        if value.lanes == 16 and "+avx512bf16" in self.features:
            return ir.call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.vector(I16, 16), value.code)
        return super().to_bf16(value)

    def pause(self) -> None:
        ir.call("llvm.x86.sse2.pause", ir.VOID)

    @property
    def streams_past_caches(self) -> bool:
        return self.name.startswith("znver")
