"""Qwen3-MoE: Qwen3 with experts, in all of its layers or in some."""

from collections.abc import Iterator

from vllm_spyre.deployment import Evidence, ExpertSpec
from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.families.qwen3 import Qwen3


class Qwen3Moe(WithExperts, Qwen3):
    model_type = "qwen3_moe"
    architectures = ("Qwen3MoeForCausalLM",)
    evidence = Evidence.NEW_OPERATORS
    windowed_layers = "all"
    router_module = "mlp.gate"
    experts_module = "mlp.experts"

    @property
    def experts(self) -> ExpertSpec | None:
        config, step = self.config, self.config.decoder_sparse_step
        stepped = range(step - 1, config.num_hidden_layers, step)
        layers = tuple(number for number in stepped if number not in config.mlp_only_layers)
        if not (layers and config.num_experts):
            return None
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return ExpertSpec(*sizes, layers, normalizes=config.norm_topk_prob)

    def objections(self) -> Iterator[str]:
        if self.config.decoder_sparse_step < 1:
            yield f"its decoder_sparse_step is {self.config.decoder_sparse_step}, not 1 or more"
        else:
            yield from super().objections()
