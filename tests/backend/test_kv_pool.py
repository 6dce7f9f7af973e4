"""Groups of layers in one pool give the bits that separate caches give, in every format."""

from dataclasses import replace

import pytest
import torch
import transformers

from harness.decoders import deployment_for, load_model
from harness.gemma import SMALL_KIND, save_gemma_text
from harness.reference import random_tokens
from tests.support.freed_blocks import spoil
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.config.limits.cache_groups import group_layers
from vllm_spyre.deployment import FP8, NVFP4
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.shapes import PAD_BLOCK, CacheGroups

TOKENS = random_tokens(321)


def logits_with(groups, folder, config, deployment):
    deployment = replace(deployment, limits=replace(deployment.limits, groups=groups))
    decoder = PagedDecoder(load_model(folder, config, deployment), create_backend(deployment))
    spoil(decoder._program.cache, slice(None))

    def blocks(start):
        kept = [(start + 1 - window) // 64 if window else 0 for window in groups.windows]
        ids = enumerate(decoder.scratch_blocks(6))
        return [b if at // len(kept) >= kept[at % len(kept)] else PAD_BLOCK for at, b in ids]

    chunks = [(0, 128), (128, 256), (256, 319)]
    logits = [decoder.prefill(TOKENS, *chunk, blocks(chunk[0])).clone() for chunk in chunks]
    return torch.cat([*logits, decoder.decode(TOKENS[319:], [319, 320], [blocks(319)] * 2)])


@pytest.mark.parametrize(("backend", "kv_dtype"), [("cpu", FP8), ("cpu", NVFP4), ("eager", FP8)])
def test_small_formats(tmp_path, backend, kv_dtype):
    folder = save_gemma_text(tmp_path, **SMALL_KIND)
    config = transformers.AutoConfig.from_pretrained(folder)
    deployment = deployment_for(config, backend, max_model_len=1024, kv_dtype=kv_dtype)
    groups = group_layers(deployment, deployment.limits)
    assert groups.windows == (100, None) and groups.padding
    pooled, whole = (logits_with(g, folder, config, deployment) for g in (groups, CacheGroups()))
    torch.testing.assert_close(pooled, whole, atol=0 if backend == "cpu" else 1e-4, rtol=0)
