"""From an encoder's hidden states to answers: vLLM's poolers, around the checkpoint's own head."""

from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.activations import (
    LambdaPoolerActivation,
    PoolerNormalize,
    get_act_fn,
)
from vllm.model_executor.layers.pooler.seqwise import (
    CLSPool,
    EmbeddingPoolerHead,
    SequencePooler,
    pooler_for_classify,
)
from vllm.model_executor.layers.pooler.tokwise import (
    pooler_for_token_classify,
    pooler_for_token_embed,
)
from vllm.pooling_params import PoolingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.pool.metadata import PoolingMetadata

from vllm_spyre.config.checkpoint.embedder import embeds, load_head, pipeline_of, saved_activation
from vllm_spyre.models.encoder import PROMPT_NAME
from vllm_spyre.models.loading.encoder import EncoderModel
from vllm_spyre.models.loading.sentence_head import SentenceHead
from vllm_spyre.models.loading.sentence_spec import Pipeline
from vllm_spyre.models.registry import encoder_of


def create_pooler(config: VllmConfig, encoder: EncoderModel) -> DispatchPooler:
    model, pooling = config.model_config, config.model_config.pooler_config
    with set_current_vllm_config(config):
        if encoder.classifier is not None and not embeds(model):
            classifier, activation = encoder.classifier.to(model.head_dtype), _activation(model)
            family = encoder_of(model.hf_config)
            if family.classifies_tokens:
                tag = pooler_for_token_classify(pooling, classifier=classifier, act_fn=activation)
                return DispatchPooler({"token_classify": tag})
            pool = None
            if pooling.seq_pooling_type == "LAST" and family.skipped_token is not None:
                pool = partial(_last_tokens, family.skipped_token)
            classify = pooler_for_classify(
                pooling, pooling=pool, classifier=classifier, act_fn=activation
            )
            return DispatchPooler({"classify": classify})
        if not (pipeline := pipeline_of(model)):
            return DispatchPooler.for_embedding(pooling)
        head = load_head(model, pipeline)
        # Late chunking pools tokens itself, so they pass through the later modules too.
        projector = head.on_tokens + head.on_sentence if len(head.modes) == 1 else head.on_tokens
        on_tokens = pooler_for_token_embed(pooling, projector)
        on_tokens.head.head_dtype = torch.float32
        poolers = {"token_embed": on_tokens}
        if head.modes:
            poolers["embed"] = _Embedder(model, pipeline, head)
        return DispatchPooler(poolers)


def reads_first_token(poolers: DispatchPooler, task: str) -> bool:
    """Whether the task's answer comes from each text's first token alone."""
    pooler = poolers.poolers_by_task[task]
    if isinstance(pooler, _Embedder):
        return pooler.reads_first_token
    return isinstance(pooler, SequencePooler) and isinstance(pooler.pooling, CLSPool)


def _activation(model: ModelConfig) -> nn.Module:
    """A saved activation overrides problem_type, as in sentence-transformers but not in vLLM."""
    saved = saved_activation(model)
    activation: nn.Module = (
        get_act_fn(model.hf_config, static_num_labels=False)
        if saved is None
        else LambdaPoolerActivation(saved)
    )
    return activation


def _last_tokens(pad_id: int, hidden: torch.Tensor, metadata: PoolingMetadata) -> torch.Tensor:
    """Each input's state at its last token that is not padding, or else at its first."""
    inputs = hidden.split(metadata.prompt_lens.tolist())
    return torch.stack(
        [
            states[(torch.arange(len(tokens)) * (tokens != pad_id)).argmax()]
            for states, tokens in zip(inputs, metadata.get_prompt_token_ids_cpu(), strict=True)
        ]
    )


@dataclass(frozen=True)
class _Prompt:
    name: str
    start: list[int]  # the first tokens of any input that begins with this prompt
    length: int  # may exceed `start`, since a trailing space can join the next word


class _Embedder(SequencePooler):
    def __init__(self, model: ModelConfig, pipeline: Pipeline, head: SentenceHead) -> None:
        finish = EmbeddingPoolerHead(head.on_sentence, torch.float32, PoolerNormalize())
        super().__init__(self._pool, finish)
        self._head = head
        self._width = pipeline.settings.truncate_dim
        self._prompts = _prompts_to_skip(model, pipeline)
        self.reads_first_token = list(head.modes) == ["cls"] and not self._prompts

    def forward(self, hidden: torch.Tensor, metadata: PoolingMetadata) -> list[torch.Tensor]:
        """sentence-transformers cuts to truncate_dim last, and does not normalise again."""
        vectors = zip(super().forward(hidden, metadata), metadata.pooling_params, strict=True)
        return [vector[: params.dimensions or self._width] for vector, params in vectors]

    def _pool(self, hidden: torch.Tensor, metadata: PoolingMetadata) -> list[torch.Tensor]:
        inputs = hidden.split(metadata.prompt_lens.tolist())
        tokens = metadata.get_prompt_token_ids_cpu()
        skipped = map(self._prompt_length, tokens, metadata.pooling_params)
        return list(map(self._head.pool, inputs, skipped))

    def _prompt_length(self, tokens: torch.Tensor, params: PoolingParams) -> int:
        """The length of the prompt that was named, or else of one that the input starts with."""
        named = (params.extra_kwargs or {}).get(PROMPT_NAME)
        found = [
            prompt.length
            for prompt in self._prompts
            if prompt.name == named
            or (named is None and tokens[: len(prompt.start)].tolist() == prompt.start)
        ]
        return min(max(found, default=0), len(tokens))


def _prompts_to_skip(model: ModelConfig, pipeline: Pipeline) -> list[_Prompt]:
    if not pipeline.pooling or pipeline.pooling.include_prompt or model.skip_tokenizer_init:
        return []
    if (
        pipeline.transformer.chat_format
    ):  # sentence-transformers then cannot tell the prompt's tokens
        return []
    tokenizer = cached_tokenizer_from_config(model)
    prompts = []
    for name, stated in pipeline.settings.prompts.items():
        if not stated:
            continue
        text = stated.lower() if pipeline.transformer.do_lower_case else stated
        alone, followed = tokenizer.encode(text), tokenizer.encode(f"{text.rstrip()} x")
        length = len(alone) - (alone[-1] in tokenizer.all_special_ids)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(alone, followed, strict=False))
        prompts.append(_Prompt(name, [token for token, _ in shared], length))
    return prompts
