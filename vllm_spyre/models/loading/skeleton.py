"""Builds an FMS decoder that has no weights yet."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from fms.modules.positions import RotaryEmbedding
from fms.utils.tp_wrapping import apply_tp
from torch.distributed import ProcessGroup
from torch.nn.functional import pad
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_spyre.log import get_logger
from vllm_spyre.models.decoder import ROUNDING_MARGIN, Decoder
from vllm_spyre.models.fp8_extra import require_fp8_extra
from vllm_spyre.models.quantization import Scheme

logger = get_logger(__name__)


def build_skeleton(
    decoder: Decoder, head_size: int, positions: int, context: int, group: ProcessGroup | None
) -> Any:
    """Parameters are on the meta device.

    `head_size` may be wider than the checkpoint's, and the RoPE table longer than the context.
    """
    with torch.device("meta"):
        model = decoder.construct(head_size, positions)
        for layer in model.base_model.layers:
            layer.attn.scale_factor = decoder.attention_scale(head_size)
            if group is not None and group.size() > 1:
                for mlp in layer.modules():
                    if hasattr(mlp, "hidden_dim"):
                        mlp.hidden_dim += ROUNDING_MARGIN
                apply_tp(layer, group)
    for name, weight in decoder.weights.items():
        if not weight.bias and hasattr(module := model.get_submodule(name), "bias"):
            module.bias = None  # FMS gives one to all four of attention's layers, or to none
    if decoder.rope:
        _fill_rope_table(model.base_model.rot_emb, decoder, positions, context)
    return model


def use_fp8_linears(model: Any, scheme: Scheme, names: Iterable[str]) -> None:
    """Put in the card's FP8 layer for each of these linear layers."""
    require_fp8_extra()
    from fms_mo.aiu_addons.fp8.fp8_linear import FP8Linear

    with torch.device("meta"):
        for name in names:
            linear = model.get_submodule(name)
            has_bias = linear.bias is not None
            fp8 = FP8Linear(linear.in_features, linear.out_features, has_bias, scheme.card_config)
            model.set_submodule(name, fp8)


def _fill_rope_table(rope: Any, decoder: Decoder, positions: int, context: int) -> None:
    """Write transformers' rotations into FMS's table. FMS never recomputes one that it finds."""
    config = copy.copy(decoder.config)
    config.rope_parameters = decoder.rope
    rope_type, theta = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    rotated = int(rope.dim * decoder.rotated_share)
    frequencies, gain = 1 / theta ** (torch.arange(0, rotated, 2) / rotated), 1.0
    if rope_type == "longrope":  # as in vLLM, the context chooses the factors for every request
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=context)
        if context > (short := config.rope_parameters["original_max_position_embeddings"]):
            logger.warning(
                "With a context over %d, every request gets LongRoPE's long factors. transformers "
                "gives shorter ones the short factors, so their answers differ.",
                short,
            )
    elif rope_type != "default":
        widening = rope.dim // decoder.size.head_size  # the pairs in between hold zeros
        frequencies[::widening], gain = ROPE_INIT_FUNCTIONS[rope_type](config)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    unrotated = (0, (rope.dim - rotated) // 2)
    cos, sin = pad(angles.cos() * gain, unrotated, value=1), pad(angles.sin() * gain, unrotated)
    table = torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))
    # Keyed by the device's index, which is None for the CPU, and in one class by an NTK factor.
    rope.cached_freqs = {None: {1: table} if isinstance(rope, RotaryEmbedding) else table}
    rope.max_seq_len_cached = {None: positions}
