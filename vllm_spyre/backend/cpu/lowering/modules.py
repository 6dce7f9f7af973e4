"""Stand-ins for PyTorch's modules, which keep weights at their own size and return fp32."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from fms.modules.head import LinearClassificationHead
from torch import nn

from vllm_spyre.backend.cpu.kernels import rowwise
from vllm_spyre.backend.cpu.kernels.formats import Pairs
from vllm_spyre.backend.cpu.kernels.linear import Activation, row_stride
from vllm_spyre.backend.cpu.kernels.weights import Arena, Layer, PackedWeights
from vllm_spyre.backend.cpu.lang.kernel import Step
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, run_step

PLAIN_LINEARS = (nn.Linear, LinearClassificationHead)


class PackedLinear(nn.Module):
    """One linear layer, or several in a row."""

    def __init__(self, *layers: PackedWeights) -> None:
        super().__init__()
        self.layers, self.depth = layers, layers[0].format.depth

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        source = hidden.reshape(-1, self.depth).float().contiguous()
        rows = len(source)
        steps: list[Step] = []
        for layer, following in zip_longest(self.layers, self.layers[1:]):
            format = layer.format
            if not steps or source.dtype != format.input_dtype:
                floats, source = source, _rows(rows, format.input_width, format.input_dtype)
                steps.append(rowwise.prepare(floats, source, format))
            if following is None:
                target = torch.empty(rows, layer.width)
            else:
                in_pairs = isinstance(following.format, Pairs)
                target = _rows(rows, layer.width, torch.bfloat16 if in_pairs else torch.float32)
            steps.append(layer.step(source, target))
            source = target
        Launch(Steps(steps), rows).run()
        return target.view(*hidden.shape[:-1], target.shape[1])


def _rows(count: int, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Two at least, since a lone row's stride would need a kernel of its own."""
    return torch.empty(max(count, 2), row_stride(width, dtype), dtype=dtype)[:, :width]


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
