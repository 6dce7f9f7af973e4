"""Runs this process's kernel jobs on another kind of processor, under qemu.

A job's tensors are copied into memory that both sides map, in the guest's byte order, and back.
So the ordinary tests of the kernels, with their references from PyTorch, run for any host.
"""

import ctypes
import mmap
import subprocess
import tempfile
from bisect import bisect
from pathlib import Path

import numpy as np
import torch

from vllm_spyre.backend.cpu.lang.kernel import Field
from vllm_spyre.backend.cpu.lang.launch import _INPUTS

SHARED_BYTES = 2**30  # of which only what is written takes room
GUARD_BYTES, GUARD = 256, 0xA5  # around each tensor


class Guest:
    def __init__(self, host, root):
        self.is_big_endian = host.processor.is_big_endian
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._file.truncate(SHARED_BYTES)
        self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.uint8)
        qemu = [f"qemu-{host.machine}", "-cpu", host.qemu_cpu, "-L", root]
        python = [f"{root}/usr/bin/python3", "-I", Path(__file__).with_name("guest.py")]
        self._process = subprocess.Popen(
            [*qemu, *python, self._file.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._base = self._reply()

    def ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        return self._reply()

    def load(self, name, code):
        return self.ask("load", name, code.hex())

    def run(self, launch, threads):
        steps, inputs = launch._held
        given = {_INPUTS[n]: t for n, t in (inputs or {}).items() if n in _INPUTS and t is not None}
        table, words = steps.table.copy(), launch._words.copy()
        tensors = [tensor for step in steps._held for tensor in step.tensors]
        regions = _regions([*tensors, *given.values(), *map(torch.from_numpy, (table, words))])
        starts, places, end = [region.ctypes.data for region in regions], [], 0
        for region in regions:
            places.append(end + GUARD_BYTES + (region.ctypes.data - end) % 64)
            end = places[-1] + region.nbytes

        def shift(address):
            index = bisect(starts, address) - 1
            return self._base + places[index] - starts[index]

        lists_of_addresses = []
        for row, step in zip(table, steps._held, strict=True):
            own, others = step.tensors[: len(step.addresses)], step.tensors[len(step.addresses) :]
            row[2 : 2 + len(own)] += np.array(
                [shift(tensor.data_ptr()) if tensor.numel() else 0 for tensor in own], int
            )
            if others:  # experts, which the step finds through its last tensor
                lists_of_addresses.append((own[-1], own[-1].clone()))
                own[-1] += torch.tensor([shift(tensor.data_ptr()) for tensor in others])
        for field, tensor in given.items():
            words[field] += shift(tensor.data_ptr())
        words[Field.STEPS] = table.ctypes.data + shift(table.ctypes.data)
        words[Field.THREADS] = threads

        used = self._memory[: end + GUARD_BYTES]
        used[:] = GUARD
        copies = [
            used[place : place + region.nbytes].view(self._in_its_order(region.dtype))
            for place, region in zip(places, regions, strict=True)
        ]
        for copy, region in zip(copies, regions, strict=True):
            copy[:] = region
        walk = ctypes.cast(launch._walk, ctypes.c_void_p).value
        self.ask("run", walk, words.ctypes.data + shift(words.ctypes.data), threads)
        for copy, region in zip(copies, regions, strict=True):
            if (copy != region).any():
                region[:] = copy
            copy.view(np.uint8)[:] = GUARD
        for tensor, before in lists_of_addresses:
            tensor.copy_(before)
        assert (used == GUARD).all(), "a kernel wrote outside its tensors"

    def close(self):
        self._process.communicate()
        self._file.close()

    def _in_its_order(self, dtype):
        return dtype.newbyteorder(">" if self.is_big_endian else "<")

    def _reply(self):
        line = self._process.stdout.readline()
        assert line, f"the guest ended, with status {self._process.wait()}"
        return int(line)


def _regions(tensors):
    """The memory that they span, as arrays that do not overlap, in order of address."""
    spans = []
    for start, stop, size in sorted(_span(tensor) for tensor in tensors if tensor.numel()):
        if spans and start < spans[-1][1]:
            assert spans[-1][2] == size, "the same memory holds elements of two sizes"
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop, size])
    return [
        np.frombuffer((ctypes.c_char * (stop - start)).from_address(start), f"u{size}")
        for start, stop, size in spans
    ]


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, tensor.itemsize
