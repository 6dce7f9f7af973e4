"""Linear layers' weights, packed in the order that they are read in."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from vllm_spyre.backend.cpu.kernels import linear, rowwise
from vllm_spyre.backend.cpu.kernels.adapters import PackedAdapters
from vllm_spyre.backend.cpu.kernels.formats import Floats, Format, Pairs, ScaledFP8, panel_width
from vllm_spyre.backend.cpu.kernels.integers import Integers
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.lang.kernel import Step
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.models.loading.quantized import QuantizedMatrix
from vllm_spyre.models.quantization import SMALLEST_GROUP
from vllm_spyre.shapes import round_up

PANELS_AT_ONCE = 64  # bounds the copies that packing makes

Layer = nn.Linear | nn.Embedding  # whose `weight` may be a QuantizedMatrix


def format_of(layer: Layer) -> Format:
    weight: Any = layer.weight
    depth = weight.shape[1]
    if not isinstance(weight, QuantizedMatrix):
        in_pairs = weight.dtype == torch.bfloat16 and processor().bf16_dots and depth % 2 == 0
        return Pairs(depth) if in_pairs else Floats(depth, weight.dtype)
    if weight.codes.is_floating_point():
        return ScaledFP8(depth)
    group = round_up(weight.group, SMALLEST_GROUP)
    return Integers(depth, weight.bits, group, weight.scales.dtype, weight.rotated)


class PackedWeights:
    """Layers of one format that read the same input, side by side, as [panels, bytes].

    For a gated activation they are a gate and an up projection, and a panel has a vector of each.
    """

    def __init__(
        self, layers: Sequence[Layer], memory: "Arena", activation: Activation | None = None
    ) -> None:
        self.format, self._activation = format_of(layers[0]), activation
        self._gated = activation is Activation.SWIGLU
        self.width = sum(layer.weight.shape[0] for layer in layers) // (2 if self._gated else 1)
        values, scales = zip(*(_parts(layer.weight) for layer in layers), strict=True)
        by_panel = self._by_panel(values)
        scales_by_panel = None if scales[0] is None else self._by_panel(scales)
        self.panels = memory.take(len(by_panel), self.format.panel_bytes)
        for first in range(0, len(by_panel), PANELS_AT_ONCE):
            some = slice(first, first + PANELS_AT_ONCE)
            own_scales = None if scales_by_panel is None else scales_by_panel[some]
            self.panels[some] = self.format.pack(by_panel[some], own_scales)
        self.bias = None
        if any(getattr(layer, "bias", None) is not None for layer in layers):
            self.bias = self._by_panel([_bias_of(layer)[:, None] for layer in layers]).contiguous()

    def step(
        self,
        source: torch.Tensor,
        target: torch.Tensor,
        scale: float = 1.0,
        residual: torch.Tensor | None = None,
        adapters: PackedAdapters | None = None,
        reduced: torch.Tensor | None = None,
    ) -> Step:
        """target = activation(layers(source)) * scale + residual, from a prepared `source`."""
        assert source.dtype == self.format.input_dtype
        finish = self.bias, residual, self.format, self._activation, scale
        expansion = (adapters.up, adapters.ranks, adapters.ends) if adapters else (None, None, ())
        return linear.linear(source, target, self.panels, *finish, reduced, *expansion)

    def lookup(self, target: torch.Tensor, scale: float = 1.0) -> Step:
        """As an embedding: target = weights[tokens] * scale"""
        return rowwise.embed(target, self.panels, self.format, scale)

    def _by_panel(self, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
        if self._gated:
            return torch.cat([_in_groups(each, panel_width() // 2) for each in matrices], dim=1)
        whole = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
        return _in_groups(whole, panel_width())


def _parts(weight: Any) -> tuple[torch.Tensor, Any]:
    if not isinstance(weight, QuantizedMatrix):
        return weight.detach(), None
    return weight.values.view(torch.int8), weight.scales


def _bias_of(layer: Layer) -> torch.Tensor:
    bias: torch.Tensor | None = getattr(layer, "bias", None)
    return torch.zeros(layer.weight.shape[0]) if bias is None else bias.detach().float()


def _in_groups(matrix: torch.Tensor, size: int) -> torch.Tensor:
    if missing := -len(matrix) % size:
        matrix = nn.functional.pad(matrix, (0, 0, 0, missing))
    return matrix.unflatten(0, (-1, size))


class Arena:
    """Memory for packed weights, in huge pages where the system grants them."""

    SLAB_BYTES = 256 * 2**20  # pages are taken only as they are written

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, *shape: int) -> torch.Tensor:
        # The C library holds on to the weights that were packed and freed before these.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        size = torch.Size(shape).numel()
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, self.SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, 64) :]
        return taken.view(shape)
