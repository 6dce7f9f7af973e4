"""A card emulated on the CPU. It shares no arithmetic with the layout code that it checks."""

from dataclasses import replace

from vllm_spyre.backend.entry import BackendEntry
from vllm_spyre.backend.sendnn import CARD, CARD_ATTENTION

EMULATOR = BackendEntry(
    replace(
        CARD,
        name="emulator",
        needs_sendnn=False,
        host_bytes_per_parameter=6,  # the host's fp16 weights, and the emulated device's in fp32
        paces_calls=True,
    ),
    implementation=f"{__name__}.backend:EmulatorBackend",
    attention=CARD_ATTENTION,
)
