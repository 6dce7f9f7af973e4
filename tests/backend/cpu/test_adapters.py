"""Adapters inside the compiled plan, against PEFT."""

from pathlib import Path

import pytest
import torch
import transformers

from harness.adapters import VOCABULARY, peft_logprobs, save_adapter, save_unlike_adapters
from harness.decoders import deployment_for, load_model
from harness.reference import random_tokens
from harness.tiny_models import FAMILIES, VOCAB_SIZE, save_decoder
from vllm_spyre.backend.cpu.program import FusedProgram
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.deployment import AdapterLimits
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.models.loading.lora import Adapter, adaptable
from vllm_spyre.models.loading.low_rank import AdapterSlots
from vllm_spyre.models.registry import decoder_of
from vllm_spyre.settings import Settings

PROMPTS = [random_tokens(length) for length in (30, 5, 63, 17, 40)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def paths(base, tmp_path_factory):
    """By slot. The last is wider than a vector."""
    folder = tmp_path_factory.mktemp("adapters")
    unlike = save_unlike_adapters(base, folder).values()
    return [None, *unlike, save_adapter(base, folder / "wide", seed=9, r=21, lora_alpha=20)]


@pytest.mark.parametrize(
    ("dtype", "weights", "tolerance"),
    [("float32", None, 1e-4), ("bfloat16", None, 0.02), ("bfloat16", "int8", 0.09)],
)
@pytest.mark.on_every_host
def test_each_row_has_its_own_adapter(instruction_set, base, paths, dtype, weights, tolerance):
    config = transformers.AutoConfig.from_pretrained(base)
    deployment = deployment_for(
        config,
        "cpu",
        dtype=dtype,
        kv_dtype="float32",
        adapters=AdapterLimits(4, 32, 4, {}),
        settings=Settings(cpu_weights=weights),
    )
    model, family = load_model(base, config, deployment), decoder_of(config)
    slots = AdapterSlots(model, family, deployment, adaptable(family))
    decoder = PagedDecoder(model, create_backend(deployment))
    assert isinstance(decoder._program, FusedProgram)
    for slot, path in [*enumerate(paths[:0:-1], 1), *enumerate(paths[1:], 1)]:  # each is replaced
        slots.fill(slot, Adapter(Path(path), family).read(dtype))

    for slot, prompt in enumerate(PROMPTS):
        decoder.prefill(prompt[:-1], 0, len(prompt) - 1, [slot + 1], 1, slot)

    def decode(rows):
        tokens, positions = [PROMPTS[r][-1] for r in rows], [len(PROMPTS[r]) - 1 for r in rows]
        return decoder.decode(tokens, positions, [[r + 1] for r in rows], rows).clone()

    together = decode([0, 1, 2, 3, 4])
    assert torch.equal(together, torch.cat([decode([row]) for row in range(5)]))
    for logits, prompt, path in zip(together, PROMPTS, paths, strict=True):
        expected = peft_logprobs(base, path, prompt)[-1]
        assert (logits.log_softmax(-1) - expected).abs().mean() < tolerance
        assert not path or (peft_logprobs(base, None, prompt)[-1] - expected).abs().mean() > 0.12


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        ("cpu", "granite"),
        ("cpu", "llama"),
        ("cpu", "gpt_bigcode"),  # module by module
        ("eager", "granite"),
    ],
)
def test_the_embedding_and_the_head(tmp_path, backend, family):
    ragged = VOCAB_SIZE + 3  # which no vector divides
    base = save_decoder(tmp_path / "base", **FAMILIES[family], vocab_size=ragged)
    embedding = "wte" if family == "gpt_bigcode" else "embed_tokens"
    paths = [None] + [
        save_adapter(base, tmp_path / str(seed), seed, **VOCABULARY | {"target_modules": modules})
        for seed, modules in enumerate([[embedding], ["lm_head"], [embedding, "lm_head"]])
    ]
    config = transformers.AutoConfig.from_pretrained(base)
    deployment = deployment_for(config, backend, adapters=AdapterLimits(3, 16, 3, {}))
    model, kind = load_model(base, config, deployment), decoder_of(config)
    slots = AdapterSlots(model, kind, deployment, adaptable(kind))
    decoder = PagedDecoder(model, create_backend(deployment))
    is_fused = isinstance(decoder._program, FusedProgram)
    assert is_fused == (backend == "cpu" and family != "gpt_bigcode")
    for slot, path in enumerate(paths[1:], 1):
        slots.fill(slot, Adapter(Path(path), kind).read("float32"))

    prompt = PROMPTS[0]
    expected = torch.stack([peft_logprobs(base, path, prompt)[-4:] for path in paths])
    for slot in range(4):
        logits = decoder.prefill(prompt[:-1], 0, len(prompt) - 1, [slot + 1], 3, slot)
        torch.testing.assert_close(logits.log_softmax(-1), expected[slot, :3], atol=1e-3, rtol=0)

    def decode(rows):
        tokens, positions = prompt[-1:] * len(rows), [len(prompt) - 1] * len(rows)
        return decoder.decode(tokens, positions, [[row + 1] for row in rows], rows).clone()

    together = decode([0, 1, 2, 3])
    torch.testing.assert_close(together.log_softmax(-1), expected[:, 3], atol=1e-3, rtol=0)
    assert not is_fused or torch.equal(together, torch.cat([decode([row]) for row in range(4)]))
