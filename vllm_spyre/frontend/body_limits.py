"""Bounds the work that vLLM does on a body before any of it reaches admission.

Fields are judged by name, on any route, since /invocations takes the bodies of all the others.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vllm_spyre.frontend.body_size import MAX_TOKEN_IDS, BodyError, Size
from vllm_spyre.frontend.request_budget import BEAM_CANDIDATES, Budget

MAX_PROMPTS = 2**12
MAX_SEQUENCES = 2**14
MAX_BEAMS = 128
# A tokenizer takes up to 400 bytes of memory for each byte of a text.
MAX_PROMPT_BYTES = 3 * 2**18
MAX_TEXT_BYTES = 2**23
MAX_PROMPT_IDS = 2**18
# vLLM tokenizes /generative_scoring's texts on the event loop, and bad words for each prompt.
MAX_SCORED_BYTES = 2**18
MAX_SCORED_ITEMS = 1024
MAX_BAD_WORDS = 2**14
# Each sequence gets a copy of the request's settings.
MAX_COPIED_VALUES = 2**20
MAX_COPIED_BYTES = 2**26

# A list of texts or of lists in one of these is a batch, with a prompt for each item.
_BATCH_FIELDS = {"prompt", "input", "messages", "texts", "items", "documents", "queries"}
_BATCH_FIELDS |= {"text_1", "text_2", "data_1", "data_2"}
_ALWAYS_BATCHES = {"questions", "inputs"}
_PROMPT_FIELDS = _BATCH_FIELDS | _ALWAYS_BATCHES | {"token_ids", "system", "instructions"}
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_INTEGER, _BOOLEAN = TypeAdapter(int), TypeAdapter(bool)


@dataclass(frozen=True)
class _Field:
    name: str
    values: int
    text_bytes: int
    prompts: int  # 0 unless it is a batch
    prompt_bytes: int  # the most that it adds to one prompt


def judge(
    body: dict[str, Any], context: int, budget: Budget, enable_prompt_token_ids: bool = False
) -> None:
    """Refuses a body that is past a limit. Otherwise, records in `budget` what it asks for."""
    size = Size()
    fields = [_measure(name, value, size) for name, value in body.items()]
    _check_types(body)
    _check_connector_fields(body, enable_prompt_token_ids)
    prompts = max([1, *(field.prompts for field in fields)])
    if prompts > MAX_PROMPTS:
        name = max(fields, key=lambda field: field.prompts).name
        raise BodyError(f"{name!a} may hold {MAX_PROMPTS} inputs at most. Split the request.")
    n = max([1, *(_parse(_INTEGER, value, 1) for value in _setting(body, "n"))])
    sequences = prompts * n
    if sequences > MAX_SEQUENCES:
        raise BodyError(
            f"n times the number of prompts may be {MAX_SEQUENCES} at most. Split the request."
        )
    if problem := budget.too_many_for_the_queue(sequences):
        raise BodyError(problem)
    _check_features(body.get("features"))
    _check_tools(body.get("tools"))
    _check_ids(fields, size, context)
    _check_text(fields, prompts, context)
    _check_copies([field for field in fields if field.name not in _PROMPT_FIELDS], sequences)
    for words in _setting(body, "bad_words"):
        _check_bad_words(words, prompts)
    if "label_token_ids" in body and (
        size.text_bytes > MAX_SCORED_BYTES or prompts > MAX_SCORED_ITEMS
    ):
        raise BodyError(
            f"query and items may hold {MAX_SCORED_BYTES} bytes of text, in {MAX_SCORED_ITEMS} "
            "items. Split the request."
        )
    if _parse(_BOOLEAN, body.get("use_beam_search"), False):
        _check_beams(body, sequences, n)
    budget.prompts, budget.is_batch = prompts, prompts > 1
    budget.cache_salt = _salt(body)
    budget.is_chat = "messages" in body or "input" in body or "prompt" not in body
    budget.is_responses = "input" in body
    budget.max_tokens_is_open = not any(_setting(body, name) for name in _MAX_TOKENS_FIELDS)
    budget.wants_floats = _wants_floats(body)
    budget.openings = size.openings


def max_prompt_bytes(context: int) -> int:
    return max(MAX_PROMPT_BYTES, 8 * context)


def priority_of(body: dict[str, Any]) -> int:
    return int(_parse(_INTEGER, body.get("priority"), 0))


def _setting(body: dict[str, Any], name: str) -> list[Any]:
    """The values given to a setting. /inference/v1/generate keeps it in sampling_params."""
    holders = (holder for holder in (body, body.get("sampling_params")) if isinstance(holder, dict))
    return [holder[name] for holder in holders if holder.get(name) is not None]


def _salt(body: dict[str, Any]) -> str | None:
    salts = _setting(body, "cache_salt")
    if not all(salt and isinstance(salt, str) for salt in salts):
        raise BodyError("cache_salt must be a non-empty string.")
    return salts[0] if salts else None


def _wants_floats(body: dict[str, Any]) -> bool:
    if "texts" in body or "inputs" in body:  # Cohere's
        return True
    is_scoring = "input" not in body and "messages" not in body
    return not is_scoring and body.get("encoding_format", "float") == "float"


def _parse(adapter: TypeAdapter[Any], value: Any, default: Any) -> Any:
    """Reads a value as vLLM will: "8" and 8.0 are 8. vLLM itself refuses an unreadable one."""
    try:
        return adapter.validate_python(value)
    except ValidationError:
        return default


def _measure(name: str, value: Any, size: Size) -> _Field:
    values, text_bytes = size.values + size.ids, size.text_bytes
    # A refusal is cut off where it quotes a long text. lora_path is exempt, because a refusal of
    # an adapter quotes the path first and gives the reason after it.
    kept = set(size.openings) if name == "lora_path" and isinstance(value, str) else size.openings
    size.add(name, value)
    size.openings = kept
    values, text_bytes = size.values + size.ids - values, size.text_bytes - text_bytes
    if not _is_batch(name, value):
        return _Field(name, values, text_bytes, 0, text_bytes)
    longest = max(_text_bytes(name, item) for item in value) if isinstance(value, list) else None
    return _Field(name, values, text_bytes, len(value), text_bytes if longest is None else longest)


def _is_batch(name: str, value: Any) -> bool:
    if not isinstance(value, list | dict) or len(value) < 2:
        return False
    is_list = isinstance(value, list) and isinstance(value[0], str | list)
    return name in _ALWAYS_BATCHES or (name in _BATCH_FIELDS and is_list)


def _text_bytes(name: str, item: Any) -> int:
    size = Size()
    size.add(name, item)
    return size.text_bytes - len(name)


def _check_types(body: dict[str, Any]) -> None:
    """vLLM answers these with a 500."""
    if not isinstance(body.get("structured_outputs"), dict | None):
        raise BodyError('structured_outputs must be an object, such as {"regex": "[0-9]+"}.')
    if not isinstance(body.get("messages", []), list):
        raise BodyError('messages must be a list, such as [{"role": "user", "content": "Hello"}].')


def _check_connector_fields(body: dict[str, Any], enable_prompt_token_ids: bool) -> None:
    """vLLM consumes these before admission, which refuses the other fields for connectors."""
    transfer = body.get("kv_transfer_params")
    transfer = transfer if isinstance(transfer, dict) else {}
    for name, is_set in {
        "return_prompt_features": _parse(_BOOLEAN, body.get("return_prompt_features"), False),
        "encode_media_fragment": body.get("encode_media_fragment"),
        "kv_transfer_params.prompt_features": transfer.get("prompt_features"),
    }.items():
        if is_set:
            raise BodyError(f"{name} is for a connector, which is not supported. Leave it out.")
    if transfer.get("prompt_token_ids") is not None and not enable_prompt_token_ids:
        raise BodyError(
            "kv_transfer_params.prompt_token_ids needs a server with --enable-prompt-token-ids. "
            "Leave it out, and the messages are used."
        )


def _check_tools(tools: Any) -> None:
    """vLLM shows a custom tool's grammar to the model, and does not enforce it."""
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"type": "custom", "format": {"type": "grammar"}}:
                raise BodyError("tools holds a grammar, which cannot be enforced. Use a function.")


def _check_features(features: Any) -> None:
    """/inference/v1/generate would look a bare hash up among the images of all clients."""

    def given(field: str, modality: str) -> set[int]:
        items = features[field].get(modality) if isinstance(features.get(field), dict) else None
        return {i for i, item in enumerate(items) if item} if isinstance(items, list) else set()

    if not (isinstance(features, dict) and isinstance(features.get("mm_hashes"), dict)):
        return
    for modality, hashes in features["mm_hashes"].items():
        sent = given("kwargs_data", modality) | given("kwargs_refs", modality)
        if isinstance(hashes, list) and len(sent) < len(hashes):
            raise BodyError("features must hold each image's kwargs_data, and not only its hash.")


def _check_ids(fields: list[_Field], size: Size, context: int) -> None:
    limit = max(MAX_PROMPT_IDS, 2 * context)
    # The derender routes decode their ids one by one, so all of them count as one list.
    generated = sum(field.values for field in fields if field.name.startswith("generate_"))
    if max(size.most_ids, generated) > limit or size.ids > MAX_TOKEN_IDS:
        name = max(fields, key=lambda field: field.values).name
        raise BodyError(
            f"{name!a} holds too many token ids: {limit} may be in one list, and {MAX_TOKEN_IDS} "
            "in a request. Split it."
        )


def _check_text(fields: list[_Field], prompts: int, context: int) -> None:
    limit = max_prompt_bytes(context)
    totals = {f.name: f.text_bytes * (1 if f.prompts else prompts) for f in fields}
    if sum(field.prompt_bytes for field in fields) > limit or sum(totals.values()) > MAX_TEXT_BYTES:
        raise BodyError(
            f"{max(totals, key=totals.__getitem__)!a} holds too much text: {limit} bytes may go "
            f"into one prompt, and {MAX_TEXT_BYTES} into all. Shorten it, or split the request."
        )


def _check_copies(settings: list[_Field], sequences: int) -> None:
    for sizes, limit, unit in (
        ({field.name: field.values for field in settings}, MAX_COPIED_VALUES, "values"),
        ({field.name: field.text_bytes for field in settings}, MAX_COPIED_BYTES, "bytes"),
    ):
        if sequences * sum(sizes.values()) > limit:
            raise BodyError(
                f"{max(sizes, key=sizes.__getitem__)!a} is too large for {sequences} sequences: "
                f"settings times n times prompts may be {limit} {unit} at most. Lower one of them."
            )


def _check_bad_words(words: Any, prompts: int) -> None:
    if isinstance(words, list) and prompts * len(words) > MAX_BAD_WORDS:
        raise BodyError(f"bad_words times prompts may be {MAX_BAD_WORDS} at most. Send fewer.")


def _check_beams(body: dict[str, Any], beams: int, width: int) -> None:
    """vLLM keeps every step's candidates in memory until a beam search ends."""
    formatted = body.get("response_format") not in (None, {"type": "text"})
    forces_a_tool = body.get("tool_choice") not in (None, "none", "auto")
    if formatted or forces_a_tool or body.get("structured_outputs"):  # vLLM would drop it
        raise BodyError(
            "use_beam_search cannot follow structured_outputs, a response_format or a forced "
            "tool_choice. Remove one."
        )
    steps = max(_parse(_INTEGER, body.get(name), 1) for name in _MAX_TOKENS_FIELDS)
    allowed = body.get("allowed_token_ids")
    candidates = len(allowed) if isinstance(allowed, list) else 2 * width
    if beams > MAX_BEAMS or beams * steps * candidates > BEAM_CANDIDATES.most:
        raise BodyError(
            f"use_beam_search takes {MAX_BEAMS} beams, as n times prompts, and "
            f"{BEAM_CANDIDATES.most} candidates over all their steps. Lower n or max_tokens."
        )
