"""Runs a model as one list of kernels where it can, and module by module elsewhere."""

import torch

from vllm_spyre.backend.cpu import CPU_PAGED, HEAD_MULTIPLE
from vllm_spyre.backend.cpu.kernels.activations import swap_activations
from vllm_spyre.backend.cpu.lang.launch import Team
from vllm_spyre.backend.cpu.lowering.encoder import EncoderPipeline, EncoderPlan
from vllm_spyre.backend.cpu.lowering.experts import KernelExperts
from vllm_spyre.backend.cpu.lowering.fusion import Fusion
from vllm_spyre.backend.cpu.lowering.fx_graph import trace
from vllm_spyre.backend.cpu.lowering.modules import PLAIN_LINEARS, Packer
from vllm_spyre.backend.cpu.lowering.pipeline import KernelPipeline
from vllm_spyre.backend.cpu.lowering.plan import NoKernelError, Plan
from vllm_spyre.backend.cpu.processor import choose, processor
from vllm_spyre.backend.cpu.program import FusedEncoderProgram, FusedProgram
from vllm_spyre.backend.cpu.self_test import failing_kernel
from vllm_spyre.backend.eager import TORCH_PAGED
from vllm_spyre.backend.eager.backend import EagerBackend
from vllm_spyre.backend.program import Program
from vllm_spyre.backend.unpadded import UnpaddedProgram
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.quantized import quantize_module, restore_weights
from vllm_spyre.models.mixture import mixtures

logger = get_logger(__name__)


class CpuBackend(EagerBackend):
    def build(self, model: torch.nn.Module) -> Program:
        logger.info("Packing the weights, and compiling kernels for %s.", processor().name)
        if self.deployment.settings.cpu_weights:  # any that the loader left unrounded
            for module in model.modules():
                if type(module) in PLAIN_LINEARS:
                    quantize_module(module)
        if not self._kernels_work(model):
            return self._plain_program(model)
        if plan := self._plan(model):
            return self._fused_program(model, plan)
        packer = Packer(model)
        for mixture in mixtures(model):
            mixture.experts = KernelExperts(mixture.experts, packer)
        packer.swap_linears()
        packer.widen_the_rest()
        if self.attention.paged:
            swap_activations(model)
            return UnpaddedProgram(model, self.new_resources(), self.deployment)
        return super().build(model)

    def _kernels_work(self, model: torch.nn.Module) -> bool:
        failed = failing_kernel(model, self.deployment)
        if failed and (plainer := processor().plainer()):
            logger.warning(
                "The CPU kernel for %s failed its self-test on %s: going without its special "
                "instructions, which is slower.",
                failed,
                processor().name,
            )
            choose(plainer)
            failed = failing_kernel(model, self.deployment)
        if failed:
            logger.warning(
                "The CPU kernel for %s failed its self-test on %s: using plain PyTorch, which is "
                "slower, and holds weights in float32.",
                failed,
                processor().name,
            )
        return not failed

    def _plain_program(self, model: torch.nn.Module) -> Program:
        if self.deployment.kv_dtype not in TORCH_PAGED.kv_dtypes:
            raise ConfigError(
                f"Plain PyTorch cannot read a {self.deployment.kv_dtype} KV cache, and a CPU "
                "kernel failed its self-test. Remove --kv-cache-dtype."
            )
        restore_weights(model)
        if self.attention is CPU_PAGED:
            self.attention = TORCH_PAGED
        return super().build(model.float())

    def _plan(self, model: torch.nn.Module) -> Plan | None:
        deployment = self.deployment
        try:
            if not deployment.mode.generates:
                return EncoderPlan(model)
            if self.attention is CPU_PAGED and deployment.tensor_parallel == 1:
                if deployment.model.layer_caches:
                    raise NoKernelError("layers that differ")
                if deployment.head_size % HEAD_MULTIPLE:
                    raise NoKernelError(f"heads of {deployment.head_size} in one list")
                graph = trace(model, deployment.model.layers, deployment.limits.max_model_len)
                return Fusion(graph, deployment.head_size)
        except NoKernelError as missing:
            logger.info("The CPU kernels do not cover %s: running module by module.", missing)
        return None

    def _fused_program(self, model: torch.nn.Module, plan: Plan) -> Program:
        deployment, resources = self.deployment, self.new_resources()
        # A vision tower needs PyTorch's threads, so there the kernels borrow them.
        has_team = deployment.settings.update_thread_config and not deployment.model.takes_images
        team = Team(torch.get_num_threads()) if has_team else None
        if deployment.threads:
            team = Team(deployment.threads)
        program: Program
        if isinstance(plan, Fusion):
            pipeline = KernelPipeline(model, plan, deployment.limits, resources, team)
            program = FusedProgram(pipeline, resources, deployment)
        else:
            assert isinstance(plan, EncoderPlan)
            longest = deployment.limits.max_model_len
            encoder = EncoderPipeline(model, plan, longest, resources.workspace, team)
            program = FusedEncoderProgram(encoder, resources)
        if team and not deployment.threads:
            # PyTorch is left only sampling, after which its threads would spin on the team's cores.
            torch.set_num_threads(1)
        return program
