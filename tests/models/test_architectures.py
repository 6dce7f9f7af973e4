"""What a config alone says, and which configs are refused."""

import subprocess
import sys

import pytest
import torch
import transformers

from harness.tiny_models import DECODER_DEFAULTS, DENSE_GRANITE_4, EXPERT_FAMILIES, FAMILIES
from vllm_spyre.errors import ConfigError
from vllm_spyre.models import registry
from vllm_spyre.models.decoder import Decoder
from vllm_spyre.models.registry import describe_model

pytestmark = pytest.mark.quick


def config_of(model_type="llama", **fields):
    return transformers.AutoConfig.for_model(model_type, **{**DECODER_DEFAULTS, **fields})


def test_granite_8b():
    config = transformers.GraniteConfig(
        vocab_size=49159,
        hidden_size=4096,
        intermediate_size=12800,
        num_hidden_layers=40,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    spec = describe_model(config)
    assert round(spec.parameters, -7) == 8.17e9
    assert (spec.head_size, spec.kv_heads, spec.checkpoint_dtype) == (128, 8, "bfloat16")


def test_every_decoder_family_has_a_row():
    decoders = {name for name, family in registry.FAMILIES.items() if issubclass(family, Decoder)}
    rows = *FAMILIES.values(), *EXPERT_FAMILIES.values()
    assert {row.get("model_type", "llama") for row in rows} == decoders


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_counted_exactly(family):
    config = config_of(**FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert describe_model(config).parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"model_type": "mistral", "sliding_window": 128}, 128),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "llama", "sliding_window": 128}, None),
        ({"model_type": "qwen3", "sliding_window": 128}, None),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 2}, None),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1}, 4096),
    ],
)
def test_a_window_counts_only_if_a_layer_uses_it(fields, window):
    assert describe_model(config_of(**fields)).sliding_window == window


@pytest.mark.parametrize(("stated", "used"), [(None, 0), (-1, 0), (320, 0), (5, 5)])
def test_the_pad_id_is_always_a_token(stated, used):
    config = config_of()
    config.pad_token_id = stated
    assert describe_model(config).pad_id == used


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma2"}, "'gemma2'.* For text generation, ibm-granite/granite-4.0-350m"),
        ({"model_type": "phimoe"}, "'phimoe'.* For text generation"),
        ({"model_type": "bamba"}, "cannot run its Mamba layers. For text generation"),
        ({"model_type": "granite_swa", "layer_rope_theta": [1e4, 0]}, "layer_rope_theta"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({**DENSE_GRANITE_4, "layer_types": ["mamba", "attention"]}, "Mamba"),
        ({**DENSE_GRANITE_4, "position_embedding_type": "nope"}, "'nope'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "activation 'relu2'"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "gpt_bigcode", "add_cross_attention": True}, "cross-attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(ConfigError, match=message):
        describe_model(config_of(**fields))


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"architectures": ["NomicBertModel"]}, "granite-embedding-small-english-r2"),
        ({"architectures": ["ElectraForSequenceClassification"], "id2label": {0: ""}}, "ms-marco"),
        ({"architectures": ["AlbertForSequenceClassification"]}, "trained on your labels"),
        ({"architectures": ["HF_ColBERT"]}, "ms-marco"),
        ({"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": ""}}, "4.0-350m"),
        ({"architectures": ["Gemma3ForConditionalGeneration"]}, "granite-vision"),
        ({"architectures": ["AlbertForTokenClassification"]}, "bert-base-NER"),
        ({"architectures": ["Phi3SmallForCausalLM"]}, "granite-4.0-350m"),
        ({"architectures": ["Phi3VForCausalLM"], "vision_config": {}}, "granite-vision"),
    ],
)
def test_a_refusal_is_short_and_names_a_model_for_the_same_job(config, advice):
    with pytest.raises(ConfigError, match=f"{config['architectures'][0]}.*{advice}") as error:
        registry.check_architecture({"model_type": "unknown", **config})
    assert len(str(error.value)) < 240


@pytest.mark.parametrize(
    "architecture",
    [
        "WhisperForConditionalGeneration",
        "WhisperForCausalLM",
        "Wav2Vec2Model",
        "HubertForSequenceClassification",
        "ViTModel",
        "CLIPModel",
        "T5ForConditionalGeneration",
        "DistilBertForQuestionAnswering",
        "Qwen2ForRewardModel",
    ],
)
def test_no_model_is_named_for_a_job_that_none_does(architecture):
    with pytest.raises(ConfigError, match=r"is not supported\. docs/models\.md lists"):
        registry.check_architecture({"model_type": "unknown", "architectures": [architecture]})


def test_a_language_model_that_is_to_embed_is_pointed_to_an_embedder():
    config = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
    with pytest.raises(ConfigError, match="For embedding"):
        registry.check_architecture(config, pools=True)


def test_describing_needs_no_heavy_import():
    code = (
        "import sys, vllm_spyre.models.registry, vllm_spyre.backend.registry; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fms", "vllm", "torch"} & set(modules)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_quantised_encoder_is_refused_for_that_reason(key):
    config = transformers.BertConfig(**{key: {"quant_method": "compressed-tensors"}})
    with pytest.raises(ConfigError, match="it is quantised"):
        describe_model(config, pooling=True)
