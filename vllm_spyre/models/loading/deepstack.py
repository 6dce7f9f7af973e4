"""Gives an FMS decoder one more input: image features, which are added before some of its layers.

The input holds each such layer's features side by side, and zeros for text. FMS hands its layers
every keyword that it does not know.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

INPUT = "deepstack_features"


def apply_deepstack(model: Any, layers: Sequence[int]) -> None:
    for level, number in enumerate(layers):
        hook = partial(_before_layer, level)
        model.base_model.layers[number].register_forward_pre_hook(hook, with_kwargs=True)


@torch.fx.wrap  # one node of a trace, for which the CPU has a kernel
def add_features(hidden: torch.Tensor, features: torch.Tensor, level: int) -> torch.Tensor:
    width = hidden.shape[-1]
    return hidden + features[..., level * width : (level + 1) * width]


def _before_layer(level: int, _: object, arguments: Any, keywords: dict[str, Any]) -> Any:
    if (features := keywords.get(INPUT)) is None:  # a decode step
        return None
    return arguments, {**keywords, "x": add_features(keywords["x"], features, level)}
