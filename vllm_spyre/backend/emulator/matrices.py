"""Large matrices stay in fp16, since a decode call's time goes into reading them.

torch's FBGEMM widens each weight as it reads it. Its products and sums are fp32, as elsewhere.
"""

import torch

LEAST_ELEMENTS = 2**18  # a smaller matrix would not repay its packing


def can_pack(weight: torch.Tensor) -> bool:
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    is_matrix = weight.dtype == torch.float16 and weight.ndim == 2
    return has_fbgemm and is_matrix and weight.numel() >= LEAST_ELEMENTS


def pack(weight: torch.Tensor) -> object:
    return torch.ops.quantized.linear_prepack_fp16(weight.float(), None)


def linear(hidden: torch.Tensor, packed: object, bias: torch.Tensor | None = None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.quantized.linear_dynamic_fp16(hidden, packed)
    return product if bias is None else product.add_(bias)
