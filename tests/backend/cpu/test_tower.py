"""Vision towers on the kernels, against the same towers in plain transformers."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from harness.engines import SMALL, make_llm
from harness.gemma import SMALL_KIND, save_gemma
from harness.vision import picture
from tests.support.kernels import needs_kernels, on_processor, without_llvmlite
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.registry import BACKENDS, speed_up_tower
from vllm_spyre.models.registry import vision_model_of

pytestmark = needs_kernels


def deployment(backend="emulator", dtype="float16"):
    return SimpleNamespace(backend=BACKENDS[backend].capabilities, dtype=dtype)


def tower_of(folder, weights=torch.float32, **vision):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.vision_config.update(vision)
    torch.manual_seed(0)
    tower = vision_model_of(config).build_tower().eval().requires_grad_(False)
    for parameter in tower.parameters():
        parameter.copy_((parameter + torch.randn_like(parameter) * 0.1).to(weights))
    return tower


def features(tower, folder):
    images = transformers.AutoProcessor.from_pretrained(folder).image_processor
    inputs = images(images=[picture(50, 37)], return_tensors="pt")
    if "pixel_attention_mask" in inputs:
        inputs["pixel_attention_mask"][..., 20:, :] = 0  # as if its tiles were padded
    inputs.pop("num_soft_tokens_per_image", None)
    output = tower.get_image_features(**inputs)
    if levels := getattr(output, "deepstack_features", None):
        return torch.cat([each for _, (each,) in levels])
    return output.pooler_output[0]


def error_of(folder, plain, **options):
    fast = copy.deepcopy(plain)
    speed_up_tower(deployment(**options), fast)
    expected = features(plain, folder)
    with mock.patch.object(F, "scaled_dot_product_attention", side_effect=AssertionError):
        return (features(fast, folder) - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("model", "vision"),
    [
        ("granite_vision", {"hidden_size": 144}),  # heads of 72, as in SigLIP's so400m
        ("mistral_3", {}),
        ("docling", {}),
    ],
)
def test_a_tower_matches_transformers(request, model, vision):
    folder = request.getfixturevalue(model)
    assert 0 < error_of(folder, tower_of(folder, **vision)) < 1e-5


@pytest.fixture(scope="module")
def gemma_4(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("gemma"), **SMALL_KIND)


@pytest.mark.parametrize(
    ("model", "vision"),
    [("granite_vision_4", {}), ("gemma_4", {}), ("gemma_4", {"num_key_value_heads": 1})],
)
def test_a_tower_that_leaves_some_attention_to_pytorch(request, model, vision):
    """That of Q-Formers, and that of heads which share their keys."""
    folder = request.getfixturevalue(model)
    tower = tower_of(folder, **vision)
    expected = features(tower, folder)
    speed_up_tower(deployment(), tower)
    assert "PackedLinear" in str(tower)
    assert (features(tower, folder) - expected).norm() / expected.norm() < 1e-5


def test_a_tower_is_packed_for_the_processor_that_the_decoder_falls_back_to(docling):
    """On Arm, the plainer kernels read weights in another layout."""
    if not (plainer := processor().plainer()):
        pytest.skip("this processor has no special instructions to go without")
    packed_for = []
    with (
        on_processor(processor()),
        mock.patch("vllm_spyre.backend.cpu.backend.failing_kernel", side_effect=["a test"] * 2),
        mock.patch(
            "vllm_spyre.backend.cpu.lowering.tower.put_on_kernels",
            lambda *_, **__: packed_for.append(processor()),
        ),
    ):
        make_llm(docling, "cpu", **SMALL)
    assert packed_for == [plainer]


def test_bf16_weights_get_bf16_products_unless_float32_is_asked_for(docling):
    tower = tower_of(docling, torch.bfloat16)
    assert error_of(docling, tower, backend="cpu", dtype="float32") < 1e-5
    error = error_of(docling, tower)
    assert 1e-4 < error < 0.01 if processor().bf16_dots else error < 1e-5


@pytest.mark.on_every_host
@pytest.mark.parametrize("hidden", ["nothing", "padding", "the other half"])
def test_attention_follows_the_mask(hidden):
    from vllm_spyre.backend.cpu.lowering.tower import KernelAttention

    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 2, 70, 24)
    places = torch.arange(70)
    mask = {
        "nothing": None,
        "padding": (places % torch.tensor([3, 7]).view(2, 1, 1, 1) > 0).expand(2, 1, 70, 70),
        "the other half": ((places < 35) == (places < 35)[:, None]).expand(2, 1, 70, 70),
    }[hidden]
    module = SimpleNamespace(is_causal=False)
    result, _ = KernelAttention(torch.float32)(module, query, key, value, mask, scaling=0.3)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)
    torch.testing.assert_close(result, expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("backend", "fault", "warnings"),
    [
        ("eager", nullcontext, 0),
        ("emulator", without_llvmlite, 1),
    ],
)
def test_without_the_kernels_a_tower_stays_as_it_is(docling, log, backend, fault, warnings):
    tower = tower_of(docling)
    expected = features(tower, docling)
    with fault():
        speed_up_tower(deployment(backend), tower)
    assert torch.equal(features(tower, docling), expected)
    assert log.text.count("faster kernels need the llvmlite package") == warnings


def test_a_kernel_that_fails_its_self_test_is_not_used(docling, log):
    tower = tower_of(docling, torch.bfloat16)
    expected = features(tower, docling)
    with mock.patch("vllm_spyre.backend.cpu.self_test.TOLERANCE", -1):
        speed_up_tower(deployment(), tower)
    assert torch.equal(features(tower, docling), expected)
    assert "the vision tower runs in plain PyTorch" in log.text
