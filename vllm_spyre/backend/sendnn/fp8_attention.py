"""The card's attention over an FP8 cache, paged or not: fms-model-optimizer's operators."""

import numpy as np
import torch

from vllm_spyre.deployment import Deployment, LayerCache
from vllm_spyre.models.fp8_extra import require_fp8_extra
from vllm_spyre.shapes import BLOCK_SIZE

require_fp8_extra()

import fms.models  # noqa: E402, F401  (fms_mo cannot be the first to import it)
import fms_mo.aiu_addons.fp8.fp8_attn  # noqa: E402, F401  (registers both operators)
from fms_mo.aiu_addons.fp8.fp8_utils import ScaledTensor  # noqa: E402

Layer = tuple[torch.Tensor, torch.Tensor]


def allocate_layer(deployment: Deployment, layer: LayerCache) -> Layer:
    """These only tell the compiler a shape: the real cache lives on the card."""
    shape = (deployment.limits.num_blocks, BLOCK_SIZE, layer.kv_heads, layer.head_size)
    zeros = (torch.from_numpy(np.zeros(shape, dtype=np.uint8)) for _ in range(2))
    keys, values = (ScaledTensor(data.view(torch.float8_e4m3fn), torch.ones(1)) for data in zeros)
    return keys, values


def with_unit_scales(cache: list[Layer], rows: int, dynamic: bool) -> list[Layer]:
    """A call takes one scale for each row. Rows share blocks, so the scales must all be alike."""

    def rescale(tensor: ScaledTensor) -> ScaledTensor:
        scale = torch.ones(rows, dtype=torch.float32)
        if dynamic:
            torch._dynamo.mark_dynamic(scale, 0)
        return ScaledTensor(tensor._data, scale)

    return [(rescale(keys), rescale(values)) for keys, values in cache]
