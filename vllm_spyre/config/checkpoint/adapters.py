"""Finds and checks the LoRA adapters that flags and requests name."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from vllm_spyre.config.checkpoint.download import adapter_folder, weights_on_disk
from vllm_spyre.config.checkpoint.protocols import EngineSettings
from vllm_spyre.config.flags.given import GIVEN_KEY, LoRAFlags
from vllm_spyre.deployment import Deployment, ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.checkpoint import Checkpoint
from vllm_spyre.models.loading.lora import Adapter, Stamp, digest_of
from vllm_spyre.models.registry import decoder_of

logger = get_logger(__name__)

LIMIT_FLAGS = ("max_loras", "max_lora_rank", "max_cpu_loras")
# What ends the name of a quantised copy, such as X-FP8-dynamic or X-quantized.w4a16.
QUANTIZED = re.compile(
    r"([-_.](quantized|unsloth|bnb|awq|gptq|hf|dynamic|static|block|a?sym|kv|g\d+|\d+bit"
    r"|(nv|mx)?fp\d+|bf16|int\d|w\da\d+))+$"
)


def open_adapter(config: EngineSettings, path: str, merged: bool = False) -> Adapter:
    """`path` is a folder or a hub name."""
    folder, decoder = adapter_folder(config, path), decoder_of(config.model_config.hf_config)
    assert folder
    return Adapter(folder, decoder, merged and decoder.config.tie_word_embeddings)


def merged_digest(config: EngineSettings, path: str) -> str:
    adapter = open_adapter(config, path, merged=True)
    adapter.check_merges()
    return adapter.digest()


def warn_of_another_base(adapter: Adapter, served: str) -> None:
    """Not a refusal: a folder may have any name, and PEFT also applies the adapter."""
    if adapter.base and model_name(adapter.base) != model_name(served):
        logger.warning(
            "The adapter was trained on %s. Check that %s is the same model.", adapter.base, served
        )


def model_name(place: str) -> str:
    """The name in a hub name, a folder or a cached snapshot, without owner or quantisation."""
    cached = re.search(r"models--[^/]*--([^/]+)/snapshots/", place)
    return QUANTIZED.sub("", (cached[1] if cached else Path(place).absolute().name).lower())


def stamp_adapter(
    config: EngineSettings,
    path: str,
    find_weights: Callable[[EngineSettings], Path | None] = weights_on_disk,
) -> Stamp:
    """Reads the whole adapter. Raises ConfigError if this deployment cannot serve it."""
    deployment = Deployment.stored_in(config.additional_config)
    stamp, adapter = _read(config, deployment.model, path, deployment.dtype)
    warn_of_another_base(adapter, config.model_config.model)
    if adapter.saves_weights and (base := find_weights(config)):
        prefix = decoder_of(config.model_config.hf_config).key_prefix
        adapter.check_shares(Checkpoint(base, prefix))
    assert deployment.adapters
    named = deployment.adapters.named
    if deployment.backend.compiles and all(stamp.digest not in each for each in named.values()):
        raise ConfigError(
            f"The adapter in {path} is none of those that were compiled in at start-up "
            f"({', '.join(named)}). On the card's path, restart with it among the lora_modules."
        )
    return stamp


def read_lora_flags(config: EngineSettings, model: ModelSpec) -> LoRAFlags | None:
    given, paths = config.additional_config.get(GIVEN_KEY, ()), _named_paths(config)
    if not (lora := config.lora_config):
        if paths:
            raise ConfigError("--lora-modules needs --enable-lora. Add that flag.")
        for flag in filter(given.__contains__, LIMIT_FLAGS):
            logger.warning("--%s has no effect without --enable-lora.", flag.replace("_", "-"))
        return None
    if config.model_config.runner_type == "pooling":
        raise ConfigError(
            "--enable-lora is not supported for pooling models. Merge the adapter with "
            "PEFT's merge_and_unload(), and serve the result."
        )
    read = {name: _read(config, model, path, "float32") for name, path in paths.items()}
    return LoRAFlags(
        max_lora_rank=lora.max_lora_rank,
        max_loras=lora.max_loras if "max_loras" in given else None,
        max_cpu_loras=lora.max_cpu_loras if "max_cpu_loras" in given else None,
        modules={name: str(stamp) for name, (stamp, _) in read.items()},
        highest_rank=max((adapter.rank for _, adapter in read.values()), default=0),
        on_vocabulary=any(adapter.on_vocabulary for _, adapter in read.values()),
    )


def _named_paths(config: EngineSettings) -> dict[str, str]:
    try:
        paths = msgspec.convert(config.additional_config.get("lora_modules", {}), dict[str, str])
    except msgspec.ValidationError as error:
        raise ConfigError(f"lora_modules must map each name to a path: {error}.") from None
    return paths


def _read(config: EngineSettings, model: ModelSpec, path: str, dtype: str) -> tuple[Stamp, Adapter]:
    adapter = open_adapter(config, path)
    folder = adapter.folder
    assert config.lora_config
    if adapter.rank > (most := config.lora_config.max_lora_rank):
        raise ConfigError(
            f"The adapter in {folder} has rank {adapter.rank}, over --max-lora-rank {most}. Raise "
            "that flag."
        )
    # The image's earlier tokens would see adapted ones, and be cached as the base model's.
    if model.two_way_images and set(adapter.invocation[:1]) & set(model.placeholder_ids):
        raise ConfigError(
            f"The adapter in {folder} may be invoked inside an image, whose tokens attend to one "
            "another in both directions. Its alora_invocation_tokens must begin with text."
        )
    return Stamp(folder.resolve(), digest_of(adapter.read(dtype)), adapter.invocation), adapter
