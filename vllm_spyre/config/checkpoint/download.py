"""Finds checkpoints: a local folder as it is, a hub name through vLLM's downloader."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.transformers_utils.repo_utils import (
    file_or_path_exists,
    hf_api,
    list_filtered_repo_files,
    try_get_local_file,
)

from vllm_spyre.config.checkpoint.protocols import Checkpoint, EngineSettings, ModelSettings
from vllm_spyre.errors import ConfigError


@dataclass(frozen=True)
class Repository:
    """A folder or a hub name, from which single files are read."""

    name: str
    revision: str | None = None
    token: str | bool | None = None

    @classmethod
    def of_model(cls, model: ModelSettings) -> "Repository":
        return cls(model.model, model.revision, model.hf_token)

    @classmethod
    def of_tokenizer(cls, model: ModelConfig) -> "Repository":
        return cls(model.tokenizer, model.tokenizer_revision, model.hf_token)

    def __str__(self) -> str:
        return self.name

    def has(self, *files: str) -> bool:
        """Whether it has any of them."""
        return any(file_or_path_exists(self.name, file, self.revision) for file in files)

    def find(self, file: str) -> Path | None:
        """Downloads the file if need be. A link to nowhere is found, so that reading it fails."""
        if (path := self.on_disk(file)) or not self.has(file):
            return path
        return Path(
            hf_api().hf_hub_download(self.name, file, revision=self.revision, token=self.token)
        )

    def on_disk(self, file: str) -> Path | None:
        if (path := Path(self.name, file)).is_symlink():
            return path
        found = try_get_local_file(self.name, file, self.revision)
        return found if isinstance(found, Path) else None


def weights_folder(config: Checkpoint) -> Path | None:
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


def weights_on_disk(config: Checkpoint) -> Path | None:
    """As `weights_folder`, but None too if any of the weights are still to be downloaded."""
    model, load = config.model_config, config.load_config
    name = model.model_weights or model.model
    if load.load_format == "dummy" or Path(name).is_dir():
        return weights_folder(config)
    listed = list_filtered_repo_files(name, ["model*.safetensors"], model.revision)
    listed = listed or list_filtered_repo_files(name, ["pytorch_model*.bin"], model.revision)
    cached = [
        try_to_load_from_cache(name, file, load.download_dir, model.revision)
        for file in listed
        if "/" not in file
    ]
    if cached and all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    return None


def adapter_folder(config: EngineSettings, name: str | None) -> Path | None:
    if name is None:
        return None
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(download_weights_from_hf(name, config.load_config.download_dir, ["adapter_*"]))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The adapter {name} is neither a folder nor a repository that could be downloaded: "
            f"{error}"
        ) from None
