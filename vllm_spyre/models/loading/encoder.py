"""Loads a transformers encoder, split into the part for the device and the part for the host."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.encoder import Encoder
from vllm_spyre.models.loading.checkpoint import Checkpoint, some
from vllm_spyre.models.loading.small_files import check_finite

# The heads that pre-training used, and a buffer that older transformers saved.
UNUSED = re.compile(
    r"(\w+\.)?(pooler\..*|embeddings\.position_ids)"
    r"|(cls|lm_head|head|decoder|vocab_(transform|layer_norm|projector))\..*"
)


class EncoderModel(nn.Module):
    def __init__(self, backbone: nn.Module, classifier: nn.Module | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.classifier = classifier  # from one vector, pooled or a token's, to logits


def load_encoder(family: Encoder, folder: Path | None, deployment: Deployment) -> EncoderModel:
    """With no folder, the weights are random."""
    has_classifier = family.is_classifier or family.classifies_tokens
    keeps_float32 = has_classifier and family.checkpoint_dtype == "float32"
    config = copy.deepcopy(family.config)  # transformers writes its options there
    config.chunk_size_feed_forward = 0  # it changes no result, and takes only some lengths
    options: dict[str, Any] = {
        "config": config,
        "dtype": "float32" if keeps_float32 else deployment.dtype,
        # The card's compiler crashes on SDPA.
        "attn_implementation": "eager",
    }
    if has_classifier:
        model = _build(family.model_class, folder, options)
        backbone, classifier = model.base_model, nn.Sequential(*family.classifier_layers(model))
        backbone.pooler = None
    else:
        backbone = _build(family.model_class, folder, options | family.backbone_options)
        classifier = None
    for part, dtype in ((backbone, getattr(torch, deployment.dtype)), (classifier, torch.float32)):
        for parameter in part.parameters() if part is not None else ():
            # Always a copy, so that nothing stays mapped from a file that may change.
            parameter.data = parameter.data.to(dtype, copy=True)
    encoder = EncoderModel(backbone, classifier).requires_grad_(False).eval()
    if folder:
        check_finite(encoder, folder)
    return encoder


def _build(kind: Any, folder: Path | None, options: dict[str, Any]) -> Any:
    if folder is None:
        return kind.from_config(**options)
    Checkpoint(folder)  # names a missing or damaged file more clearly than transformers does
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would warn of the unused heads
    try:
        model, report = kind.from_pretrained(
            folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)
    faults = {
        "lacks": report["missing_keys"],
        "has the unexpected": [
            key for key in report["unexpected_keys"] if not UNUSED.fullmatch(key)
        ],
        "has the wrong shape for": [key for key, *_ in report["mismatched_keys"]],
    }
    if found := [f"it {fault} {some(keys)}" for fault, keys in faults.items() if keys]:
        raise ConfigError(
            f"The checkpoint in {folder} does not match its config.json: {'; '.join(found)}."
        )
    return model
