"""Fused encoders against transformers."""

import pytest
import torch
import transformers

from harness.encoders import save_encoder
from tests.support.kernels import needs_kernels, threads
from vllm_spyre.backend.cpu import CPU
from vllm_spyre.backend.cpu.program import FusedEncoderProgram
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.deployment import Deployment, Mode
from vllm_spyre.errors import DeviceError
from vllm_spyre.execute.encoder import BatchEncoder, Text
from vllm_spyre.models.loading.encoder import load_encoder
from vllm_spyre.models.registry import encoder_of
from vllm_spyre.settings import Settings
from vllm_spyre.shapes import ShapeLimits, StaticShape

pytestmark = needs_kernels
SHAPE = StaticShape(320, 0, 32)
# More blocks than one pass takes, and a text of more than one segment.
TEXTS = [
    Text(torch.randint(4, 300, (length,), generator=torch.manual_seed(length)).tolist(), second)
    for length, second in [(1, range(0)), (301, range(9, 301)), (64, range(1, 64))]
    + [(length, range(0)) for length in range(2, 130, 9)]
]


def start(folder, dtype="float16", weights=None):
    family = encoder_of(transformers.AutoConfig.from_pretrained(folder))
    deployment = Deployment(
        backend=CPU.capabilities,
        mode=Mode.POOLING,
        model=(spec := family.spec()),
        attention="sdpa",
        dtype=dtype,
        kv_dtype="float32",
        head_size=spec.head_size,
        settings=Settings(cpu_weights=weights),
        limits=ShapeLimits.of(SHAPE),
    )
    model = load_encoder(family, folder, deployment)
    with threads(5):
        return BatchEncoder(model.backbone, family, create_backend(deployment))


@pytest.mark.parametrize(
    ("architecture", "config", "dtype", "weights", "tolerance"),
    [
        ("BertForSequenceClassification", {}, "float16", None, 1e-4),
        ("DistilBertModel", {}, "float16", None, 1e-4),
        ("XLMRobertaModel", {}, "bfloat16", None, 0.1),
        ("RobertaModel", {}, "float16", "int8", 0.2),
        ("BertModel", {"hidden_act": "relu"}, "float16", None, 1e-4),
        ("BertModel", {"hidden_act": "relu"}, "float16", "int8", 0.2),
        ("BertModel", {"num_attention_heads": 4}, "float16", "int8", 0.2),
    ],
)
@torch.no_grad()
@pytest.mark.on_every_host
def test_an_encoder_matches_transformers(tmp_path, architecture, config, dtype, weights, tolerance):
    folder = save_encoder(tmp_path, architecture, 320, num_hidden_layers=2, **config)
    encoder = start(tmp_path, dtype, weights)
    # Neither ReLU nor a head of 8, which is less than a vector, has a kernel in the fused list.
    assert isinstance(encoder._program, FusedEncoderProgram) == (not config)
    reference = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    together = encoder.encode(SHAPE, TEXTS).split([len(text.tokens) for text in TEXTS])
    firsts = encoder.encode(SHAPE, TEXTS, True).split([len(text.tokens) for text in TEXTS])
    for text, actual, first in zip(TEXTS, together, firsts, strict=True):
        assert torch.equal(first[0], actual[0])
        ids = torch.tensor([text.tokens])
        types = torch.zeros_like(ids)
        types[0, text.second_text] = int("Classification" in architecture)
        expected = reference(ids, token_type_ids=types).last_hidden_state[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        assert config or torch.equal(encoder.encode(SHAPE, [text]), actual)


@pytest.mark.parametrize(("tokens", "culprit"), [([300], "tokens"), ([5] * 321, "position_ids")])
def test_an_index_out_of_bounds_never_reaches_a_kernel(tmp_path, tokens, culprit):
    save_encoder(tmp_path, "BertModel", 320)
    with pytest.raises(DeviceError, match=culprit):
        start(tmp_path).encode(SHAPE, [Text(tokens)])
