"""Which kind of model a config holds."""

from typing import TYPE_CHECKING

from vllm_spyre.deployment import ModelSpec
from vllm_spyre.model.architectures import describe_decoder
from vllm_spyre.model.encoder_spec import describe_encoder
from vllm_spyre.model.vision_spec import describe_vision_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def describe_model(hf_config: "PreTrainedConfig", pooling: bool) -> ModelSpec:
    if pooling:
        return describe_encoder(hf_config)
    if hasattr(hf_config, "vision_config"):
        return describe_vision_model(hf_config)
    return describe_decoder(hf_config)
