"""The NVFP4 cache beside other features, against transformers with a cache that rounds as it does.

A last bit's difference can move a number to another of its 15 values. So an answer must lie far
nearer to that reference than to the unrounded one, and answers on one engine must be equal.
"""

from unittest import mock

import pytest
import torch
import transformers
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

from harness.adapters import lora_requests, peft_logprobs, save_adapter
from harness.commands import SMALL_FLAGS
from harness.decoders import last_logprobs, start_decoder
from harness.drafts import drafted_by, fix_costs
from harness.engines import SMALL, generate, greedy, make_llm
from harness.gemma import SMALL_KIND, save_gemma_text
from harness.reference import random_tokens
from harness.server import serve
from harness.tiny_models import save_decoder
from tests.support.kernels import needs_kernels, on_processor
from tests.support.nvfp4 import as_nvfp4, outer_scales
from vllm_spyre.backend.cpu.lang import kernel
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.deployment import NVFP4
from vllm_spyre.errors import ConfigError

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its heads have two groups."""
    return save_decoder(tmp_path_factory.mktemp("llama"), head_dim=32)


def rounded_logprobs(model, tokens, adapter=None, interleaves_keys=True):
    """FMS puts the two numbers that RoPE turns together side by side, which changes the groups."""
    update = transformers.DynamicCache.update

    def rounding(cache, keys, values, *others, **options):
        order = torch.arange(keys.shape[-1])
        order = order.view(2, -1).T.flatten() if interleaves_keys else order
        keys = as_nvfp4(keys[..., order])[..., order.argsort()]
        return update(cache, keys, as_nvfp4(values), *others, **options)

    with mock.patch.object(transformers.DynamicCache, "update", rounding):
        return peft_logprobs(model, adapter, tokens)


def assert_rounded(model, prompt, tokens, scores, adapter=None):
    whole, chosen = [*prompt, *tokens[:-1]], (range(-len(tokens), 0), list(tokens))
    error, rounding = (
        (torch.tensor(scores) - logprobs[chosen]).abs().mean()
        for logprobs in (
            rounded_logprobs(model, whole, adapter),
            peft_logprobs(model, adapter, whole),
        )
    )
    assert error < rounding / 3


def answer_of(output):
    (answer,) = output.outputs
    tokens = list(answer.token_ids)
    return tokens, [step[t].logprob for step, t in zip(answer.logprobs, tokens, strict=True)]


def test_the_reference_is_vllms_format():
    heads = torch.randn(50, 64, generator=torch.manual_seed(0)) * torch.rand(50, 64) ** 4
    outer = torch.from_numpy(outer_scales(heads.numpy()))
    numbers, scales = ref_nvfp4_quant(heads * outer, torch.tensor(1.0), 16)
    assert torch.equal(as_nvfp4(heads), numbers * scales.repeat_interleave(16, -1) / outer)


def test_prefix_hits_preemption_drafts_and_adapters_change_no_answer(llama, tmp_path):
    (lora,) = lora_requests({"one": save_adapter(llama, tmp_path)})
    flags = {**SMALL, "max_model_len": 448, "num_gpu_blocks_override": 8, "enable_lora": True}
    flags |= {"speculative_config": drafted_by(llama, 3), "disable_log_stats": False}
    llm = make_llm(llama, "cpu", kv_cache_dtype="nvfp4", **flags)
    fix_costs(llm)
    prompts = [random_tokens(length, seed=4) for length in (3, 60, 64, 125)]
    loras, alone = [None, lora, None, lora], []
    for prompt, own in zip(prompts, loras, strict=True):
        alone.append(answer_of(generate(llm, [prompt], greedy(80), own)[0]))
        assert_rounded(llama, prompt, *alone[-1], own and own.lora_path)
    (again,) = generate(llm, prompts[-1:], greedy(80), lora)
    assert (again.num_cached_tokens, answer_of(again)) == (64, alone[-1])
    assert list(map(answer_of, generate(llm, prompts, greedy(80), loras))) == alone
    counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] > 0
    assert counts["vllm:spec_decode_num_accepted_tokens"] > 0


@pytest.mark.large
def test_two_ranks(llama):
    prompt = random_tokens(150)
    with serve(llama, *SMALL_FLAGS, "-tp", 2, "--kv-cache-dtype", "nvfp4", backend="cpu") as server:
        body = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", prompt=prompt, temperature=0, **body)
    (choice,) = reply.json()["choices"]
    assert_rounded(llama, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_gemma_4s_windows_and_shared_caches(tmp_path):
    folder, tokens = save_gemma_text(tmp_path, **SMALL_KIND), random_tokens(200)
    with on_processor(processor().plainer() or processor()):  # so that queries are not rounded
        decoder = start_decoder(folder, "cpu", kv_dtype=NVFP4)
        (actual,) = last_logprobs(decoder, [tokens], steps=20)
    error = (actual - rounded_logprobs(folder, tokens, interleaves_keys=False)[-20:]).abs().mean()
    assert error < (actual - peft_logprobs(folder, None, tokens)[-20:]).abs().mean() / 3
    allocated = sum(tensor.nbytes for layer in decoder._program.cache for tensor in layer)
    # Two KV heads, in two layers with heads of 16 and in one with heads of 32.
    assert allocated == decoder.backend.deployment.limits.num_blocks * 64 * 2 * 2 * (10 + 10 + 19)


def test_a_start_without_kernels_is_refused(llama):
    with (
        mock.patch.object(kernel, "compiled", side_effect=RuntimeError("no such instruction")),
        on_processor(processor()),
        pytest.raises(ConfigError, match="Remove --kv-cache-dtype"),
    ):
        start_decoder(llama, "cpu", kv_dtype=NVFP4)
