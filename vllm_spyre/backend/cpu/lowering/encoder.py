"""BERT and its like as one list of steps, over texts that lie end to end."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from vllm_spyre.backend.cpu import HEAD_MULTIPLE
from vllm_spyre.backend.cpu.kernels import attention, kv_cache, rowwise
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import format_of
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, Team
from vllm_spyre.backend.cpu.lowering.bert_names import in_bert_names
from vllm_spyre.backend.cpu.lowering.modules import Packer
from vllm_spyre.backend.cpu.lowering.pipeline import BoundPlan
from vllm_spyre.backend.cpu.lowering.plan import Cache, Columns, Layers, NoKernelError, Plan
from vllm_spyre.backend.inputs import EncoderInputs
from vllm_spyre.backend.workspace import Workspace
from vllm_spyre.errors import DeviceError
from vllm_spyre.shapes import BLOCK_SIZE, blocks_for

MODELS = ("BertModel", "RobertaModel", "XLMRobertaModel", "DistilBertModel")
BLOCKS_AT_ONCE = 16  # of texts, whose activations then stay in the processor's caches


class EncoderPlan(Plan):
    """transformers' `forward` asks too much of its tensors to be traced, so this follows it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if type(model).__name__ not in MODELS:
            raise NoKernelError(type(model).__name__)
        model = in_bert_names(model)
        config = model.config
        self.head_size = config.hidden_size // config.num_attention_heads
        if config.hidden_act != "gelu" or self.head_size % HEAD_MULTIPLE:
            raise NoKernelError(f"{config.hidden_act} with heads of {self.head_size}")
        self.embedded = Columns.new(config.hidden_size)
        hidden = self._norm(model.embeddings.LayerNorm, self.embedded)
        for layer in model.encoder.layer:
            hidden = self._layer(layer, hidden)
        self.result = hidden
        self.kv_dtype = attention.cache_dtype_for(format_of(layer.output.dense))

    def _layer(self, layer: Any, hidden: Columns) -> Columns:
        own, caches = layer.attention.self, (Cache(0), Cache(1))
        queries, keys, values = self.side_by_side([own.query, own.key, own.value], hidden)
        self.call(kv_cache.store, keys, values, *caches, self.head_size)
        # In the last layer, no later call lets one row affect another.
        self.tail_start, self.tail_inputs = len(self.calls), (queries, hidden)
        attended = Columns.only_for([layer.attention.output.dense])
        self.call(attention.attend_both_ways, queries, attended, *caches, self.head_size, None)
        hidden = self._add_and_norm(layer.attention.output, attended, hidden)
        inner = Columns.only_for([layer.output.dense])
        self.linear(Layers((layer.intermediate.dense,), Activation.GELU), hidden, inner)
        return self._add_and_norm(layer.output, inner, hidden)

    def _add_and_norm(self, output: Any, source: Columns, residual: Columns) -> Columns:
        total = Columns.new(residual.width)
        self.linear(Layers((output.dense,)), source, total, 1.0, residual)
        return self._norm(output.LayerNorm, total)

    def _norm(self, norm: Any, source: Columns) -> Columns:
        target, weight, bias = Columns.new(source.width), norm.weight.float(), norm.bias.float()
        self.call(rowwise.layer_norm, source, target, weight, bias, norm.eps)
        return target


class EncoderPipeline:
    """It takes the weights of the model's linear layers."""

    def __init__(
        self, model: Any, plan: EncoderPlan, longest: int, workspace: Workspace, team: Team | None
    ) -> None:
        self._team, self._blocks = team, max(BLOCKS_AT_ONCE, blocks_for(longest))
        rows, width = self._blocks * BLOCK_SIZE, plan.result.width
        cache = workspace.take("cpu keys and values", 2, rows * width, dtype=plan.kv_dtype)
        bound = BoundPlan(plan, Packer(model), workspace, rows, rows, cache.unbind())
        tables = in_bert_names(model).embeddings
        self._tables = {
            "tokens": tables.word_embeddings.weight,
            "position_ids": tables.position_embeddings.weight,
            "token_type_ids": tables.token_type_embeddings.weight,
        }
        embed = rowwise.add_embeddings(bound.embedded, *self._tables.values())
        self._body = Steps([embed, *bound.steps[: plan.tail_start]])
        self._tail = Steps(bound.steps[plan.tail_start :])
        self._tail_inputs, self._result = [*map(bound.tensor_of, plan.tail_inputs)], bound.result

    def __call__(self, inputs: EncoderInputs) -> torch.Tensor:
        assert inputs.input_lengths is not None
        ids = {"token_type_ids": torch.zeros_like(inputs.tokens)} | {
            name: tensor for name, tensor, _ in inputs.tensors() if name in self._tables
        }
        for name, table in self._tables.items():  # kernels check no index
            if ids[name].min() < 0 or ids[name].max() >= len(table):
                raise DeviceError(f"The {name} are not all between 0 and {len(table) - 1}.")
        hidden, start = torch.zeros(1, inputs.context, self._result.shape[1]), 0
        for lengths in self._passes(inputs.input_lengths.tolist()):
            rows = sum(lengths)
            own = {name: tensor[0, start : start + rows] for name, tensor in ids.items()}
            own |= layout(lengths)
            Launch(self._body, rows, inputs=own).run(self._team)
            if inputs.first_tokens_only:
                self._finish_first_tokens(lengths, hidden[0, start:])
            else:
                Launch(self._tail, rows, inputs=own).run(self._team)
                hidden[0, start : start + rows] = self._result[-rows:]
            start += rows
        return hidden

    def _finish_first_tokens(self, lengths: list[int], target: torch.Tensor) -> None:
        """Each text's first row moves to the end, and only those rows go through the tail."""
        count, rows = len(lengths), sum(lengths)
        firsts = torch.tensor([0, *accumulate(lengths[:-1])])
        for tensor in self._tail_inputs:
            tensor[-count:] = tensor[firsts - rows]
        blocks = accumulate(map(blocks_for, lengths), initial=0)
        spans = torch.tensor([*zip(range(count), [1] * count, blocks, lengths, strict=False)])
        Launch(self._tail, count, inputs={"block_table": spans}).run(self._team)
        target[firsts] = self._result[-count:]

    def _passes(self, lengths: list[int]) -> Iterator[list[int]]:
        taken: list[int] = []
        for length in lengths:
            if not 0 < blocks_for(length) <= self._blocks:
                raise DeviceError(f"Start-up did not allow for a text of {length} tokens.")
            if sum(map(blocks_for, [*taken, length])) > self._blocks:
                yield taken
                taken = []
            taken.append(length)
        yield taken


def layout(lengths: list[int]) -> dict[str, torch.Tensor]:
    """Each token's slot, and the spans that `attend_both_ways` takes."""
    slots, spans, row, block = [], [], 0, 0
    for length in lengths:
        slots.append(np.arange(length) + block * BLOCK_SIZE)
        for first in range(0, length, attention.QUERIES_PER_TASK):
            rows = min(length - first, attention.QUERIES_PER_TASK)
            spans.append((row + first, rows, block, length))
        row, block = row + length, block + blocks_for(length)
    slot_mapping = torch.from_numpy(np.concatenate(slots))
    return {"slot_mapping": slot_mapping, "block_table": torch.tensor(spans)}
