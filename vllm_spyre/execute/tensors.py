"""Layouts and tokens in, the tensors of one device call out.

The compiler wants fresh, contiguous tensors, so none of these is a view or is used twice.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from vllm_spyre.backend.inputs import PagedInputs, StaticInputs
from vllm_spyre.shapes import BLOCK_SIZE, PAD_BLOCK, ChunkLayout, DecodeLayout, StaticShape


def _indices(values: Sequence[int] | Sequence[Sequence[int]]) -> torch.Tensor:
    # numpy converts lists several times faster than torch does.
    return torch.from_numpy(np.array(values, dtype=np.int64))


def _column(values: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64).reshape(-1, 1))


def _adapter_ids(layout: ChunkLayout, adapter: int, adapted_from: int) -> torch.Tensor:
    positions = torch.arange(layout.size) + layout.positions.start - layout.columns.start
    return torch.where(positions[None] < adapted_from, 0, adapter)


def chunk_inputs(
    layout: ChunkLayout,
    tokens: Sequence[int],
    wanted: int = 1,
    adapter: int | None = None,
    adapted_from: int = 0,
) -> PagedInputs:
    """`tokens` is the whole sequence. Fillers are token 0 at position 0."""
    left, right = [0] * layout.columns.start, [0] * (layout.size - layout.columns.stop)
    slots = [
        block * BLOCK_SIZE + offset for block in layout.written for offset in range(BLOCK_SIZE)
    ]
    rerun = layout.fresh.start % BLOCK_SIZE  # of the first fresh block, which must stay as it is
    slots[layout.fresh.start - rerun : layout.fresh.start] = range(rerun)  # the pad block's
    return PagedInputs(
        tokens=_indices([[*left, *tokens[layout.positions.start : layout.positions.stop], *right]]),
        position_ids=_indices([[*left, *layout.positions, *right]]),
        slot_mapping=_indices([slots]),
        block_table=_indices([layout.table]),
        current_tkv_mask=_indices([layout.tkv]),
        left_padded_prompt_mask=_indices([layout.left_pad]),
        adapter_ids=None if adapter is None else _adapter_ids(layout, adapter, adapted_from),
        fresh=layout.fresh,
        wanted=wanted,
    )


def with_two_way_run(chunk: PagedInputs, columns: range) -> PagedInputs:
    """Each of these columns also sees the later ones among them."""
    lookahead = torch.zeros_like(chunk.position_ids) if chunk.lookahead is None else chunk.lookahead
    lookahead[0, columns.start : columns.stop] = torch.arange(len(columns)).flip(0)
    return replace(chunk, lookahead=lookahead)


def decode_inputs(
    layout: DecodeLayout, tokens: Sequence[int], adapters: Sequence[int] | None = None
) -> PagedInputs:
    return PagedInputs(
        tokens=_column(tokens),
        position_ids=_column(layout.positions),
        slot_mapping=_column(layout.slots),
        block_table=_indices(layout.tables),
        current_tkv_mask=_indices(layout.tkv),
        left_padded_prompt_mask=_indices(layout.left_pad),
        adapter_ids=None if adapters is None else _column(adapters),
    )


def number_blocks(
    rows: Sequence[list[int]], groups: int
) -> tuple[Sequence[list[int]], torch.Tensor | None]:
    """Gives one number to the groups' blocks for the same tokens, so that one layout serves all.

    Returns each row's numbers, and the ids that they stand for. One group's ids serve as they are.
    """
    if groups == 1:
        return rows, None
    numbers, ids = [], [PAD_BLOCK] * groups
    for row in rows:
        numbers.append(list(range(len(ids) // groups, (len(ids) + len(row)) // groups)))
        ids += row
    return numbers, _indices(ids).view(-1, groups)


def with_block_ids(inputs: PagedInputs, ids: torch.Tensor | None) -> PagedInputs:
    """Undoes `number_blocks`."""
    if ids is None:
        return inputs
    slots = inputs.slot_mapping
    slots = ids[slots // BLOCK_SIZE] * BLOCK_SIZE + (slots % BLOCK_SIZE)[..., None]
    return replace(inputs, slot_mapping=slots, block_table=ids[inputs.block_table])


def static_prefill_inputs(
    shape: StaticShape, prompts: Sequence[Sequence[int]], pad_id: int, dtype: torch.dtype
) -> StaticInputs:
    """Pad prompts on the left, and fill the batch with rows of zeros that have no padding."""
    width = shape.prompt_len
    rows = [*prompts, *[[0] * width] * (shape.batch_size - len(prompts))]
    pads = _indices([width - len(row) for row in rows])
    positions = torch.arange(width) - pads[:, None]
    real = positions >= 0
    # Pads see only pads, so that no row of the mask is empty.
    visible = (real[:, :, None] == real[:, None, :]).tril_()
    return StaticInputs(
        tokens=_indices([[pad_id] * (width - len(row)) + list(row) for row in rows]),
        position_ids=positions.clamp(min=0),
        mask=torch.full(visible.shape, -torch.inf, dtype=dtype).masked_fill_(visible, 0),
    )


def static_decode_inputs(previous: StaticInputs, tokens: Sequence[int]) -> StaticInputs:
    rows = len(previous.tokens)
    last_row = previous.mask[:, -1:]
    return StaticInputs(
        tokens=_column([*tokens, *[0] * (rows - len(tokens))]),
        position_ids=_column((previous.position_ids[:, -1] + 1).tolist()),
        mask=torch.cat([last_row, last_row.new_zeros(rows, 1, 1)], dim=2),
    )
