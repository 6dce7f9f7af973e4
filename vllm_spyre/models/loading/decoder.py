"""Fills an FMS decoder from a checkpoint, one tensor at a time."""

from functools import partial

import torch
from torch import nn
from torch.distributed import ProcessGroup

from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.decoder import (
    ATTENTION_OUTPUT,
    EMBEDDING,
    HEAD,
    KEY,
    LAYER_EMBEDDING,
    MLP_OUTPUT,
    QUERY,
    VALUE,
    Decoder,
)
from vllm_spyre.models.loading.deepstack import apply_deepstack
from vllm_spyre.models.loading.kv_range import fit_kv_range
from vllm_spyre.models.loading.lora import Factors
from vllm_spyre.models.loading.quantized import cut, quantize_module, set_weight
from vllm_spyre.models.loading.skeleton import build_skeleton, use_fp8_linears
from vllm_spyre.models.loading.weights import ModuleWeights, Weights
from vllm_spyre.models.loading.windows import apply_windows
from vllm_spyre.models.mixture import MaskedExperts, mixtures


def load_decoder(
    weights: Weights, deployment: Deployment, group: ProcessGroup | None = None
) -> nn.Module:
    """Return this rank's part of the model."""
    decoder, limits = weights.decoder, deployment.limits
    positions = limits.max_tkv
    # FMS's RoPE table is a weight of the graph, and IBM's is so long.
    if deployment.backend.compiles and decoder.rope:
        positions = max(decoder.config.max_position_embeddings, limits.max_model_len)
    model = build_skeleton(decoder, deployment.head_size, positions, limits.max_model_len, group)
    quantized = set()
    packs = deployment.stays_quantized and deployment.backend.packs_weights
    if deployment.stays_quantized and decoder.card_scheme and not packs:
        linears = decoder.layer_linears.keys() & weights.quantized
        quantized = {name for name, source in decoder.weights.items() if source.module in linears}
        use_fp8_linears(model, decoder.card_scheme, quantized)

    for name, module in model.named_modules():
        if name == HEAD and weights.tied:
            set_weight(module, model.base_model.embedding.weight)
            continue
        if not (parameters := dict(module.named_parameters(recurse=False))):
            continue
        source = decoder.weights[name]
        stored = weights.read(source.module)
        if source.kind != "weight":  # its module's other tensors may belong to other modules here
            stored = ModuleWeights({source.kind: stored.tensors[source.kind]})
        if packs and stored.scheme:
            for kind in ("weight", "weight_scale"):
                _check_finite(f"{source.module}.{kind}", stored.tensors[kind])
            shard, shape = (
                partial(_shard, name, "weight", group=group),
                parameters.pop("weight").shape,
            )
            set_weight(module, cut(stored.tensors, stored.scheme, source.rows, shape, shard))
            stored = stored.without_matrix()
        for kind, tensor in (stored if name in quantized else stored.dequantized()).tensors.items():
            dtype = _dtype_of(kind, tensor, name in quantized, getattr(torch, deployment.dtype))
            shape = parameters.pop(kind).shape
            if tensor.numel() > 1:  # a whole matrix's scale holds for each of its parts
                tensor = tensor if source.rows is None else tensor[torch.tensor(source.rows)]
                tensor = _widen(name, kind, tensor, decoder.size.head_size, deployment.head_size)
                tensor = _shard(name, kind, tensor, shape, group)
            # Always a copy, so that nothing stays mapped from a file that may change.
            tensor = torch.empty(shape, dtype=dtype).copy_(tensor)
            _check_finite(f"{source.module}.{kind}", tensor)
            setattr(module, kind, nn.Parameter(tensor, requires_grad=False))
        assert not parameters, f"the family's table has no {list(parameters)} for {name}"
        is_rounded = name in (EMBEDDING, LAYER_EMBEDDING) or isinstance(module, nn.Linear)
        if deployment.settings.cpu_weights and is_rounded:
            quantize_module(module)  # at once, so that the whole model is never held in 16 bits
    if deployment.model.outgrows_window(limits.max_model_len) and not decoder.has_sinks:
        apply_windows(model, decoder.windows, getattr(torch, deployment.dtype))
    apply_deepstack(model, deployment.model.deepstack_layers)
    for mixture in mixtures(model) if deployment.masks_experts else ():
        mixture.experts = MaskedExperts(mixture.experts)
    fit_kv_range(model, deployment)
    loaded: nn.Module = model.eval()
    return loaded


def fit_factors(
    factors: Factors,
    name: str,
    decoder: Decoder,
    shape: torch.Size,
    head_size: int,
    group: ProcessGroup | None,
) -> Factors:
    """An adapter's, reordered, widened and sharded as the FMS module `name` was, to `shape`."""
    (down, up), rows = factors, decoder.weights[name].rows
    up = up if rows is None else up[torch.tensor(rows)]
    if name.endswith(ATTENTION_OUTPUT):
        down = _widen(name, "weight", down, decoder.size.head_size, head_size)
    else:
        up = _widen(name, "weight", up, decoder.size.head_size, head_size)
    return Factors(
        _shard(name, "weight", down, torch.Size([len(down), shape[1]]), group),
        _shard(name, "weight", up, torch.Size([shape[0], len(down)]), group),
    )


def _dtype_of(kind: str, tensor: torch.Tensor, is_fp8: bool, plain: torch.dtype) -> torch.dtype:
    if kind in ("weight_scale", "input_scale"):  # as stored, but the card takes no bfloat16
        return torch.float16 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return torch.float8_e4m3fn if is_fp8 and kind == "weight" else plain


def _widen(name: str, kind: str, tensor: torch.Tensor, narrow: int, wide: int) -> torch.Tensor:
    """Spread each head out among zeros, as FMS does. They add nothing to a score or an output."""
    if wide > narrow and name.endswith((QUERY, KEY, VALUE)):
        dim = 0
    elif wide > narrow and name.endswith(ATTENTION_OUTPUT) and kind == "weight":
        dim = 1
    else:
        return tensor
    together = 2 if name.endswith((QUERY, KEY)) else 1  # RoPE rotates neighbours
    parts = tensor.unflatten(dim, (-1, 1, together))
    zeros = [torch.zeros_like(parts)] * (wide // narrow - 1)
    return torch.cat([parts, *zeros], dim + 1).flatten(dim, dim + 2)


def _shard(
    name: str, kind: str, tensor: torch.Tensor, shape: torch.Size, group: ProcessGroup | None
) -> torch.Tensor:
    """Cut out the part that FMS's sharded module holds. Ranks share a KV head if there are few."""
    if group is None:
        return tensor
    if kind == "bias" and name.endswith((ATTENTION_OUTPUT, MLP_OUTPUT)) and group.rank() > 0:
        return torch.zeros_like(tensor)  # the ranks' outputs are summed, so only one adds it
    for dim, part in enumerate(shape):
        parts = tensor.shape[dim] // part
        tensor = tensor.narrow(dim, group.rank() * parts // group.size() * part, part)
    return tensor


def _check_finite(key: str, tensor: torch.Tensor) -> None:
    bounds = torch.aminmax(tensor.half() if tensor.element_size() == 1 else tensor)
    if not all(bound.isfinite() for bound in bounds):
        raise ConfigError(
            f"The weight {key} is not finite as {tensor.dtype}. Either the checkpoint is damaged, "
            "or its values need a wider --dtype."
        )
