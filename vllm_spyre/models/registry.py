"""Finds the family of a checkpoint."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from vllm_spyre.deployment import ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.models import families
from vllm_spyre.models.alternatives import IMAGES, TEXT, advice, job_of
from vllm_spyre.models.decoder import Decoder
from vllm_spyre.models.encoder import Encoder
from vllm_spyre.models.family import Family
from vllm_spyre.models.pooling_decoder import PoolingDecoder, pooling_architectures
from vllm_spyre.models.vision import VisionModel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

F = TypeVar("F", bound=Family)

_FILES = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
FAMILIES: dict[str, Any] = {
    family.model_type: family
    for file in _FILES
    for family in vars(import_module(file.name)).values()
    if isinstance(family, type) and issubclass(family, Family) and "model_type" in vars(family)
}


def describe_model(config: "PreTrainedConfig", pooling: bool = False) -> ModelSpec:
    """Raises ConfigError for a model that we would not run exactly as its authors do."""
    if pooling:
        return encoder_of(config).describe()
    return (vision_model_of if hasattr(config, "vision_config") else decoder_of)(config).describe()


def encoder_of(config: "PreTrainedConfig") -> Encoder:
    """A decoder is wrapped, so that it pools."""
    family, named = FAMILIES.get(config.model_type, object), config.architectures or []
    if issubclass(family, Decoder) and _is_named(pooling_architectures(family), named):
        return PoolingDecoder(family(config))
    if issubclass(family, Encoder) and _serves(family, named):
        served: Encoder = family(config)
        return served
    job = job_of(config.to_dict(), pools=True)
    raise _refusal(config.to_dict(), named, job, f" for {job}" if job else "")


def vision_model_of(config: "PreTrainedConfig") -> VisionModel:
    return _family(config, VisionModel, IMAGES)  # type: ignore[type-abstract]


def decoder_of(config: "PreTrainedConfig") -> Decoder:
    """For a vision model, this is its language model."""
    if hasattr(config, "vision_config"):
        return vision_model_of(config).decoder
    return _family(config, Decoder, TEXT)  # type: ignore[type-abstract]


def is_encoder(model_type: object) -> bool:
    return issubclass(FAMILIES.get(str(model_type), object), Encoder)


def vllm_stand_ins() -> dict[str, str]:
    encoders = (family for family in FAMILIES.values() if issubclass(family, Encoder))
    return {name: like for family in encoders for name, like in family.vllm_stand_ins.items()}


def check_architecture(config: dict[str, Any], pools: bool = False) -> None:
    """Reads the raw config.json, since transformers and vLLM may fail on an unknown model."""
    family, named = FAMILIES.get(str(config.get("model_type"))), config.get("architectures")
    named = list(map(str, named)) if isinstance(named, list) else []
    if family and issubclass(family, Decoder) and _is_named(pooling_architectures(family), named):
        return
    if not (family and _serves(family, named)):
        raise _refusal(config, named, job_of(config, pools))


def _family(config: "PreTrainedConfig", kind: type[F], job: str) -> F:
    family, named = FAMILIES.get(config.model_type), config.architectures or []
    if not (family and issubclass(family, kind) and _serves(family, named)):
        raise _refusal(config.to_dict(), named, job, f" for {job}")
    served: F = family(config)
    return served


def _serves(family: type[Family], named: list[str]) -> bool:
    """vLLM has names of its own for some vision models."""
    return issubclass(family, VisionModel) or _is_named(family.architectures, named)


def _is_named(known: tuple[str, ...], named: list[str]) -> bool:
    return any(name in known for name in named or known)


def _refusal(
    config: dict[str, Any], named: list[str], job: str | None, purpose: str = ""
) -> ConfigError:
    has_mamba = any("mamba" in field and value for field, value in config.items())
    reason = ": the card's stack cannot run its Mamba layers" if has_mamba else ""
    return ConfigError(
        f"The architecture {', '.join(named) or 'of this model'} (model type "
        f"{config.get('model_type')!r}) is not supported{purpose}{reason}. {advice(job)}"
    )
