"""How kernels read and write. Every float is fp32 in a register, whatever it is in memory."""

import math
from dataclasses import dataclass

import torch

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import FLOAT, I8, I16, I32, INT, Index, Value, builder
from vllm_spyre.backend.cpu.processor import processor

_STORED_AS = {
    torch.int64: INT,
    torch.int32: I32,
    torch.int16: I16,
    torch.uint8: I8,
    torch.float32: FLOAT,
    torch.float16: I16,
    torch.bfloat16: I16,
    torch.float8_e4m3fn: I8,
}


@dataclass(frozen=True)
class Pointer:
    code: ir.Code
    dtype: torch.dtype

    @classmethod
    def at(cls, address: Value, dtype: torch.dtype) -> "Pointer":
        return cls(builder().inttoptr(address.code, ir.ADDRESS), dtype)

    @classmethod
    def on_stack(cls, count: int, dtype: torch.dtype = torch.float32) -> "Pointer":
        return cls(ir.reserve(_STORED_AS[dtype], count), dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.code, dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.code, INT))

    def __add__(self, elements: Index) -> "Pointer":
        offset, stored = ir.value_of(elements).code, _STORED_AS[self.dtype]
        return Pointer(builder().gep(self.code, [offset], source_etype=stored), self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load(1)

    def load(self, lanes: int) -> Value:
        stored = ir.vector(_STORED_AS[self.dtype], lanes)
        return _widen(Value(builder().load(self.code, typ=stored, align=1)), self.dtype)

    def load_first(self, count: int, lanes: int) -> Value:
        """Of floats. The other lanes are 0, and their memory is not touched."""
        if count >= lanes:
            return self.load(lanes)
        zeros, mask = ir.constants([0.0] * lanes).code, ir.constants([*range(lanes)]) < count
        name = f"llvm.masked.load.v{lanes}f32.p0"
        return ir.call(name, zeros.type, self.code, I32(1), mask.code, zeros)

    def store(self, value: Value, fits: bool = False) -> None:
        """`fits` says that the value is within the type's range."""
        builder().store(_narrow(value, self.dtype, fits).code, self.code, align=1)

    def store_alternate(self, value: Value) -> None:
        """Into every other 16-bit element. Those between are not touched."""
        spaced = _narrow(value, self.dtype).shuffle([lane // 2 for lane in range(2 * value.lanes)])
        mask = ir.constants([0, 1] * value.lanes) < 1
        name = f"llvm.masked.store.v{spaced.lanes}i16.p0"
        ir.call(name, ir.VOID, spaced.code, self.code, I32(1), mask.code)

    def scatter(self, value: Value, stride: int, run: int) -> None:
        """Lanes go `stride` elements apart: singly, or two 16-bit ones together."""
        narrow = _narrow(value, self.dtype)
        runs = narrow.view(I32) if run == 2 else narrow
        for lane in range(runs.lanes):
            builder().store(runs.lane(lane).code, (self + lane * stride).code, align=1)

    def prefetch(self, read_once: bool) -> None:
        """Into the L2 cache, or past the caches."""
        passing = read_once and processor().streams_past_caches
        for_reading, locality, as_data = I32(0), I32(0 if passing else 2), I32(1)
        ir.call("llvm.prefetch.p0", ir.VOID, self.code, for_reading, locality, as_data)


@dataclass(frozen=True)
class Rows:
    """A matrix of activations, with one row for each token."""

    first: Pointer
    width: int
    stride: int

    @classmethod
    def on_stack(cls, rows: int, width: int, dtype: torch.dtype = torch.float32) -> "Rows":
        return cls(Pointer.on_stack(rows * width, dtype), width, width)

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + row * self.stride

    def from_(self, row: Index, column: Index = 0) -> "Rows":
        return Rows(self[row] + column, self.width, self.stride)


def _widen(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return processor().from_fp16(stored)
    if dtype == torch.bfloat16:
        return (stored.cast("zext", I32) << 16).cast("bitcast", FLOAT)
    if dtype == torch.float8_e4m3fn:
        return ir.select((stored & 0x7F) >= 0x7F, math.nan, fp8_over_256(stored) * 256.0)
    return stored


def fp8_over_256(stored: Value) -> Value:
    """That is what the bits mean, once they are moved into an fp16's fields. NaN is lost."""
    bits = (stored.cast("sext", I16) << 7) & ~0x4000
    return processor().from_fp16(bits, is_finite=True)


def _narrow(value: Value, dtype: torch.dtype, fits: bool = False) -> Value:
    """Round to the nearest. What is too large becomes the largest, and not infinity."""
    if dtype.itemsize >= 4 or not dtype.is_floating_point:
        return value
    largest = torch.finfo(dtype).max
    value = value if fits else ir.minimum(ir.maximum(value, -largest), largest)
    if dtype == torch.float16:
        return processor().to_fp16(value)
    if dtype == torch.bfloat16:
        return processor().to_bf16(value)
    bits = value.cast("bitcast", I32)
    size = ir.float_intrinsic("fabs", value)
    normal = ir.round_off(size.cast("bitcast", I32), 20) - ((127 - 7) << 3)
    subnormal = ir.nearest_integer(size * 2.0**9)
    code = ir.select(size >= 0.0, ir.select(size < 2.0**-6, subnormal, normal), 0x7F)  # or NaN
    return (code | (bits >> 24) & 0x80).cast("trunc", I8)
