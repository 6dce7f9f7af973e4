"""Stand-ins for PyTorch's modules, which keep weights at their own size and compute in fp32."""

from collections.abc import Sequence

import torch
from fms.modules.head import LinearClassificationHead
from torch import nn

from vllm_spyre.backend.cpu.launch import run_step
from vllm_spyre.backend.cpu.linear import Arena, Layer, PackedWeights, row_stride

PLAIN_LINEARS = (nn.Linear, LinearClassificationHead)


class PackedLinear(nn.Module):
    def __init__(self, weights: PackedWeights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        depth = self.weights.depth
        source = hidden.reshape(-1, depth).float().contiguous()
        if padding := row_stride(depth) - depth:
            source = nn.functional.pad(source, (0, padding))
        target = torch.empty(len(source), self.weights.width)
        run_step(self.weights.step(source, target), len(source))
        return target.view(*hidden.shape[:-1], self.weights.width)


class WideningEmbedding(nn.Module):
    def __init__(self, table: torch.Tensor | PackedWeights) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table[ids].float()


class Packer:
    """Moves a model's weights into packed form, a layer at a time, so that none is held twice."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._memory = Arena()
        self._embeddings = {
            name: module for name, module in model.named_modules() if type(module) is nn.Embedding
        }

    def pack(self, layers: Sequence[Layer], gated: bool = False) -> PackedWeights:
        """The layers lose their weights. An embedding that shares them reads the packed copy."""
        packed = PackedWeights(layers, self._memory, gated)
        for name, embedding in list(self._embeddings.items()):
            if embedding.weight is layers[0].weight:
                self._model.set_submodule(name, WideningEmbedding(packed))
                del self._embeddings[name]
        for layer in layers:
            del layer.weight
        return packed

    def swap_linears(self) -> None:
        for name, module in list(self._model.named_modules()):
            if isinstance(module, nn.Linear) and type(module) in PLAIN_LINEARS:
                self._model.set_submodule(name, PackedLinear(self.pack([module])))

    def widen_the_rest(self) -> None:
        for name, embedding in self._embeddings.items():
            if embedding.weight.dtype != torch.float32:
                self._model.set_submodule(name, WideningEmbedding(embedding.weight.detach()))
        self._model.float()
