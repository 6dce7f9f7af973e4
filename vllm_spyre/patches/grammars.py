"""Keeps grammars away from native code in the process that takes requests.

vLLM would parse them there, on the server's event loop. A sandbox reads them instead.
"""

import json
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams, check_json_nesting
from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import allocate_token_bitmask

from vllm_spyre.frontend.admission import offline_grammars
from vllm_spyre.frontend.caller import within_tenant
from vllm_spyre.frontend.http_lifespan import precheck
from vllm_spyre.frontend.request_budget import current_salt
from vllm_spyre.grammars import limits, native
from vllm_spyre.grammars.precheck import Reader


def check_size(
    validate: Any, params: SamplingParams, model: Any, settings: Any, tokenizer: Any
) -> None:
    if params.structured_outputs is None:
        return
    if tokenizer is None:
        raise _refusal("needs a tokenizer, and the engine has --skip-tokenizer-init.")
    _check_size(params.structured_outputs)


def compile_for_beams(
    compile: Any, llm: Any, constraint: StructuredOutputsParams, tokenizer: Any
) -> tuple[Any, ...]:
    _check_size(constraint)
    backend = offline_grammars(llm.llm_engine.input_processor).for_beams(constraint)
    bitmask = allocate_token_bitmask(1, llm.model_config.get_vocab_size())
    return backend, get_structured_output_key(constraint), bitmask


def ask_about_grammar(validate: Any, params: SamplingParams) -> None:
    if (constraint := params.structured_outputs) is None:
        return
    _check_size(constraint)
    # vLLM chooses a back end by this answer. The sandbox may run out of time and answer yes, so
    # whatever Python can decide is decided here.
    schema = json.loads(constraint.json) if isinstance(constraint.json, str) else constraint.json
    is_supported = not has_xgrammar_unsupported_json_features(schema)
    if not (is_supported and _passes(native.read_constraint, constraint)):
        raise VLLMValidationError("xgrammar cannot read this grammar.")


def ask_about_regex(compiles: Any, pattern: str) -> bool:
    return _passes(native.read_regex, pattern)


def ask_about_schema(compiles: Any, schema: str) -> bool:
    return _passes(native.read_schema, schema)


def _passes(reader: Reader, subject: object) -> bool:
    return precheck().passes(reader, subject, within_tenant(current_salt()))


def _check_size(constraint: StructuredOutputsParams) -> None:
    try:
        _, text = get_structured_output_key(constraint)
    except RecursionError:
        raise _refusal("is nested too deeply.") from None
    except (TypeError, ValueError) as error:
        raise _refusal(f"is not valid: {error}") from None
    if len(text) > limits.MAX_TEXT:
        raise _refusal(f"may have {limits.MAX_TEXT} characters at most. Shorten it.")
    check_json_nesting(constraint.json)
    check_json_nesting(constraint.structural_tag, structural_tag=True)


def _refusal(problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"The grammar for structured outputs {problem}")
