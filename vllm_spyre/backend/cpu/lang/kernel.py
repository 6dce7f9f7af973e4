"""Kernels, and how threads share their work.

Every thread walks through the same list of steps. In each it claims tasks until none is left, and
then waits for the tasks that others hold. It never waits for a thread as such, so one that starts
late or has lost its core costs only the task in its hands.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import torch

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.compiler import compiled
from vllm_spyre.backend.cpu.lang.ir import Index, Value, Variable, builder
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor

COUNTER_WORDS = 16  # two counters for each step, on cache lines of their own
NAP_MICROSECONDS = 20


class Field(IntEnum):
    """The words at the head of a job, which is one run through a list of steps."""

    STEPS = 0
    STEP_COUNT = auto()
    THREADS = auto()
    ROWS = auto()
    WANTED_ROWS = auto()
    SEQUENCES = auto()
    TABLE_WIDTH = auto()
    # The addresses of the call's inputs.
    TOKENS = auto()
    POSITION_IDS = auto()
    SLOT_MAPPING = auto()
    BLOCK_TABLE = auto()
    CURRENT_TKV_MASK = auto()
    LEFT_PADDED_PROMPT_MASK = auto()
    TOKEN_TYPE_IDS = auto()
    ADAPTER_IDS = auto()


@dataclass(frozen=True)
class Job:
    """What a kernel knows of the job that it is part of."""

    header: Pointer
    counters: Pointer
    rows: Value  # the job's last rows, which this step computes

    def __getitem__(self, field: Field) -> Value:
        return self.header[field.value]

    def input(self, field: Field) -> Pointer:
        return Pointer.at(self[field], torch.int64)

    def per_row(self, field: Field) -> Pointer:
        return self.input(field) + (self[Field.ROWS] - self.rows)

    def share(self, tasks: Index, one_by_one: bool = False) -> Iterator[Value]:
        """Loop over this thread's share of `tasks`. Afterwards all of them are done."""
        claimed, done = self.counters, self.counters + COUNTER_WORDS // 2
        mine = Variable(0)
        with ir.until(lambda: _peek(claimed) >= tasks):
            # Long runs at first, which read memory in order. Short ones last, to finish together.
            fair = (tasks - _peek(claimed)) // (self[Field.THREADS] * 3 // 2)
            count = ir.value_of(1) if one_by_one else ir.maximum(fair, 1)
            start = add_to(claimed, count)
            stop = ir.minimum(start + count, tasks)
            yield from ir.loop(start, stop)
            mine.set(mine.get() + ir.maximum(stop - start, 0))
        with ir.when(mine.get() > 0):
            add_to(done, mine.get())
        wait_for(done, tasks)


def wait_for(counter: Pointer, count: Index) -> None:
    """It spins for longer than a task takes, unless that task's thread has lost its core."""
    spins = Variable(0)
    with ir.until(lambda: _peek(counter) >= count):
        processor().pause()
        spins.set(spins.get() + 1)
        with ir.when(spins.get() > processor().spins):
            # In 64 bits, since on Z it reads the whole register.
            ir.call("usleep", ir.I32, ir.INT(NAP_MICROSECONDS))


def _peek(counter: Pointer) -> Value:
    return Value(builder().load_atomic(counter.code, "acquire", 8, typ=ir.INT))


def add_to(counter: Pointer, amount: Value) -> Value:
    return Value(builder().atomic_rmw("add", counter.code, amount.code, "acq_rel"))


@dataclass(frozen=True)
class Step:
    """A compiled kernel and the tensors that it works on."""

    code: int
    addresses: list[int]
    tensors: list[torch.Tensor]  # held, so that the addresses stay good


def kernel(write: Callable[..., None]) -> Callable[..., Step]:
    """Make a function of a `Job` into a kernel. Calling it, without the job, returns a `Step`.

    Tensors arrive as `Rows` or as a `Pointer`, as annotated. Everything else is compiled in, and so
    are dtypes, widths and strides. A step of n rows works on the *last* n of each `Rows`.
    """
    parameters = list(inspect.signature(write).parameters.values())[1:]
    are_rows = [parameter.annotation in (Rows, Rows | None) for parameter in parameters]

    def bind(*arguments: Any) -> Step:
        arguments += tuple(parameter.default for parameter in parameters[len(arguments) :])
        forms, addresses = [], []
        for argument, is_rows in zip(arguments, are_rows, strict=True):
            if not isinstance(argument, torch.Tensor):
                forms.append(argument)
            elif is_rows:
                rows, width = argument.shape
                stride = argument.stride(0) if rows > 1 else width
                forms.append(_Tensor(argument.dtype, width, stride))
                addresses.append(argument.data_ptr() + rows * stride * argument.itemsize)
            else:
                forms.append(_Tensor(argument.dtype))
                addresses.append(argument.data_ptr())

        def write_step(header: Value, counters: Value, rows: Value, words: Value) -> None:
            job = Job(Pointer.at(header, torch.int64), Pointer.at(counters, torch.int64), rows)
            given = (Pointer.at(words, torch.int64)[index] for index in range(len(addresses)))
            write(job, *(f.at(next(given), rows) if isinstance(f, _Tensor) else f for f in forms))

        code = compiled((write.__qualname__, *forms), 4, write_step)
        return Step(code, addresses, [each for each in arguments if torch.is_tensor(each)])

    return bind


@dataclass(frozen=True)
class _Tensor:
    dtype: torch.dtype
    width: int = 0
    stride: int = 0

    def at(self, address: Value, rows: Value) -> Pointer | Rows:
        pointer = Pointer.at(address, self.dtype)
        return (
            Rows(pointer + rows * -self.stride, self.width, self.stride) if self.width else pointer
        )
