"""A small language for kernels: Python that writes LLVM IR as it runs.

Python's own loops and conditions run while a kernel is compiled, and so they unroll and specialise
it. `loop`, `until` and `when` run in the kernel. Integers have 64 bits and floats have 32.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partialmethod
from typing import Any

from llvmlite import ir

INT, FLOAT, HALF = ir.IntType(64), ir.FloatType(), ir.HalfType()
I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
ADDRESS, VOID = ir.PointerType(), ir.VoidType()
Code = ir.Value
# Polynomials for 2 ** x between -0.5 and 0.5, fitted for the least relative error.
_POWERS_OF_TWO = {
    3: (0.0550087441, 0.24221113, 0.693282966, 1.0),
    5: (0.00132647352, 0.00967151754, 0.0555073377, 0.24022242, 0.693146978, 1.0),
}


class _BFloatType(ir.Type):
    """llvmlite has none. Only instructions that take it need it: elsewhere bf16 is an I16."""

    width = 16

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


class Value:
    """A number or a vector. An operator spreads a number over the other side's lanes."""

    def __init__(self, code: ir.Value) -> None:
        self.code = code

    @property
    def lanes(self) -> int:
        return getattr(self.code.type, "count", 1)

    @property
    def element(self) -> ir.Type:
        return getattr(self.code.type, "element", self.code.type)

    @property
    def is_float(self) -> bool:
        return self.element == FLOAT

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        blank = ir.Constant(vector(self.code.type, lanes), None)
        first = builder().insert_element(blank, self.code, I32(0))
        return Value(builder().shuffle_vector(first, blank, ir.Constant(vector(I32, lanes), None)))

    def lane(self, index: int) -> "Value":
        return Value(builder().extract_element(self.code, I32(index)))

    def shuffle(self, order: list[int], more: "Value | None" = None) -> "Value":
        """The lanes of `more` are numbered on from its own."""
        mask = ir.Constant(ir.VectorType(I32, len(order)), order)
        return Value(
            builder().shuffle_vector(self.code, (self if more is None else more).code, mask)
        )

    def parts(self, lanes: int) -> list["Value"]:
        return [self.shuffle([*range(at, at + lanes)]) for at in range(0, self.lanes, lanes)]

    def cast(self, how: str, element: ir.Type) -> "Value":
        """`how` is one of LLVM's conversions, such as zext or bitcast."""
        return Value(getattr(builder(), how)(self.code, vector(element, self.lanes)))

    def view(self, element: ir.Type) -> "Value":
        """The same bytes in memory, as more or fewer lanes of another type."""
        lanes = self.lanes * getattr(self.element, "width", 32) // getattr(element, "width", 32)
        return Value(builder().bitcast(self.code, vector(element, lanes)))

    def _apply(self, for_ints: str, for_floats: str, other: "Operand") -> "Value":
        operation = getattr(builder(), for_floats if self.is_float else for_ints)
        return Value(operation(*_alike(self, other)))

    def _compare(self, sign: str, other: "Operand") -> "Value":
        compare = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(compare(sign, *_alike(self, other)))

    __add__ = __radd__ = partialmethod(_apply, "add", "fadd")
    __sub__ = partialmethod(_apply, "sub", "fsub")
    __mul__ = __rmul__ = partialmethod(_apply, "mul", "fmul")
    __truediv__ = partialmethod(_apply, "", "fdiv")
    __floordiv__ = partialmethod(_apply, "sdiv", "")
    __mod__ = partialmethod(_apply, "srem", "")
    __and__ = partialmethod(_apply, "and_", "")
    __or__ = partialmethod(_apply, "or_", "")
    __lshift__ = partialmethod(_apply, "shl", "")
    __rshift__ = partialmethod(_apply, "lshr", "")
    signed_shift = partialmethod(_apply, "ashr", "")
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")

    def __rsub__(self, other: "Operand") -> "Value":
        return Value(_alike(other, self)[0]) - self

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs: use `when` or `select`")


Operand = Value | int | float
Index = Value | int


class Variable:
    """A value that changes as the kernel runs. The compiler keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        self._type = value_of(initial).code.type
        self._slot = reserve(self._type, 1)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    def set(self, value: Operand) -> None:
        builder().store(value_of(value).code, self._slot)


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def value_of(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return Value(FLOAT(operand) if isinstance(operand, float) else INT(operand))


def constants(numbers: list[int] | list[float]) -> Value:
    element = FLOAT if isinstance(numbers[0], float) else I32
    return Value(ir.Constant(ir.VectorType(element, len(numbers)), numbers))


def joined(values: list[Value]) -> Value:
    """The lanes of all of these in a row. Their count is a power of two."""
    if len(values) == 1:
        return values[0]
    first, second = joined(values[: len(values) // 2]), joined(values[len(values) // 2 :])
    if first.lanes == 1:
        return Value(builder().insert_element(first.spread(2).code, second.code, I32(1)))
    return first.shuffle([*range(2 * first.lanes)], second)


def _alike(*operands: Operand) -> list[ir.Value]:
    """Give every operand the type of the widest."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    widest = max(values or [value_of(operands[0])], key=lambda value: value.lanes)
    element = widest.element
    return [
        (each if isinstance(each, Value) else Value(element(each))).spread(widest.lanes).code
        for each in operands
    ]


def reserve(element: ir.Type, count: int) -> ir.Value:
    """Room on the stack, taken once however often the surrounding loop runs."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    room = entry.alloca(element, count)
    room.align, room.type = 64, ADDRESS
    return room


def call(name: str, result: ir.Type, *arguments: ir.Value) -> Value:
    """Call an LLVM intrinsic, or a function of the C library."""
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    callee = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(callee, arguments))


def float_intrinsic(name: str, *operands: Operand) -> Value:
    codes = _alike(*operands)
    lanes = Value(codes[0]).lanes
    return call(f"llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}f32", codes[0].type, *codes)


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """One rounding, on any processor that can fuse the two."""
    return float_intrinsic("fmuladd", left, right, addend)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return Value(builder().select(condition.code, *_alike(chosen, otherwise)))


def minimum(value: Operand, limit: Operand) -> Value:
    return select(value_of(value) > limit, limit, value)


def maximum(value: Operand, limit: Operand) -> Value:
    return select(value_of(value) < limit, limit, value)


def ceil_div(value: Index, divisor: Index) -> Value:
    return (value_of(value) + divisor - 1) // divisor


def across(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Combine a vector's lanes into one number."""
    while (half := value.lanes // 2) > 1:
        value = combine(value.shuffle([*range(half)]), value.shuffle([*range(half, 2 * half)]))
    return combine(value.lane(0), value.lane(1))


def nearest_integer(value: Value) -> Value:
    return float_intrinsic("nearbyint", value).cast("fptosi", I32)


def round_off(bits: Value, dropped: int) -> Value:
    """Drops so many bits, rounding to the nearest and ties to even."""
    return (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped


def exp(power: Value) -> Value:
    """Right to a few units in the last place. Tiny results are 0, since subnormals are slow."""
    bounded = minimum(maximum(power, -80.0), 80.0)
    twos = float_intrinsic("nearbyint", bounded * 1.4426950408889634)
    rest = fma(twos, 2.12194440e-4, fma(twos, -0.693359375, bounded))  # ln 2, in two parts
    series = fma(rest, 1 / 720, 1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    scale = ((twos.cast("fptosi", I32) + 127) << 23).cast("bitcast", FLOAT)
    return select(power < -80.0, 0.0, series * scale)


def exp_of_negative(power: Value, degree: int) -> Value:
    """For a softmax, in half the work. Degree 5 is right to 1e-7, and degree 3 to 1e-4.

    Results below 1e-30 are 0, since subnormals are slow.
    """
    rounder = 1.5 * 2**23  # a sum with it holds the nearest integer in its lowest bits
    shifted = fma(power, math.log2(math.e), rounder)
    rest = fma(power, math.log2(math.e), rounder - shifted)
    series: Operand
    series, *lower = _POWERS_OF_TWO[degree]
    for coefficient in lower:
        series = fma(rest, series, coefficient)
    scale = ((shifted.view(I32) << 23) + (127 << 23)).view(FLOAT)
    return select(power < -69.0, 0.0, scale * series)


def when(condition: Value) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = builder().if_then(condition.code)
    return context


@contextmanager
def until(finished: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(finished().code, after, body)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`range`, in the kernel. Python passes through the body once."""
    index = Variable(start)
    with until(lambda: index.get() >= stop):
        current = index.get()
        yield current
        index.set(current + step)


@contextmanager
def function(module: ir.Module, name: str, arity: int) -> Iterator[list[Value]]:
    """Write a function that takes integers and returns nothing."""
    written = ir.Function(module, ir.FunctionType(VOID, [INT] * arity), name)
    written.attributes.add("nounwind")
    entry, body = written.append_basic_block(), written.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield [Value(argument) for argument in written.args]
        builder().ret_void()
    finally:
        _builder.reset(token)
