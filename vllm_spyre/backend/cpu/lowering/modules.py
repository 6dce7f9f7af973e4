"""Stand-ins for PyTorch's modules, which keep weights at their own size and return fp32."""

from collections.abc import Sequence

import torch
from fms.modules.head import LinearClassificationHead
from torch import nn

from vllm_spyre.backend.cpu.kernels import rowwise
from vllm_spyre.backend.cpu.kernels.linear import Activation, row_stride
from vllm_spyre.backend.cpu.kernels.weights import Arena, Layer, PackedWeights
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, run_step

PLAIN_LINEARS = (nn.Linear, LinearClassificationHead)


class PackedLinear(nn.Module):
    def __init__(self, weights: PackedWeights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        format = self.weights.format
        floats = hidden.reshape(-1, format.depth).float().contiguous()
        stride = row_stride(format.input_width, format.input_dtype)
        source = torch.empty(len(floats), stride, dtype=format.input_dtype)
        target = torch.empty(len(floats), self.weights.width)
        steps = [rowwise.prepare(floats, source, format), self.weights.step(source, target)]
        Launch(Steps(steps), len(floats)).run()
        return target.view(*hidden.shape[:-1], self.weights.width)


class PackedEmbedding(nn.Module):
    def __init__(self, table: PackedWeights) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        tokens = ids.long().reshape(1, -1).contiguous()
        if tokens.min() < 0 or tokens.max() >= self.table.width:  # kernels check no index
            raise IndexError(f"Tokens are not all between 0 and {self.table.width - 1}.")
        target = torch.empty(ids.numel(), self.table.format.depth)
        run_step(self.table.lookup(target), len(target), {"tokens": tokens})
        return target.view(*ids.shape, -1)


class WideningEmbedding(nn.Module):
    def __init__(self, table: torch.Tensor) -> None:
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

    def pack(self, layers: Sequence[Layer], activation: Activation | None = None) -> PackedWeights:
        """The layers lose their weights. An embedding that shares them reads the packed copy."""
        packed = PackedWeights(layers, self._memory, activation)
        for name, embedding in list(self._embeddings.items()):
            if embedding.weight is layers[0].weight:
                self._swap(name, PackedEmbedding(packed))
                del self._embeddings[name]
        for layer in layers:
            del layer.weight
        return packed

    def swap_linears(self) -> None:
        for name, module in list(self._model.named_modules()):
            if isinstance(module, nn.Linear) and type(module) in PLAIN_LINEARS:
                self._swap(name, PackedLinear(self.pack([module])))

    def widen_the_rest(self) -> None:
        for name, embedding in list(self._embeddings.items()):
            if not torch.is_tensor(embedding.weight):
                self.pack([embedding])
            elif embedding.weight.dtype != torch.float32:
                self._swap(name, WideningEmbedding(embedding.weight.detach()))
        self._model.float()

    def _swap(self, name: str, stand_in: nn.Module) -> None:
        if adapters := getattr(self._model.get_submodule(name), "adapters", None):
            adapters.attach(stand_in)
        self._model.set_submodule(name, stand_in)
