"""What a family with a mixture of experts declares. Each expert is a gated MLP with no biases."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from vllm_spyre.deployment import Evidence, ExpertSpec, ModelSpec
from vllm_spyre.models.decoder import GATE, MLP_OUTPUT, UP, Decoder, Weight

MLP = "ff_sub_layer"


class WithExperts(Decoder):
    """Goes before a dense family among the bases. The mixture takes the place of that one's MLP."""

    # As published checkpoints name them, within a layer.
    router_module: ClassVar[str]
    experts_module: ClassVar[str]
    expert_matrices: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")
    publishes_stacks: ClassVar[bool] = False  # one tensor holds a matrix of every expert
    pools = False

    @property
    @abstractmethod
    def experts(self) -> ExpertSpec | None:
        """None if this checkpoint is dense after all."""

    @property
    def has_shared_expert(self) -> bool:
        """Whether the dense family's MLP stays, and every token passes through it."""
        return False

    def expert_weights(self, mixture: str) -> dict[str, Weight]:
        """Those of the `Mixture` that has this name in its layer."""
        assert self.experts
        hidden, count, width = self.size.hidden, self.experts.count, self.experts.width
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        router = Weight(self.router_module, (count, hidden), routed=True)
        return {f"{mixture}.experts.router": router} | {
            f"{mixture}.experts.each.{expert}.{ours}": Weight(
                f"{self.experts_module}.{expert}.{theirs}", shape, routed=True
            )
            for expert in range(count)
            for (ours, shape), theirs in zip(shapes.items(), self.expert_matrices, strict=True)
        }

    def weights_of_layer(self, number: int) -> dict[str, Weight]:
        weights = super().weights_of_layer(number)
        if not (self.experts and number in self.experts.layers):
            return weights
        dense = {name: weights.pop(name) for name in (GATE, UP, MLP_OUTPUT)}
        if self.has_shared_expert:
            weights |= {name.replace(MLP, f"{MLP}.shared"): each for name, each in dense.items()}
        return weights | self.expert_weights(MLP)

    def construct(self, head_size: int, positions: int) -> Any:
        from vllm_spyre.models.mixture import Mixture

        model = super().construct(head_size, positions)  # type: ignore[safe-super]
        if experts := self.experts:
            for layer in (model.base_model.layers[number] for number in experts.layers):
                dense = layer.ff_sub_layer
                shared = dense if self.has_shared_expert else None
                layer.ff_sub_layer = Mixture(experts, self.size.hidden, dense.a, shared)
        return model

    def objections(self) -> Iterator[str]:
        yield from super().objections()
        if not (experts := self.experts):
            return
        if not 0 < (experts.chosen or 0) <= (experts.count or 0):
            yield f"it sends each token to {experts.chosen} of {experts.count} experts"
        if (experts.width or 0) < 1:
            yield f"its experts have a width of {experts.width}"

    def spec(self) -> ModelSpec:
        spec = super().spec()
        if not self.experts:
            return spec
        if self.publishes_stacks:  # a config that says Linear does not tell if stacks are quantised
            routed = self.routed_modules
            others = {name: shape for name, shape in self.matrices.items() if name not in routed}
            spec = replace(spec, kept_by_kernels=self._kept(others))
        return replace(spec, experts=self.experts, evidence=Evidence.NEW_OPERATORS)
