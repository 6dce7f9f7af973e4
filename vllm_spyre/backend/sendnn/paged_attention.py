"""The card's paged attention: FMS's own operators, which the compiler recognises."""

import fms.utils.spyre.paged  # noqa: F401  (registers spyre_paged_attn)
import numpy as np
import torch

from vllm_spyre.deployment import Deployment, LayerCache
from vllm_spyre.shapes import BLOCK_SIZE


def allocate_layer(deployment: Deployment, layer: LayerCache) -> tuple[torch.Tensor, torch.Tensor]:
    """These only tell the compiler a shape: the real cache lives on the card."""
    shape = (deployment.limits.num_blocks, BLOCK_SIZE, layer.kv_heads, layer.head_size)
    # Unlike torch's, numpy's zeros take up no memory until they are written.
    keys, values = (torch.from_numpy(np.zeros(shape, dtype=np.float16)) for _ in range(2))
    return keys, values
