"""Scores a query and a document as sentence-transformers does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.entrypoints.pooling.scoring import io_processor as vllm_scoring
from vllm.entrypoints.pooling.scoring.types import ScoringData
from vllm.entrypoints.pooling.scoring.utils import truncate_text_to_tokens
from vllm.exceptions import VLLMValidationError

from vllm_spyre.config.checkpoint.embedder import pipeline_of
from vllm_spyre.frontend.prompts import FILLERS, name_prompt, restore_ending
from vllm_spyre.models.loading.sentence_spec import DOCUMENT, QUERY
from vllm_spyre.models.registry import encoder_of

CHARS_PER_TOKEN = 32  # far more than any text averages
# The library takes any other name for cosine, which vLLM computes.
SIMILARITIES: dict[str | None, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "dot": lambda query, document: (query * document).sum(),
    "euclidean": lambda query, document: -torch.dist(query, document, 2),
    "manhattan": lambda query, document: -torch.dist(query, document, 1),
}


class _CutsPairs(vllm_scoring.ScoringIOProcessor):
    """Cuts long texts where the client asked for that. vLLM would refuse them even so."""

    def _validate_text_length(self, *args: Any) -> None:
        """`valid_inputs_online` bounds what a server takes."""

    def valid_inputs_online(self, request: Any) -> ScoringData:
        """Drops the text that truncation would, before it costs anything.

        To cut a pair, the tokenizer builds every piece of the query beside every piece of the
        document.
        """
        pairs = super().valid_inputs_online(request)
        context = self.model_config.max_model_len
        kept, own_side = request.truncate_prompt_tokens, self.tokenizer.truncation_side
        side = request.truncation_side or own_side
        tokens = context if kept in (None, -1) else min(max(kept, 1), context)

        def cut(text: Any, own_limit: int) -> Any:
            chars = CHARS_PER_TOKEN * (own_limit if own_limit > 0 else tokens)
            if not isinstance(text, str) or len(text) <= chars:
                return text
            if own_limit > 0:
                return text[:chars]
            if kept is None:
                raise VLLMValidationError(
                    f"Scoring takes texts of {chars} characters at most. Shorten them, or set "
                    "truncate_prompt_tokens."
                )
            return text[-chars:] if side == "left" else text[:chars]

        def shorten(query: Any) -> Any:
            if not isinstance(query, str) or len(query) <= tokens:
                return query
            if own_side == "right":
                return truncate_text_to_tokens(query, self.tokenizer, tokens + 1)
            encoded = self.tokenizer(query, add_special_tokens=False, return_offsets_mapping=True)
            dropped = encoded["offset_mapping"][: -tokens - 1]
            return query[dropped[-1][1] :] if dropped else query

        queries = [cut(query, request.max_tokens_per_query) for query in pairs.data_1]
        if kept is None or side == own_side:  # or vLLM cuts the pair by itself
            queries = list(map(shorten, queries))
        return ScoringData(queries, [cut(doc, request.max_tokens_per_doc) for doc in pairs.data_2])


class _QueriesAndDocuments(_CutsPairs, vllm_scoring.BiEncoderIOProcessor):
    """As the library's `encode_query` and `encode_document`. The queries come first."""

    def get_request_factory_online(self, ctx: Any) -> list[Any]:
        inputs = super().get_request_factory_online(ctx)
        return list(self._with_prompts(inputs, ctx.n_queries))

    def get_request_factory_offline(self, ctx: Any) -> tuple[Any, int]:
        inputs, count = super().get_request_factory_offline(ctx)
        return lambda: self._with_prompts(inputs(), len(ctx.scoring_data.data_1)), count

    def _with_prompts(self, inputs: Any, queries: int) -> Iterator[Any]:
        pipeline = pipeline_of(self.model_config)
        for index, each in enumerate(inputs):
            if pipeline:
                name, text = QUERY if index < queries else DOCUMENT, each["prompts"]
                # A client that adds the prompt itself must not get it twice.
                prompt = pipeline.settings.prompts.get(name) or ""
                text["prompt"] = text["prompt"].removeprefix(prompt)
                name_prompt(each, name)
            yield each


class BiEncoder(_QueriesAndDocuments):
    def _post_process(self, outputs: list[Any], n_queries: int) -> list[Any]:
        pairs: list[Any] = super()._post_process(outputs, n_queries)
        pipeline = pipeline_of(self.model_config)
        if pipeline and (similarity := SIMILARITIES.get(pipeline.settings.similarity_fn_name)):
            vectors = [output.outputs.data for output in outputs]
            for index, pair in enumerate(pairs):
                if pair.error is None:
                    query, document = vectors[index % n_queries], vectors[n_queries + index]
                    pair.outputs = similarity(query.float(), document.float())
        return pairs


class LateInteraction(_QueriesAndDocuments, vllm_scoring.LateInteractionIOProcessor):
    pass


class CrossEncoder(_CutsPairs, vllm_scoring.CrossEncoderIOProcessor):
    def render(self, render_params: Any) -> Any:
        """Once it is told a side, vLLM slices a pair's tokens, special ones included."""
        params, own_side = render_params["tok_params"], self.tokenizer.truncation_side
        if params.truncation_side in (None, own_side) or not params.truncate_prompt_tokens:
            render_params["tok_params"] = replace(params, truncation_side=None)
        elif self.model_config.pooler_config.seq_pooling_type != "LAST":
            raise VLLMValidationError(
                f"This reranker's texts are cut on the {own_side}. Leave truncation_side out."
            )
        return super().render(render_params)

    def get_score_prompt(
        self,
        data_1: str,
        data_2: str,
        encode_kwargs: dict[str, Any],
        chat_template: str | None = None,
        **options: Any,
    ) -> tuple[str, Any]:
        query, document = data_1, data_2
        if pipeline := pipeline_of(self.model_config):
            query = pipeline.settings.default_prompt + query
            if self.model_config.encoder_config["do_lower_case"]:  # or the tokenizer does it
                query, document = query.lower(), document.lower()
        if chat_template is None and self.saved_chat_template:  # which has the special tokens
            encode_kwargs = encode_kwargs | {"add_special_tokens": False}
        encode = partial(super().get_score_prompt, chat_template=chat_template, **options)
        text, prompt = encode(query, document, encode_kwargs)
        if chat_template or self.saved_chat_template:
            if len(prompt["prompt_token_ids"]) == encode_kwargs.get("max_length"):
                whole = {"add_special_tokens": encode_kwargs["add_special_tokens"]}
                filled = [encode(each, each, whole)[1]["prompt_token_ids"] for each in FILLERS]
                restore_ending(prompt["prompt_token_ids"], filled)
        elif self.use_sep_token and not document:
            # Outside a batch, transformers takes an empty second text for none.
            if limit := options.get("max_tokens_per_query"):
                query = truncate_text_to_tokens(query, self.tokenizer, limit)
            batch = self.tokenizer([query], [document], **encode_kwargs)
            prompt["prompt_token_ids"] = batch["input_ids"][0]
            if "token_type_ids" in batch:
                prompt["token_type_ids"] = batch["token_type_ids"][0]
        if not encoder_of(self.model_config.hf_config).takes_token_types:
            prompt.pop("token_type_ids", None)  # DistilBERT ignores those of BERT's tokenizer
        return text, prompt
