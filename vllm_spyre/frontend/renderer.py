"""What the plugin adds to each of vLLM's renderers, which turn texts and images into tokens."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer, TokenizeParams

from vllm_spyre.config.checkpoint.download import Repository
from vllm_spyre.config.checkpoint.text_files import check_chat_template
from vllm_spyre.config.flags.given import OFFLINE_KEY
from vllm_spyre.deployment import Deployment
from vllm_spyre.frontend.body_limits import max_prompt_bytes
from vllm_spyre.frontend.image_keys import with_image_keys, with_salt
from vllm_spyre.frontend.request_budget import current_budget

LONG_TEXT = 2**16  # characters
# Each thread keeps the memory that its longest text took, so all long texts share one.
_long_texts = ThreadPoolExecutor(1, "long texts")


class GuardedRenderer(BaseRenderer):
    def set_chat_template_config(self, config: Any) -> None:
        """Only now does LLM(...) tell whether it replaces the checkpoint's template."""
        model, is_offline = self.model_config, self.config.additional_config.get(OFFLINE_KEY, True)
        generates = (
            model.runner_type == "generate" and self.config.load_config.load_format != "dummy"
        )
        if is_offline and generates and not (config and config.chat_template):
            check_chat_template(self.tokenizer, Repository.of_tokenizer(model))
        super().set_chat_template_config(config)

    def tokenize_prompts(self, prompts: Any, params: TokenizeParams) -> Any:
        return super().tokenize_prompts(prompts, self._cut_to_a_shape(params))

    async def tokenize_prompts_async(self, prompts: Any, params: TokenizeParams) -> Any:
        return await super().tokenize_prompts_async(prompts, self._cut_to_a_shape(params))

    async def tokenize_prompt_async(self, prompt: Any, params: TokenizeParams) -> Any:
        if (budget := current_budget.get()) is None:
            return await super().tokenize_prompt_async(prompt, params)
        # The body's size is bounded, but a template's indents can multiply it.
        limit = 2 * max_prompt_bytes(self.model_config.max_model_len)
        if (length := len(prompt.get("prompt") or "")) > limit:
            raise VLLMValidationError(
                f"The template makes over {limit} characters of these messages and tools. "
                "Send less."
            )
        async with budget.turn():
            budget.charge_tokenizer(0)  # vLLM carries on with a batch that has already failed
            if length > LONG_TEXT:
                job = _long_texts.submit(self.tokenize_prompt, prompt, params)
                tokens = await asyncio.wrap_future(job)
            else:
                tokens = await super().tokenize_prompt_async(prompt, params)
            budget.charge_tokenizer(len(tokens.get("prompt_token_ids", ())))
        return tokens

    def process_for_engine(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        prompt = with_salt(prompt)
        if prompt.get("multi_modal_data"):
            prompt = with_image_keys(self, prompt)
        return super().process_for_engine(prompt, *args, **kwargs)

    async def process_for_engine_async(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        prompt = with_salt(prompt)
        if prompt.get("multi_modal_data"):
            prompt = await asyncio.get_running_loop().run_in_executor(
                self._mm_executor, copy_context().run, with_image_keys, self, prompt
            )
        return await super().process_for_engine_async(prompt, *args, **kwargs)

    def _cut_to_a_shape(self, params: TokenizeParams) -> TokenizeParams:
        """To vLLM, -1 means the model's context, which may be far longer than any static shape."""
        if params.truncate_prompt_tokens != -1:
            return params
        deployment = Deployment.stored_in(self.config.additional_config)
        budget = current_budget.get()
        new_tokens = 0 if budget and budget.max_tokens_is_open else params.max_output_tokens or 0
        shapes = () if deployment.mode.is_paged else deployment.limits.static_shapes
        # A pooling model's shapes offer no new tokens, and already set its context.
        lengths = [shape.prompt_len for shape in shapes if shape.new_tokens >= max(new_tokens, 1)]
        return replace(params, truncate_prompt_tokens=max(lengths)) if lengths else params
