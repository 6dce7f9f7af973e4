"""Qwen3: Llama with a norm over each head of the queries and the keys."""

from typing import Any, ClassVar, Literal

from vllm_spyre.models.decoder import Weight
from vllm_spyre.models.families.llama import Llama, rotary_pairs


class Qwen3(Llama):
    model_type = "qwen3"
    architectures = ("Qwen3ForCausalLM",)
    can_widen_heads = False  # the zeros would change each head's norm
    mlp_bias = False
    windowed_layers: ClassVar[Literal["none", "all", "by type"]] = "by type"

    def layer_weights(self) -> dict[str, Weight]:
        head = self.size.head_size
        return super().layer_weights() | {
            f"attn.in_proj.{norm}": Weight(f"self_attn.{norm}", (head,), rows=rotary_pairs(1, head))
            for norm in ("q_norm", "k_norm")
        }

    def construct(self, head_size: int, positions: int) -> Any:
        from fms.models import qwen3

        return qwen3.Qwen3(
            **self.rotary_fields(positions), **self.bias_fields(), head_dim=head_size
        )
