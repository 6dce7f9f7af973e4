"""The Spyre card, through IBM's compiler, torch_sendnn."""

from dataclasses import replace

from vllm_spyre.backend.attention import SDPA, Variant
from vllm_spyre.backend.entry import BackendEntry
from vllm_spyre.deployment import FP8, Capabilities

_PAGED, _FP8 = f"{__name__}.paged_attention", f"{__name__}.fp8_attention"
CARD_ATTENTION = (
    Variant(
        "spyre_paged",
        "spyre_paged_attn",
        _PAGED,
        paged=True,
        kv_dtypes=("float16",),
        sliding_window=True,
    ),
    Variant("spyre_paged_fp8", "spyre_paged_attn_fp8", _FP8, paged=True, kv_dtypes=(FP8,)),
    SDPA,
    Variant("math_fp8", "math_fp8", _FP8, paged=False, kv_dtypes=(FP8,)),
)
CARD = Capabilities(
    "sendnn",
    compiles=True,
    fp16_only=True,
    keeps_fp8=True,
    pads_encoders=True,
    attends_ahead=False,
    has_own_memory=True,
    needs_sendnn=True,
)
SENDNN = BackendEntry(CARD, f"{__name__}.backend:SendnnBackend", CARD_ATTENTION)
COMPILE_ONLY = replace(
    SENDNN, capabilities=replace(CARD, name="sendnn_compile_only", runs_programs=False)
)
