"""Keeps a refusal short, free of the request's long texts, and clear about the field at fault."""

import json
import re
from collections.abc import Collection

from vllm_spyre.frontend.request_budget import current_budget

MAX_CHARS = 700
_CUT = "..."
_QUOTATIONS = {
    re.compile(r", '(input|ctx|url)': .*"): "}",  # the rest of a line of pydantic's
    re.compile(r"input_value=.*"): f"{_CUT}]",
    re.compile(r", value=.{48,}", re.DOTALL): ")",
    re.compile(r"\[[^\[\]\n]{100,}(\]|$)"): f"[{_CUT}]",
}
# vLLM lowers max_tokens to what the context has left, and then blames the client for a 0.
_NO_ROOM = "max_tokens must be at least 1, got 0."
_INPUTS = ("prompt", "messages", "input", "query", "documents")
# vLLM renames or unpacks these before it checks them, so its refusals do not name them.
_RENAMED = """structured_outputs response_format tools vllm_xargs kv_transfer_params
    ec_transfer_params repetition_detection top_logprobs chat_template chat_template_kwargs
    max_completion_tokens use_beam_search truncate_prompt_tokens""".split()  # noqa: SIM905
# It calls these by the name of another field, which the same request may have too.
_CALLED = {"top_logprobs": "logprobs", "max_completion_tokens": "max_tokens"}


def shorten(message: str) -> str:
    message = message[: 5 * MAX_CHARS]
    for quotation, replacement in _QUOTATIONS.items():
        message = quotation.sub(replacement, message)
    budget = current_budget.get()
    starts = [message.find(opening) for opening in (budget.openings if budget else ())]
    end = min([MAX_CHARS, *(start for start in starts if start >= 0)])
    return message if len(message) <= end else message[:end] + _CUT


def word_refusal(reply: bytes, sent: Collection[str]) -> bytes:
    """`reply` is the body of a 400, and `sent` the fields of its request."""
    try:
        body = json.loads(reply)
        error = body["error"]
        words = set(re.findall(r"\w+", error["message"]))
    except (ValueError, KeyError, TypeError):  # another API's form of error
        return reply
    if error.get("code") == 500:  # as for a bad adapter
        error |= {"code": 400, "type": "BadRequestError"}
    # Prose may say "prompt" or "model" and not mean the field.
    named = {*words.difference(_INPUTS, ["model"]), error.get("param")}.intersection(sent)
    named -= {alias for field, alias in _CALLED.items() if field in sent}
    if error["message"].startswith(_NO_ROOM):
        named.discard("max_tokens")
        error["message"] += " A prompt that fills the whole context also gives this: shorten it."
    suspects = [f"`{field}`" for field in (*_RENAMED, *_INPUTS) if field in sent]
    if suspects and not named:
        error["message"] += f" (Check {' or '.join(suspects)}.)"
    return json.dumps(body).encode()
