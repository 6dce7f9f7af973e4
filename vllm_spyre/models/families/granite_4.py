"""Granite 4 without Mamba layers: Granite MoE's shared expert, and mostly no others."""

from collections.abc import Iterator

from vllm_spyre.deployment import Evidence, ExpertSpec
from vllm_spyre.models.families.granite_moe import GraniteMoeShared


class Granite4(GraniteMoeShared):
    model_type = "granitemoehybrid"
    architectures = ("GraniteMoeHybridForCausalLM",)
    evidence = Evidence.IBM_GRAPHS
    fms_pad_id = 100256

    @property
    def experts(self) -> ExpertSpec | None:
        return super().experts if self.config.num_local_experts else None

    def objections(self) -> Iterator[str]:
        config = self.config
        yield from super().objections()
        if set(config.layer_types) - {"attention", "full_attention"}:
            yield "it has Mamba layers, which the card's stack cannot run"
        if config.position_embedding_type != "rope":
            yield f"its position_embedding_type is {config.position_embedding_type!r}, not 'rope'"
