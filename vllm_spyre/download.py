"""Finds checkpoints: a local folder as it is, a hub name through vLLM's downloader."""

from pathlib import Path

from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from vllm_spyre.errors import ConfigError


def weights_folder(config: VllmConfig) -> Path | None:
    """None stands for --load-format dummy."""
    model, load = config.model_config, config.load_config
    if load.load_format == "dummy":
        return None
    name = model.model_weights or model.model
    if Path(name).is_dir():
        return Path(name)
    # Mistral's repositories hold a second copy of the weights, in a format of their own.
    asked = load.ignore_patterns or []
    ignored = [*([asked] if isinstance(asked, str) else asked), "consolidated*"]
    patterns = ["*.safetensors", "*.bin"]  # the first that the repository has
    return Path(
        download_weights_from_hf(name, load.download_dir, patterns, model.revision, None, ignored)
    )


def adapter_folder(config: VllmConfig, name: str | None) -> Path | None:
    if name is None:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(download_weights_from_hf(name, config.load_config.download_dir, ["adapter_*"]))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"VLLM_SPYRE_LORA_ADAPTER={name} is neither a folder nor a repository that could be "
            f"downloaded: {error}"
        ) from None
