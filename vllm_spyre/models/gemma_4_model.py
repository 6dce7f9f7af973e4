"""Gemma 4's decoder, which FMS lacks. It is made of FMS's modules, and called like its models."""

from typing import Any

import torch
from fms.distributed.tensorparallel import reduce_from_tensor_model_parallel_region
from fms.modules.attention import get_attention_type
from fms.modules.feedforward import GatedLinearUnit
from fms.modules.layernorm import LayerNormParameterized
from fms.utils.activation import str_to_activation
from fms.utils.headless import gather_outputs
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_spyre.deployment import ExpertSpec
from vllm_spyre.models.decoder import ACTIVATIONS, ROUNDING_MARGIN
from vllm_spyre.models.families.gemma_4 import Gemma4Text, Layer
from vllm_spyre.models.loading.windows import NO_SINK, WITH_SINKS
from vllm_spyre.models.mixture import Mixture

Pair = tuple[Any, Any]  # keys and values, or cosines and sines


def _norm(config: Any, size: int, has_weight: bool = True) -> nn.Module:
    norm: nn.Module = LayerNormParameterized(
        size, config.rms_norm_eps, elementwise_scale=has_weight, use_high_precision_pow=True
    )
    return norm


def _activation(config: Any) -> nn.Module:
    activation: nn.Module = str_to_activation(ACTIVATIONS[config.hidden_activation])
    return activation


class Rotations(nn.Module):
    """RoPE's table for one kind of layer."""

    cosines: Tensor
    sines: Tensor

    def __init__(self, config: Any, kind: str, positions: int) -> None:
        super().__init__()
        own, rope = config.per_layer_config[kind], config.rope_parameters[kind]
        with torch.device("cpu"):  # it is not loaded, as the weights are
            frequencies = 1 / rope["rope_theta"] ** (
                torch.arange(0, own.head_dim, 2) / own.head_dim
            )
            if rope["rope_type"] != "default":
                frequencies, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](own, layer_type=kind)
            angles = torch.outer(torch.arange(positions).float(), frequencies)[:, None]
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())

    def forward(self, position_ids: Tensor) -> Pair:
        return self.cosines[position_ids], self.sines[position_ids]


def _rotate(heads: Tensor, rotation: Pair) -> Tensor:
    (first, second), (cos, sin) = heads.float().chunk(2, dim=-1), rotation
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(heads)


class Attention(nn.Module):
    """FMS's own has no norm of the values, and cannot read another layer's cache."""

    scale_factor: float

    def __init__(self, config: Any, layer: Layer, group: ProcessGroup | None = None) -> None:
        super().__init__()
        self._config, self._layer, self._group = config, layer, group
        size, bias, ranks = layer.size, config.attention_bias, group.size() if group else 1
        self.heads, self.kv_heads = size.heads // ranks, max(size.kv_heads // ranks, 1)
        self.window, head = layer.window, size.head_size
        self.in_proj = parts = nn.ModuleDict()
        parts["query"] = nn.Linear(size.hidden, self.heads * head, bias)
        parts["q_norm"] = _norm(config, head)
        if layer.stores:
            parts["key"] = nn.Linear(size.hidden, self.kv_heads * head, bias)
            parts["k_norm"], parts["v_norm"] = _norm(config, head), _norm(config, head, False)
        if layer.stores and layer.has_values:
            parts["value"] = nn.Linear(size.hidden, self.kv_heads * head, bias)
        self.dense = nn.Linear(self.heads * head, size.hidden, bias)

    def to_tp(self, group: ProcessGroup) -> "Attention":
        part = Attention(self._config, self._layer, group)
        part.scale_factor = self.scale_factor
        return part

    def forward(
        self, hidden: Tensor, rotation: Pair, cache: Pair, inputs: dict[str, Any]
    ) -> tuple[Tensor, Pair]:
        parts = self.in_proj
        queries = parts["query"](hidden).unflatten(-1, (self.heads, -1))
        queries = _rotate(parts["q_norm"](queries), rotation)
        if self.window:
            name = WITH_SINKS.get(inputs["attn_name"], inputs["attn_name"])
            inputs = inputs | {"attn_name": name}
        operators = get_attention_type(**inputs)
        if "key" in parts:
            keys = parts["key"](hidden)
            values = parts["value"](hidden) if "value" in parts else keys
            keys = _rotate(parts["k_norm"](keys.unflatten(-1, (self.kv_heads, -1))), rotation)
            values = parts["v_norm"](values.unflatten(-1, (self.kv_heads, -1)))
            cache = operators["store"](keys, values, *cache, **inputs)[2:]
        if not self.window:  # global layers are causal within an image too
            inputs = inputs | {"lookahead": None}
        else:
            sinks = queries.new_full((self.heads,), NO_SINK)
            inputs = inputs | {"sinks": sinks, "sliding_window": self.window}
        attend = operators[
            "compute_prefill" if operators["is_prefill"](**inputs) else "compute_decode"
        ]
        heads = attend(queries, *cache, self.heads, self.kv_heads, 0.0, self.scale_factor, **inputs)
        output = self.dense(heads.flatten(2))
        if self._group is not None:
            output = reduce_from_tensor_model_parallel_region(output, self._group)
        return output, cache


class LayerInputs(nn.Module):
    """Each layer's own embedding of each token: part looked up, and part projected."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.width, self.hidden = config.hidden_size_per_layer_input, config.hidden_size
        packed = self.width * config.num_hidden_layers
        self.embedding = nn.Embedding(config.vocab_size_per_layer_input, packed)
        self.projection = nn.Linear(self.hidden, packed, bias=False)
        self.norm = _norm(config, self.width)

    def forward(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """Returns [rows, tokens, layers, width]."""
        looked_up = (self.embedding(token_ids) * self.width**0.5).unflatten(-1, (-1, self.width))
        projected = self.projection(embeddings) * self.hidden**-0.5
        inputs: Tensor = (self.norm(projected.view_as(looked_up)) + looked_up) * 0.5**0.5
        return inputs


class InputGate(nn.Module):
    """How much of its own embedding a layer adds."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.hidden_size_per_layer_input
        self.gate, self.activation = nn.Linear(hidden, width, bias=False), _activation(config)
        self.projection, self.norm = nn.Linear(width, hidden, bias=False), _norm(config, hidden)

    def forward(self, hidden: Tensor, own_input: Tensor) -> Any:
        return self.norm(self.projection(self.activation(self.gate(hidden)) * own_input))


class SparseBranch(nn.Module):
    """Experts beside the MLP. They and their router each have a norm of the layer's state."""

    def __init__(self, config: Any, experts: ExpertSpec) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.ln, self.output_ln, self.dense_output_ln = (_norm(config, hidden) for _ in range(3))
        self.router_ln, self.scale = _norm(config, hidden, False), nn.Parameter(torch.empty(hidden))
        self.mixture = Mixture(experts, hidden, _activation(config))

    def forward(self, hidden: Tensor, dense_output: Tensor) -> Any:
        for_router = self.router_ln(hidden) * self.scale * len(self.scale) ** -0.5
        mixed = self.mixture(self.ln(hidden), for_router)
        return self.dense_output_ln(dense_output) + self.output_ln(mixed)


class Block(nn.Module):
    def __init__(self, decoder: Gemma4Text, layer: Layer) -> None:
        super().__init__()
        config, hidden = decoder.config, layer.size.hidden
        self.kind, self.cache = layer.kind, layer.cache
        self.ln, self.attn_output_ln = _norm(config, hidden), _norm(config, hidden)
        self.ff_ln, self.ff_output_ln = _norm(config, hidden), _norm(config, hidden)
        self.attn = Attention(config, layer)
        self.ff_sub_layer = GatedLinearUnit(
            hidden,
            hidden_grow_factor=(layer.size.intermediate + ROUNDING_MARGIN) / hidden,
            activation_fn=_activation(config),
            p_dropout=0,
            use_bias=False,
            fused=False,
        )
        self.sparse = SparseBranch(config, decoder.experts) if decoder.experts else None
        self.input_gate = InputGate(config) if config.hidden_size_per_layer_input else None
        self.layer_scalar = nn.Parameter(torch.empty(1))

    def forward(
        self, hidden: Tensor, own_input: Tensor | None, *for_attention: Any
    ) -> tuple[Tensor, Pair]:
        attended, cache = self.attn(self.ln(hidden), *for_attention)
        hidden = hidden + self.attn_output_ln(attended)
        mixed = self.ff_sub_layer(self.ff_ln(hidden))
        if self.sparse is not None:
            mixed = self.sparse(hidden, mixed)
        hidden = hidden + self.ff_output_ln(mixed)
        if self.input_gate is not None:
            hidden = hidden + self.input_gate(hidden, own_input)
        return hidden * self.layer_scalar, cache


class Headless(nn.Module):
    def __init__(self, decoder: Gemma4Text, positions: int) -> None:
        super().__init__()
        config = decoder.config
        self.scale = config.hidden_size**0.5
        self.caches = sum(layer.stores for layer in decoder.layers)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layer_inputs = LayerInputs(config) if config.hidden_size_per_layer_input else None
        self.rotations = nn.ModuleDict(
            {kind: Rotations(config, kind, positions) for kind in dict.fromkeys(config.layer_types)}
        )
        self.layers: Any = nn.ModuleList(Block(decoder, layer) for layer in decoder.layers)
        self.dec_norm = _norm(config, config.hidden_size)

    def forward(
        self, tokens: Tensor, position_ids: Tensor, past: list[Pair] | None, inputs: dict[str, Any]
    ) -> tuple[Tensor, list[Pair]]:
        hidden = (self.embedding(tokens) if tokens.ndim == 2 else tokens) * self.scale
        own_inputs = None
        if self.layer_inputs is not None:
            own_inputs = self.layer_inputs(inputs.get("token_ids", tokens), hidden)
        rotations = {kind: table(position_ids) for kind, table in self.rotations.items()}
        caches = list(past or [(None, None)] * self.caches)
        for number, layer in enumerate(self.layers):
            own_input = None if own_inputs is None else own_inputs[:, :, number]
            hidden, caches[layer.cache] = layer(
                hidden, own_input, rotations[layer.kind], caches[layer.cache], inputs
            )
        return self.dec_norm(hidden), caches


class Gemma4Model(nn.Module):
    def __init__(self, decoder: Gemma4Text, positions: int) -> None:
        super().__init__()
        config = decoder.config
        self.base_model = Headless(decoder, positions)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.cap, self.tanh = config.final_logit_softcapping, nn.Tanh()

    def forward(
        self,
        tokens: Tensor,
        position_ids: Tensor,
        past_key_value_states: list[Pair] | None,
        last_n_tokens: int,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, list[Pair]]:
        """`tokens` are ids, or embeddings that are not scaled yet."""
        hidden, caches = self.base_model(tokens, position_ids, past_key_value_states, attn_kwargs)
        logits = self.head(gather_outputs(hidden, last_n_tokens))
        return logits if self.cap is None else self.tanh(logits / self.cap) * self.cap, caches
