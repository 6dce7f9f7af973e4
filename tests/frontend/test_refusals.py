"""A refusal names its field, whatever vLLM's words are."""

import json

import pytest

from vllm_spyre.frontend.refusals import word_refusal

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("message", "param", "sent", "hint"),
    [
        ("Nein.", None, ["prompt", "repetition_detection"], "`repetition_detection` or `prompt`"),
        ("Nein.", "logprobs", ["logprobs", "top_logprobs"], "`top_logprobs`"),
        ("Nein.", "max_tokens", ["max_tokens", "max_completion_tokens"], "`max_completion_tokens`"),
        ("The model says no.", None, ["model", "input"], "`input`"),
        ("Lower top_k.", None, ["prompt", "tools", "top_k"], None),
        ("Nein.", "prompt", ["prompt", "tools"], None),
    ],
)
def test_a_hint_is_added_only_where_no_field_is_named(message, param, sent, hint):
    reply = json.dumps({"error": {"message": message, "param": param, "code": 400}}).encode()
    expected = f"{message} (Check {hint}.)" if hint else message
    assert json.loads(word_refusal(reply, sent))["error"]["message"] == expected
