"""What an NVFP4 cache should hold, in numpy."""

import numpy as np
import torch

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def _nearest(sizes, table):
    """A tie goes to the even code."""
    middles = (table[1:] + table[:-1]) / 2
    low, high = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    return table[np.where(low % 2 == 0, low, high)]


def outer_scales(heads):
    """The power of two that brings each head's largest number to between 128 and 256."""
    _, exponents = np.frexp(np.abs(heads).max(-1, keepdims=True))
    return np.ldexp(np.float32(1), 8 - exponents)


def as_nvfp4(heads):
    """Rounds fp32 heads, which lie along the last dimension."""
    outer = outer_scales(heads.numpy())
    groups = (heads.numpy() * outer).reshape(-1, 16)
    scales = _nearest(np.abs(groups).max(-1, keepdims=True) / np.float32(6), E4M3)
    sizes = _nearest(np.abs(groups) / np.where(scales > 0, scales, np.float32(1)), E2M1)
    return torch.from_numpy(np.copysign(sizes * scales, groups).reshape(heads.shape) / outer)
