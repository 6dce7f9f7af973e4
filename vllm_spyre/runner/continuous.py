"""Continuous batching: rows to paged calls to logits."""

from collections.abc import Iterable

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.execute.draft_check import check_drafts_are_exact
from vllm_spyre.execute.paged import PagedDecoder, Splice
from vllm_spyre.execute.warmup import warm_up_paged
from vllm_spyre.runner.adapters import AdapterTable
from vllm_spyre.runner.generation import GenerationRunner, TokenChoice
from vllm_spyre.runner.step import RequestState, Row
from vllm_spyre.sampling.prompt_logprobs import PromptScorer
from vllm_spyre.shapes import BLOCK_SIZE, round_up


class ContinuousRunner(GenerationRunner):
    def __init__(
        self,
        choice: TokenChoice,
        decoder: PagedDecoder,
        backend: Backend,
        adapters: AdapterTable | None = None,
    ) -> None:
        super().__init__(choice, backend)
        self._decoder = decoder
        self.adapters = adapters

    def warm_up(self) -> None:
        warm_up_paged(self._decoder, self._backend)
        if self.limits.max_drafts:
            check_drafts_are_exact(self._decoder, self._backend)
        self.proposer.warm_up(self._decoder)

    def probe(self) -> None:
        self._decoder.probe()

    def forward(self, rows: list[Row]) -> torch.Tensor:
        if not rows[0].is_prefill:
            return self._decode(rows)
        ((request, start, end, _),) = rows
        with self.proposer.beside_step([]):
            if request.scorer:
                return self._prefill_and_score(rows[0], request.scorer)
            return self._prefill(request, start, end)

    def _prefill(
        self, request: RequestState, start: int, end: int, wanted: int = 1
    ) -> torch.Tensor:
        splices = self._splices(request, start, end)
        return self._decoder.prefill(
            request.tokens,
            start,
            end,
            request.blocks,
            wanted,
            request.adapter,
            splices,
            adapted_from=request.adapted_from,
        )

    def _splices(self, request: RequestState, start: int, end: int) -> Iterable[Splice]:
        return ()

    def _decode(self, rows: list[Row]) -> torch.Tensor:
        """Each draft is one more row of its request, one position further on."""
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[list[int]] = []
        adapters: list[int] = []
        for request, start, end, drafts in rows:
            tokens += [request.tokens[start], *drafts]
            positions += range(start, end + len(drafts))
            blocks += [request.blocks] * (1 + len(drafts))
            adapters += [request.adapter] * (1 + len(drafts))
        with self.proposer.beside_step(positions):
            return self._decoder.decode(tokens, positions, blocks, adapters)

    def _prefill_and_score(self, row: Row, scorer: PromptScorer) -> torch.Tensor:
        """The scheduler ends such a chunk with the first block that has positions to score."""
        request, start, end, _ = row
        last_block = round_up(end, BLOCK_SIZE) - BLOCK_SIZE
        logits = self._prefill(request, start, end, wanted=end - last_block)
        first, stop = max(last_block, scorer.positions.start), min(end, scorer.positions.stop)
        if first < stop:
            scorer.add(first, logits[first - last_block : stop - last_block])
        return logits[-1:]
