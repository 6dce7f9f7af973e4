"""Remembers what every slot was written with, to catch writes into shared blocks.

The device is never told that a block is free, so no write is wrong when it is made. It proves
wrong when a sequence that held the block all along comes back to read it.
"""

import numpy as np

from vllm_spyre.backend.emulator.rules import (
    BLOCK,
    PAD_BLOCK,
    PagedCall,
    has_one_adapter,
    refuse,
    require,
)

NOTHING = -1


class Ledger:
    def __init__(self, num_blocks: int) -> None:
        self._positions = np.full((num_blocks, BLOCK), NOTHING, dtype=np.int32)
        self._tokens = np.zeros((num_blocks, BLOCK), dtype=np.int32)
        self._adapters = np.zeros((num_blocks, BLOCK), dtype=np.int32)
        self._versions = np.zeros(num_blocks, dtype=np.int64)
        # For a sequence's last block: the versions of its earlier blocks, when it last wrote there.
        self._seen: dict[int, np.ndarray] = {}

    def record(self, call: PagedCall) -> None:
        if call.is_prefill:
            self._record_prefill(call)
            return
        # In rising order, since a draft's row goes on from the row before it.
        for row in np.argsort(call.positions[:, 0], kind="stable"):
            own, position = call.own_blocks(row), call.positions[row, 0]
            self._record_decode(own, position, call.tokens[row, 0])
            self._adapters[own[-1], position % BLOCK] = call.adapters[row, 0]
            # An adapter begins in the prompt, so the token before this one has it too.
            self._check_adapters(own, position + 1, call.adapters[row].repeat(min(position + 1, 2)))

    def _record_prefill(self, call: PagedCall) -> None:
        real = call.real_columns().reshape(-1, BLOCK)
        positions = np.where(real, call.positions.reshape(-1, BLOCK), NOTHING)
        tokens = call.tokens.reshape(-1, BLOCK)
        blocks = call.table[0, -len(real) :]
        stored = call.slots[0, ::BLOCK] != PAD_BLOCK
        if not stored.any():
            return  # a health probe, which belongs to no sequence
        matches = (self._positions[blocks] == positions) & (self._tokens[blocks] == tokens)
        known = (matches | ~real).all(axis=1)
        require(
            known[~stored].all(),
            f"the tokens of blocks {blocks[~stored & ~known].tolist()} are not in the cache, yet "
            "this real data is sent to the pad block",
        )
        self._positions[blocks[stored]] = positions[stored]
        self._tokens[blocks[stored]] = tokens[stored]
        if not known.all():  # a sequence may run its own chunk again
            self._versions[blocks[stored]] += 1
        own = call.own_blocks(0)
        self._check_filled(own, positions.max() + 1)
        adapters = call.adapters.reshape(-1, BLOCK)
        self._adapters[blocks[stored]] = adapters[stored]
        self._check_adapters(own, positions.max() + 1, adapters[real])
        if stored[-1]:
            self._seen[own[-1]] = self._versions[own[:-1]]

    def _check_adapters(self, own: np.ndarray, length: int, last: np.ndarray) -> None:
        """`last` are the adapters that the call gives the sequence's last tokens."""
        held = self._adapters[own].ravel()[:length]
        require(
            has_one_adapter(held) and (held[-len(last) :] == last).all(),
            f"blocks {own.tolist()} hold the keys of another adapter than {last[-1]}",
        )

    def _record_decode(self, own: np.ndarray, position: int, token: int) -> None:
        self._check_filled(own, position)
        if position:
            *earlier, last = own[: (position - 1) // BLOCK + 1]
            changed = np.array(earlier)[self._seen[last] != self._versions[earlier]]
            require(
                not len(changed),
                f"there was a write into shared blocks {changed.tolist()}, which a running "
                "sequence still reads",
            )
        block, offset = own[-1], position % BLOCK
        self._positions[block, offset:] = NOTHING  # what follows was a draft, or another's
        self._positions[block, offset] = position
        self._tokens[block, offset] = token
        self._versions[block] += 1
        self._seen[block] = self._versions[own[:-1]]

    def _check_filled(self, own: np.ndarray, length: int) -> None:
        wrong = np.flatnonzero(self._positions[own].ravel()[:length] != np.arange(length))
        if len(wrong):
            refuse(
                f"block {own[wrong[0] // BLOCK]} does not hold position {wrong[0]}. It was never "
                "stored, or was lost to a write into a shared block"
            )
