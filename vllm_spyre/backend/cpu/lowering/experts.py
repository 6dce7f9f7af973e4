"""The kernel calls of a mixture of experts: within a model's list, or as a module by themselves."""

from typing import Any

import torch
from torch import nn

from vllm_spyre.backend.cpu.kernels import experts as kernels
from vllm_spyre.backend.cpu.kernels.experts import PackedExperts
from vllm_spyre.backend.cpu.kernels.formats import Format, Pairs, panel_width
from vllm_spyre.backend.cpu.kernels.linear import Activation, row_stride
from vllm_spyre.backend.cpu.kernels.weights import format_of
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps
from vllm_spyre.backend.cpu.lowering.modules import Packer
from vllm_spyre.backend.cpu.lowering.plan import Columns, Layers, Plan, Stack
from vllm_spyre.models.loading.quantized import set_weight
from vllm_spyre.models.mixture import Experts
from vllm_spyre.shapes import round_up


def plan_experts(
    plan: Plan,
    experts: Experts,
    source: Columns,
    for_router: Columns,
    target: Columns,
    addend: Columns | None = None,
    scale: float = 1.0,
    residual: Columns | None = None,
) -> None:
    """target = (experts(source) + addend) * scale + residual"""
    spec, chosen, gate = experts.spec, experts.spec.chosen, type(experts.activation).__name__
    # A gated pair is packed alike, whatever its activation.
    ups = Stack(tuple(Layers((each.gate, each.up), Activation.SWIGLU) for each in experts.each))
    downs = Stack(tuple(Layers((each.down,)) for each in experts.each))
    up_format, down_format = _one_format(ups), _one_format(downs)

    def visits(width: int, dtype: torch.dtype = torch.float32) -> Columns:
        return Columns.new(chosen * row_stride(round_up(width, panel_width()), dtype), dtype)

    router = nn.Linear(experts.hidden, spec.count, bias=False, device="meta")
    set_weight(router, experts.router.weight.float())
    gains = None if experts.per_expert_scale is None else experts.per_expert_scale.detach().float()
    scores, shares = Columns.new(spec.count), Columns.new(chosen)
    choices, places = (Columns.new(chosen, torch.int64) for _ in range(2))
    bands = Columns.new(1 + chosen * kernels.BAND_WORDS, torch.int64)
    tallest = min(map(kernels.band_height, (up_format, down_format)))
    plan.linear(Layers((router,)), for_router, scores)
    plan.call(kernels.route, scores, choices, shares, gains, spec.normalizes)
    plan.call(kernels.sort_visits, choices, places, bands, spec.count, tallest)

    inputs, outputs = visits(up_format.input_width, up_format.input_dtype), visits(experts.hidden)
    inner = visits(spec.width, torch.bfloat16 if isinstance(down_format, Pairs) else torch.float32)
    plan.call(kernels.scatter, source, inputs, places, up_format)
    plan.call(PackedExperts.step, ups, inputs, inner, bands, chosen, gate)
    if inner.buffer.dtype != down_format.input_dtype:
        floats, inner = inner, visits(down_format.input_width, down_format.input_dtype)
        plan.call(kernels.prepare_visits, floats, inner, chosen, down_format)
    plan.call(PackedExperts.step, downs, inner, outputs, bands, chosen, None)
    plan.call(kernels.combine, outputs, target, places, shares, addend, scale, residual)


def _one_format(stack: Stack) -> Format:
    """One kernel reads all experts. If a checkpoint stores them unalike, they are restored."""
    modules = [module for layers in stack.each for module in layers.modules]
    if len(set(map(format_of, modules))) > 1:
        for module in modules:
            set_weight(module, module.weight.float())
    return format_of(modules[0])


def pack(packer: Packer, weights: Layers | Stack) -> Any:
    if isinstance(weights, Stack):
        return PackedExperts([pack(packer, layers) for layers in weights.each])
    return packer.pack(weights.modules, weights.activation)


class KernelExperts(nn.Module):
    """For a model that runs module by module."""

    def __init__(self, experts: Experts, packer: Packer) -> None:
        super().__init__()
        plan = Plan()
        ends = [Columns.new(experts.hidden) for _ in range(3)]
        self._source, self._for_router, self._target = ends
        plan_experts(plan, experts, self._source, self._for_router, self._target)
        self._calls = [
            (
                call.kernel,
                [pack(packer, a) if isinstance(a, Layers | Stack) else a for a in call.arguments],
            )
            for call in plan.calls
        ]

    def forward(self, hidden: torch.Tensor, for_router: torch.Tensor) -> torch.Tensor:
        given = {self._source: hidden, self._for_router: for_router}
        tensors = {key: each.flatten(0, -2).float().contiguous() for key, each in given.items()}
        rows = len(tensors[self._source])

        def resolve(argument: Any) -> Any:
            if not isinstance(argument, Columns):
                return argument
            if argument not in tensors:
                tensors[argument] = torch.empty(rows, argument.width, dtype=argument.buffer.dtype)
            return tensors[argument]

        steps = [kernel(*map(resolve, arguments)) for kernel, arguments in self._calls]
        Launch(Steps(steps), rows).run()
        return tensors[self._target].view(hidden.shape)
