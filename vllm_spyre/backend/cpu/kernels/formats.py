"""The ways in which a panel of weights is stored, and multiplied. A panel is two vectors wide."""

from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import ClassVar

import torch

from vllm_spyre.backend.cpu.kernels.tile import InterleavedPanel, Panel, Prefetch, multiply
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Index, Value
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows, fp8_over_256
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.cpu.processors.generic import Product


def panel_width() -> int:
    return 2 * processor().lanes


def as_bytes(panels: torch.Tensor, dims: int = 1) -> torch.Tensor:
    """All but the first `dims` dimensions become one, of bytes."""
    return panels.contiguous().flatten(dims).view(torch.uint8)


def in_runs(panels: torch.Tensor, words: int) -> torch.Tensor:
    """From [panels, width, depth] to [panels, steps, the elements of each column's few words]."""
    run = {1: torch.int32, 2: torch.int64}[words]
    return panels.contiguous().view(run).mT.contiguous().view(panels.dtype)


@dataclass(frozen=True)
class Format(ABC):
    """It is compiled into a kernel, so its fields say all that tells it from another."""

    depth: int
    input_dtype: ClassVar[torch.dtype] = torch.float32  # of the rows that `multiply` takes

    @property
    def kind(self) -> str:
        """Describes the format, apart from its depth."""
        return " ".join([type(self).__name__, *map(str, astuple(self)[1:])])

    @property
    def input_width(self) -> int:
        return self.depth

    @property
    def tile_height(self) -> int:
        return processor().tile_height

    @property
    @abstractmethod
    def panel_bytes(self) -> int: ...

    @abstractmethod
    def pack(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        """From [panels, width, depth] and any scales for them, to [panels, bytes]."""

    @abstractmethod
    def multiply(
        self, rows: Rows, height: Value, panel: Pointer, sums: Rows, ahead: Prefetch
    ) -> None: ...

    @abstractmethod
    def read_column(self, panel: Pointer, column: Value, target: Pointer) -> None:
        """Write out the weights of one output, as they were before packing."""

    def prepare(self, source: Pointer, target: Pointer) -> None:
        """Turn a row of floats into one that `multiply` takes."""
        lanes = processor().lanes
        whole = self.depth // lanes * lanes
        for start, stop, step in ((0, whole, lanes), (whole, self.depth, 1)):
            for column in ir.loop(start, stop, step):
                (target + column).store((source + column).load(step))


@dataclass(frozen=True)
class Floats(Format):
    """Widened as they are read, and multiplied in fp32."""

    dtype: torch.dtype

    @property
    def panel_bytes(self) -> int:
        return self.depth * panel_width() * self.dtype.itemsize

    def pack(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        if self.dtype == torch.bfloat16:
            return as_bytes(values.unflatten(1, (2, -1)).permute(0, 3, 2, 1))
        return as_bytes(values.mT)

    def multiply(
        self, rows: Rows, height: Value, panel: Pointer, sums: Rows, ahead: Prefetch
    ) -> None:
        kind = {torch.bfloat16: InterleavedPanel, torch.float16: _FP16Panel}.get(self.dtype, Panel)
        multiply(rows, height, kind(panel.view(self.dtype), self.depth, panel_width()), sums, ahead)

    def read_column(self, panel: Pointer, column: Value, target: Pointer) -> None:
        if self.dtype == torch.bfloat16:
            column = column % processor().lanes * 2 + column // processor().lanes
        start = panel.view(self.dtype) + column
        for index in ir.loop(0, self.depth):
            (target + index).store(start[index * panel_width()])


@dataclass(frozen=True)
class Pairs(Format):
    """bf16 weights, for dot products with inputs that are rounded to bf16. Sums are fp32."""

    input_dtype = torch.bfloat16

    @property
    def _run(self) -> int:
        return processor().weights_run(Product.PAIRS) if self.depth % 4 == 0 else 1

    @property
    def panel_bytes(self) -> int:
        return self.depth * panel_width() * 2

    def pack(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        return as_bytes(in_runs(values, self._run))

    def multiply(
        self, rows: Rows, height: Value, panel: Pointer, sums: Rows, ahead: Prefetch
    ) -> None:
        multiply(rows, height, Panel(panel, self.depth, panel_width(), run=self._run), sums, ahead)

    def read_column(self, panel: Pointer, column: Value, target: Pointer) -> None:
        together = 2 * self._run
        start = panel.view(torch.bfloat16) + column * together
        for index in ir.loop(0, self.depth, together):
            (target + index).store((start + index * panel_width()).load(together))


@dataclass(frozen=True)
class ScaledFP8(Format):
    """A scale for each column, and then the weights, which are multiplied in fp32."""

    @property
    def panel_bytes(self) -> int:
        return (4 + self.depth) * panel_width()

    def pack(self, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        assert scales is not None
        return torch.cat([as_bytes(scales.float() * 256), as_bytes(values.mT)], dim=1)

    def multiply(
        self, rows: Rows, height: Value, panel: Pointer, sums: Rows, ahead: Prefetch
    ) -> None:
        width = panel_width()
        multiply(rows, height, _FP8Panel(panel + 4 * width, self.depth, width), sums, ahead)
        for row in ir.loop(0, height):
            sums[row].store(sums[row].load(width) * panel.view(torch.float32).load(width))

    def read_column(self, panel: Pointer, column: Value, target: Pointer) -> None:
        scale = panel.view(torch.float32)[column]
        for index in ir.loop(0, self.depth):
            (target + index).store(
                fp8_over_256(panel[(4 + index) * panel_width() + column]) * scale
            )


class _FP16Panel(Panel):
    """Loading refuses weights that are not finite, which spares work where fp16 is not native."""

    def row(self, index: Index) -> list[Value]:
        bits = Panel(self.start.view(torch.int16), self.depth, self.width).row(index)
        return [processor().from_fp16(vector, is_finite=True) for vector in bits]


class _FP8Panel(Panel):
    def row(self, index: Index) -> list[Value]:
        return [fp8_over_256(vector) for vector in super().row(index)]
