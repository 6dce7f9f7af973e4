"""Refuses each request that the deployment cannot serve, before it reaches the engine."""

from contextvars import ContextVar
from numbers import Integral
from weakref import WeakKeyDictionary

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from vllm_spyre.config.flags.given import OFFLINE_KEY
from vllm_spyre.deployment import Deployment
from vllm_spyre.frontend.generation_defaults import apply_defaults
from vllm_spyre.frontend.image_keys import key_sent_tensors
from vllm_spyre.frontend.params import (
    check_against_tokenizer,
    check_pooling_params,
    check_sampling_params,
)
from vllm_spyre.frontend.request_budget import Budget, current_budget, current_salt
from vllm_spyre.grammars.offline import OfflineGrammars
from vllm_spyre.shapes import (
    BLOCK_SIZE,
    PagedLimits,
    ShapeLimits,
    pick_shape,
    round_up,
    static_new_tokens,
)

# Whose request is being checked. vLLM's hook gets no config, and a process may have several.
current_front_end: ContextVar[InputProcessor] = ContextVar("front_end")
_offline_grammars: WeakKeyDictionary[InputProcessor, OfflineGrammars] = WeakKeyDictionary()


def check_request(prompt: EngineInput, params: SamplingParams | PoolingParams) -> None:
    front_end = current_front_end.get()
    config = front_end.vllm_config
    deployment = Deployment.stored_in(config.additional_config)
    model, budget = config.model_config, current_budget.get()
    if not deployment.backend.runs_programs:
        raise VLLMValidationError("This engine only compiles. To serve, use the sendnn back end.")
    if prompt["type"] not in ("token", "multimodal"):
        raise VLLMValidationError("Send the prompt as text or token ids.", parameter="prompt")
    tokens = prompt["prompt_token_ids"]
    if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, tokens))):
        raise VLLMValidationError("Token ids must be whole numbers.", parameter="prompt")
    # For a vision model, vLLM admits every id of the tokenizer, which may know more than the model.
    if (highest := max(tokens, default=0)) >= deployment.model.vocab_size:
        raise VLLMValidationError(f"Token id {highest} is out of vocabulary.", parameter="prompt")
    if (salt := current_salt()) and not prompt.get("cache_salt"):  # its route dropped it
        prompt["cache_salt"] = salt
    key_sent_tensors(prompt, model)
    if isinstance(params, PoolingParams):
        _check_length(deployment, len(tokens))
        check_pooling_params(params, len(tokens), model.hf_config)
        if budget:
            budget.charge_pooling(params, len(tokens), _output_width(model, params))
    else:
        check_sampling_params(params, deployment.model.vocab_size)
        check_against_tokenizer(params, front_end)
        if deployment.model.two_way_images and (places := prompt.get("mm_placeholders")):
            lengths = [place.length for each in places.values() for place in each]
            _check_two_way_images(deployment, lengths, params)
        if not deployment.mode.is_paged:
            _check_fits_a_shape(deployment, model, budget, len(tokens), params)
        apply_defaults(params, front_end, len(tokens), budget)
        if budget:
            budget.charge_generation(params, len(tokens), deployment.model.vocab_size)
        # LLM(...) drops the engine's error messages, and has no event loop to hold up.
        if params.structured_outputs and config.additional_config.get(OFFLINE_KEY):
            offline_grammars(front_end).validate(params.structured_outputs)


def offline_grammars(front_end: InputProcessor) -> OfflineGrammars:
    if front_end not in _offline_grammars:
        _offline_grammars[front_end] = OfflineGrammars(front_end.vllm_config)
    return _offline_grammars[front_end]


def _check_two_way_images(
    deployment: Deployment[PagedLimits], lengths: list[int], params: SamplingParams
) -> None:
    """One call must compute all of such an image."""
    if not lengths:
        return
    cause = "An image's tokens attend to one another in both directions in this model"
    if deployment.refuses_images:
        raise VLLMValidationError(
            f"{cause}, which the card's attention cannot do. Send text alone, or serve the model "
            "with VLLM_SPYRE_DYNAMO_BACKEND=cpu.",
            parameter="image",
        )
    if (longest := max(lengths)) > deployment.limits.longest_whole_span:
        raise VLLMValidationError(
            f"{cause}, so it must fit in one chunk. This one has {longest} tokens, and "
            f"{deployment.limits.longest_whole_span} fit. Lower max_soft_tokens in "
            "mm_processor_kwargs, or serve with --max-num-batched-tokens "
            f"{round_up(longest + BLOCK_SIZE - 1, BLOCK_SIZE)}.",
            parameter="image",
        )
    if params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None:
        raise VLLMValidationError(
            f"{cause}, so a prompt with images cannot be scored. Leave out prompt logprobs.",
            parameter="prompt_logprobs",
        )


def _output_width(model: ModelConfig, params: PoolingParams) -> int:
    is_classifier = params.task in ("classify", "token_classify")
    return int(model.hf_config.num_labels if is_classifier else model.embedding_size)


def _check_length(deployment: Deployment[ShapeLimits], length: int) -> None:
    limits = deployment.limits
    if length > limits.max_model_len:
        raise VLLMValidationError(
            f"An input of {length} tokens is over the {limits.max_model_len} that the model and "
            f"its shapes take: {', '.join(map(str, limits.static_shapes))}. Shorten it, or set "
            "truncate_prompt_tokens.",
            parameter="input",
        )


def _check_fits_a_shape(
    deployment: Deployment[ShapeLimits],
    model: ModelConfig,
    budget: Budget | None,
    prompt_len: int,
    params: SamplingParams,
) -> None:
    """A default that is too high passes, and the scheduler lowers it to what a shape offers."""
    shapes, context = deployment.limits.static_shapes, model.max_model_len
    new_tokens = static_new_tokens(shapes, prompt_len, params.max_tokens, context)
    offered = static_new_tokens(shapes, prompt_len, None, context)
    if new_tokens > offered and _is_default(params.max_tokens, model, budget):
        new_tokens = offered
    if pick_shape(shapes, prompt_len, max(new_tokens, params.min_tokens)):
        return
    culprit = "max_tokens" if new_tokens >= params.min_tokens else "min_tokens"
    raise VLLMValidationError(
        f"A prompt of {prompt_len} tokens with {max(new_tokens, params.min_tokens)} new tokens "
        f"fits none of the static shapes: {', '.join(map(str, shapes))}. Shorten one or the other.",
        parameter=culprit if pick_shape(shapes, prompt_len, 1) else "prompt",
    )


def _is_default(max_tokens: int, model: ModelConfig, budget: Budget | None) -> bool:
    """vLLM has filled in its defaults by now. Only the server has seen what the client sent."""
    if budget:
        return budget.max_tokens_is_open
    return bool(max_tokens == model.get_diff_sampling_param().get("max_tokens"))
