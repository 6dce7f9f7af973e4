"""A decoder's weights under transformers' names: checked against its config, then handed out."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from vllm_spyre.models.decoder import EMBEDDING, HEAD, Decoder, Shapes
from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.loading.checkpoint import Checkpoint
from vllm_spyre.models.loading.compressed import (
    check_is_plain,
    check_tensors,
    find_compressed,
    holds_matrix,
    stored_dtype,
)
from vllm_spyre.models.loading.lora import Adapter, check_adapter_base
from vllm_spyre.models.loading.quantized import scaled
from vllm_spyre.models.loading.stacks import UnstackedCheckpoint
from vllm_spyre.models.quantization import Scheme

# Buffers that older transformers saved.
UNUSED = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)")


@dataclass(frozen=True)
class ModuleWeights:
    """One module's tensors as they are stored: its weight, and any bias and scales."""

    tensors: dict[str, torch.Tensor]  # named as the module's parameters are
    scheme: Scheme | None = None  # if the weight is still quantised. Its integers are unpacked

    def without_matrix(self) -> "ModuleWeights":
        return ModuleWeights({kind: each for kind, each in self.tensors.items() if kind == "bias"})

    def dequantized(self) -> "ModuleWeights":
        if self.scheme is None:
            return self
        values, scales = self.tensors["weight"], self.tensors["weight_scale"]
        weight = scaled(values, scales, self.scheme.group(values.shape[1]))
        return ModuleWeights({"weight": weight, **self.without_matrix().tensors})


class Weights(Protocol):
    decoder: Decoder
    tied: bool
    quantized: set[str]  # the modules that are read with a scheme. The others come restored

    def read(self, module: str) -> ModuleWeights: ...


def open_weights(decoder: Decoder, folder: Path | None, adapter: Path | None = None) -> Weights:
    """With no folder, the weights are random."""
    if adapter:
        check_adapter_base(folder is None, decoder.spec().weight_format)
    return StoredWeights(decoder, folder, adapter) if folder else RandomWeights(decoder)


class StoredWeights:
    def __init__(self, decoder: Decoder, folder: Path, adapter: Path | None = None) -> None:
        self.decoder = decoder
        self._checkpoint = checkpoint = (
            UnstackedCheckpoint(folder, decoder)
            if isinstance(decoder, WithExperts)
            else Checkpoint(folder, decoder.key_prefix)
        )
        self._adapter: Adapter | None = None
        self._aliases: dict[str, str] = {}
        shapes = decoder.stored_shapes
        embedding, head = (decoder.weights[name].module for name in (EMBEDDING, HEAD))
        self.tied = bool(decoder.config.tie_word_embeddings)
        if self.tied and holds_matrix(checkpoint, head):
            shapes[f"{head}.weight"] = shapes[f"{embedding}.weight"]
            if not holds_matrix(checkpoint, embedding):  # either may be the one saved
                self._aliases[embedding] = head
                del shapes[f"{embedding}.weight"]
        matrices = {
            name: shape for name, shape in decoder.matrices.items() if f"{name}.weight" in shapes
        }
        self._compressed = find_compressed(
            checkpoint, decoder.quantization, matrices, decoder.schemes.get
        )
        self.quantized = {name for name, each in self._compressed.items() if each.suits_kernels}
        keys = {key for key in checkpoint.shapes if not UNUSED.fullmatch(key)}
        keys = {key for key in keys if not decoder.is_unused(key)}
        check_tensors(checkpoint, keys, shapes, self._compressed, decoder.quantization)
        self._kinds = _kinds_by_module(shapes)
        for module in self._compressed:
            self._kinds[module].remove("weight")
        if self.tied and {head, embedding} <= self._kinds.keys():
            # As in transformers, a stored head that differs wins over the config.
            both = (self.read(name).dequantized().tensors["weight"] for name in (head, embedding))
            self.tied = torch.equal(*both)
        self._adapter = Adapter(adapter, decoder, self.tied) if adapter else None
        if self._adapter:
            self._adapter.check_merges()
        if self.tied and self._adapter and self._adapter.on_vocabulary:
            self.tied = False
            self._aliases |= {} if head in self._kinds else {head: embedding}

    def read(self, module: str) -> ModuleWeights:
        """Any adapter is merged into the result."""
        asked, module = module, self._aliases.get(module, module)
        tensors = {kind: self._checkpoint.read(f"{module}.{kind}") for kind in self._kinds[module]}
        if matrix := self._compressed.get(module):
            if matrix.suits_kernels and not self._adapter:
                return ModuleWeights(matrix.codes() | tensors, matrix.scheme)
            tensors["weight"] = matrix.restore()
        for kind, tensor in tensors.items():
            check_is_plain(self._checkpoint, f"{module}.{kind}", tensor)
        if self._adapter:
            tensors = self._adapter.merge(asked, tensors)
        return ModuleWeights(tensors)


class RandomWeights:
    """For `--load-format dummy`. Seeded by key, so that all ranks hold parts of one model."""

    STD = 0.02

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.tied = bool(decoder.config.tie_word_embeddings)
        self._shapes = decoder.stored_shapes
        self.quantized = {name for name, each in decoder.schemes.items() if each.suits_kernels}
        for module in self.quantized:
            scales = decoder.schemes[module].scale_shapes(*decoder.matrices[module])
            self._shapes |= {f"{module}.{kind}": shape for kind, shape in scales.items()}
        self._kinds = _kinds_by_module(self._shapes)

    def read(self, module: str) -> ModuleWeights:
        tensors = {kind: self._draw(f"{module}.{kind}") for kind in self._kinds[module]}
        if module not in self.quantized:
            return ModuleWeights(tensors)
        scheme = self.decoder.schemes[module]
        weight = (tensors["weight"] / self.STD).to(stored_dtype(scheme))
        return ModuleWeights(tensors | {"weight": weight}, scheme)

    def _draw(self, key: str) -> torch.Tensor:
        shape = self._shapes[key]
        if key.endswith("_scale"):  # llm-compressor stores them in the model's dtype
            return torch.full(shape, self.STD, dtype=getattr(torch, self.decoder.checkpoint_dtype))
        is_norm = len(shape) == 1 and key.endswith(".weight")
        generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        return torch.empty(shape).normal_(float(is_norm), self.STD, generator=generator)


def _kinds_by_module(shapes: Shapes) -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = {}
    for key in shapes:
        module, _, kind = key.rpartition(".")
        kinds.setdefault(module, []).append(kind)
    return kinds
