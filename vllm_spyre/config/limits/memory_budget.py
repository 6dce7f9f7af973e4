"""What one rank needs, at worst. The KV cache gets only what weights and workspace leave."""

from dataclasses import dataclass

from vllm_spyre.deployment import DTYPE_BYTES, Placement
from vllm_spyre.shapes import BLOCK_SIZE, Limits, PagedLimits, StaticShape, round_up

FLOAT = 4  # activations are counted as fp32, their widest
ROUNDED_BITS = 9  # of a weight that is rounded at load, with its share of a scale


@dataclass(frozen=True)
class MemoryBudget:
    weights: int
    workspace: int  # inputs, activations, attention scratch and logits
    kv_cache: int

    @property
    def total(self) -> int:
        return self.weights + self.workspace + self.kv_cache

    def __str__(self) -> str:
        return (
            f"{gib(self.total)} (weights {gib(self.weights)}, workspace {gib(self.workspace)}, "
            f"KV cache {gib(self.kv_cache)})"
        )


def memory_of_a_rank(placement: Placement) -> str:
    """In words, for a refusal."""
    if placement.backend.has_own_memory:
        return gib(placement.memory)
    ranks = placement.ranks_on_host
    shared = f", which {ranks} ranks share" if ranks > 1 else ""
    return f"{gib(placement.memory)} of this host's free memory{shared}"


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def memory_budget(placement: Placement, limits: Limits) -> MemoryBudget:
    if isinstance(limits, PagedLimits):
        workspace = _paged_workspace(placement, limits)
        kv_cache = limits.num_blocks * (placement.block_bytes + limits.groups.padding)
    else:
        workspace = max(_static_workspace(placement, shape) for shape in limits.static_shapes)
        tokens = max((s.volume for s in limits.static_shapes if s.new_tokens), default=0)
        # Each step builds a longer cache beside the last one.
        kv_cache = 2 * tokens * placement.block_bytes // BLOCK_SIZE
    return MemoryBudget(_weights(placement) + adapter_bytes(placement), workspace, kv_cache)


def weight_bytes(placement: Placement) -> int:
    """The bytes of weights that one rank reads in each call."""
    bits = 8 * DTYPE_BYTES[placement.dtype]
    if placement.settings.cpu_weights and placement.mode.generates:  # an encoder loads whole
        bits = ROUNDED_BITS
    others = placement.model.parameters - placement.kept.parameters
    return (placement.kept.bytes + others * bits // 8) // placement.tensor_parallel


def adapter_bytes(placement: Placement) -> int:
    """Of every slot, with every linear layer adapted."""
    if not (adapters := placement.adapters):
        return 0
    model, ranks = placement.model, placement.tensor_parallel
    heads = 2 * (model.heads // ranks * placement.head_size + _kv_width(placement))
    sides = 7 * model.hidden_size + heads + 3 * model.intermediate_size // ranks
    width = round_up(
        adapters.slots * adapters.rank, BLOCK_SIZE if placement.backend.compiles else 1
    )
    outer = 2 * (model.vocab_size + model.hidden_size) if adapters.on_vocabulary else 0
    return (model.layers * sides + outer) * width * DTYPE_BYTES[placement.dtype]


def _weights(placement: Placement) -> int:
    model, ranks = placement.model, placement.tensor_parallel
    # Neither the embedding nor the head is sharded, and a tied head may be a copy.
    copies = 2 if placement.tensor_parallel > 1 else 1
    embedding = copies * model.vocab_size * model.hidden_size
    embedding += model.layer_embedding_parameters * (ranks - 1) // ranks  # nor are the layers' own
    widening = (placement.head_size - model.head_size) * model.hidden_size * model.layers
    widening *= 2 * (model.heads + model.kv_heads) // placement.tensor_parallel
    tower = 0 if placement.backend.has_own_memory else model.tower_parameters * FLOAT
    return weight_bytes(placement) + (embedding + widening) * DTYPE_BYTES[placement.dtype] + tower


def _kv_width(placement: Placement) -> int:
    return max(layer.width for layer in placement.caches)


def _activations(placement: Placement, tokens: int) -> int:
    model = placement.model
    sharded = 3 * model.intermediate_size + 8 * model.heads * placement.head_size
    whole = 6 * model.hidden_size
    if experts := model.experts:
        computed = experts.count if placement.masks_experts else experts.chosen
        sharded += 3 * computed * experts.width
        if not placement.masks_experts:  # a token is copied to each of its experts, and back
            whole += 2 * experts.chosen * model.hidden_size
    return tokens * (whole + sharded // placement.tensor_parallel) * FLOAT


def _logits(placement: Placement, kept_rows: int, call_rows: int) -> int:
    """The runner's buffer and the sampler's scratch, beside a call's result and its scaled copy."""
    return (2 * kept_rows + 2 * call_rows) * placement.model.vocab_size * FLOAT


def _paged_workspace(placement: Placement, limits: PagedLimits) -> int:
    tokens = max(limits.chunk_size, limits.max_batch)
    inputs = 8 * (2 * tokens + (tokens + limits.max_volume // BLOCK_SIZE) * len(limits.groups))
    # A chunk's mask, and two copies of one sequence's keys and values.
    attention = limits.max_tkv * (2 * limits.chunk_size + 4 * _kv_width(placement)) * FLOAT
    kept_rows = max(limits.max_sampled_rows, BLOCK_SIZE)
    logits = _logits(placement, kept_rows, max(limits.max_batch, BLOCK_SIZE))
    images = _images(placement, limits, tokens)
    return inputs + attention + logits + images + _activations(placement, tokens)


def _images(placement: Placement, limits: PagedLimits, call_tokens: int) -> int:
    model = placement.model
    # A chunk's features are cut from an image, laid out as an input, and copied for the kernels.
    features = 3 * call_tokens * model.deepstack_width * FLOAT
    if not model.takes_images or placement.backend.has_own_memory:  # the cache is on the host
        return features
    cached_tokens = max(placement.encoder_cache_size, limits.max_model_len)
    return features + cached_tokens * (model.deepstack_width or model.hidden_size) * FLOAT


def _static_workspace(placement: Placement, shape: StaticShape) -> int:
    tokens = shape.batch_size * shape.prompt_len
    heads = placement.model.heads // placement.tensor_parallel
    if not shape.new_tokens and not placement.pads_inputs:
        return 8 * 3 * tokens + _activations(placement, tokens)  # packed: no mask, and no scores
    mask = 2 * tokens * shape.prompt_len * FLOAT
    if shape.new_tokens:
        attention = 2 * shape.volume * heads * placement.head_size * FLOAT  # repeated KV heads
        model = placement.model
        if model.has_sinks or model.outgrows_window(shape.prompt_len + shape.new_tokens):
            attention += 3 * tokens * shape.prompt_len * heads * FLOAT  # FMS builds whole scores
        logits = _logits(placement, shape.batch_size, shape.batch_size)
    else:
        attention = 2 * tokens * shape.prompt_len * heads * FLOAT  # an encoder's whole scores
        logits = 0
    return 8 * 3 * tokens + mask + attention + logits + _activations(placement, tokens)
