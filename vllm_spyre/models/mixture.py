"""The modules of a mixture of experts. A back end may put its own in the place of `Experts`."""

from dataclasses import replace
from typing import Any

import torch
from fms.distributed.tensorparallel import reduce_from_tensor_model_parallel_region
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.functional import linear

from vllm_spyre.deployment import ExpertSpec


class Router(nn.Module):
    """Not a linear layer, so that it is never rounded: a small error would change the choice."""

    def __init__(self, spec: ExpertSpec, hidden: int) -> None:
        super().__init__()
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.count, hidden))

    def forward(self, hidden: Tensor, gains: Tensor | None) -> Tensor:
        """Each expert's share in each token's result, which is 0 unless it is chosen."""
        scores = linear(hidden, self.weight)
        best, chosen = scores.topk(self.spec.chosen)
        shares = best.softmax(-1) if self.spec.normalizes else scores.softmax(-1).gather(-1, chosen)
        shares = torch.zeros_like(scores).scatter(-1, chosen, shares)
        return shares if gains is None else shares * gains


class Expert(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(hidden, width, bias=False) for _ in range(2))
        self.down = nn.Linear(width, hidden, bias=False)


class Experts(nn.Module):
    """Each expert computes only its own tokens, so the shapes depend on the text."""

    def __init__(self, spec: ExpertSpec, hidden: int, activation: nn.Module) -> None:
        super().__init__()
        self.spec, self.hidden, self.activation = spec, hidden, activation
        self.router = Router(spec, hidden)
        self.each: Any = nn.ModuleList(Expert(hidden, spec.width) for _ in range(spec.count))
        self.per_expert_scale = nn.Parameter(torch.empty(spec.count)) if spec.has_gains else None

    def forward(self, hidden: Tensor, for_router: Tensor) -> Tensor:
        shares = self.router(for_router, self.per_expert_scale).flatten(0, -2)
        tokens = hidden.flatten(0, -2)
        mixed = torch.zeros_like(tokens)
        for number in shares.any(0).nonzero()[:, 0].tolist():
            expert, rows = self.each[number], shares[:, number].nonzero()[:, 0]
            own = tokens[rows]
            result = expert.down(self.activation(expert.gate(own)) * expert.up(own))
            mixed.index_add_(0, rows, result * shares[rows, number, None])
        return mixed.view_as(hidden)


class MaskedExperts(nn.Module):
    """For fixed shapes: all experts side by side as one wide MLP, which every token passes."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.count, self.activation = experts.spec.count, experts.activation
        self.router, self.per_expert_scale = experts.router, experts.per_expert_scale
        self.gate, self.up, self.down = (
            nn.Parameter(
                torch.cat([getattr(each, name).weight for each in experts.each], dim), False
            )
            for name, dim in (("gate", 0), ("up", 0), ("down", 1))
        )

    def forward(self, hidden: Tensor, for_router: Tensor) -> Tensor:
        shares = self.router(for_router, self.per_expert_scale)
        gates = self.activation(linear(hidden, self.gate)).unflatten(-1, (self.count, -1))
        # Masked first, since in an expert that is not chosen the product may overflow fp16.
        inner = (gates * shares.unsqueeze(-1)).flatten(-2) * linear(hidden, self.up)
        return linear(inner, self.down)


class Mixture(nn.Module):
    def __init__(
        self, spec: ExpertSpec, hidden: int, activation: nn.Module, shared: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.experts: Any = Experts(spec, hidden, activation)
        self.shared = shared
        self._group: ProcessGroup | None = None

    def to_tp(self, group: ProcessGroup) -> "Mixture":
        """Each rank has the router, and some columns of every expert. FMS shards the shared one."""
        whole = self.experts
        part = replace(whole.spec, width=whole.spec.width // group.size())
        self.experts, self._group = Experts(part, whole.hidden, whole.activation), group
        return self

    def forward(self, hidden: Tensor, for_router: Tensor | None = None) -> Any:
        shared = None if self.shared is None else self.shared(hidden)
        mixed = self.experts(hidden, hidden if for_router is None else for_router)
        if self._group is not None:
            mixed = reduce_from_tensor_model_parallel_region(mixed, self._group)
        return mixed if shared is None else mixed + shared


def mixtures(model: nn.Module) -> list[Mixture]:
    return [module for module in model.modules() if isinstance(module, Mixture)]
