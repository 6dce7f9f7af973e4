"""Patches on a request's way into the engine."""

import asyncio
import copy
from functools import cache
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from vllm.entrypoints.pooling.embed.io_processor import EmbedIOProcessor
from vllm.entrypoints.pooling.embed.protocol import CohereEmbedRequest
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_spyre.config.checkpoint.adapters import stamp_adapter
from vllm_spyre.config.checkpoint.download import weights_folder
from vllm_spyre.config.checkpoint.embedder import pipeline_of
from vllm_spyre.errors import ConfigError
from vllm_spyre.frontend.admission import current_front_end
from vllm_spyre.frontend.caller import current_caller, current_tenant
from vllm_spyre.frontend.prompts import name_prompt
from vllm_spyre.frontend.request_budget import current_budget, is_beam_step
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.invocation import first_adapted
from vllm_spyre.models.loading.lora import Stamp
from vllm_spyre.models.loading.sentence_spec import DOCUMENT, QUERY

logger = get_logger(__name__)

COHERE_NAMES = {"search_query": QUERY, "search_document": DOCUMENT}
# For each engine: the stamp that each id and path had when it was loaded.
_STAMPS: WeakKeyDictionary[InputProcessor, dict[tuple[int, str], str]] = WeakKeyDictionary()


def process_inputs(
    process: Any,
    front_end: InputProcessor,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not current_budget.get():  # admission fills in defaults, and LLM(...)'s caller may reuse it
        params = copy.copy(params)
    args = (front_end, request_id, prompt, params, *args)
    if front_end.lora_config:
        call = signature(process).bind(*args, **kwargs)
        if adapter := call.arguments.get("lora_request"):
            call.arguments["lora_request"] = _stamped(front_end, adapter, adapter.load_inplace)
            _check_beams(call.arguments["lora_request"], params)
        args, kwargs = call.args, call.kwargs
    token = current_front_end.set(front_end)
    try:
        request = process(*args, **kwargs)
    finally:
        current_front_end.reset(token)
    if (adapter := request.lora_request) and not _acts_on(adapter, request.prompt_token_ids):
        _warn_of_no_invocation(adapter.lora_name)
        request.lora_request = None
    if caller := current_caller.get():
        request.trace_headers = {**(request.trace_headers or {}), **caller.client.as_headers()}
    if tenant := current_tenant():
        request.cache_salt = tenant.salt(request.cache_salt)
        # The screen has refused what a client asked for. This is for defaults and vLLM's own.
        request.priority = max(request.priority, tenant.highest_priority)
    return request


def _check_beams(adapter: LoRARequest, params: Any) -> None:
    """vLLM sends each step as a new prompt, so a beam's own text could move the invocation."""
    if not (isinstance(params, SamplingParams) and Stamp.parse(adapter.lora_path).invocation):
        return
    if is_beam_step(params) and params.watermarking is False:
        raise VLLMValidationError(
            f"Beam search cannot use {adapter.lora_name}, which is an activated LoRA. Do without "
            "beams.",
            parameter="use_beam_search",
        )


def _acts_on(adapter: LoRARequest, prompt: list[int]) -> bool:
    return first_adapted(adapter.lora_path, prompt) < len(prompt)


@cache  # once for each adapter
def _warn_of_no_invocation(name: str) -> None:
    logger.warning(
        "A prompt for the adapter %s lacks its alora_invocation_tokens. The base model answers "
        "such prompts, as in PEFT.",
        name,
    )


async def resolve_lora(resolve: Any, models: Any, lora_name: str) -> Any:
    """With a resolver, a request loads an adapter just by naming it. None makes that a 404."""
    tenant = current_tenant()
    return None if tenant and not tenant.load_adapters else await resolve(models, lora_name)


def add_lora(add: Any, engine: LLMEngine, lora_request: LoRARequest) -> Any:
    return add(engine, _stamped(engine.input_processor, lora_request, afresh=True))


async def add_lora_async(add: Any, engine: AsyncLLM, lora_request: LoRARequest) -> Any:
    return await add(
        engine, await asyncio.to_thread(_stamped, engine.input_processor, lora_request, True)
    )


def _stamped(front_end: InputProcessor, request: LoRARequest, afresh: bool) -> LoRARequest:
    """Checks the adapter, and adds a digest of its weights to its path."""
    if not front_end.lora_config:
        raise VLLMValidationError("Adapters need --enable-lora.", parameter="lora_request")
    stamps, key = _STAMPS.setdefault(front_end, {}), (request.lora_int_id, request.lora_path)
    if afresh or key not in stamps:
        try:
            stamp = stamp_adapter(front_end.vllm_config, request.lora_path, weights_folder)
            stamps[key] = str(stamp)
        except ConfigError as error:
            raise VLLMValidationError(str(error)) from None
    stamped: LoRARequest = replace(request, lora_path=stamps[key])
    return stamped


def name_cohere_prompt(prepare: Any, processor: EmbedIOProcessor, context: Any) -> Any:
    request, model = context.request, processor.model_config
    pipeline = pipeline_of(model)
    has_own_prompts = processor.chat_template_config.chat_template or getattr(
        model.hf_config, "task_instructions", None
    )
    if not isinstance(request, CohereEmbedRequest) or not pipeline or has_own_prompts:
        return prepare(processor, context)
    parts = [each.content for each in request.inputs or ()]
    if request.images or any(part.type != "text" for each in parts for part in each):
        raise VLLMValidationError("This model embeds only text. Leave the images out.")
    texts = request.texts or ["\n".join(part.text for part in each) for each in parts]
    names = COHERE_NAMES | {name: name for name in (QUERY, DOCUMENT, *pipeline.settings.prompts)}
    if request.input_type not in (None, *names):
        raise VLLMValidationError(
            f"This model has no prompt for that input_type. Use one of {', '.join(sorted(names))}.",
            parameter="input_type",
        )
    plain = {"texts": texts, "inputs": None, "input_type": None}
    context.request = request.model_copy(update=plain)
    inputs = prepare(processor, context)
    context.request = request
    if request.input_type is not None:
        for each in inputs:
            name_prompt(each, names[request.input_type])
    return inputs
