"""Activations, for a model that runs module by module.

PyTorch computes a tensor's last elements by another formula, so there a token's bits would depend
on its place in the batch.
"""

from collections.abc import Callable

import torch
from torch import nn

from vllm_spyre.backend.cpu.kernels.linear import gelu, gelu_tanh
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Value
from vllm_spyre.backend.cpu.lang.kernel import Job, kernel
from vllm_spyre.backend.cpu.lang.launch import run_step
from vllm_spyre.backend.cpu.lang.pointers import Rows
from vllm_spyre.backend.cpu.processor import processor


def _sigmoid(value: Value) -> Value:
    return ir.value_of(1.0) / (ir.exp(value * -1.0) + 1.0)


def _mish(value: Value) -> Value:
    power = ir.exp(ir.minimum(value, 20.0))
    rise = power * (power + 2.0)
    return value * (rise / (rise + 2.0))


# By the name of the module's class. ReLU is exact as it is.
FORMULAS: dict[str, Callable[[Value], Value]] = {
    "SiLU": lambda value: value * _sigmoid(value),
    "GELU": gelu,
    "GELUTanh": gelu_tanh,
    "Mish": _mish,
    "Sigmoid": _sigmoid,
    "Tanh": lambda value: _sigmoid(value * 2.0) * 2.0 - 1.0,
}


@kernel
def activate(job: Job, source: Rows, target: Rows, name: str) -> None:
    lanes = processor().lanes
    whole = source.width // lanes * lanes
    for row in job.share(job.rows):
        for start, stop, step in ((0, whole, lanes), (whole, source.width, 1)):
            for column in ir.loop(start, stop, step):
                (target[row] + column).store(FORMULAS[name]((source[row] + column).load(step)))


class KernelActivation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        source = hidden.reshape(-1, hidden.shape[-1]).contiguous()
        target = torch.empty_like(source)
        run_step(activate(source, target, self.name), len(source))
        return target.view(hidden.shape)


def swap_activations(model: nn.Module) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if (name := type(module).__name__) in FORMULAS:
            model.set_submodule(path, KernelActivation(name))
