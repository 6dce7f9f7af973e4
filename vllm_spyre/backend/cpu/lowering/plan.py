"""A list of kernel calls, over buffers and weights that do not exist yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vllm_spyre.backend.cpu.kernels import rowwise
from vllm_spyre.backend.cpu.kernels.adapters import PackedAdapters, reduced_width
from vllm_spyre.backend.cpu.kernels.formats import Pairs
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import PackedWeights, format_of
from vllm_spyre.backend.cpu.lang.kernel import Step
from vllm_spyre.backend.cpu.processor import processor


class NoKernelError(Exception):
    """The model does something that no kernel does. The message names it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    width: int
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Columns:
    buffer: Buffer
    start: int
    width: int

    @classmethod
    def new(cls, width: int, dtype: torch.dtype = torch.float32) -> "Columns":
        return cls(Buffer(width, dtype), 0, width)

    @classmethod
    def only_for(cls, readers: Sequence[nn.Linear]) -> "Columns":
        """If they all take bf16, it is written so, and needs no preparing."""
        formats = [*map(format_of, readers)]
        in_pairs = all(isinstance(each, Pairs) for each in formats)
        return cls.new(formats[0].depth, torch.bfloat16 if in_pairs else torch.float32)


@dataclass(frozen=True)
class Layers:
    """Linear layers that are to be packed together."""

    modules: tuple[nn.Linear, ...]
    activation: Activation | None = None


@dataclass(frozen=True)
class Stack:
    """The same layers of every expert."""

    each: tuple[Layers, ...]


@dataclass(frozen=True)
class Adapters:
    """The LoRA slots of some layers."""

    layers: Layers
    in_pairs: bool


@dataclass(frozen=True)
class Cache:
    index: int  # among each layer's keys and then values


@dataclass(frozen=True)
class Place:
    """Where a cache lies in the pool, if there is one."""

    cache: int


@dataclass(frozen=True)
class KernelCall:
    kernel: Callable[..., Step]
    arguments: tuple[Any, ...]  # with the classes above standing in for tensors


class Plan:
    """`calls` compute `result` from `embedded`, and from any `deepstack_features`."""

    embedded: Columns
    result: Columns

    def __init__(self) -> None:
        self.calls: list[KernelCall] = []
        self.deepstack_features: dict[int, Columns] = {}  # by level

    def call(self, kernel: Any, *arguments: Any) -> None:
        self.calls.append(KernelCall(kernel, arguments))

    def linear(
        self,
        layers: Layers,
        source: Columns,
        target: Columns,
        scale: float = 1.0,
        residual: Columns | None = None,
    ) -> None:
        format, prepared = format_of(layers.modules[0]), source
        if source.buffer.dtype != format.input_dtype:
            prepared = Columns.new(format.input_width, format.input_dtype)
            self.call(rowwise.prepare, source, prepared, format)
        adapters = self._shrink(layers, prepared if isinstance(format, Pairs) else source)
        self.call(PackedWeights.step, layers, prepared, target, scale, residual, *adapters)

    def _shrink(self, layers: Layers, source: Columns) -> tuple[Adapters, Columns] | tuple[()]:
        if not hasattr(layers.modules[0], "adapters"):
            return ()
        is_ragged = any(module.out_features % processor().lanes for module in layers.modules)
        if is_ragged and len(layers.modules) > 1:  # a vector would straddle two of them
            raise NoKernelError("adapters on layers of this width")
        adapters = Adapters(layers, in_pairs=source.buffer.dtype == torch.bfloat16)
        reduced = Columns.new(reduced_width(layers.modules))
        self.call(PackedAdapters.shrink, adapters, source, reduced)
        return adapters, reduced

    def side_by_side(self, modules: Sequence[nn.Linear], source: Columns) -> list[Columns]:
        """Each layer's output. Those of one format are computed by one call."""
        outputs = {}
        for format in dict.fromkeys(map(format_of, modules)):
            alike = tuple(module for module in modules if format_of(module) == format)
            target, start = Columns.new(sum(module.out_features for module in alike)), 0
            self.linear(Layers(alike), source, target)
            for module in alike:
                outputs[module] = Columns(target.buffer, start, module.out_features)
                start += module.out_features
        return [outputs[module] for module in modules]
