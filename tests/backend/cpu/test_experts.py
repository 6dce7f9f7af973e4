"""The experts' kernels, against a loop over each token's choices."""

import pytest
import torch
from torch import nn

from tests.support.kernels import threads
from vllm_spyre.backend.cpu.kernels import experts as kernels
from vllm_spyre.backend.cpu.lowering.experts import KernelExperts
from vllm_spyre.backend.cpu.lowering.modules import Packer
from vllm_spyre.deployment import ExpertSpec
from vllm_spyre.models.loading.quantized import quantize_module
from vllm_spyre.models.mixture import Experts

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.on_every_host]
HIDDEN, ROWS = 70, 150  # no width is a whole number of vectors
SPEC = ExpertSpec(count=5, chosen=3, width=42, layers=(), normalizes=False, has_gains=True)


def experts_in(kind):
    torch.manual_seed(0)
    experts = Experts(SPEC, HIDDEN, nn.SiLU()).requires_grad_(False)
    experts.router.weight.normal_(0, 0.2)
    experts.per_expert_scale.uniform_(1, 2)
    for layer in experts.each.modules():
        if isinstance(layer, nn.Linear):
            quantize_module(layer) if kind == "int8" else layer.to(kind)
    return experts


def plain(experts, source, for_router):
    shares, choices = (for_router @ experts.router.weight.T).softmax(-1).topk(SPEC.chosen)
    results = []
    for expert, gain in zip(experts.each, experts.per_expert_scale, strict=True):
        gate, up, down = (layer.weight.float() for layer in expert.children())
        results.append((nn.functional.silu(source @ gate.T) * (source @ up.T)) @ down.T * gain)
    chosen = torch.stack(results)[choices, torch.arange(len(source))[:, None]]
    return (chosen * shares[..., None]).sum(1)


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        pytest.param(torch.float16, 1e-5, marks=pytest.mark.large),
        (torch.bfloat16, 0.01),
        ("int8", 0.02),
    ],
    ids=str,
)
def test_experts(kind, tolerance, monkeypatch):
    monkeypatch.setattr(kernels, "tiles_in_a_band", lambda _: 4)  # an expert has several bands
    experts = experts_in(kind)
    source, for_router = torch.randn(2, ROWS, HIDDEN)
    expected, packed = plain(experts, source, for_router), KernelExperts(experts, Packer(experts))
    with threads(3):
        actual = packed(source, for_router)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    for rows in (2, 7, 31):  # a token's bits do not depend on its batch
        assert torch.equal(packed(source[-rows:], for_router[-rows:]), actual[-rows:])

    for_router[3], for_router[5, 0] = torch.nan, torch.inf
    spoilt = packed(source, for_router)
    assert spoilt[3].isnan().all() and torch.equal(spoilt[6:], actual[6:])
