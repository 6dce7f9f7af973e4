"""A merged adapter against PEFT's own outputs."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from harness.adapters import (
    VOCABULARY,
    activated,
    peft_logprobs,
    retrained,
    rewrite_adapter,
    save_adapter,
)
from harness.decoders import deployment_for, last_logprobs, load_model, start_decoder
from harness.engines import make_config
from harness.reference import random_tokens, reference_logprobs
from harness.tiny_models import FAMILIES, save_fp8
from vllm_spyre.config.checkpoint.adapters import model_name
from vllm_spyre.errors import ConfigError

TOKENS = random_tokens(30)
PREFIX = "base_model.model."


def assert_merges(base, adapter, expected=None):
    expected = (peft_logprobs(base, adapter, TOKENS) if expected is None else expected)[-4:]
    actual = last_logprobs(start_decoder(base, adapter=Path(adapter)), [TOKENS])[0]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (expected - reference_logprobs(base, TOKENS)[-4:]).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"use_rslora": True, "target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"layers_to_transform": [1], "target_modules": ["k_proj"]}),
        ("llama", {"safe_serialization": False}),
        ("llama", VOCABULARY),
        ("granite", VOCABULARY),
        ("granite", {"target_modules": ["lm_head"]}),
        ("granite", {"target_modules": ["embed_tokens"]}),
        ("granite", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("granite", {"target_modules": ["lm_head"], "ensure_weight_tying": True}),
        ("gpt_bigcode", {"target_modules": ["wte", "wpe"]}),
        (
            "llama",
            {
                "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 6},
                "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 20, "o_proj": 3},
            },
        ),
    ],
)
def test_matches_peft(saved, tmp_path, family, options):
    base = saved(**FAMILIES[family])
    assert_merges(base, save_adapter(base, tmp_path, **options))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", VOCABULARY),
        ("granite", VOCABULARY),
        ("granite", {"target_modules": ["embed_tokens"]}),
        ("granite", {"modules_to_save": ["lm_head", "norm"]}),
        ("granite", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("granite", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
    ],
)
def test_weights_that_are_saved_whole_replace_the_bases(saved, tmp_path, family, options):
    base = saved(**FAMILIES[family])
    before = peft_logprobs(base, save_adapter(base, tmp_path, **options), TOKENS)
    assert_merges(base, rewrite_adapter(tmp_path, retrained))
    assert not torch.allclose(before, peft_logprobs(base, tmp_path, TOKENS), atol=0.01)


def test_a_stored_head_that_differs_is_not_tied(saved, tmp_path):
    base = shutil.copytree(saved(), tmp_path / "base")
    transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=True).save_pretrained(base)
    assert_merges(str(base), save_adapter(base, tmp_path, target_modules=["embed_tokens"]))


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): each for key, each in tensors.items()}


@pytest.mark.parametrize(
    ("change", "config"),
    [
        (dict, {"unsloth_training_method": "lora", "use_qalora": True, "bias": "all"}),
        (dict, {"target_modules": ["q_proj", "up_proj"]}),
        (dict, {"target_modules": r".*\.1\.mlp\..*_proj"}),
        (dict, {"target_modules": None}),
        (dict, {"target_modules": "all-linear", "exclude_modules": ["v_proj"]}),
        (dict, {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": 1}),
        *((dict, {"init_lora_weights": init}) for init in ("Gaussian", "mica", "nora", "lora_ga")),
        (dict, {"velora_config": {"num_groups": 4}}),
        (renamed(".weight", ".default.weight"), {}),
        (lambda tensors: tensors | {PREFIX + "v_head.weight": torch.ones(1, 64)}, {}),
        (lambda tensors: tensors | {PREFIX + "model.norm.weight": torch.ones(64)}, {}),
        (lambda t: {k: t[k] for k in t if "mlp" in k}, {"init_lora_weights": True}),
    ],
)
def test_the_config_decides_which_tensors_apply(tiny_llama, tmp_path, change, config):
    save_adapter(tiny_llama, tmp_path)
    assert_merges(tiny_llama, rewrite_adapter(tmp_path, change, **config))


@pytest.mark.parametrize("prefix", ["", PREFIX * 2, "_orig_mod." + PREFIX])
def test_keys_that_peft_passes_over_still_mean_the_adapter(tiny_llama, tmp_path, prefix):
    meant = peft_logprobs(tiny_llama, save_adapter(tiny_llama, tmp_path), TOKENS)
    rewrite_adapter(tmp_path, renamed(PREFIX, prefix), init_lora_weights=True)
    plain = reference_logprobs(tiny_llama, TOKENS)
    torch.testing.assert_close(peft_logprobs(tiny_llama, tmp_path, TOKENS), plain)
    assert_merges(tiny_llama, tmp_path, meant)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2 changes the base"),
        ({"init_lora_weights": "olora"}, "olora changes the base"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_what_is_refused_peft_can_merge(tiny_llama, tmp_path, options, message):
    save_adapter(tiny_llama, tmp_path, **options)
    with pytest.raises(ConfigError, match=f"{message}.*Merge it with PEFT's merge_and_unload"):
        start_decoder(tiny_llama, adapter=tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    assert peft.PeftModel.from_pretrained(model, tmp_path).merge_and_unload() is model


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (dict, {"peft_type": "IA3"}, "IA3, and only LORA is served. Merge it"),
        (dict, {"peft_type": "PREFIX_TUNING"}, r"only LORA is served\.$"),
        (dict, activated(), "activated LoRA.*VLLM_SPYRE_LORA_ADAPTER cannot merge it"),
        (dict, {"task_type": "SEQ_CLS"}, "a classifier"),
        (dict, {"r": "4"}, "is damaged"),
        (dict, {"target_modules": "("}, "is damaged"),
        (dict, {"r": 8}, "does not fit"),
        (dict, {"target_modules": ["query"]}, "would change nothing"),
        (lambda t: {k: t[k] for k in t if "lora_A" not in k}, {}, "lack their pair"),
        (
            lambda tensors: tensors | {PREFIX + "lm_head.weight": torch.ones(999, 64)},
            {},
            r"resize_token_embeddings\(999\)",
        ),
    ],
)
def test_refusals(tiny_llama, tmp_path, change, config, message):
    rewrite_adapter(save_adapter(tiny_llama, tmp_path), change, **config)
    with pytest.raises(ConfigError, match=message):
        start_decoder(tiny_llama, adapter=tmp_path)


@pytest.mark.parametrize(
    "other",
    [FAMILIES["mistral"], FAMILIES["gpt_bigcode"], {"num_hidden_layers": 3}],
    ids=["other shapes", "other modules", "more layers"],
)
def test_another_models_adapter_names_that_model(saved, tiny_llama, tmp_path, other):
    save_adapter(base := saved(**other), tmp_path)
    with pytest.raises(ValueError, match=f"does not fit this model: .* trained on {base}"):
        make_config(tiny_llama, env={"VLLM_SPYRE_LORA_ADAPTER": str(tmp_path)})


def test_an_adapter_that_fits_but_names_another_model(tiny_llama, tmp_path, log):
    base, tuned = (
        shutil.copytree(tiny_llama, str(tmp_path / name)) for name in ("X", "X-Instruct")
    )
    env = {"VLLM_SPYRE_LORA_ADAPTER": save_adapter(base, tmp_path / "adapter")}
    make_config(base, env=env)
    assert "was trained on" not in log.text
    make_config(tuned, env=env)
    assert f"was trained on {base}" in log.text


@pytest.mark.parametrize(
    "place",
    [
        "/models/X-8b/",
        "RedHatAI/x-8b-FP8-dynamic",
        "RedHatAI/X-8b-quantized.w4a16",
        "unsloth/X-8b-unsloth-bnb-4bit",
        "/cache/hub/models--owner--X-8b/snapshots/0a1b2c",
    ],
)
def test_copies_have_their_models_name(place):
    assert model_name(place) == "x-8b"


def test_a_folder_that_is_no_adapter(tiny_llama):
    with pytest.raises(ConfigError, match=r"adapter_config\.json is missing"):
        start_decoder(tiny_llama, adapter=Path(tiny_llama))


def test_the_base_must_be_real_and_unquantised(tiny_llama, tmp_path):
    save_adapter(tiny_llama, adapter := tmp_path / "adapter")
    with pytest.raises(ConfigError, match="into FP8 weights"):
        start_decoder(save_fp8(tiny_llama, tmp_path)[0], adapter=adapter)
    config = transformers.AutoConfig.from_pretrained(tiny_llama)
    with pytest.raises(ConfigError, match="into random weights"):
        load_model(None, config, deployment_for(config), adapter=adapter)
