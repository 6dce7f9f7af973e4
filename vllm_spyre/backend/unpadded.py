"""A paged program that computes no padding, and lets no stray index reach a kernel."""

import torch

from vllm_spyre.backend.inputs import Dim, Forward, Inputs, KVCache, PagedInputs
from vllm_spyre.backend.program import Program, Resources
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import DeviceError
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits


class UnpaddedProgram(Program):
    def __init__(
        self, forward: Forward, resources: Resources, deployment: Deployment[PagedLimits]
    ) -> None:
        super().__init__(forward, resources)
        self._limits, self._vocab_size = deployment.limits, deployment.model.vocab_size
        self._slots = deployment.adapters.slots if deployment.adapters else 0

    def run(self, inputs: Inputs, cache: KVCache | None) -> tuple[torch.Tensor, KVCache | None]:
        return super().run(self._for_kernels(inputs), cache)

    def _for_kernels(self, inputs: Inputs) -> PagedInputs:
        assert isinstance(inputs, PagedInputs)
        if inputs.is_prefill:
            inputs = _UnpaddedChunk.of(inputs)
        # Kernels check no index, so a bad one would write outside the cache.
        checks = [
            ("Position", inputs.position_ids, self._limits.max_model_len),
            ("Block", inputs.block_table, self._limits.pool_blocks),
            ("Slot", inputs.slot_mapping, self._limits.pool_blocks * BLOCK_SIZE),
        ]
        if inputs.tokens.ndim == 2:
            checks.append(("Token", inputs.tokens, self._vocab_size))
        if inputs.adapter_ids is not None:
            checks.append(("Adapter", inputs.adapter_ids, self._slots + 1))
        for name, indices, count in checks:
            for row in indices.flatten(1).tolist():
                if min(row) < 0 or max(row) >= count:
                    raise DeviceError(f"{name}s {row} are not all between 0 and {count - 1}.")
        return inputs


class _UnpaddedChunk(PagedInputs):
    @classmethod
    def of(cls, chunk: PagedInputs) -> PagedInputs:
        fresh = slice(chunk.fresh.start, chunk.fresh.stop)
        tensors = {
            name: tensor[:, fresh] if Dim.TOKENS in dims else tensor
            for name, tensor, dims in chunk.tensors()
        }
        right_padding = chunk.position_ids.shape[1] - fresh.stop
        tensors["current_tkv_mask"] = chunk.current_tkv_mask - right_padding
        return cls(**tensors, fresh=range(len(chunk.fresh)), wanted=chunk.wanted)

    @property
    def last_n_tokens(self) -> int:
        return max(self.wanted, 1)  # 0 would mean all
