"""A paged decoder that is always given embeddings, so that images need no graph of their own."""

from dataclasses import replace
from typing import Any

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.inputs import PagedInputs
from vllm_spyre.execute.paged import PagedDecoder


class VisionDecoder(PagedDecoder):
    def __init__(self, model: Any, backend: Backend) -> None:
        super().__init__(model, backend)
        self._dtype = backend.activation_dtype
        self._deepstack_width = backend.deployment.model.deepstack_width
        self._embedding = model.base_model.embedding  # only now: the back end may replace it

    def _embedded(self, inputs: PagedInputs) -> PagedInputs:
        model = self.backend.deployment.model
        for placeholder in model.placeholder_ids:
            inputs.tokens.masked_fill_(inputs.tokens == placeholder, model.pad_id)
        if model.layer_embedding_parameters:
            inputs = replace(inputs, token_ids=inputs.tokens)
        # `forward` skips the adapters' hook, which works only inside a call of the whole model.
        embeddings = self._embedding.forward(inputs.tokens)
        adapters = getattr(self._embedding, "adapters", None)
        if adapters and adapters.changes(inputs.adapter_ids):
            embeddings = embeddings + adapters.for_tokens(inputs.tokens, inputs.adapter_ids)
        features = None
        if self._deepstack_width and inputs.is_prefill:  # text too, so that one graph serves all
            features = torch.zeros(*inputs.tokens.shape, self._deepstack_width, dtype=self._dtype)
        return replace(inputs, tokens=embeddings.to(self._dtype), deepstack_features=features)
