"""The formats of the weights and of the KV cache, and the width of the heads."""

from vllm_spyre.config.flags.given import Flags
from vllm_spyre.deployment import FP8, NARROW_HEAD, NVFP4, WIDE_HEAD, Capabilities, Mode, ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.settings import Settings

logger = get_logger(__name__)

KV_DTYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8": FP8,
    "fp8_e4m3": FP8,
    "nvfp4": NVFP4,
}


def weight_dtype(backend: Capabilities, model: ModelSpec, flags: Flags) -> str:
    if not backend.fp16_only:
        return flags.dtype or backend.default_dtype or model.checkpoint_dtype
    if flags.dtype not in (None, "float16", model.card_dtype):
        raise ConfigError(
            f"--dtype {flags.dtype} cannot be served: the card takes this model in "
            f"{model.card_dtype}, to which weights are cast. Remove the flag."
        )
    return flags.dtype or model.card_dtype


def restores_weights(backend: Capabilities, flags: Flags, settings: Settings) -> bool:
    """Integer kernels round their inputs, and `--dtype float32` promises exact arithmetic."""
    if settings.cpu_weights and not backend.packs_weights:
        raise ConfigError(
            f"VLLM_SPYRE_CPU_WEIGHTS is for the cpu back end, and this is the {backend.name} one. "
            "Unset it."
        )
    is_exact = backend.packs_weights and flags.dtype == "float32"
    if settings.cpu_weights and is_exact:
        raise ConfigError(
            "--dtype float32 keeps weights exact, and VLLM_SPYRE_CPU_WEIGHTS rounds them. Remove "
            "one of the two."
        )
    return is_exact


def kv_dtype(
    backend: Capabilities,
    mode: Mode,
    dtype: str,
    model: ModelSpec,
    flags: Flags,
    settings: Settings,
) -> str | None:
    """None leaves it to the attention variant."""
    # Only a paged cache has a format of its own. The others keep what the layers compute.
    computed = None if mode.is_paged else backend.activation_dtype or dtype
    if flags.kv_cache_dtype is None:
        if (
            backend.packs_weights
            and mode.is_paged
            and (dtype == "bfloat16" or settings.cpu_weights)
        ):
            return "bfloat16"
        return FP8 if model.fp8_weights and backend.compiles else computed
    served = [name for name, kind in KV_DTYPES.items() if kind == FP8 or computed in (None, kind)]
    if flags.kv_cache_dtype not in served:
        raise ConfigError(
            f"--kv-cache-dtype {flags.kv_cache_dtype} cannot be served with {mode} batching. "
            f"Use auto, {', '.join(served)}."
        )
    return KV_DTYPES[flags.kv_cache_dtype]


def head_size(backend: Capabilities, mode: Mode, model: ModelSpec, settings: Settings) -> int:
    is_narrow = backend.compiles and mode.generates and model.head_size == NARROW_HEAD
    if settings.widen_heads is None and is_narrow and model.can_widen_heads:
        return WIDE_HEAD  # the compiler has refused heads of 64
    if not settings.widen_heads:
        return model.card_head_size if is_narrow else model.head_size
    if not is_narrow:
        logger.warning(
            "VLLM_SPYRE_WIDEN_HEADS has no effect: it is for a decoder with heads of 64, on the "
            "card's path."
        )
        return model.head_size
    if not model.can_widen_heads:
        raise ConfigError(
            f"The heads of {model.architecture} cannot be widened. Unset VLLM_SPYRE_WIDEN_HEADS."
        )
    return WIDE_HEAD
