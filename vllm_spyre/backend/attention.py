"""What an attention variant supports, and the choice among a back end's variants."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from vllm_spyre.deployment import NVFP4
from vllm_spyre.errors import ConfigError
from vllm_spyre.shapes import BLOCK_SIZE

FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Variant:
    name: str
    fms_name: str
    module: str  # importing it registers `fms_name`; paged ones offer `allocate_layer`
    paged: bool
    kv_dtypes: tuple[str, ...]
    head_sizes: Container[int] = range(1, 1025)
    sliding_window: bool = False  # and sinks: FMS has one operator for both

    def load(self) -> ModuleType:
        return import_module(self.module)


SDPA = Variant(
    "sdpa",
    "sdpa_causal",
    "fms.modules.attention",
    paged=False,
    kv_dtypes=FLOATS,
    sliding_window=True,
)


@dataclass(frozen=True)
class Needs:
    paged: bool
    kv_dtype: str | None  # None takes the variant's first choice
    head_size: int
    block_size: int = BLOCK_SIZE
    sliding_window: int | None = None  # only if a sequence can outgrow it
    sinks: bool = False


def objections(variant: Variant, needs: Needs) -> list[str]:
    """Each thing that is needed and that the variant does not declare."""
    readers = " (only the cpu back end's kernels read one)" if needs.kv_dtype == NVFP4 else ""
    unmet = {
        f"{'continuous' if needs.paged else 'static'} batching": needs.paged != variant.paged,
        f"a {needs.kv_dtype} KV cache{readers}": needs.kv_dtype not in (None, *variant.kv_dtypes),
        f"head size {needs.head_size}": needs.head_size not in variant.head_sizes,
        f"block size {needs.block_size}": needs.block_size != BLOCK_SIZE,
        f"a sliding window (keep --max-model-len within {needs.sliding_window})": (
            needs.sliding_window is not None and not variant.sliding_window
        ),
        "attention sinks (set --kv-cache-dtype float16)": (
            needs.sinks and not variant.sliding_window
        ),
    }
    return [need for need, is_unmet in unmet.items() if is_unmet]


def select_attention(offered: Sequence[Variant], needs: Needs, named: str | None = None) -> Variant:
    """The variant that the user named, or else the first that meets every need."""
    reasons = {variant: objections(variant, needs) for variant in offered}
    for variant, unmet in reasons.items():
        if not unmet and named in (None, variant.name):
            return variant
    headline = (
        "No attention variant of this back end fits this deployment."
        if named is None
        else f"VLLM_SPYRE_ATTENTION={named} names no variant of this back end that fits."
    )
    verdicts = (
        f"  {variant.name}: " + (f"does not support {', '.join(unmet)}" if unmet else "fits")
        for variant, unmet in reasons.items()
    )
    raise ConfigError("\n".join([headline, *verdicts]))
