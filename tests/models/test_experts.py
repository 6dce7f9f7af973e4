"""Mixtures of experts against transformers: each family, each field, and each way to store them."""

import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers

from harness.adapters import peft_logprobs, rewrite_adapter, save_adapter
from harness.decoders import last_logprobs, start_decoder
from harness.gemma import WITH_EXPERTS, save_gemma_text
from harness.integer_checkpoints import save_integers
from harness.reference import random_tokens, reference_logprobs, reference_model
from harness.tiny_models import DECODER_DEFAULTS, EXPERT_FAMILIES, save_fp8
from harness.vision import rewrite_weights
from vllm_spyre.deployment import Evidence, ExpertSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.loading.lora import Adapter
from vllm_spyre.models.mixture import Experts, MaskedExperts
from vllm_spyre.models.registry import decoder_of, describe_model
from vllm_spyre.settings import Settings

SEQUENCES = [random_tokens(150), [7, 0, 9, 0, 5]]
MIXTRAL, QWEN = EXPERT_FAMILIES["mixtral"], EXPERT_FAMILIES["qwen3_moe"]
FEATURES = {
    "no shared expert": {**EXPERT_FAMILIES["granite_moe_shared"], "shared_intermediate_size": 0},
    "granite, biases, relu, every expert": {
        **EXPERT_FAMILIES["granite_moe"],
        "attention_bias": True,
        "hidden_act": "relu",
        "num_experts_per_tok": 5,
    },
    "mixtral, window, own head size, one expert, fields for training": {
        **MIXTRAL,
        "sliding_window": 70,
        "head_dim": 32,
        "num_experts_per_tok": 1,
        "router_jitter_noise": 0.5,
        "output_router_logits": True,
    },
    "qwen, shares of all, some dense layers, window": {
        **QWEN,
        "norm_topk_prob": False,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "use_sliding_window": True,
        "sliding_window": 70,
    },
    "qwen, dense": {**QWEN, "num_experts": 0},
}
large = pytest.mark.large


def config_of(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, **{**DECODER_DEFAULTS, **fields})


def errors(folder, *setup, reference=None, **fields):
    actual = last_logprobs(start_decoder(folder, *setup, **fields), SEQUENCES)
    expected = [reference_logprobs(reference or folder, tokens)[-4:] for tokens in SEQUENCES]
    return (actual - torch.stack(expected)).abs()


def setups(family):
    """Two whole engines cover the rest of what CI runs, in tests/e2e."""
    usual = [("eager", "static"), *[("cpu", "continuous")] * (family == "gemma_4")]
    for setup in product(("eager", "cpu", "emulator"), ("continuous", "static")):
        yield pytest.param(family, *setup, marks=() if setup in usual else large)


@pytest.mark.parametrize(
    ("family", "backend", "mode"),
    [setup for family in (*EXPERT_FAMILIES, "gemma_4") for setup in setups(family)],
)
def test_family(saved, tmp_path, family, backend, mode, log):
    if family == "gemma_4":
        folder = save_gemma_text(tmp_path, **WITH_EXPERTS)
    else:
        folder = saved(**EXPERT_FAMILIES[family])
    assert errors(folder, backend, mode).max() < 1e-3
    assert "self-test" not in log.text
    assert family == "gemma_4" or "module by module" not in log.text


@pytest.mark.parametrize(
    "backend", ["eager", *(pytest.param(name, marks=large) for name in ("cpu", "emulator"))]
)
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(saved, feature, backend):
    assert errors(saved(**FEATURES[feature]), backend).max() < 1e-3


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_parameters_are_counted_exactly(family):
    config = config_of(**EXPERT_FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    spec = describe_model(config)
    assert (spec.parameters, spec.evidence) == (model.num_parameters(), Evidence.NEW_OPERATORS)


@pytest.mark.parametrize("family", ["granite_moe", "mixtral", "qwen3_moe"])
def test_weights_as_transformers_holds_them(saved, tmp_path, family):
    source = saved(**EXPERT_FAMILIES[family])
    reference_model(source).save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert errors(str(tmp_path), reference=source).max() < 1e-3


def test_a_stack_that_lacks_an_expert_is_refused(saved, tmp_path):
    shutil.copytree(saved(**EXPERT_FAMILIES["granite_moe"]), tmp_path, dirs_exist_ok=True)
    key = "model.layers.1.block_sparse_moe.output_linear.weight"
    rewrite_weights(tmp_path, lambda weights: weights | {key: weights[key][:4].clone()})
    with pytest.raises(ConfigError, match=r"Missing: model.layers.1.\w+.experts.4.down_proj"):
        start_decoder(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("qwen3_moe", "eager"),
        ("granite_moe", "eager"),  # its stacks are left as they were
        pytest.param("qwen3_moe", "cpu", marks=large),
    ],
)
def test_fp8_checkpoints(saved, tmp_path, family, backend):
    fp8, restored = save_fp8(saved(**EXPERT_FAMILIES[family]), tmp_path)
    assert errors(fp8, backend, reference=restored).max() < 1e-3


def test_a_quantised_stack(saved, tmp_path):
    fp8, restored = save_fp8(saved(**EXPERT_FAMILIES["granite_moe"]), tmp_path)
    key = "model.layers.0.block_sparse_moe.input_linear.weight"
    codes, scales = torch.randn(5, 192, 64).to(torch.float8_e4m3fn), torch.rand(5, 192, 1) / 4
    rewrite_weights(fp8, lambda weights: weights | {key: codes, f"{key}_scale": scales})
    rewrite_weights(restored, lambda weights: weights | {key: codes.float() * scales})
    assert errors(fp8, reference=restored).max() < 1e-3


@large
def test_the_card_keeps_only_attention_in_fp8(saved, tmp_path):
    fp8, restored = save_fp8(saved(**MIXTRAL), tmp_path, activations=None)
    assert errors(fp8, "emulator", reference=restored, kv_dtype="float16").median() < 0.01
    spec = describe_model(transformers.AutoConfig.from_pretrained(fp8))
    assert spec.kept_by_card.parameters == 2 * 64 * (64 + 32 + 32 + 64)


@large
@pytest.mark.parametrize("ignore", [[], ["model.layers.0.block_sparse_moe.experts.1.w1"]])
def test_4_bit_experts_on_the_cpu(saved, tmp_path, ignore):
    rounded, restored = save_integers(saved(**MIXTRAL), tmp_path, "W4A16", ignore, group_size=32)
    assert errors(rounded, "cpu", reference=restored).median() < 0.05


@large
@pytest.mark.parametrize("weights", [None, "int8"])
def test_narrow_weights_on_the_cpu(saved, weights):
    """By the median, since rounding may change a close choice of experts."""
    folder = saved(**EXPERT_FAMILIES["granite_moe_shared"], dtype=torch.bfloat16)
    fields = {"dtype": "bfloat16", "settings": Settings(cpu_weights=weights)}
    assert errors(folder, "cpu", **fields).median() < 0.02


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "bfloat16"), (torch.float32, "float16")]
)
def test_gains_take_the_type_of_the_weights(tmp_path, stored, dtype):
    folder = save_gemma_text(tmp_path, **WITH_EXPERTS)
    rewrite_weights(folder, lambda weights: {key: w.to(stored) for key, w in weights.items()})
    assert errors(folder, dtype=dtype).median() < 0.05


def test_an_expert_that_is_not_chosen_cannot_overflow():
    experts = Experts(ExpertSpec(2, 1, 1, ()), 1, torch.nn.ReLU()).half().requires_grad_(False)
    experts.router.weight.copy_(torch.tensor([[1], [-1]]))
    for expert, value in zip(experts.each, (2, 1000), strict=True):
        for weight in expert.parameters():
            weight.fill_(value)
    token = torch.ones(1, 1, 1).half()
    assert MaskedExperts(experts)(token, token).item() == 8


def test_a_merged_adapter(saved, tmp_path):
    base = saved(**EXPERT_FAMILIES["granite_moe_shared"])
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj", "input_linear"])
    (actual,) = last_logprobs(start_decoder(base, adapter=Path(adapter)), SEQUENCES[:1])
    expected = peft_logprobs(base, adapter, SEQUENCES[0])[-4:]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_adapters_on_experts_are_refused(saved, tmp_path):
    base = saved(**QWEN)
    decoder = decoder_of(transformers.AutoConfig.from_pretrained(base))
    stacked = save_adapter(base, tmp_path / "stacked", target_modules=["q_proj", "down_proj"])
    with pytest.raises(ConfigError, match=r"target_parameters.*merge_and_unload"):
        Adapter(Path(stacked), decoder)

    folder = Path(save_adapter(base, tmp_path / "other", target_modules=["q_proj"]))
    experts = "base_model.model.model.layers.0.mlp.experts"
    shapes = {"A": (4, 64), "B": (32, 4)}
    pair = {f"{experts}.2.up_proj.lora_{x}.weight": torch.ones(shapes[x]) for x in shapes}
    rewrite_adapter(folder, lambda tensors: tensors | pair, target_modules=["q_proj", "up_proj"])
    with pytest.raises(ConfigError, match="by each request: it adapts experts or their router"):
        Adapter(folder, decoder).read("float32")
    rewrite_adapter(folder, lambda t: t | {f"{experts}.down_proj": torch.ones(8, 64, 32)})
    with pytest.raises(ConfigError, match="replaces the experts' weights"):
        Adapter(folder, decoder)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({**MIXTRAL, "num_experts_per_tok": 6}, "6 of 5 experts"),
        ({**EXPERT_FAMILIES["granite_moe"], "num_local_experts": None}, "2 of None experts"),
        ({**QWEN, "moe_intermediate_size": 0}, "a width of 0"),
        ({**QWEN, "decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({**QWEN, "hidden_act": "relu2"}, "activation 'relu2'"),
        ({**EXPERT_FAMILIES["granite_4_with_experts"], "layer_types": ["mamba"] * 2}, "Mamba"),
    ],
)
def test_what_is_not_implemented_is_refused(fields, words):
    with pytest.raises(ConfigError, match=words):
        describe_model(config_of(**fields))
