"""Static batching: rows to a padded batch to logits."""

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.execute.static import StaticDecoder
from vllm_spyre.execute.warmup import random_prompt, warm_up_static
from vllm_spyre.runner.base import shape_for
from vllm_spyre.runner.generation import GenerationRunner, TokenChoice
from vllm_spyre.runner.step import RequestState, Row


class StaticRunner(GenerationRunner):
    def __init__(self, choice: TokenChoice, decoder: StaticDecoder, backend: Backend) -> None:
        super().__init__(choice, backend)
        self._decoder = decoder
        self._slots: dict[str, int] = {}  # each request's row, kept until the whole batch ends

    def warm_up(self) -> None:
        warm_up_static(self._decoder, self._backend)

    def probe(self) -> None:
        self._decoder.prefill(shape_for(self.limits, 1, 1, 1), [random_prompt(self._backend, 1)])

    def forward(self, rows: list[Row]) -> torch.Tensor:
        if rows[0].is_prefill:
            return self._prefill([row.request for row in rows])
        slots = [self._slots[row.request.id] for row in rows]
        tokens = [0] * len(self._slots)  # the slots of finished requests run on as padding
        for slot, row in zip(slots, rows, strict=True):
            tokens[slot] = row.request.tokens[row.start]
        logits = self._decoder.decode(tokens)
        return logits if slots == list(range(len(tokens))) else logits[slots]

    def _prefill(self, batch: list[RequestState]) -> torch.Tensor:
        for request in batch:
            if scorer := request.scorer:
                shape = shape_for(self.limits, request.prompt_len, 1, 1)
                for position, logits in self._decoder.score(
                    shape, request.tokens, scorer.positions
                ):
                    scorer.add(position, logits)
        self._slots = {request.id: slot for slot, request in enumerate(batch)}
        prompt_len = max(request.prompt_len for request in batch)
        new_tokens = max(request.params.max_tokens for request in batch)
        shape = shape_for(self.limits, prompt_len, new_tokens, len(batch))
        return self._decoder.prefill(shape, [request.tokens for request in batch])
