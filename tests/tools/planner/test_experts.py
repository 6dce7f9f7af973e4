"""On a card every token passes through all experts, and the tools count them all."""

import json

import pytest
import transformers

MASKED = {"VLLM_SPYRE_MASKED_EXPERTS": "1"}
PARAMETERS = 1.3346e9  # of which a token uses 0.43e9


@pytest.fixture(scope="module")
def granite_moe(tmp_path_factory):
    """The config.json of granite-3.1-1b-a400m-instruct."""
    folder = tmp_path_factory.mktemp("granite_moe")
    transformers.GraniteMoeConfig(
        architectures=["GraniteMoeForCausalLM"],
        num_hidden_layers=24,
        hidden_size=1024,
        intermediate_size=512,
        num_local_experts=32,
        num_experts_per_tok=8,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=49155,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    ).save_pretrained(folder)
    return str(folder)


def test_the_card_takes_experts_only_if_asked(granite_moe, cli):
    status, _, error = cli("check", granite_moe, "--for-card")
    assert status and "3.1 times the arithmetic" in error and "MASKED_EXPERTS=1" in error
    found = json.loads(cli("check", granite_moe, "--for-card", "--json", env=MASKED)[1])
    assert found["evidence"] == "new operators"
    assert any("all 32 experts in place of 8" in line for line in found["unlisted"])
    assert found["memory"]["weights"] > 2 * PARAMETERS


def test_a_plan_pays_for_every_expert(granite_moe, plan):
    costs = plan(granite_moe, [(10, 2)], "--max-num-batched-tokens 512", MASKED)["costs"]
    assert costs["prefill_call_seconds"] == pytest.approx(2 * PARAMETERS * 512 / 98.3e12, rel=0.01)
    assert costs["decode_call_seconds"] == pytest.approx(2 * PARAMETERS / 204.8e9, rel=0.01)
