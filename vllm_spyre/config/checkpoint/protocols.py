"""The attributes of vLLM's config that finding and checking a checkpoint rely on."""

from typing import Any, Protocol

from transformers import PreTrainedConfig


class ImageSettings(Protocol):
    mm_processor_cache_type: str
    mm_device_do_normalize: bool


class ModelSettings(Protocol):
    model: str
    model_weights: str
    revision: str | None
    hf_token: str | bool | None
    served_model_name: str
    runner_type: str
    hf_config: PreTrainedConfig
    hf_text_config: PreTrainedConfig
    hf_config_path: str | None
    generation_config: str
    override_generation_config: dict[str, Any]
    skip_tokenizer_init: bool
    tokenizer_mode: str

    def get_vocab_size(self) -> int: ...
    def get_multimodal_config(self) -> ImageSettings: ...


class LoadSettings(Protocol):
    load_format: str
    download_dir: str | None
    ignore_patterns: list[str] | str | None


class LoRASettings(Protocol):
    max_lora_rank: int
    max_loras: int
    max_cpu_loras: int | None


class SchedulerSettings(Protocol):
    max_num_encoder_input_tokens: int
    encoder_cache_size: int


class Checkpoint(Protocol):
    @property
    def model_config(self) -> ModelSettings: ...
    @property
    def load_config(self) -> LoadSettings: ...


class EngineSettings(Checkpoint, Protocol):
    lora_config: LoRASettings | None
    scheduler_config: SchedulerSettings
    additional_config: dict[str, Any]
