"""Loads the model, and gives it the runner that the deployment calls for."""

import torch
import torch.distributed as dist
from vllm.config import VllmConfig

from vllm_spyre import download
from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.stagger import in_turns
from vllm_spyre.model.loading import load_decoder
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.continuous import ContinuousRunner
from vllm_spyre.runner.static import StaticRunner


def create_runner(config: VllmConfig, backend: Backend) -> tuple[ModelRunner, torch.nn.Module]:
    deployment, settings = backend.deployment, backend.settings
    hf_config = config.model_config.hf_config
    folder = download.weights_folder(config)
    if deployment.mode == "pooling":
        from vllm_spyre.model.encoder import load_encoder
        from vllm_spyre.runner.pooling import PoolingRunner

        encoder = load_encoder(folder, hf_config, deployment)
        return PoolingRunner(config, encoder, backend), encoder

    adapter = download.adapter_folder(config, settings.lora_adapter)
    group = dist.group.WORLD if deployment.tensor_parallel > 1 else None
    with in_turns(settings.max_load_processes):
        model = load_decoder(folder, hf_config, deployment, group=group, adapter=adapter)
    runner = ContinuousRunner if deployment.mode == "continuous" else StaticRunner
    return runner(config, model, backend), model
