"""LoRA beside packed weights. A row reads the factors of its own adapter, and of no other.

`shrink` takes a layer's inputs down to the adapter's rank. The layer's own kernel then expands
them into its sums. Both read panels that are one vector wide.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from vllm_spyre.backend.cpu.kernels.tile import CACHE_LINE, Panel, Prefetch, multiply
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Value, Variable
from vllm_spyre.backend.cpu.lang.kernel import Field, Job, Step, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.models.loading.lora import Factors
from vllm_spyre.shapes import round_up

PREFETCH_BYTES = 2048


def reduced_width(layers: Sequence[Any]) -> int:
    return len(layers) * round_up(layers[0].adapters.rank, processor().lanes)


class PackedAdapters:
    """The slots of layers that are packed together. Each layer's `adapters` then fills these."""

    def __init__(self, layers: Sequence[Any], gated: bool, in_pairs: bool) -> None:
        lanes, slots, dtype = processor().lanes, layers[0].adapters.slots, _dtype(layers, in_pairs)
        rank, depth = reduced_width(layers) // len(layers), layers[0].in_features
        widths = [round_up(layer.out_features, lanes) for layer in layers]
        self.ends = () if gated else tuple(accumulate(widths))
        vectors = round_up(sum(widths) // lanes, 2)
        run = 2 if in_pairs else 1  # neighbours in depth that lie together
        self.down = torch.zeros(
            slots, len(layers), rank // lanes, depth // run, lanes, run, dtype=dtype
        )
        self.up = torch.zeros(slots, vectors, rank, lanes, dtype=dtype)
        self.ranks = torch.zeros(slots, len(layers), dtype=torch.int64)
        starts = [0, *self.ends]
        for index, layer in enumerate(layers):
            own = (
                slice(index, None, 2)
                if gated
                else slice(starts[index] // lanes, starts[index + 1] // lanes)
            )
            del layer.adapters
            layer.adapters = _Slots(self.down[:, index], self.up[:, own], self.ranks[:, index])

    def shrink(self, source: torch.Tensor, target: torch.Tensor) -> Step:
        return shrink(source, target, self.down, self.ranks, self.ranks.shape[1])


def _dtype(layers: Sequence[Any], in_pairs: bool) -> torch.dtype:
    return torch.bfloat16 if in_pairs else layers[0].adapters.down.dtype


@dataclass(frozen=True)
class _Slots:
    """One layer's share of a PackedAdapters."""

    down: torch.Tensor
    up: torch.Tensor
    ranks: torch.Tensor

    def fill(self, slot: int, factors: Factors | None) -> None:
        rank = self.ranks[slot - 1] = len(factors.down) if factors else 0
        if factors:
            down, up = self.down[slot - 1], self.up[slot - 1]
            panels, depth, lanes, run = down.shape
            padded = torch.nn.functional.pad(factors.down, (0, 0, 0, panels * lanes - rank))
            down.copy_(padded.reshape(panels, lanes, depth, run).transpose(1, 2))
            whole = torch.nn.functional.pad(factors.up, (0, 0, 0, -len(factors.up) % lanes))
            up[:, :rank] = whole.reshape(-1, lanes, rank).mT


def _runs(job: Job, first: Value, stop: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Neighbouring rows with one adapter: the first, their count, and their slot from 0 on."""
    ids, row = job.per_row(Field.ADAPTER_IDS), Variable(first)
    with ir.until(lambda: row.get() >= stop):
        start = row.get()

        def has_ended() -> Value:
            here = ids[ir.minimum(row.get(), stop - 1)]
            return (row.get() >= stop) | (here < ids[start]) | (here > ids[start])

        with ir.until(has_ended):
            row.set(row.get() + 1)
        with ir.when(ids[start] > 0):
            yield start, row.get() - start, ids[start] - 1


@kernel
def shrink(
    job: Job, source: Rows, target: Rows, down: Pointer, ranks: Pointer, layers: int
) -> None:
    """A task is one vector of the target, in one tile of rows."""
    lanes, depth, rank = processor().lanes, source.width, target.width // layers
    vectors = target.width // lanes
    for_every_thread = ir.maximum(job.rows // (job[Field.THREADS] * 2), 1)
    height = ir.minimum(for_every_thread, processor().tile_height)
    for task in job.share(ir.ceil_div(job.rows, height) * vectors):
        top, column = task // vectors * height, task % vectors * lanes
        for row, rows, slot in _runs(job, top, ir.minimum(top + height, job.rows)):
            with ir.when(column % rank < ranks[slot * layers + column // rank]):
                start = down + (slot * target.width + column) * depth
                ahead = Prefetch(start.view(torch.uint8) + PREFETCH_BYTES)
                panel = Panel(start, depth, lanes)
                multiply(source.from_(row), rows, panel, target.from_(row, column), ahead)


@dataclass(frozen=True)
class Expansion:
    """A PackedAdapters, as the kernel of its layers sees it."""

    job: Job
    reduced: Rows
    up: Pointer
    ranks: Pointer
    ends: tuple[int, ...]  # of the layers' columns. Empty if two layers' vectors alternate
    panels: int

    @property
    def _layers(self) -> int:
        return len(self.ends) or 2

    @property
    def _rank(self) -> int:
        return self.reduced.width // self._layers

    def prefetch(self, panel: Value, top: Value, rows: Value) -> None:
        size = 2 * self._rank * processor().lanes * self.up.dtype.itemsize
        for _, _, slot in _runs(self.job, top, top + rows):
            for line in ir.loop(0, size, CACHE_LINE):
                (self._vector(slot, panel * 2).view(torch.uint8) + line).prefetch(read_once=False)

    def add_to(self, sums: Rows, panel: Value, top: Value, rows: Value) -> None:
        lanes = processor().lanes
        for row, count, slot in _runs(self.job, top, top + rows):
            for half in ir.loop(0, 2):
                vector = panel * 2 + half
                layer = ir.value_of(0) if self.ends else half
                for end in self.ends[:-1]:
                    layer += ir.select(vector * lanes >= end, 1, 0)
                up = Panel(
                    self._vector(slot, vector), self.ranks[slot * self._layers + layer], lanes
                )
                reduced = self.reduced.from_(row, layer * self._rank)
                own = sums.from_(row - top, half * lanes)
                multiply(reduced, count, up, own, None, accumulate=True)

    def _vector(self, slot: Value, vector: Value) -> Pointer:
        return self.up + (slot * self.panels * 2 + vector) * (self._rank * processor().lanes)
