"""The tuned back end."""

import torch

from vllm_spyre.backend.base import Backend, Program


class CpuBackend(Backend):
    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32

    def prepare(self, model: torch.nn.Module) -> Program:
        return model.float()
