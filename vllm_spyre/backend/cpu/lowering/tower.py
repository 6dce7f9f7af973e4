"""Puts the layers of a vision tower on the kernels, while transformers' own code still calls them.

Towers differ in their norms, rotations and masks, which cost little. So only what they have in
common is replaced: the linear layers, and attention, through transformers' interface for it.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from vllm_spyre.backend.cpu import HEAD_MULTIPLE
from vllm_spyre.backend.cpu.kernels import attention, kv_cache
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import format_of
from vllm_spyre.backend.cpu.lang.launch import run_step
from vllm_spyre.backend.cpu.lowering.encoder import layout
from vllm_spyre.backend.cpu.lowering.modules import PackedLinear, Packer
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.cpu.self_test import failing_tower_kernel
from vllm_spyre.log import get_logger
from vllm_spyre.shapes import BLOCK_SIZE, round_up

logger = get_logger(__name__)

ACTIVATIONS = {"gelu": Activation.GELU, "gelu_pytorch_tanh": Activation.GELU_TANH}


@torch.no_grad()
def put_on_kernels(tower: Any, is_exact: bool) -> None:
    """Weights that bf16 holds whole are kept so, unless all must be `is_exact` to fp32."""
    layers = nn.ModuleList(m for m in tower.modules() if isinstance(m, GradientCheckpointingLayer))
    linears = [module for module in layers.modules() if type(module) is nn.Linear]
    if not is_exact and all(torch.equal(m.weight, m.weight.bfloat16().float()) for m in linears):
        for linear in linears:
            linear.weight.data = linear.weight.bfloat16()
    if failed := failing_tower_kernel(layers):
        logger.warning(
            "The CPU kernel for %s failed its self-test on %s: the vision tower runs in plain "
            "PyTorch, which is slower.",
            failed,
            processor().name,
        )
        layers.float()
        return
    config, packer = tower.config.vision_config, Packer(layers)
    _use_attention(tower, KernelAttention(attention.cache_dtype_for(format_of(linears[0]))))
    activation = ACTIVATIONS.get(getattr(config, "hidden_act", ""))
    for layer in layers:
        mlp: Any = getattr(layer, "mlp", None)
        if activation and hasattr(mlp, "fc1"):
            layer.mlp = PackedLinear(packer.pack([mlp.fc1], activation), packer.pack([mlp.fc2]))
    packer.swap_linears()
    for module in layers.modules():
        if isinstance(module, PackedLinear):  # so that no image waits for the compiler
            module(torch.zeros(2, module.depth))


def _use_attention(tower: Any, attend: "KernelAttention") -> None:
    config, name = tower.config.vision_config, f"spyre_cpu_{attend.dtype}"
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, sdpa_mask)  # without it, transformers makes no mask
    tower.set_attn_implementation({"vision_config": name})
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    zeros = torch.zeros(heads, 2, size)
    attend.one_image(zeros, zeros, zeros, size**-0.5)


class KernelAttention:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of the keys and values

    def __call__(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float,
        **options: Any,
    ) -> Any:
        """From [images, heads, patches, head size] to [images, patches, heads, head size]."""
        mask = attention_mask
        # The kernel shows every query the same keys, so it serves only a mask that hides padding.
        hides_padding = mask is None or torch.equal(mask, mask[:, :1, :1].expand_as(mask))
        if not hides_padding or key.shape != query.shape:
            return sdpa_attention_forward(
                module, query, key, value, mask, scaling=scaling, **options
            )
        results = []
        for index, (queries, keys, values) in enumerate(zip(query, key, value, strict=True)):
            if mask is not None:
                row = mask[index % len(mask), 0, 0]
                shown = row if row.dtype == torch.bool else row == 0
                keys, values = keys[:, shown], values[:, shown]
            results.append(self.one_image(queries, keys, values, scaling))
        return torch.stack(results) if len(results) > 1 else results[0][None], None

    def one_image(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        (heads, patches, size), shown = queries.shape, keys.shape[1]
        padded = round_up(size, HEAD_MULTIPLE)

        def as_rows(tensor: torch.Tensor) -> torch.Tensor:
            by_patch = tensor.transpose(0, 1)
            whole = pad(by_patch, (0, padded - size)) if padded > size else by_patch
            return whole.flatten(1).contiguous()

        cache = torch.empty(2, round_up(shown, BLOCK_SIZE) * heads * padded, dtype=self.dtype)
        store = kv_cache.store(as_rows(keys), as_rows(values), *cache, padded)
        run_step(store, shown, {"slot_mapping": torch.arange(shown)})
        target, spans = torch.empty(patches, heads * padded), layout([patches])["block_table"]
        spans[:, -1] = shown
        attend = attention.attend_both_ways(as_rows(queries), target, *cache, padded, scale)
        run_step(attend, patches, {"block_table": spans})
        return target.view(patches, heads, padded)[..., :size]
