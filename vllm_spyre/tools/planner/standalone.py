"""A deployment's scheduler with no engine around it, built as the engine would build it."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_spyre.config.limits.costs import priced
from vllm_spyre.deployment import Costs, Deployment
from vllm_spyre.scheduler.base import PlannedScheduler
from vllm_spyre.scheduler.resources.blocks import GivenGroups, describe_groups
from vllm_spyre.shapes import BLOCK_SIZE
from vllm_spyre.tools.planner.drafting import DrafterFigures


class CardConfig:
    """A deployment on cards that need not be here. Only a `Replica` reads vLLM's own config."""

    def __init__(self, vllm_config: VllmConfig, drafter: DrafterFigures | None = None) -> None:
        self.vllm_config, self.drafter = vllm_config, drafter
        self.deployment = Deployment.stored_in(vllm_config.additional_config)
        self.max_model_len: int = vllm_config.model_config.max_model_len

    @property
    def caches_prefixes(self) -> bool:
        return self.deployment.mode.is_paged and self.vllm_config.cache_config.enable_prefix_caching

    def with_scheduler_costs(self, costs: Costs) -> "CardConfig":
        config, limits = copy(self.vllm_config), priced(self.deployment.limits, costs)
        config.additional_config = dict(config.additional_config)
        replace(self.deployment, limits=limits, costs=costs).store_in(config.additional_config)
        return CardConfig(config, self.drafter)

    def without_prefix_caching(self) -> "CardConfig":
        config = copy(self.vllm_config)
        config.cache_config = copy(config.cache_config)
        config.cache_config.enable_prefix_caching = False
        return CardConfig(config, self.drafter)


def create_scheduler(config: VllmConfig) -> PlannedScheduler:
    config = copy(config)
    # A router would take made-up blocks for real ones, and a server may need the port.
    config.kv_events_config = config.ec_events_config = None
    deployment = Deployment.stored_in(config.additional_config)
    groups, blocks = [], 1
    if deployment.mode.is_paged:
        groups = GivenGroups().get_kv_cache_groups(config, describe_groups(deployment))
        blocks = deployment.limits.pool_blocks
    config.cache_config.num_gpu_blocks = blocks
    scheduler: PlannedScheduler = resolve_obj_by_qualname(config.scheduler_config.scheduler_cls)(
        config, KVCacheConfig(blocks, [], groups), StructuredOutputManager(config), BLOCK_SIZE
    )
    return scheduler


class RequestMaker:
    def __init__(self, config: VllmConfig) -> None:
        self._hasher = None
        if config.cache_config.enable_prefix_caching:
            hash_fn = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
            init_none_hash(hash_fn)
            self._hasher = get_request_block_hasher(BLOCK_SIZE, hash_fn)

    def __call__(
        self,
        request_id: str,
        prompt: list[int] | np.ndarray,
        params: SamplingParams | PoolingParams,
        **fields: Any,
    ) -> Request:
        either = (params, None) if isinstance(params, SamplingParams) else (None, params)
        return Request(request_id, prompt, *either, block_hasher=self._hasher, **fields)
