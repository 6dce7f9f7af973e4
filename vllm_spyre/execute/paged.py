"""An FMS decoder with its paged KV cache: tokens and block ids in, logits out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from vllm_spyre import shapes
from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.inputs import PagedInputs
from vllm_spyre.execute.tensors import (
    chunk_inputs,
    decode_inputs,
    number_blocks,
    with_block_ids,
    with_two_way_run,
)


class Splice(NamedTuple):
    """Embeddings that stand in for the tokens at some positions of a sequence."""

    positions: torch.Tensor
    embeddings: torch.Tensor


class PagedDecoder:
    """Logits are fp32, and hold only until the next call. An adapter is a slot, or 0 for none.

    A sequence's `blocks` list one for each group of layers, then the next for each, and so on.
    Those that a window has left may be another's by now, and are never read.
    """

    def __init__(self, model: torch.nn.Module, backend: Backend) -> None:
        self.backend = backend
        self._limits: shapes.PagedLimits = backend.deployment.limits
        self._vocab_size = backend.deployment.model.vocab_size
        self._has_adapters = backend.deployment.adapters is not None
        self._program = backend.build(model)
        self._logits(max(self._limits.max_sampled_rows, shapes.BLOCK_SIZE))

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        end: int,
        blocks: list[int],
        wanted: int = 1,
        adapter: int = 0,
        splices: Iterable[Splice] = (),
        adapted_from: int = 0,
    ) -> torch.Tensor:
        """Compute tokens [start, end). Return the logits of the last `wanted`, all in one block."""
        (numbers,), ids = number_blocks([blocks], len(self._limits.groups))
        layout = shapes.chunk_layout(start, end, numbers, self._limits.chunk_size)
        slot = adapter if self._has_adapters else None
        inputs = self._embedded(chunk_inputs(layout, tokens, wanted, slot, adapted_from))
        for positions, embeddings in splices:
            columns = positions - start + layout.fresh.start
            self._splice(inputs, columns, embeddings)
            if self.backend.deployment.model.two_way_images:
                inputs = with_two_way_run(inputs, range(columns[0], columns[-1] + 1))
        return self._as_float32(self._call(with_block_ids(inputs, ids)))

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        blocks: Sequence[list[int]],
        adapters: Sequence[int] = (),
    ) -> torch.Tensor:
        """Compute one token for each row, in as many calls as are needed or are cheapest."""
        rows = list(zip(tokens, adapters or [0] * len(tokens), strict=True))
        blocks, ids = number_blocks(blocks, len(self._limits.groups))
        widths = [position // shapes.BLOCK_SIZE + 1 for position in positions]
        boundaries = shapes.micro_batch_boundaries(sorted(widths), self._limits)
        if not boundaries:
            layout = shapes.decode_layout(positions, blocks)
            return self._as_float32(self._decode_call(layout, rows, ids))

        # Rising positions also keep a draft's row after the rows whose keys it reads.
        order = sorted(range(len(tokens)), key=positions.__getitem__)
        layout = shapes.decode_layout([positions[i] for i in order], [blocks[i] for i in order])
        logits = self._logits(len(order))
        for start, part in zip(
            [0, *boundaries], shapes.split_decode(layout, boundaries), strict=True
        ):
            places = order[start : start + len(part.slots)]
            logits[places] = self._decode_call(part, [rows[at] for at in places], ids).float()
        return logits

    def probe(self) -> None:
        """Make a call that stores nothing: a chunk whose every write goes to the pad block."""
        (numbers,), ids = number_blocks([self.scratch_blocks(1)], len(self._limits.groups))
        layout = shapes.chunk_layout(0, 1, numbers, self._limits.chunk_size)
        discarded = replace(layout, written=[shapes.PAD_BLOCK] * len(layout.written))
        slot = 0 if self._has_adapters else None
        self._call(with_block_ids(self._embedded(chunk_inputs(discarded, [1], adapter=slot)), ids))

    def scratch_blocks(self, count: int, first: int = 0) -> list[int]:
        """A sequence's blocks, for use before any request has some. A small pool's are repeated."""
        groups, usable = len(self._limits.groups), self._limits.pool_blocks - 1
        return [1 + at % usable for at in range(first * groups, (first + count) * groups)]

    def _decode_call(
        self, layout: shapes.DecodeLayout, rows: list[tuple[int, int]], ids: torch.Tensor | None
    ) -> torch.Tensor:
        """Each row is a token and its adapter."""
        filled = shapes.fill_decode(layout, self._limits.min_batch)
        tokens, adapters = zip(*rows, *rows[-1:] * (len(filled.slots) - len(rows)), strict=True)
        inputs = decode_inputs(filled, tokens, adapters if self._has_adapters else None)
        return self._call(with_block_ids(self._embedded(inputs), ids))[: len(rows)]

    def _embedded(self, inputs: PagedInputs) -> PagedInputs:
        """A text model takes token ids as they are."""
        return inputs

    def _splice(self, chunk: PagedInputs, columns: torch.Tensor, embeddings: torch.Tensor) -> None:
        if chunk.deepstack_features is None:
            chunk.tokens[0, columns] = embeddings
        else:  # the image enters at the layers alone
            chunk.tokens[0, columns] = 0
            chunk.deepstack_features[0, columns] = embeddings

    def _call(self, inputs: PagedInputs) -> torch.Tensor:
        return self._program(inputs)

    def _as_float32(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if logits.dtype == torch.float32 else self._logits(len(logits)).copy_(logits)

    def _logits(self, rows: int) -> torch.Tensor:
        return self._program.workspace.take("logits", rows, self._vocab_size)
