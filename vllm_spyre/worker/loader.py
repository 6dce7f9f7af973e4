"""Loads the model, and gives it the runner that its mode calls for."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import VllmConfig

from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.registry import create_backend, speed_up_tower
from vllm_spyre.backend.stagger import in_turns
from vllm_spyre.config.checkpoint import download
from vllm_spyre.config.drafter import draft_checkpoint
from vllm_spyre.deployment import Deployment, Mode
from vllm_spyre.execute.encoder import BatchEncoder
from vllm_spyre.execute.image_queue import ImageQueue
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.execute.static import StaticDecoder
from vllm_spyre.execute.vision import VisionDecoder
from vllm_spyre.models.loading.decoder import load_decoder
from vllm_spyre.models.loading.encoder import load_encoder
from vllm_spyre.models.loading.vision_tower import VisionTower
from vllm_spyre.models.loading.weights import open_weights
from vllm_spyre.models.registry import decoder_of, encoder_of, vision_model_of
from vllm_spyre.runner.adapters import AdapterTable
from vllm_spyre.runner.base import ModelRunner
from vllm_spyre.runner.continuous import ContinuousRunner
from vllm_spyre.runner.generation import TokenChoice
from vllm_spyre.runner.multimodal import VisionRunner
from vllm_spyre.runner.poolers import create_pooler
from vllm_spyre.runner.pooling import PoolingRunner
from vllm_spyre.runner.static import StaticRunner
from vllm_spyre.sampling.sampler import Sampler
from vllm_spyre.speculation.ngram import NgramProposer
from vllm_spyre.speculation.proposer import NoDrafts, Proposer
from vllm_spyre.speculation.threaded import ModelProposer, OtherRank

Loaded = tuple[ModelRunner, torch.nn.Module]


def create_runner(config: VllmConfig, backend: Backend) -> Loaded:
    return _LOADERS[backend.deployment.mode](config, backend)


def _continuous(config: VllmConfig, backend: Backend) -> Loaded:
    deployment, model_config = backend.deployment, config.model_config
    model, choice = _load_decoder(config, deployment)
    decoder = decoder_of(model_config.hf_config)
    adapters = AdapterTable(model, decoder, deployment) if deployment.adapters else None
    if not deployment.model.takes_images:
        return ContinuousRunner(choice, PagedDecoder(model, backend), backend, adapters), model
    # Before the tower, since its self-test may choose plainer kernels, with another layout.
    paged, queue = VisionDecoder(model, backend), None
    needs_tower = model_config.supports_multimodal_inputs and not deployment.refuses_images
    if choice.sampler and needs_tower:  # on the first rank alone
        family = vision_model_of(model_config.hf_config)
        tower = VisionTower(
            family, download.weights_folder(config), partial(speed_up_tower, deployment)
        )
        queue = ImageQueue(tower, backend.activation_dtype, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
    return VisionRunner(choice, paged, backend, adapters, queue), model


def _static(config: VllmConfig, backend: Backend) -> Loaded:
    model, choice = _load_decoder(config, backend.deployment)
    return StaticRunner(choice, StaticDecoder(model, backend), backend), model


def _pooling(config: VllmConfig, backend: Backend) -> Loaded:
    family = encoder_of(config.model_config.hf_config)
    model = load_encoder(family, download.weights_folder(config), backend.deployment)
    pooler = create_pooler(config, model)
    return PoolingRunner(pooler, BatchEncoder(model.backbone, family, backend), backend), model


def _load_decoder(
    config: VllmConfig, deployment: Deployment
) -> tuple[torch.nn.Module, TokenChoice]:
    decoder, settings = decoder_of(config.model_config.hf_config), deployment.settings
    folder = download.weights_folder(config)
    adapter = download.adapter_folder(config, settings.lora_adapter)
    group = dist.group.WORLD if deployment.tensor_parallel > 1 else None
    with in_turns(settings.max_load_processes):
        model = load_decoder(open_weights(decoder, folder, adapter), deployment, group)
    return model, token_choice(config, is_first_rank=group is None or group.rank() == 0)


def token_choice(config: VllmConfig, is_first_rank: bool) -> TokenChoice:
    sampler, proposer = Sampler(config) if is_first_rank else None, _proposer(config, is_first_rank)
    return TokenChoice(sampler, proposer, config.model_config.logprobs_mode)


def _proposer(config: VllmConfig, is_first_rank: bool) -> Proposer:
    deployment = Deployment.stored_in(config.additional_config)
    if not (config.speculative_config and deployment.backend.runs_programs):
        return NoDrafts()
    if not is_first_rank:
        return OtherRank() if deployment.drafter else NoDrafts()
    if not (deployment.drafter and (checkpoint := draft_checkpoint(config))):
        asked = config.speculative_config
        sizes = asked.prompt_lookup_min, asked.prompt_lookup_max
        return NgramProposer(*sizes, asked.num_speculative_tokens)
    decoder = decoder_of(checkpoint.model_config.hf_config)
    weights = open_weights(decoder, download.weights_folder(checkpoint), None)
    model = load_decoder(weights, deployment.drafter)
    paged = PagedDecoder(model, create_backend(deployment.drafter))
    return ModelProposer(paged, patience=deployment.settings.stall_seconds / 2)


_LOADERS: dict[Mode, Callable[[VllmConfig, Backend], Loaded]] = {
    Mode.CONTINUOUS: _continuous,
    Mode.STATIC: _static,
    Mode.POOLING: _pooling,
}
