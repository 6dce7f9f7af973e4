"""Programs that run as one list of kernels."""

import torch

from vllm_spyre.backend.inputs import Inputs, KVCache
from vllm_spyre.backend.program import Program
from vllm_spyre.backend.unpadded import UnpaddedProgram


class FusedProgram(UnpaddedProgram):
    """Its `forward` is a KernelPipeline, which is bound to the cache."""

    def run(self, inputs: Inputs, cache: KVCache | None) -> tuple[torch.Tensor, KVCache | None]:
        return self.forward(self._for_kernels(inputs)), cache


class FusedEncoderProgram(Program):
    """Its `forward` is an EncoderPipeline."""

    def run(self, inputs: Inputs, cache: KVCache | None) -> tuple[torch.Tensor, None]:
        return self.forward(inputs), None
