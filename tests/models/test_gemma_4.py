"""Gemma 4's decoder against transformers, and the sizes of its cache."""

from functools import cache
from itertools import product

import pytest
import torch
import transformers

from harness.decoders import deployment_for, last_logprobs, load_model, start_decoder
from harness.gemma import GLOBAL, LARGE_KIND, SMALL_KIND, TEXT, WINDOWED, save_gemma_text
from harness.reference import random_tokens, reference_logprobs
from harness.vision import rewrite_weights
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.deployment import FP8
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.loading.quantized import QuantizedMatrix
from vllm_spyre.models.registry import describe_model
from vllm_spyre.settings import Settings

BACKENDS = ["eager", "cpu", "emulator"]
SEQUENCES = [random_tokens(150), [7, 0, 9, 0, 5]]  # two chunks, beyond the window
KINDS = {
    "small": SMALL_KIND,
    "large": LARGE_KIND,
    "other fields": {
        **LARGE_KIND,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "final_logit_softcapping": None,
        "hidden_activation": "silu",
        "rms_norm_eps": 0.01,
        "rope_parameters": {
            WINDOWED: {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
            GLOBAL: {"rope_type": "proportional", "rope_theta": 1e3, "factor": 4.0},
        },
    },
}
A4B = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_key_value_heads": 1,
    "num_hidden_layers": 35,
    "layer_types": ([WINDOWED] * 4 + [GLOBAL]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return cache(lambda kind: save_gemma_text(tmp_path_factory.mktemp("gemma"), **KINDS[kind]))


def assert_matches_transformers(folder, *setup, tolerance=1e-3, **fields):
    actual = last_logprobs(start_decoder(folder, *setup, **fields), SEQUENCES)
    expected = torch.stack([reference_logprobs(folder, tokens)[-4:] for tokens in SEQUENCES])
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def cases():
    """tests/runner/test_gemma_4.py has the small kind on the emulator."""
    for kind, backend, mode in product(KINDS, BACKENDS, ["continuous", "static"]):
        is_quick = backend == "eager" or (
            mode == "continuous" and (backend == "cpu" or kind == "large")
        )
        yield pytest.param(kind, backend, mode, marks=() if is_quick else pytest.mark.large)


@pytest.mark.parametrize(("kind", "backend", "mode"), list(cases()))
def test_text_matches_transformers(gemma, kind, backend, mode):
    assert_matches_transformers(gemma(kind), backend, mode)


@pytest.mark.large
@pytest.mark.parametrize(
    ("fields", "tolerance"),
    [
        ({}, 1e-3),
        ({"dtype": "bfloat16"}, 0.1),
        ({"kv_dtype": FP8}, 0.4),
        ({"dtype": "bfloat16", "settings": Settings(cpu_weights="int8")}, 0.2),
    ],
)
def test_the_kernels_take_the_published_heads(tmp_path, fields, tolerance):
    heads = {"head_dim": 256, "global_head_dim": 512, "initializer_range": 0.05}
    folder = save_gemma_text(tmp_path, **SMALL_KIND | {"hidden_size_per_layer_input": 32}, **heads)
    assert_matches_transformers(folder, "cpu", tolerance=tolerance, **fields)


def test_int8_rounds_the_embeddings_of_each_layer_too():
    """They are half of E2B, and the memory budget counts them as rounded."""
    config = transformers.Gemma4TextConfig(**{**TEXT, **SMALL_KIND})
    deployment = deployment_for(config, "cpu", settings=Settings(cpu_weights="int8"))
    model = load_model(None, config, deployment)
    assert isinstance(model.base_model.layer_inputs.embedding.weight, QuantizedMatrix)


def test_keys_of_layers_that_share_a_cache_are_left_unread(tmp_path):
    folder = save_gemma_text(tmp_path, **SMALL_KIND)
    spare = {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 64)}
    rewrite_weights(folder, lambda weights: weights | spare)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("fields", "ranks", "elements"),
    [
        (A4B, 1, 25 * 8 * 256 + 5 * 2 * 512),
        (A4B, 4, 25 * 2 * 256 + 5 * 1 * 512),
        (E2B, 1, 12 * 256 + 3 * 512),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cache_follows_each_layer(fields, ranks, elements, backend):
    config = transformers.Gemma4TextConfig(**fields)
    deployment = deployment_for(config, backend, dtype="float16", tensor_parallel=ranks)
    assert deployment.block_bytes == 64 * 2 * 2 * elements
    layers = create_backend(deployment).new_resources().cache
    allocated = sum(tensor.nbytes for layer in layers for tensor in layer)
    assert allocated == deployment.limits.num_blocks * deployment.block_bytes


@pytest.mark.parametrize("fields", [A4B, E2B])
def test_the_parameters_are_those_of_transformers(fields):
    config = transformers.Gemma4TextConfig(**fields)
    with torch.device("meta"):
        model = transformers.Gemma4ForCausalLM(config)
    scalars = config.num_hidden_layers  # which transformers holds as buffers
    assert describe_model(config).parameters == model.num_parameters() + scalars


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "is_causal is false"),
        ({"hidden_activation": "relu2"}, "activation 'relu2'"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {0: {"intermediate_size": 64}}}, "differ in intermediate_size"),
        ({"per_layer_config": {0: {"head_dim": 32}}}, "differ in their heads"),
        ({"rope_parameters": {WINDOWED: None, GLOBAL: None}}, "need a rope_theta"),
    ],
)
def test_what_is_not_implemented_is_refused(fields, words):
    config = transformers.Gemma4TextConfig(**{**TEXT, **SMALL_KIND, **fields})
    with pytest.raises(ConfigError, match=words):
        describe_model(config)


def test_a_tower_that_does_not_state_the_tokens_of_an_image_is_refused():
    """transformers has no default for that field, and vLLM's processor reads it."""
    config = transformers.Gemma4Config(text_config={**TEXT, **SMALL_KIND}, vision_config={})
    with pytest.raises(ConfigError, match="no default_output_length"):
        describe_model(config)
