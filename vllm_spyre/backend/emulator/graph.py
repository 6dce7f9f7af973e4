"""One graph from dynamo, rewritten to compute in fp32 with the device's own paged attention."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from vllm_spyre.backend.emulator import matrices, rewrites
from vllm_spyre.backend.emulator.rules import check_weight

# Dynamo names each argument after the expression that reaches it.
INPUT_PREFIX = re.compile(r"^l_((attn_)?kwargs_)?")
TOKEN_NAMES = ("args_0", "x", "input_ids")
PER_TOKEN = (
    *("tokens", "token_ids", "position_ids", "slot_mapping"),
    *("adapter_ids", "deepstack_features"),
)


class Graph:
    """`run` takes the device, dynamo's flat arguments, and then a packed copy of each of
    `matrices`. The fields say which argument is which."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], is_decoder: bool) -> None:
        self.weights: list[int] = []
        self.cache: list[int] = []
        self.inputs: dict[str, int] = {}
        placeholders = module.graph.find_nodes(op="placeholder")
        for index, node in enumerate(placeholders):
            source = str(node.target).lower().rstrip("_")
            if not isinstance(examples[index], torch.Tensor):
                continue
            if source.startswith("l_self_"):
                check_weight(source.removeprefix("l_self_"), examples[index], is_decoder)
                self.weights.append(index)
            elif "past_key_value_states" in source:
                # An FP8 cache comes as data, scales and at times their wrapper. The data is the KV.
                if examples[index].ndim > 1 and not is_scaled(examples[index]):
                    self.cache.append(index)
            else:
                name = INPUT_PREFIX.sub("", source)
                self.inputs["tokens" if name in TOKEN_NAMES else name] = index

        self._per_token = [self.inputs[name] for name in PER_TOKEN if name in self.inputs]
        traced = [node.meta["example_value"] for node in placeholders]
        self._lengths = _arguments_with_length(traced, self._per_token)

        # Each result's dtype, and its shape in the call that was traced.
        outputs: Any = module.graph.output_node().args[0]
        results = [node.meta["example_value"] for node in outputs]
        self.results = [(result.dtype, list(map(_traced_size, result.shape))) for result in results]
        self.scaled_class: Any = next(map(type, filter(is_scaled, results)), None)

        graph = fx.Graph()  # a copy, since dynamo goes on using its own
        graph.output(graph.graph_copy(module.graph, {}))
        arguments = graph.find_nodes(op="placeholder")
        self.matrices = [
            index
            for index in self.weights
            if matrices.can_pack(examples[index]) and rewrites.use_packed(graph, arguments[index])
        ]
        # A matrix needs an fp32 copy too only if it has another use, as a tied embedding has.
        self.weights = [index for index in self.weights if arguments[index].users]
        self.is_paged = rewrites.hand_attention_to_device(graph)
        rewrites.compute_in_float32(graph)
        rewrites.speed_up_rotations(graph)
        for node in graph.nodes:
            node.meta = {}  # it refers to the model, and would keep it alive
        self.run = fx.GraphModule(module, graph)

    def without_left_fillers(self, arguments: Sequence[Any]) -> list[Any]:
        """A paged call's arguments, less the fillers that start a chunk. No token sees them.

        They are all alike, so one stays: it counts in an FP8 scale as all of them would.
        """
        tkv, left_pad, tokens = (
            arguments[self.inputs[name]]
            for name in ("current_tkv_mask", "left_padded_prompt_mask", "tokens")
        )
        kept, arguments = int(tkv[0] - left_pad[0]) + 1, list(arguments)
        if self._lengths and kept < tokens.shape[1]:
            for index in self._lengths:
                arguments[index] = kept
            for index in self._per_token:
                arguments[index] = arguments[index][:, -kept:]
        return arguments


def is_scaled(tensor: torch.Tensor) -> bool:
    """Whether it is a ScaledTensor, whose package only FP8 needs."""
    return hasattr(tensor, "_scale")


def _arguments_with_length(examples: Sequence[Any], tensors: list[int]) -> list[int]:
    """A size that is left open, as a chunk's length is, comes as an argument of its own."""
    lengths = {str(size) for index in tensors for size in examples[index].shape[1:2]}
    return [
        index
        for index, example in enumerate(examples)
        if isinstance(example, torch.SymInt) and str(example) in lengths
    ]


def _traced_size(size: Any) -> int:
    """int() would tie the graph to this size."""
    return size if isinstance(size, int) else int(size.node.hint)
