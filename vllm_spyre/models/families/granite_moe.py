"""Granite MoE: Granite 3 with experts, and at times with a shared one beside them."""

from dataclasses import replace
from typing import ClassVar

from vllm_spyre.deployment import Evidence, ExpertSpec
from vllm_spyre.models.decoder import GATE, MLP_OUTPUT, UP, Dimensions, Weight
from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.families.granite import Granite


class GraniteMoe(WithExperts, Granite):
    model_type = "granitemoe"
    architectures = ("GraniteMoeForCausalLM",)
    evidence = Evidence.NEW_OPERATORS
    mlp_bias = False
    router_module = "block_sparse_moe.router.layer"
    experts_module = "block_sparse_moe.experts"
    publishes_stacks = True
    other_names: ClassVar[dict[str, str]] = {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    }

    @property
    def experts(self) -> ExpertSpec | None:
        config = self.config
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return ExpertSpec(*sizes, layers=tuple(range(config.num_hidden_layers)))


class GraniteMoeShared(GraniteMoe):
    model_type = "granitemoeshared"
    architectures = ("GraniteMoeSharedForCausalLM",)

    @property
    def has_shared_expert(self) -> bool:
        return bool(self.config.shared_intermediate_size)

    @property
    def size(self) -> Dimensions:
        size = super().size
        return replace(size, intermediate=self.config.shared_intermediate_size or size.intermediate)

    def layer_weights(self) -> dict[str, Weight]:
        hidden, inner = self.size.hidden, self.size.intermediate
        fused = Weight("shared_mlp.input_linear", (2 * inner, hidden))
        return super().layer_weights() | {
            GATE: replace(fused, rows=range(inner)),
            UP: replace(fused, rows=range(inner, 2 * inner)),
            MLP_OUTPUT: Weight("shared_mlp.output_linear", (hidden, inner)),
        }
