"""What a family of decoders declares: its sizes, its weights, and the FMS model that runs it."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from vllm_spyre.deployment import Kept, ModelSpec, WeightFormat
from vllm_spyre.models.alternatives import TEXT
from vllm_spyre.models.family import Family
from vllm_spyre.models.quantization import Quantization, Scheme, read_quantization

# FMS's names for a decoder's modules, and then for those of each layer.
EMBEDDING, FINAL_NORM, HEAD = "base_model.embedding", "base_model.dec_norm", "head"
LAYER_EMBEDDING = "base_model.layer_inputs.embedding"  # ours: a table with a part for each layer
ATTENTION_NORM, MLP_NORM = "ln", "ff_ln"
QUERY, KEY, VALUE = (f"attn.in_proj.{name}" for name in ("query", "key", "value"))
ATTENTION_OUTPUT, MLP_OUTPUT = "attn.dense", "ff_sub_layer.w2"
GATE, UP = "ff_sub_layer.wg", "ff_sub_layer.w1"
# transformers' names, and FMS's for the same functions.
ACTIVATIONS = {
    **{name: name for name in ("gelu", "mish", "relu", "sigmoid", "silu", "swish", "tanh")},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu-tanh"),
}
# FMS finds the MLP's width as int(width / hidden * hidden), which can fall short by one.
ROUNDING_MARGIN = 0.5
# Where transformers' vision models keep their decoder.
DECODER_MODULES = ("model.language_model.", "model.text_model.")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Dimensions:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Weight:
    """Where an FMS module's weights lie in a checkpoint. Several may share a fused module."""

    module: str
    shape: tuple[int, ...]
    bias: bool = False
    rows: Sequence[int] | None = None  # those to take, in FMS's order; None takes all as they are
    kind: str = "weight"  # the parameter's name
    routed: bool = False  # an expert's, or their router's


class Decoder(Family):
    """A field that the family's code in transformers never reads is not read here either."""

    layer_prefix: ClassVar[str]  # in the checkpoint
    can_widen_heads: ClassVar[bool] = False
    has_sinks: ClassVar[bool] = False
    pools: ClassVar[bool] = False  # whether it also serves as an embedder or a classifier
    # Parts of keys that transformers also reads, each with the one that the table of weights has.
    other_names: ClassVar[dict[str, str]] = {}
    job = TEXT
    key_prefix = ""  # of its weights, in a checkpoint that holds more than a decoder
    takes_embeddings = False  # in place of token ids, as in a vision model

    @property
    @abstractmethod
    def size(self) -> Dimensions: ...

    @property
    @abstractmethod
    def activation(self) -> str:
        """As transformers names it."""

    @abstractmethod
    def outer_weights(self) -> dict[str, Weight]:
        """The weights outside the layers, except the head."""

    @abstractmethod
    def layer_weights(self) -> dict[str, Weight]:
        """One layer's weights, with names relative to that layer."""

    def weights_of_layer(self, number: int) -> dict[str, Weight]:
        """For a family whose layers differ."""
        return self.layer_weights()

    def usual_key(self, key: str) -> str:
        for other, usual in self.other_names.items():
            key = key.replace(other, usual)
        return key

    def is_unused(self, key: str) -> bool:
        """Whether a checkpoint may hold this tensor, though transformers does not read it."""
        return False

    @abstractmethod
    def construct(self, head_size: int, positions: int) -> Any:
        """The FMS model. FMS's own builders drop fields, so every one is set here.

        `head_size` may be wider than the checkpoint's.
        """

    def attention_scale(self, head_size: int) -> float | None:
        """None is FMS's default, which follows the head size that it sees."""
        return None if head_size == self.size.head_size else self.size.head_size**-0.5

    @property
    def windows(self) -> list[int | None]:
        """For each layer, how many keys a token sees. None is all of them."""
        return [None] * self.config.num_hidden_layers

    @property
    def rope(self) -> dict[str, Any] | None:
        """transformers' `rope_parameters`, if positions are rotary."""
        return None

    @property
    def rotated_share(self) -> float:
        """The share of each head's columns that RoPE rotates."""
        return 1.0

    @cached_property
    def quantization(self) -> Quantization | None:
        return read_quantization(self.config)

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """For each of the checkpoint's matrices that its config calls quantised."""
        if not (quantization := self.quantization):
            return {}
        found = {
            module: quantization.scheme_of(self._names(module), self._is_embedding(module))
            for module in self.matrices
        }
        return {module: scheme for module, scheme in found.items() if scheme}

    def _names(self, module: str) -> list[str]:
        """A vision model's config may name a module as it is stored, or as transformers has it."""
        if not self.key_prefix:
            return [module]
        within = (module.replace("model.", prefix, 1) for prefix in DECODER_MODULES)
        return [self.key_prefix + module, *within, module]

    def _is_embedding(self, module: str) -> bool:
        return module != self.weights[HEAD].module and not module.startswith(self.layer_prefix)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """By FMS's name for each module. A tied head is among them."""
        table = self.outer_weights()
        for number in range(self.config.num_hidden_layers):
            for name, weight in self.weights_of_layer(number).items():
                # An empty name is that of the layer itself.
                module = f"{self.layer_prefix}.{number}.{weight.module}".removesuffix(".")
                ours = f"base_model.layers.{number}.{name}".removesuffix(".")
                table[ours] = replace(weight, module=module)
        return table | {HEAD: Weight("lm_head", table[EMBEDDING].shape)}

    @property
    def stored_shapes(self) -> Shapes:
        """Every tensor of an unquantised checkpoint, by its key. A tied head is not among them."""
        shapes: Shapes = {}
        for name, weight in self.weights.items():
            if name != HEAD or not self.config.tie_word_embeddings:
                shapes[f"{weight.module}.{weight.kind}"] = weight.shape
                shapes |= {f"{weight.module}.bias": weight.shape[:1]} if weight.bias else {}
        return shapes

    @cached_property
    def matrices(self) -> Shapes:
        """By module: those of the layers, the embeddings and the head."""
        return {w.module: w.shape for w in self.weights.values() if len(w.shape) == 2}

    @property
    def layer_linears(self) -> Shapes:
        """The checkpoint's modules that may be adapted, or that the card keeps in FP8."""
        return {
            weight.module: weight.shape
            for weight in self.weights.values()
            if len(weight.shape) == 2 and weight.module.startswith(self.layer_prefix)
            if not weight.routed
        }

    @property
    def routed_modules(self) -> set[str]:
        """The experts' matrices, and their routers."""
        return {weight.module for weight in self.weights.values() if weight.routed}

    @property
    def outer_linears(self) -> set[str]:
        """The head, and any other linear module outside the layers."""
        outside = (module for module in self.matrices if not module.startswith(self.layer_prefix))
        return {module for module in outside if not self._is_embedding(module)}

    def fms_fields(self) -> dict[str, Any]:
        """The config fields that all of FMS's decoders share."""
        config, size = self.config, self.size
        return {
            "src_vocab_size": config.vocab_size,
            "emb_dim": size.hidden,
            "nheads": size.heads,
            "nlayers": config.num_hidden_layers,
            "hidden_grow_factor": (size.intermediate + ROUNDING_MARGIN) / size.hidden,
            "activation_fn": ACTIVATIONS[self.activation],
            "tie_heads": config.tie_word_embeddings,
            "fused_weights": False,
        }

    def objections(self) -> Iterator[str]:
        size = self.size
        if self.activation not in ACTIVATIONS:
            yield f"its activation {self.activation!r} is not one of {', '.join(ACTIVATIONS)}"
        if size.heads % size.kv_heads:
            yield f"its {size.heads} heads do not divide among {size.kv_heads} KV heads"
        if not getattr(self.config, "is_causal", True):
            yield "its attention is bidirectional (is_causal is false)"

    @property
    def card_scheme(self) -> Scheme | None:
        """IBM's graphs have one FP8 scheme in all layers."""
        schemes = [self.schemes[name] for name in self.layer_linears if name in self.schemes]
        if not schemes or not all(scheme.suits_card for scheme in schemes):
            return None
        is_one = all(scheme.card_config == schemes[0].card_config for scheme in schemes)
        return schemes[0] if is_one else None

    @property
    def weight_format(self) -> WeightFormat:
        if not self.schemes:
            return WeightFormat.PLAIN
        return WeightFormat.FP8 if self.card_scheme else WeightFormat.OTHER

    def _kept(self, matrices: Shapes) -> Kept:
        stored = self.stored_shapes
        kept = [
            (scheme, matrices[module])
            for module, scheme in self.schemes.items()
            if scheme.suits_kernels and module in matrices and f"{module}.weight" in stored
        ]
        return Kept(
            sum(math.prod(shape) for _, shape in kept),
            sum(scheme.packed_bytes(*shape) for scheme, shape in kept),
        )

    def spec(self) -> ModelSpec:
        config, size = self.config, self.size
        pad_id = getattr(config, "pad_token_id", None) or 0
        return ModelSpec(
            architecture=self.architecture,
            layers=config.num_hidden_layers,
            hidden_size=size.hidden,
            intermediate_size=size.intermediate,
            heads=size.heads,
            kv_heads=size.kv_heads,
            head_size=size.head_size,
            vocab_size=config.vocab_size,
            parameters=sum(map(math.prod, self.stored_shapes.values())),
            checkpoint_dtype=self.checkpoint_dtype,
            pad_id=pad_id if 0 <= pad_id < config.vocab_size else 0,
            sliding_window=min(filter(None, self.windows), default=None),
            cache_windows=tuple(self.windows) if any(self.windows) else (),
            has_sinks=self.has_sinks,
            weight_format=self.weight_format,
            schemes=", ".join(dict.fromkeys(map(str, self.schemes.values()))),
            kept_by_kernels=self._kept(self.matrices),
            kept_by_card=self._kept(self.layer_linears if self.card_scheme else {}),
            can_widen_heads=self.can_widen_heads,
            evidence=self.evidence,
        )
