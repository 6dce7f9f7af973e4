"""A whole decoder as one list of steps, which runs with no Python between its layers."""

from collections import defaultdict
from typing import Any

import torch

from vllm_spyre.backend.base import KVCache
from vllm_spyre.backend.cpu import attention
from vllm_spyre.backend.cpu.fusion import Buffer, Cache, Columns, Fusion, Layers
from vllm_spyre.backend.cpu.launch import Launch, Steps, Team
from vllm_spyre.backend.cpu.linear import row_stride
from vllm_spyre.backend.cpu.modules import Packer
from vllm_spyre.model.inputs import PagedInputs
from vllm_spyre.shapes import BLOCK_SIZE, Limits
from vllm_spyre.workspace import Workspace


class Plan:
    """It takes the model's weights. Of the model, only the embedding can still be called."""

    _steps: Steps

    def __init__(
        self, model: Any, fusion: Fusion, limits: Limits, workspace: Workspace, team: Team | None
    ) -> None:
        self._team = team
        self._cache: KVCache | None = None
        packer = Packer(model)
        packed = {
            each: packer.pack(each.modules, each.gated)
            for call in fusion.calls
            for each in call.arguments
            if isinstance(each, Layers)
        }
        packer.widen_the_rest()
        buffers = _allocate(fusion, limits, workspace)

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Layers):
                return packed[argument]
            if isinstance(argument, Columns):
                return buffers[argument.buffer].narrow(1, argument.start, argument.width)
            return argument

        self._calls = [(call.kernel, [*map(resolve, call.arguments)]) for call in fusion.calls]
        self._embed, self._input_scale = model.base_model.embedding, fusion.input_scale
        self._embedded, self._logits = resolve(fusion.embedded), resolve(fusion.result)

    def __call__(self, inputs: PagedInputs, cache: KVCache) -> torch.Tensor:
        """`inputs` holds no fillers."""
        if cache is not self._cache:
            self._bind(cache)
        sequences, tokens = inputs.position_ids.shape
        rows, wanted = sequences * tokens, sequences * inputs.wanted
        embedded = inputs.tokens if inputs.tokens.ndim == 3 else self._embed(inputs.tokens)
        torch.mul(
            embedded.flatten(0, 1).float(), self._input_scale, out=_last(self._embedded, rows)
        )
        logits = _last(self._logits, wanted)
        launch = Launch(self._steps, rows, wanted, vars(inputs))
        if self._team:
            launch.on_team(self._team)
        else:
            launch.on_torch_threads()
        return logits

    def _bind(self, cache: KVCache) -> None:
        tensors = [tensor for layer in cache for tensor in layer]
        steps = [
            kernel(
                *(tensors[each.index] if isinstance(each, Cache) else each for each in arguments)
            )
            for kernel, arguments in self._calls
        ]
        # Once the last keys are stored, nothing reads the rows whose logits are not wanted.
        stores = [index for index, call in enumerate(self._calls) if call[0] is attention.store]
        self._steps, self._cache = Steps(steps, wanted_from=stores[-1] + 1), cache


def _last(buffer: torch.Tensor, rows: int) -> torch.Tensor:
    """Raises if there are too few, which a slice would not."""
    return buffer.narrow(0, len(buffer) - rows, rows)


def _allocate(fusion: Fusion, limits: Limits, workspace: Workspace) -> dict[Buffer, torch.Tensor]:
    """Buffers of one width share memory, if one is last read before the next is written."""
    uses = [[fusion.embedded.buffer]] + [
        [each.buffer for each in call.arguments if isinstance(each, Columns)]
        for call in fusion.calls
    ]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    rows, wanted = max(limits.chunk_size, limits.max_batch), max(BLOCK_SIZE, limits.max_batch)
    result = fusion.result.buffer
    tensors = {result: workspace.take("cpu logits", wanted, result.width)}
    free: dict[int, list[torch.Tensor]] = defaultdict(list)
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in tensors:
                spare, name = free[buffer.width], f"cpu activations {len(tensors)}"
                stride = row_stride(buffer.width)
                tensors[buffer] = spare.pop() if spare else workspace.take(name, rows, stride)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                free[buffer.width].append(tensors[buffer])
    return tensors
