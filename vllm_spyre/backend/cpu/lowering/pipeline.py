"""A whole model as one list of steps, which runs with no Python between its layers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from vllm_spyre.backend.cpu.kernels import kv_cache
from vllm_spyre.backend.cpu.kernels.adapters import PackedAdapters
from vllm_spyre.backend.cpu.kernels.linear import Activation, row_stride
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, Team
from vllm_spyre.backend.cpu.lowering.experts import pack
from vllm_spyre.backend.cpu.lowering.fusion import Fusion
from vllm_spyre.backend.cpu.lowering.modules import Packer
from vllm_spyre.backend.cpu.lowering.plan import (
    Adapters,
    Buffer,
    Cache,
    Columns,
    Layers,
    Place,
    Plan,
    Stack,
)
from vllm_spyre.backend.inputs import PagedInputs
from vllm_spyre.backend.kv_pool import place_of
from vllm_spyre.backend.program import Resources
from vllm_spyre.backend.workspace import Workspace
from vllm_spyre.errors import DeviceError
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits


class BoundPlan:
    """A plan with its weights packed, its buffers allocated and its kernels compiled."""

    def __init__(
        self,
        plan: Plan,
        packer: Packer,
        workspace: Workspace,
        rows: int,
        result_rows: int,
        caches: Sequence[torch.Tensor],
    ) -> None:
        buffers = _allocate(plan, workspace, rows, result_rows)

        @cache  # two calls read them
        def pack_adapters(adapters: Adapters) -> PackedAdapters:
            gated = adapters.layers.activation is Activation.SWIGLU
            return PackedAdapters(adapters.layers.modules, gated, adapters.in_pairs)

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Adapters):
                return pack_adapters(argument)
            if isinstance(argument, Layers | Stack):
                return pack(packer, argument)
            if isinstance(argument, Columns):
                return buffers[argument.buffer].narrow(1, argument.start, argument.width)
            if isinstance(argument, Place):
                return place_of(caches[argument.cache])
            return caches[argument.index] if isinstance(argument, Cache) else argument

        self.steps = [call.kernel(*map(resolve, call.arguments)) for call in plan.calls]
        self.embedded, self.result = resolve(plan.embedded), resolve(plan.result)
        self.tensor_of: Callable[[Columns], torch.Tensor] = resolve
        self.features = [resolve(each) for _, each in sorted(plan.deepstack_features.items())]


class KernelPipeline:
    """It takes a decoder's weights. Of the model, only the embedding can still be called."""

    def __init__(
        self,
        model: Any,
        fusion: Fusion,
        limits: PagedLimits,
        resources: Resources,
        team: Team | None,
    ) -> None:
        assert resources.cache
        caches, packer = [tensor for layer in resources.cache for tensor in layer], Packer(model)
        rows, wanted = max(limits.chunk_size, limits.max_batch), max(BLOCK_SIZE, limits.max_batch)
        bound = BoundPlan(fusion, packer, resources.workspace, rows, wanted, caches)
        if isinstance(model.base_model.embedding, nn.Embedding):  # it was not tied to the head
            packer.pack([model.base_model.embedding])
        self._team, self._input_scale = team, fusion.input_scale
        self._embedded, self._features, self._logits = bound.embedded, bound.features, bound.result
        embed = model.base_model.embedding.table.lookup(self._embedded, self._input_scale)
        # Once the last keys are stored, nothing reads the rows whose logits are not wanted.
        stores = [index for index, call in enumerate(fusion.calls) if call.kernel is kv_cache.store]
        self._from_ids = Steps([embed, *bound.steps], wanted_from=stores[-1] + 2)
        self._from_embeddings = Steps(bound.steps, wanted_from=stores[-1] + 1)
        self._embed = Steps([embed])
        self._embedding_adapters = getattr(model.base_model.embedding, "adapters", None)

    def __call__(self, inputs: PagedInputs) -> torch.Tensor:
        """`inputs` holds no padding."""
        sequences, tokens = inputs.position_ids.shape
        rows, wanted = sequences * tokens, sequences * inputs.wanted
        if rows > len(self._embedded) or wanted > min(rows, len(self._logits)):
            raise DeviceError(f"Start-up did not allow for {rows} tokens and {wanted} logits.")
        steps, adapters = self._from_ids, self._embedding_adapters
        if inputs.tokens.ndim == 3:
            steps = self._from_embeddings
            self._embedded[-rows:].copy_(inputs.tokens.flatten(0, 1)).mul_(self._input_scale)
        elif adapters and adapters.changes(inputs.adapter_ids):
            steps = self._from_embeddings
            Launch(self._embed, rows, wanted, vars(inputs)).run(self._team)
            gains = adapters.for_tokens(inputs.tokens, inputs.adapter_ids).flatten(0, 1)
            self._embedded[-rows:] += gains * self._input_scale
        self._take_features(inputs.deepstack_features, rows)
        Launch(steps, rows, wanted, vars(inputs)).run(self._team)
        return self._logits[len(self._logits) - wanted :]

    def _take_features(self, features: torch.Tensor | None, rows: int) -> None:
        """A decode step has none, and adds zeros."""
        for level, buffer in enumerate(self._features):
            buffer[-rows:] = (
                0 if features is None else features.view(rows, len(self._features), -1)[:, level]
            )


def _allocate(
    plan: Plan, workspace: Workspace, rows: int, result_rows: int
) -> dict[Buffer, torch.Tensor]:
    """Buffers of one kind share memory, if one is last read before the next is written."""
    inputs = plan.embedded, *plan.deepstack_features.values()
    uses = [[each.buffer for each in inputs]] + [
        [each.buffer for each in call.arguments if isinstance(each, Columns)] for call in plan.calls
    ]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    result = plan.result.buffer
    tensors = {result: workspace.take("cpu result", result_rows, result.width)}
    free: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in tensors:
                continue
            if spare := free[buffer.width, buffer.dtype]:
                tensors[buffer] = spare.pop()
            else:
                shape = rows, row_stride(buffer.width, buffer.dtype)
                name = f"cpu activations {len(tensors)}"
                tensors[buffer] = workspace.take(name, *shape, dtype=buffer.dtype)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                free[buffer.width, buffer.dtype].append(tensors[buffer])
    return tensors
