"""What windows save, worked out by hand for Gemma 4 31B."""

import pytest
import transformers

from harness.gemma import GLOBAL, WINDOWED
from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.config.resolve import resolve
from vllm_spyre.config.summary import summarise
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.registry import describe_model
from vllm_spyre.shapes import CacheGroups

KIB, GIB = 2**10, 2**30
LARGEST = transformers.Gemma4TextConfig(
    hidden_size=5376,
    intermediate_size=21504,
    num_hidden_layers=60,
    layer_types=([WINDOWED] * 5 + [GLOBAL]) * 10,
    sliding_window=1024,
    num_attention_heads=32,
    num_key_value_heads=16,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
)


def deploy(backend="cpu", length=32768, **flags):
    environ = {"VLLM_SPYRE_DYNAMO_BACKEND": backend, "VLLM_SPYRE_CARD_MEMORY_GB": "1000"}
    flags = Flags(length, length, **{"kv_cache_dtype": "float16", **flags})
    return resolve(describe_model(LARGEST), flags, Machine(1000 * GIB, None, environ))


@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_a_request_holds_its_windows_and_one_whole_context(backend):
    deployment = deploy(backend, kv_cache_memory_bytes=32 * GIB)
    limits = deployment.limits
    assert limits.groups.windows == (1024,) * 10 + (None,)
    assert deployment.pool_block_bytes == 64 * 80 * KIB
    assert limits.blocks_of_a_request == 10 * (16 + 8 + 1) + 512
    assert memory_budget(deployment, limits).kv_cache == 595 * 64 * 880 * KIB
    assert "holds 3.72 GiB and not 27.50 GiB, and the cache holds 8 of" in summarise(deployment)


def test_the_smallest_cache_holds_one_request():
    assert deploy(num_gpu_blocks_override=70).limits.pool_blocks == 770
    with pytest.raises(ConfigError, match="needs a KV cache of 70 blocks"):
        deploy(num_gpu_blocks_override=69)


def test_a_block_of_fp8_is_padded_to_the_larger_group():
    deployment = deploy(kv_cache_dtype="fp8")
    assert deployment.pool_block_bytes == 64 * 2 * 5 * 16 * 257
    assert deployment.limits.groups.padding == 64 * 2 * (5 * 16 * 257 - 10 * 4 * 513)


@pytest.mark.parametrize(
    "flags", [{"backend": "emulator"}, {"length": 1536}, {"disable_hybrid_kv_cache_manager": True}]
)
def test_where_whole_contexts_are_kept(flags):
    deployment = deploy(**flags)
    assert deployment.limits.groups == CacheGroups()
    assert "windows:" not in summarise(deployment)
