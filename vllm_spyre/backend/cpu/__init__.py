"""Kernels generated for this processor, which read packed weights and do no work on padding."""

from vllm_spyre.backend.attention import FLOATS, SDPA, Variant
from vllm_spyre.backend.cpu.processor import unmet_need
from vllm_spyre.backend.eager import TORCH_PAGED
from vllm_spyre.backend.entry import BackendEntry
from vllm_spyre.deployment import FP8, NVFP4, Capabilities

HEAD_MULTIPLE = 16  # the lanes of the widest vector
CPU_PAGED = Variant(
    "cpu_paged",
    "cpu_kernels",  # FMS's windowed layers put the card's operator in place of any "paged" one
    f"{__name__}.paged_attention",
    paged=True,
    kv_dtypes=(*FLOATS, FP8, NVFP4),
    sliding_window=True,
)
CPU = BackendEntry(
    Capabilities(
        "cpu",
        activation_dtype="float32",
        packs_weights=True,
        head_multiple=HEAD_MULTIPLE,
        scales_fp8_cache=True,
    ),
    implementation=f"{__name__}.backend:CpuBackend",
    attention=(CPU_PAGED, TORCH_PAGED, SDPA),
    unmet_need=unmet_need,
)
