"""Runs a list of steps on several threads, with one call from Python."""

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite.ir import FunctionType

from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.compiler import compiled
from vllm_spyre.backend.cpu.lang.kernel import COUNTER_WORDS, Field, Step
from vllm_spyre.backend.cpu.lang.pointers import Pointer

HEADER_WORDS = 16
STEP_WORDS = 12  # the code, the field that holds its row count, and its tensors' addresses
_INPUTS = {field.name.lower(): field for field in Field if field >= Field.TOKENS}
_WALK = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class Steps:
    """The steps from `wanted_from` on compute only the rows whose results are wanted."""

    def __init__(self, steps: Sequence[Step], wanted_from: int | None = None) -> None:
        self._held = steps
        self.table = np.zeros((len(steps), STEP_WORDS), dtype=np.int64)
        for words, step in zip(self.table, steps, strict=True):
            words[: 2 + len(step.addresses)] = [step.code, Field.ROWS, *step.addresses]
        if wanted_from is not None:
            self.table[wanted_from:, 1] = Field.WANTED_ROWS


class Launch:
    """One job. Its counters are its own, so a thread that comes after the end finds no work."""

    def __init__(
        self, steps: Steps, rows: int, wanted: int = 0, inputs: Mapping[str, Any] | None = None
    ) -> None:
        """`inputs` has the call's inputs by name, as contiguous int64 tensors."""
        self._held = steps, inputs
        self._words = words = np.zeros(HEADER_WORDS + len(steps.table) * COUNTER_WORDS, np.int64)
        words[Field.STEPS], words[Field.STEP_COUNT] = steps.table.ctypes.data, len(steps.table)
        words[Field.ROWS], words[Field.WANTED_ROWS] = rows, wanted
        for name, tensor in (inputs or {}).items():
            if name in _INPUTS and tensor is not None:
                words[_INPUTS[name]] = tensor.data_ptr()
            if name == "block_table":
                words[Field.SEQUENCES], words[Field.TABLE_WIDTH] = tensor.shape[:2]
        self._address = words.ctypes.data
        self._walk = _WALK(compiled("walk", 1, _walk))

    def run(self, team: "Team | None" = None) -> None:
        if team:
            self._on_team(team)
        else:
            self._on_torch_threads()

    def _on_team(self, team: "Team") -> None:
        self._words[Field.THREADS] = team.threads
        for _ in range(team.threads - 1):
            team.helpers.submit(self._work)
        self._work()

    def _on_torch_threads(self) -> None:
        """For work amid PyTorch's operators, whose threads spin, and would fight a team's."""
        self._words[Field.THREADS] = threads = torch.get_num_threads()
        if threads > 1 and (parallel := _openmp_parallel()):
            parallel(self._walk, ctypes.c_void_p(self._address), threads, 0)
        else:
            self._work()

    def _work(self) -> None:
        """Return when the job is done, whoever did it."""
        self._walk(self._address)


class Team:
    """The calling thread and its helpers, which sleep between jobs and are never waited for."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.helpers = ThreadPoolExecutor(max(threads - 1, 1), "cpu-kernels")


def run_step(step: Step, rows: int, inputs: Mapping[str, Any] | None = None) -> None:
    Launch(Steps([step]), rows, inputs=inputs).run()


@cache
def _openmp_parallel() -> Any:
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _walk(address: ir.Value) -> None:
    header = Pointer.at(address, torch.int64)
    table = Pointer.at(header[Field.STEPS.value], torch.int64)
    for index in ir.loop(0, header[Field.STEP_COUNT.value]):
        step = table + index * STEP_WORDS
        counters = header + HEADER_WORDS + index * COUNTER_WORDS
        arguments = [address, counters.address, header[step[1]], (step + 2).address]
        signature = FunctionType(ir.VOID, [ir.INT] * len(arguments))
        code = ir.builder().inttoptr(step[0].code, signature.as_pointer())
        ir.builder().call(code, [argument.code for argument in arguments])
