"""Everything that start-up decides, as frozen plain data that any process can carry."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import isfinite
from typing import Any, Generic, TypeVar

import msgspec

from vllm_spyre.errors import ConfigError
from vllm_spyre.settings import Settings
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, ShapeLimits, round_up

FP8, NVFP4 = "float8_e4m3fn", "nvfp4"
NVFP4_GROUP = 16  # the numbers that share a scale
# Named as torch names them, but for NVFP4, whose tensors hold plain bytes.
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, FP8: 1, NVFP4: 1}
NARROW_HEAD, WIDE_HEAD = 64, 128
_KEY = "spyre_deployment"  # in vLLM's additional_config

L = TypeVar("L", PagedLimits, ShapeLimits)


def nvfp4_bytes(head_size: int) -> int:
    """Of one token's head: its numbers, a scale for each group, and a scale for the whole."""
    return head_size // 2 + head_size // NVFP4_GROUP + 1


class Mode(StrEnum):
    CONTINUOUS = "continuous"
    STATIC = "static"
    POOLING = "pooling"

    @property
    def is_paged(self) -> bool:
        """If so, its limits are PagedLimits. The others have ShapeLimits."""
        return self is Mode.CONTINUOUS

    @property
    def generates(self) -> bool:
        return self is not Mode.POOLING


class WeightFormat(StrEnum):
    """How a checkpoint stores its linear layers."""

    PLAIN = "plain"
    FP8 = "fp8"  # in one of the schemes that IBM's graphs have
    OTHER = "other"  # quantised in any other way


class Evidence(StrEnum):
    """Why a model's graphs may be expected to compile for a card, from the strongest down."""

    IBM_GRAPHS = "graphs equal to IBM's"
    IBM_OPERATORS = "only operators that IBM compiles"
    NEW_OPERATORS = "new operators"


@dataclass(frozen=True)
class Capabilities:
    """All that the rest of the plugin may ask about a back end. The defaults describe a host."""

    name: str  # to show, never to compare
    compiles: bool = False  # IBM's graphs are traced in warm-up, and its compiler's limits hold
    runs_programs: bool = True
    needs_sendnn: bool = False
    fp16_only: bool = False
    default_dtype: str | None = None  # of the weights; None keeps the checkpoint's
    activation_dtype: str | None = None  # None is that of the weights
    keeps_fp8: bool = False  # the weights of a WeightFormat.FP8 checkpoint
    packs_weights: bool = False  # for kernels of its own, which can also take them rounded to int8
    head_multiple: int = 1  # its paged cache pads each head to a multiple of this
    scales_fp8_cache: bool = False  # by a byte for each head of each token
    pads_encoders: bool = False
    attends_ahead: bool = True  # its paged attention can show a token later ones of its call
    has_own_memory: bool = False
    host_bytes_per_parameter: int = 0  # that stand in for a device's own memory
    paces_calls: bool = False  # it can make each call last as long as a card's would

    @property
    def uses_cards(self) -> bool:
        return self.needs_sendnn and self.runs_programs


@dataclass(frozen=True)
class Kept:
    """The matrices that stay quantised."""

    parameters: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps of each token."""

    kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class ExpertSpec:
    """A mixture of experts, alike in each layer that has one."""

    count: int
    chosen: int  # by each token
    width: int  # of one expert's MLP
    layers: tuple[int, ...]
    normalizes: bool = True  # whether the chosen experts' shares add up to 1, or those of all do
    has_gains: bool = False  # whether each expert's share has a learned factor

    def unused_parameters(self, hidden_size: int) -> int:
        """Those of the experts that one token does not choose."""
        return len(self.layers) * (self.count - self.chosen) * 3 * self.width * hidden_size


@dataclass(frozen=True)
class ModelSpec:
    """What a checkpoint's config says about its size and needs."""

    architecture: str  # as config.json names it
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    parameters: int
    checkpoint_dtype: str
    pad_id: int = 0
    sliding_window: int | None = None  # the narrowest of any layer
    has_sinks: bool = False
    # Only if the layers differ, and then the sizes above are the largest of any. A layer that reads
    # another's cache has no entry.
    layer_caches: tuple[LayerCache, ...] = ()
    cache_windows: tuple[int | None, ...] = ()  # of each cache's layers, if any has one
    layer_embedding_parameters: int = 0  # among `parameters`: a table with a part for each layer
    experts: ExpertSpec | None = None
    weight_format: WeightFormat = WeightFormat.PLAIN
    schemes: str = ""  # of a quantised checkpoint, in words
    kept_by_kernels: Kept = Kept()
    kept_by_card: Kept = Kept()
    takes_images: bool = False
    two_way_images: bool = False  # an image's tokens also attend to its later ones
    placeholder_ids: tuple[int, ...] = ()  # tokens that are embedded as `pad_id` is
    tower_parameters: int = 0  # beside `parameters`; the tower runs on the host, in fp32
    deepstack_layers: tuple[int, ...] = ()  # before each, features of the images are added
    can_widen_heads: bool = False
    widens_heads: bool = False  # whether IBM's plugin does so
    longest_input: int = 0  # of an encoder: what its position table holds
    is_classifier: bool = False  # of whole inputs
    packs_inputs: bool = True  # whether an encoder can take them end to end in one row
    evidence: Evidence = Evidence.NEW_OPERATORS  # before formats and options change the graphs

    @property
    def fp8_weights(self) -> bool:
        return self.weight_format is WeightFormat.FP8

    @property
    def deepstack_width(self) -> int:
        return len(self.deepstack_layers) * self.hidden_size

    @property
    def card_head_size(self) -> int:
        return WIDE_HEAD if self.widens_heads and self.head_size == NARROW_HEAD else self.head_size

    @property
    def card_dtype(self) -> str:
        """IBM's plugin leaves a reranker in fp32, if it is stored so."""
        return "float32" if self.is_classifier and self.checkpoint_dtype == "float32" else "float16"

    def outgrows_window(self, length: int) -> bool:
        return self.sliding_window is not None and length > self.sliding_window

    def caches_on(self, ranks: int, head_size: int) -> list[LayerCache]:
        """One rank's, with heads widened to `head_size`. Ranks share a KV head if there are few."""
        whole = self.layer_caches or [LayerCache(self.kv_heads, self.head_size)] * self.layers
        return [
            LayerCache(max(each.kv_heads // ranks, 1), each.head_size * head_size // self.head_size)
            for each in whole
        ]


@dataclass(frozen=True)
class Costs:
    """What the device's calls take. Users' files hold these names."""

    prefill_call_seconds: float  # for a chunk, or for the largest static shape
    decode_call_seconds: float
    kv_token_seconds: float  # for each padded token that a decode call reads
    prefill_kv_token_seconds: float = 0.0  # for each that such a prefill call attends to

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if not (isfinite(seconds) and seconds >= 0):
                raise ConfigError(f"{name} is {seconds}, but must be 0 or more seconds.")

    def prefill_seconds(self, context: int, share: float = 1.0) -> float:
        """A call with a `share` of the largest one's tokens still reads all the weights."""
        weights = min(self.decode_call_seconds, self.prefill_call_seconds)
        attention = context * self.prefill_kv_token_seconds * share
        return max(self.prefill_call_seconds * share, weights) + attention

    def decode_seconds(self, volumes: Sequence[int]) -> float:
        return len(volumes) * self.decode_call_seconds + sum(volumes) * self.kv_token_seconds


@dataclass(frozen=True)
class AdapterLimits:
    """Per-request LoRA. A loaded adapter fills one slot."""

    slots: int
    rank: int  # of each slot
    per_batch: int
    named: dict[str, str]  # those of start-up, each by its stamp: see `models/loading/lora.py`
    on_vocabulary: bool = True  # whether the embedding and the head have slots too


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What runs where, and in which formats: all that is settled before the limits are."""

    backend: Capabilities
    mode: Mode
    model: ModelSpec
    attention: str  # the name of one of the back end's variants
    dtype: str  # of the weights
    restores_weights: bool = False  # of a quantised checkpoint, though the back end could keep them
    kv_dtype: str
    head_size: int  # as the device sees it, which may be wider than the checkpoint's
    settings: Settings = field(default_factory=Settings)
    tensor_parallel: int = 1
    engines_on_host: int = 1  # under data parallel
    memory: int = 0  # the bytes that one rank may use
    profile: str | None = None
    adapters: AdapterLimits | None = None
    encoder_cache_size: int = 0  # in image tokens, if it was asked for

    @property
    def ranks_on_host(self) -> int:
        return self.tensor_parallel * self.engines_on_host

    @property
    def kept(self) -> Kept:
        """Every other quantised matrix is restored at load."""
        if self.backend.packs_weights and not self.restores_weights:
            return self.model.kept_by_kernels
        return self.model.kept_by_card if self.backend.keeps_fp8 else Kept()

    @property
    def stays_quantized(self) -> bool:
        return self.kept.parameters > 0

    @property
    def pads_inputs(self) -> bool:
        return self.backend.pads_encoders or not self.model.packs_inputs

    @property
    def masks_experts(self) -> bool:
        """Compiled shapes are fixed, so there every token passes through all experts."""
        return self.model.experts is not None and self.backend.compiles

    @property
    def refuses_images(self) -> bool:
        """Whether a vision model is served for text alone."""
        return self.model.two_way_images and not self.backend.attends_ahead

    @property
    def caches(self) -> list[LayerCache]:
        """One rank's, in the order in which the model takes them."""
        return self.model.caches_on(self.tensor_parallel, self.head_size)

    def cached_head_size(self, layer: LayerCache) -> int:
        """The elements that one token's head takes up in the KV cache."""
        if not self.mode.is_paged:
            return layer.head_size
        size = round_up(layer.head_size, self.backend.head_multiple)
        if self.kv_dtype == NVFP4:
            return nvfp4_bytes(size)
        return size + (self.backend.scales_fp8_cache and self.kv_dtype == FP8)

    def layer_block_bytes(self, layer: LayerCache) -> int:
        per_token = 2 * layer.kv_heads * self.cached_head_size(layer)
        return BLOCK_SIZE * per_token * DTYPE_BYTES[self.kv_dtype]

    @property
    def block_bytes(self) -> int:
        """Keys and values of one block, in all layers of one rank."""
        return sum(map(self.layer_block_bytes, self.caches))


@dataclass(frozen=True, kw_only=True)
class Deployment(Placement, Generic[L]):
    limits: L
    costs: Costs | None = None  # those that the operator gave the scheduler
    share_costs: Costs = Costs(1, 1, 0)  # at which clients are charged for their work
    emulator_costs: Costs | None = None  # what the timed emulator's calls last
    drafter: "Deployment[PagedLimits] | None" = None  # a second model, on the host
    threads: int = 0  # of a draft model's own. Otherwise they are the worker's.
    merged_adapter: str | None = None  # its digest
    card_variables: dict[str, str] = field(default_factory=dict)  # the profile's, for the runtime
    sources: dict[str, str] = field(default_factory=dict)  # where each limit came from
    unlisted: tuple[str, ...] = ()  # each way in which it leaves what is known to work on a card

    @property
    def pool_block_bytes(self) -> int:
        """Of one block of one group of layers."""
        assert isinstance(self.limits, PagedLimits)
        return (self.block_bytes + self.limits.groups.padding) // len(self.limits.groups)

    def store_in(self, additional_config: dict[str, Any]) -> None:
        additional_config[_KEY] = msgspec.to_builtins(self)

    @staticmethod
    def is_stored_in(additional_config: dict[str, Any]) -> bool:
        return _KEY in additional_config

    @staticmethod
    def stored_in(additional_config: dict[str, Any]) -> "Deployment":
        stored = additional_config[_KEY]
        if Mode(stored["mode"]).is_paged:
            return msgspec.convert(stored, Deployment[PagedLimits])
        return msgspec.convert(stored, Deployment[ShapeLimits])
