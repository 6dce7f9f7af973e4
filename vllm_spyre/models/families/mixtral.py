"""Mixtral: Mistral with experts.

It runs as FMS's Mistral. FMS's Mixtral has only fused attention weights, and no head size.
"""

from typing import ClassVar

from vllm_spyre.deployment import Evidence, ExpertSpec
from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.families.mistral import Mistral


class Mixtral(WithExperts, Mistral):
    model_type = "mixtral"
    architectures = ("MixtralForCausalLM",)
    evidence = Evidence.NEW_OPERATORS
    router_module = "block_sparse_moe.gate"
    experts_module = "block_sparse_moe.experts"
    expert_matrices = ("w1", "w3", "w2")
    other_names: ClassVar[dict[str, str]] = {".mlp.": ".block_sparse_moe."}

    @property
    def experts(self) -> ExpertSpec:
        config = self.config
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return ExpertSpec(*sizes, layers=tuple(range(config.num_hidden_layers)))
