"""Runs a model as it is."""

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.eager.packed_attention import use_packed_attention
from vllm_spyre.backend.program import Program
from vllm_spyre.backend.unpadded import UnpaddedProgram


class EagerBackend(Backend):
    def build(self, model: torch.nn.Module) -> Program:
        if not (self.deployment.mode.generates or self.deployment.pads_inputs):
            use_packed_attention(model)
        if self.deployment.mode.is_paged and any(self.deployment.limits.groups.windows):
            # The earlier tokens that pad a chunk would read blocks that were given back.
            return UnpaddedProgram(model, self.new_resources(), self.deployment)
        return Program(model, self.new_resources())
