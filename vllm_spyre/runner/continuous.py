"""Continuous batching: rows to paged calls to logits."""

import torch
from vllm.config import VllmConfig

from vllm_spyre.backend.base import Backend
from vllm_spyre.model.draft_check import check_drafts_are_exact
from vllm_spyre.model.paged_decoder import PagedDecoder
from vllm_spyre.model.warmup import warm_up_paged
from vllm_spyre.runner.generation import GenerationRunner
from vllm_spyre.runner.requests import RequestState, Row
from vllm_spyre.sampling.prompt_logprobs import PromptScorer
from vllm_spyre.shapes import BLOCK_SIZE


class ContinuousRunner(GenerationRunner):
    def __init__(self, config: VllmConfig, decoder: PagedDecoder, backend: Backend) -> None:
        super().__init__(config, backend.deployment)
        self._backend = backend
        self._decoder = decoder

    def warm_up(self) -> None:
        warm_up_paged(self._decoder, self._backend)
        if self.limits.max_drafts:
            check_drafts_are_exact(self._decoder, self._backend)

    def probe(self) -> None:
        self._decoder.probe()

    def forward(self, rows: list[Row]) -> torch.Tensor:
        if not rows[0].is_prefill:
            return self._decode(rows)
        ((request, start, end, _),) = rows
        if scorer := self.scorers.get(request.id):
            return self._prefill_and_score(rows[0], scorer)
        return self._prefill(request, start, end)

    def _prefill(
        self, request: RequestState, start: int, end: int, wanted: int = 1
    ) -> torch.Tensor:
        return self._decoder.prefill(request.tokens, start, end, request.blocks, wanted)

    def _decode(self, rows: list[Row]) -> torch.Tensor:
        """Each draft rides as one more row of its request, one position further on."""
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[list[int]] = []
        for request, start, end, drafts in rows:
            tokens += [request.tokens[start], *drafts]
            positions += range(start, end + len(drafts))
            blocks += [request.blocks] * (1 + len(drafts))
        return self._decoder.decode(tokens, positions, blocks)

    def _prefill_and_score(self, row: Row, scorer: PromptScorer) -> torch.Tensor:
        """A call returns logits for its last block only, so each block gets a call of its own."""
        request = row.request
        for start in range(row.start, row.end, BLOCK_SIZE):
            end = min(start + BLOCK_SIZE, row.end)
            logits = self._prefill(request, start, end, end - start)
            first, stop = max(start, scorer.positions.start), min(end, scorer.positions.stop)
            if first < stop:
                scorer.add(first, logits[first - start : stop - start])
        return logits[-1:]
