"""Matrices that stay in fp16 give what their fp32 copies would."""

import pytest
import torch

from harness.reference import random_tokens
from harness.tiny_models import save_decoder
from tests.support.card_rig import Rig
from vllm_spyre.backend.emulator import matrices

pytestmark = pytest.mark.skipif(
    not matrices.can_pack(torch.empty(1024, 1024, dtype=torch.float16)), reason="needs FBGEMM"
)


def test_no_weight_or_activation_is_rounded():
    every_half = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16)
    weight = torch.stack([every_half, -every_half], dim=1)
    hidden = torch.eye(2) * (1 + 2**-12)  # which fp16 would round to 1
    assert torch.equal(matrices.linear(hidden, matrices.pack(weight)), hidden @ weight.float().T)


def test_a_model_with_biases_and_a_tied_head(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "LEAST_ELEMENTS", 64 * 64)  # all but keys and values
    folder = save_decoder(tmp_path, "qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    rig, tokens = Rig(folder).warm_up(), random_tokens(72)
    rig.assert_right(rig.prefill(tokens[:70], [1, 2]), tokens[:70])
    rig.assert_right(rig.decoder.decode(tokens[70:], [70, 71], [[1, 2]] * 2), tokens[:71], tokens)

    held = [(tuple(shape), form) for _, shape, form in rig.backend.device._weights]
    assert [form for _, form in held].count(matrices.pack) == 6
    in_fp32 = [shape for shape, form in held if len(shape) == 2 and form is not matrices.pack]
    assert sorted(in_fp32) == [(32, 64), (32, 64), (320, 64)]
