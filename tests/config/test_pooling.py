"""Shapes, profiles, and what start-up refuses."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.encoders import encoder_config, save_encoder
from harness.engines import make_llm
from harness.tiny_models import DECODER_DEFAULTS
from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits import pooling
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.resolve import resolve
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.loading.encoder import load_encoder
from vllm_spyre.models.registry import describe_model, encoder_of


def deploy(config, backend="emulator", env=None, **flags):
    variables = {"DYNAMO_BACKEND": backend, **(env or {})}
    machine = Machine(2**33, environ={f"VLLM_SPYRE_{k}": v for k, v in variables.items()})
    flags = Flags(config.max_position_embeddings, pooling=True, **flags)
    return resolve(describe_model(config, pooling=True), flags, machine)


def shapes(deployment):
    return [(shape.prompt_len, shape.batch_size) for shape in deployment.limits.static_shapes]


def bert(length=512, **config):
    return encoder_config("BertModel", length, **config)


@pytest.mark.parametrize(
    ("backend", "length", "flags", "expected"),
    [
        ("emulator", 40, {}, [(64, 1), (64, 64)]),
        ("emulator", 150, {}, [(64, 1), (64, 64), (128, 1), (128, 32), (192, 1), (192, 21)]),
        ("emulator", 128, {"max_num_seqs": 2}, [(64, 1), (128, 1)]),
        ("emulator", 128, {"max_num_batched_tokens": 256}, [(64, 1), (64, 4), (128, 1)]),
        ("cpu", 300, {}, [(64, 64), (128, 32), (256, 16), (320, 12)]),
    ],
)
def test_default_shapes_come_from_the_model(backend, length, flags, expected):
    deployment = deploy(encoder_config("RobertaModel", length), backend, **flags)
    assert shapes(deployment) == expected
    assert deployment.limits.max_model_len == length


def test_a_long_model_has_few_programs():
    found = shapes(deploy(bert(8192)))
    assert found[-4:] == [(1024, 4), (2048, 1), (4096, 1), (8192, 1)]
    assert len(found) == 13


def test_either_variable_alone_sets_shapes():
    assert shapes(deploy(bert(), env={"WARMUP_BATCH_SIZES": "2,8"})) == [(512, 2), (512, 8)]
    assert shapes(deploy(bert(), env={"WARMUP_PROMPT_LENS": "64,128"})) == [(64, 1), (128, 1)]


RERANKER = "XLMRobertaForSequenceClassification"


@pytest.mark.parametrize(
    ("name", "architecture", "layers", "hidden", "length", "dtype", "batch"),
    [
        ("granite-embedding-125m-english", "RobertaModel", 12, 768, 512, "bfloat16", 64),
        ("granite-embedding-30m-english", "RobertaModel", 6, 384, 512, "bfloat16", 64),
        ("granite-embedding-278m-multilingual", "XLMRobertaModel", 12, 768, 512, "bfloat16", 64),
        ("granite-embedding-107m-multilingual", "XLMRobertaModel", 6, 384, 512, "bfloat16", 64),
        ("multilingual-e5-large", "XLMRobertaModel", 24, 1024, 512, "float32", 64),
        ("multilingual-e5-large-instruct", "XLMRobertaModel", 24, 1024, 512, "float16", 4),
        ("bge-reranker-large", RERANKER, 24, 1024, 512, "float32", 64),
        ("bge-reranker-v2-m3", RERANKER, 24, 1024, 8192, "float32", 1),
        ("all-roberta-large-v1", "RobertaForMaskedLM", 24, 1024, 128, "float32", 8),
    ],
)
def test_listed_models_keep_within_their_listed_shape(
    name, architecture, layers, hidden, length, dtype, batch
):
    config = encoder_config(
        architecture,
        length,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        vocab_size=250002 if architecture.startswith("XLM") else 50265,
        dtype=dtype,
    )
    deployment = deploy(config, env={"REQUIRE_KNOWN_CONFIG": "1"})
    assert deployment.profile == name
    assert shapes(deployment)[0] == (64, 1)
    assert shapes(deployment)[-1] == (length, batch)


def test_the_parameter_count_is_the_backbone_s():
    model = transformers.BertModel(bert(), add_pooling_layer=False)
    assert describe_model(bert(), pooling=True).parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size is not supported for pooling"),
        ({"kv_cache_dtype": "fp8"}, "(?i)--kv-cache-dtype is not supported|float8.* KV cache"),
        ({"kv_cache_dtype": "float16"}, "--kv-cache-dtype is not supported for pooling"),
        ({"env": {"LORA_ADAPTER": "some/adapter"}}, "VLLM_SPYRE_LORA_ADAPTER is not supported"),
        ({"env": {"WARMUP_PROMPT_LENS": "576"}}, "holds 576.*Use 512 at most"),
        ({"env": {"WARMUP_PROMPT_LENS": "100"}}, "no multiple of 64"),
        ({"env": {"REQUIRE_KNOWN_CONFIG": "1"}}, "No profile lists"),
        ({"max_model_len": 514}, "--max-model-len 514 is over the 512"),
        ({"enable_prefix_caching": True}, "--enable-prefix-caching"),
        ({"max_num_batched_tokens": 256}, "--max-num-batched-tokens 256"),
    ],
)
def test_refused_settings(options, message):
    with pytest.raises(ConfigError, match=message):
        deploy(encoder_config("RobertaModel", 512), **options)


def test_a_decoder_s_variables_are_reported(monkeypatch):
    warnings = []
    monkeypatch.setattr(pooling.logger, "warning", lambda text, *args: warnings.append(text % args))
    deployment = deploy(bert(64), "cpu", {"USE_CB": "1", "WARMUP_NEW_TOKENS": "20,30"})
    assert shapes(deployment) == [(64, 64)]
    assert [warning.partition(":")[0] for warning in warnings] == [
        "VLLM_SPYRE_USE_CB has no effect",
        "VLLM_SPYRE_WARMUP_NEW_TOKENS has no effect",
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (encoder_config("BertForQuestionAnswering"), "BertForQuestionAnswering.*ted. docs/"),
        (transformers.AlbertConfig(architectures=["AlbertModel"]), "AlbertModel.*For embedding"),
        (encoder_config("MPNetModel", pad_token_id=0), "pad_token_id"),
        (bert(position_embedding_type="relative_key"), "relative_key"),
        (bert(is_decoder=True), "is_decoder"),
        (encoder_config("DistilBertForQuestionAnswering"), "QuestionAnswering.*not supported"),
        (encoder_config("DistilBertModel", is_causal=True), "is_causal"),
        (encoder_config("DistilBertModel", activation="swirl"), "activation 'swirl'"),
        (encoder_config("DistilBertModel", num_attention_heads=5), "n_heads of 5"),
        (bert(quantization_config={"quant_method": "compressed-tensors"}), "quantised"),
    ],
)
def test_refused_models(config, message):
    with pytest.raises(ConfigError, match=message):
        describe_model(config, pooling=True)


def test_a_decoder_that_cannot_pool_is_refused():
    config = transformers.GraniteSWAConfig(architectures=["GraniteSWAForCausalLM"])
    with pytest.raises(ConfigError, match=r"GraniteSWAForCausalLM.*not supported for embedding"):
        describe_model(config, pooling=True)


def test_a_decoders_default_shapes_stop_at_the_longest_that_ibm_lists():
    config = transformers.Qwen3Config(**{**DECODER_DEFAULTS, "max_position_embeddings": 32768})
    assert deploy(config, "emulator").limits.max_model_len == 8192
    assert deploy(config, "cpu").limits.max_model_len == 32768


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), "BertModel")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"convert": "classify"}, "--convert classify needs a classifier"),
        ({"pooler_config": {"tok_pooling_type": "STEP"}}, "STEP pooling"),
    ],
)
def test_refused_poolers(model, flags, message):
    with pytest.raises(ValueError, match=message):
        make_llm(model, **flags)


KEY = "encoder.layer.0.output.dense.bias"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(KEY), f"lacks {KEY}"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected extra"),
        (lambda tensors: tensors.update({KEY: torch.ones(3)}), f"wrong shape for {KEY}"),
    ],
)
def test_a_checkpoint_must_match_its_config(model, tmp_path, change, message):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    tensors = load_file(f"{model}/model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=message):
        load_encoder(encoder_of(bert(100)), tmp_path, deploy(bert(100)))


def test_dummy_weights_need_no_checkpoint(tmp_path):
    model = save_encoder(tmp_path, "BertForSequenceClassification")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="holds no weights"):
        make_llm(model)
    llm = make_llm(model, load_format="dummy")
    assert Deployment.stored_in(llm.llm_engine.vllm_config.additional_config).mode == "pooling"
    assert sum(llm.classify("11 12", use_tqdm=False)[0].outputs.probs) == pytest.approx(1)
