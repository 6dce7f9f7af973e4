"""The card's path, on the emulated device."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from vllm_spyre.backend.attention import Variant
from vllm_spyre.backend.emulator.device import Device
from vllm_spyre.backend.emulator.ghost import as_ghosts, without_ghosts
from vllm_spyre.backend.emulator.pacing import Pacer
from vllm_spyre.backend.inputs import Inputs, KVCache
from vllm_spyre.backend.program import Program
from vllm_spyre.backend.sendnn.program import CompiledProgram
from vllm_spyre.backend.sendnn.tracing import TracingBackend
from vllm_spyre.deployment import Deployment


class EmulatedProgram(CompiledProgram):
    pacer: Pacer | None = None

    def run(self, inputs: Inputs, cache: KVCache | None) -> tuple[torch.Tensor, KVCache | None]:
        with self.pacer.call(inputs) if self.pacer and not self._is_tracing() else nullcontext():
            output, cache = super().run(inputs, cache and without_ghosts(cache))
            return output, cache and as_ghosts(cache)


class EmulatorBackend(TracingBackend):
    """Like a card, the device holds the KV cache of one decoder."""

    program_class = EmulatedProgram
    device_class = Device

    def __init__(self, deployment: Deployment, attention: Variant) -> None:
        super().__init__(deployment, attention)
        min_batch = deployment.limits.min_batch if attention.paged else 1
        slots = deployment.adapters.slots if deployment.adapters else 0
        self.device = self.device_class(self.variables, min_batch, slots)
        # Dynamo holds on to every back end for good, so the device outlives the engine.
        weakref.finalize(self, self.device.release)
        costs = deployment.emulator_costs
        self.pacer = Pacer(costs, deployment.limits.max_prefill_tokens) if costs else None

    def build(self, model: torch.nn.Module) -> Program:
        program = super().build(model)
        assert isinstance(program, EmulatedProgram)
        program.pacer = self.pacer
        return program

    def seal(self) -> None:
        super().seal()
        # Warm-up's calls also load the weights, and other ranks' calls also wait for the first.
        if self.pacer:
            self.pacer.warns = self.deployment.tensor_parallel == 1 or dist.get_rank() == 0

    def open_compiler(self) -> Callable[..., Any]:
        return self.device.compile

    def warmup_mode(self) -> AbstractContextManager[object]:
        return self.device.warmup_mode()
