"""Gemma 4: windowed layers between global ones, which have wider heads and a RoPE of their own."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vllm_spyre.deployment import ExpertSpec, LayerCache, ModelSpec
from vllm_spyre.models.decoder import (
    ATTENTION_NORM,
    ATTENTION_OUTPUT,
    EMBEDDING,
    FINAL_NORM,
    GATE,
    KEY,
    LAYER_EMBEDDING,
    MLP_NORM,
    MLP_OUTPUT,
    QUERY,
    UP,
    VALUE,
    Dimensions,
    Weight,
)
from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.vision import Agreements, VisionModel

WINDOWED, GLOBAL = "sliding_attention", "full_attention"
ROPE_TYPES = ("default", "linear", "proportional")
VARYING_FIELDS = {"head_dim", "num_key_value_heads"}  # those that transformers reads for each layer
KV_WEIGHT = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\..+")


@dataclass(frozen=True)
class Layer:
    kind: str
    size: Dimensions
    window: int | None
    cache: int  # the number of the layer whose keys and values it reads
    stores: bool  # whether that is its own
    has_values: bool  # if not, its keys' projection gives them too


class Gemma4Text(WithExperts):
    model_type = "gemma4_text"
    architectures = ("Gemma4ForCausalLM",)
    layer_prefix = "model.layers"
    has_sinks = True  # they weigh nothing, but the card has windows only in attention with sinks
    router_module = "router.proj"
    experts_module = "experts"
    publishes_stacks = True

    @cached_property
    def layers(self) -> list[Layer]:
        config, layers = self.config, []
        storing = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        last_stored = {kind: number for number, kind in enumerate(storing)}
        for number, kind in enumerate(config.layer_types):
            own, stores = config.per_layer_config[number], number < len(storing)
            inner = config.intermediate_size * (1 + (config.use_double_wide_mlp and not stores))
            heads = config.num_attention_heads, own.num_key_value_heads
            layers.append(
                Layer(
                    kind,
                    size=Dimensions(config.hidden_size, inner, *heads, own.head_dim),
                    window=config.sliding_window if kind == WINDOWED else None,
                    cache=number if stores else last_stored[kind],
                    stores=stores,
                    has_values=kind == WINDOWED or not config.attention_k_eq_v,
                )
            )
        return layers

    @property
    def size(self) -> Dimensions:
        """The largest of any layer."""
        sizes = (vars(layer.size).values() for layer in self.layers)
        return Dimensions(*map(max, zip(*sizes, strict=True)))

    @property
    def experts(self) -> ExpertSpec | None:
        config = self.config
        if not config.enable_moe_block:
            return None
        sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        return ExpertSpec(*sizes, tuple(range(config.num_hidden_layers)), has_gains=True)

    @property
    def activation(self) -> str:
        return str(self.config.hidden_activation)

    @property
    def windows(self) -> list[int | None]:
        return [layer.window for layer in self.layers]

    def attention_scale(self, head_size: int) -> float:
        return 1.0

    def outer_weights(self) -> dict[str, Weight]:
        config, hidden = self.config, self.config.hidden_size
        weights = {
            EMBEDDING: Weight("model.embed_tokens", (config.vocab_size, hidden)),
            FINAL_NORM: Weight("model.norm", (hidden,)),
        }
        if not (width := config.hidden_size_per_layer_input):
            return weights
        packed = width * config.num_hidden_layers
        return weights | {
            LAYER_EMBEDDING: Weight(
                "model.embed_tokens_per_layer", (config.vocab_size_per_layer_input, packed)
            ),
            "base_model.layer_inputs.projection": Weight(
                "model.per_layer_model_projection", (packed, hidden)
            ),
            "base_model.layer_inputs.norm": Weight("model.per_layer_projection_norm", (width,)),
        }

    def layer_weights(self) -> dict[str, Weight]:
        """Those that are alike in all layers."""
        hidden = self.config.hidden_size
        weights = {
            "": Weight("", (1,), kind="layer_scalar"),
            ATTENTION_NORM: Weight("input_layernorm", (hidden,)),
            "attn_output_ln": Weight("post_attention_layernorm", (hidden,)),
            MLP_NORM: Weight("pre_feedforward_layernorm", (hidden,)),
            "ff_output_ln": Weight("post_feedforward_layernorm", (hidden,)),
        }
        if self.experts:
            weights |= self.expert_weights("sparse.mixture") | {
                "sparse": Weight("router", (hidden,), kind="scale"),
                "sparse.mixture.experts": Weight(
                    "router", (self.experts.count,), kind="per_expert_scale"
                ),
                "sparse.dense_output_ln": Weight("post_feedforward_layernorm_1", (hidden,)),
                "sparse.ln": Weight("pre_feedforward_layernorm_2", (hidden,)),
                "sparse.output_ln": Weight("post_feedforward_layernorm_2", (hidden,)),
            }
        if width := self.config.hidden_size_per_layer_input:
            weights |= {
                "input_gate.gate": Weight("per_layer_input_gate", (width, hidden)),
                "input_gate.projection": Weight("per_layer_projection", (hidden, width)),
                "input_gate.norm": Weight("post_per_layer_input_norm", (hidden,)),
            }
        return weights

    def weights_of_layer(self, number: int) -> dict[str, Weight]:
        layer, bias = self.layers[number], bool(self.config.attention_bias)
        hidden, inner, head = layer.size.hidden, layer.size.intermediate, layer.size.head_size
        queries, keys = layer.size.heads * head, layer.size.kv_heads * head
        weights = self.layer_weights() | {
            QUERY: Weight("self_attn.q_proj", (queries, hidden), bias),
            "attn.in_proj.q_norm": Weight("self_attn.q_norm", (head,)),
            ATTENTION_OUTPUT: Weight("self_attn.o_proj", (hidden, queries), bias),
            GATE: Weight("mlp.gate_proj", (inner, hidden)),
            UP: Weight("mlp.up_proj", (inner, hidden)),
            MLP_OUTPUT: Weight("mlp.down_proj", (hidden, inner)),
        }
        if layer.stores:
            weights[KEY] = Weight("self_attn.k_proj", (keys, hidden), bias)
            weights["attn.in_proj.k_norm"] = Weight("self_attn.k_norm", (head,))
        if layer.stores and layer.has_values:
            weights[VALUE] = Weight("self_attn.v_proj", (keys, hidden), bias)
        return weights

    def is_unused(self, key: str) -> bool:
        match = KV_WEIGHT.fullmatch(key)
        sharing = (number for number, layer in enumerate(self.layers) if not layer.stores)
        return match is not None and int(match[1]) in sharing

    def _is_embedding(self, module: str) -> bool:
        return module.startswith("model.embed_tokens")

    def construct(self, head_size: int, positions: int) -> Any:
        from vllm_spyre.models.gemma_4_model import Gemma4Model

        return Gemma4Model(self, positions)

    def objections(self) -> Iterator[str]:
        config = self.config
        if others := (config.per_layer_attributes or set()) - VARYING_FIELDS:
            yield f"its layers differ in {', '.join(sorted(others))} (per_layer_config)"
            return
        kinds = config.layer_types
        if unknown := set(kinds) - {WINDOWED, GLOBAL}:
            yield f"it has layers of the type {', '.join(sorted(unknown))}"
            return
        if set(kinds[: max(len(kinds) - config.num_kv_shared_layers, 0)]) != set(kinds):
            yield "some layers have no keys and values to share (num_kv_shared_layers)"
            return
        yield from super().objections()
        for kind in dict.fromkeys(kinds):
            sizes = {
                replace(each.size, intermediate=0) for each in self.layers if each.kind == kind
            }
            if len(sizes) > 1:
                yield f"its {kind} layers differ in their heads (per_layer_config)"
            if any(size.heads % size.kv_heads for size in sizes):
                yield f"the heads of its {kind} layers do not divide among their KV heads"
            rope = config.rope_parameters.get(kind) or {}
            if rope.get("rope_type") not in ROPE_TYPES or not rope.get("rope_theta"):
                yield (
                    f"the rope_parameters of its {kind} layers need a rope_theta, and one of the "
                    f"types {', '.join(ROPE_TYPES)}"
                )
            elif rope["rope_type"] == "linear" and rope.get("partial_rotary_factor", 1) != 1:
                yield "it rotates only part of each head (partial_rotary_factor)"
        if config.hidden_size_per_layer_input and (
            config.vocab_size_per_layer_input < config.vocab_size
        ):
            yield "its layers embed only some of its tokens (vocab_size_per_layer_input)"

    def spec(self) -> ModelSpec:
        sizes = (layer.size for layer in self.layers if layer.stores)
        table = self.weights.get(LAYER_EMBEDDING)
        return replace(
            super().spec(),
            layer_caches=tuple(LayerCache(size.kv_heads, size.head_size) for size in sizes),
            cache_windows=tuple(layer.window for layer in self.layers if layer.stores),
            layer_embedding_parameters=math.prod(table.shape) if table else 0,
        )


class Gemma4(VisionModel):
    model_type = "gemma4"
    architectures = ("Gemma4ForConditionalGeneration",)
    tower_type = "gemma4_vision"
    decoders = (Gemma4Text,)
    unused_modules = ("audio_tower.", "embed_audio.")
    refused_inputs = ("audio", "video")

    def encode(self, tower: Any, **image: Any) -> Any:
        pixels, places = image["pixel_values"].float()[None], image["pixel_position_ids"][None]
        features = tower.get_image_features(pixels, places).pooler_output[0]
        # The decoder scales all that it is given, but transformers scales only text.
        return features / self.config.text_config.hidden_size**0.5

    def agreements(self, processor: Any) -> Agreements:
        images, tower = processor.image_processor, self.config.vision_config
        return super().agreements(processor) | {
            "side of a patch": (images.patch_size, tower.patch_size),
            "pooling of patches": (images.pooling_kernel_size, tower.pooling_kernel_size),
            "tokens of an image": (images.max_soft_tokens, tower.default_output_length),
        }

    def build_tower(self) -> Any:
        from transformers import AutoModel

        config = copy.deepcopy(self.config)
        config.audio_config = None
        # The constructor insists on a language model, so it gets a small one.
        config.text_config = type(config.text_config)(
            hidden_size=config.text_config.hidden_size,
            vocab_size=3,
            num_hidden_layers=1,
            layer_types=[GLOBAL],
            intermediate_size=1,
            hidden_size_per_layer_input=0,
            global_head_dim=8,
        )
        model = AutoModel.from_config(config, dtype="float32")
        del model.language_model
        return model

    def objections(self) -> Iterator[str]:
        if self.config.vision_config is None:
            yield "it has no vision_config, so save its language model as a Gemma4ForCausalLM"
        elif not hasattr(self.config.vision_config, "default_output_length"):
            yield (
                "its vision_config has no default_output_length, so set that to its processor's "
                "max_soft_tokens"
            )
        else:
            yield from super().objections()

    def spec(self) -> ModelSpec:
        config = self.config
        placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
        return replace(
            super().spec(),
            two_way_images=config.text_config.use_bidirectional_attention == "vision",
            placeholder_ids=tuple(token for token in placeholders if token is not None),
        )
