"""What a card demands of one call, judged from the call's tensors and the compiler's variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch

from vllm_spyre.errors import DeviceError

BLOCK = 64
PAD_BLOCK = 0
LONGEST_CONTEXT = 32768


def refuse(complaint: str) -> NoReturn:
    raise DeviceError(f"The card would refuse this: {complaint}.")


def require(condition: object, complaint: str) -> None:
    if not condition:
        refuse(complaint)


@dataclass(frozen=True)
class CardLimits:
    decoder: bool
    context: int
    batch: int
    volume: int
    chunk: int | None  # None unless attention is paged
    min_batch: int
    adapters: int

    @classmethod
    def read(cls, variables: Mapping[str, str], min_batch: int, adapters: int = 0) -> "CardLimits":
        chunk = variables.get("VLLM_DT_CHUNK_LEN")
        limits = cls(
            decoder=variables["COMPILATION_MODE"] == "offline_decoder",
            context=int(variables["VLLM_DT_MAX_CONTEXT_LEN"]),
            batch=int(variables["VLLM_DT_MAX_BATCH_SIZE"]),
            volume=int(variables["VLLM_DT_MAX_BATCH_TKV_LIMIT"]),
            chunk=int(chunk) if chunk else None,
            min_batch=min_batch,
            adapters=adapters,
        )
        require(
            limits.context <= LONGEST_CONTEXT,
            f"VLLM_DT_MAX_CONTEXT_LEN={limits.context} is over {LONGEST_CONTEXT}",
        )
        require(limits.batch >= 2, f"VLLM_DT_MAX_BATCH_SIZE={limits.batch} is below 2")
        require(
            (limits.chunk or 0) % BLOCK == 0,
            f"VLLM_DT_CHUNK_LEN={limits.chunk} is not a multiple of {BLOCK}",
        )
        return limits

    def check_size(self, rows: int, tkv: int) -> None:
        require(rows <= self.batch, f"{rows} rows are over VLLM_DT_MAX_BATCH_SIZE={self.batch}")
        require(tkv <= self.context, f"tkv {tkv} is over VLLM_DT_MAX_CONTEXT_LEN={self.context}")


def check_tensors(inputs: Mapping[str, torch.Tensor]) -> None:
    require(not torch.is_inference_mode_enabled(), "torch.inference_mode breaks its compiler")
    for name, tensor in inputs.items():
        require(
            tensor.is_contiguous() and tensor.storage_offset() == 0,
            f"{name} is not contiguous from the start of its storage",
        )
        # Masks and embeddings have three dimensions. All else is an index.
        dtype = torch.float16 if tensor.ndim > 2 else torch.int64
        require(tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}")


def check_weight(name: str, weight: torch.Tensor, is_decoder: bool) -> None:
    """Scales, rotary tables and an encoder's weights may be fp32."""
    is_matrix = isinstance(weight, torch.nn.Parameter) and weight.squeeze().ndim > 1
    is_too_wide = is_decoder and is_matrix and weight.dtype == torch.float32
    require(
        weight.dtype != torch.bfloat16 and not is_too_wide,
        f"the weight {name} is {weight.dtype}, and must be cast to fp16",
    )


def check_scales(rows: int, *scales: torch.Tensor) -> None:
    require(
        all(scale.dtype == torch.float32 and scale.tolist() == [1] * rows for scale in scales),
        f"a paged FP8 cache needs an fp32 scale of 1 for each of the call's {rows} rows",
    )


def check_padded_prompt(length: int) -> None:
    require(length % BLOCK == 0, f"the padded prompt length {length} is not a multiple of {BLOCK}")


def check_mask(mask: torch.Tensor) -> None:
    require((mask == 0).any(-1).all(), "a row of the mask hides every position")


@dataclass(frozen=True)
class PagedCall:
    """Per-token arrays are [rows, columns]. Embeddings have no ids, and count as token 0."""

    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    table: np.ndarray
    tkv: np.ndarray
    left_pad: np.ndarray
    adapters: np.ndarray

    @classmethod
    def read(cls, inputs: Mapping[str, torch.Tensor]) -> "PagedCall":
        tokens, positions = inputs["tokens"], inputs["position_ids"]
        return cls(
            tokens=(tokens if tokens.ndim == 2 else torch.zeros_like(positions)).numpy(),
            positions=positions.numpy(),
            slots=inputs["slot_mapping"].numpy(),
            table=inputs["block_table"].numpy(),
            tkv=inputs["current_tkv_mask"].numpy(),
            left_pad=inputs["left_padded_prompt_mask"].numpy(),
            adapters=inputs.get("adapter_ids", torch.zeros_like(positions)).numpy(),
        )

    @property
    def is_prefill(self) -> bool:
        return bool(self.slots.shape[1] > 1)

    def own_blocks(self, row: int) -> np.ndarray:
        return self.table[row, self.left_pad[row] // BLOCK :]

    def column_positions(self) -> np.ndarray:
        """Where each column lies in its sequence. Left fillers lie below 0."""
        return (self.tkv - self.left_pad)[:, None] + np.arange(-self.slots.shape[1], 0)

    def real_columns(self) -> np.ndarray:
        """True where a column holds a token, and False where it holds a filler."""
        return np.asarray(self.positions == self.column_positions())


def has_one_adapter(adapters: np.ndarray) -> bool:
    """Whether a sequence's tokens have none up to some point, and one and the same after it."""
    return bool((np.trim_zeros(adapters, "f") == adapters[-1]).all())


def check_paged(call: PagedCall, limits: CardLimits, num_blocks: int) -> None:
    rows, width = call.table.shape
    require(
        num_blocks % limits.batch == 0,
        f"{num_blocks} blocks are not a multiple of VLLM_DT_MAX_BATCH_SIZE={limits.batch}",
    )
    limits.check_size(rows, width * BLOCK)
    require(
        rows * width * BLOCK <= limits.volume,
        f"{rows} rows x {width * BLOCK} tokens are over "
        f"VLLM_DT_MAX_BATCH_TKV_LIMIT={limits.volume}",
    )
    require(
        call.table.min() >= 0 and call.table.max() < num_blocks,
        f"the table is ragged, or names a block outside the cache's {num_blocks}",
    )
    require(
        call.adapters.min() >= 0 and call.adapters.max() <= limits.adapters,
        f"a row names an adapter outside the {limits.adapters} that were compiled",
    )
    require(
        all(map(has_one_adapter, call.adapters)),
        "one sequence names several adapters, or leaves its adapter",
    )
    for row, (tkv, left_pad) in enumerate(zip(call.tkv, call.left_pad, strict=True)):
        require(
            (tkv - 1) // BLOCK == width - 1,
            f"row {row} ends at tkv {tkv}, outside the last column of a table {width} blocks wide",
        )
        require(
            0 <= left_pad < tkv and left_pad % BLOCK == 0,
            f"row {row} has {left_pad} tokens of left padding, not whole blocks before its tkv",
        )
        own = call.own_blocks(row).tolist()
        require(PAD_BLOCK not in own, f"row {row} keeps real data in the pad block")
        require(len(set(own)) == len(own), f"row {row} names a block twice")
    (_check_prefill if call.is_prefill else _check_decode)(call, limits)


def _check_prefill(call: PagedCall, limits: CardLimits) -> None:
    rows, length = call.slots.shape
    require(rows == 1, f"a prefill holds one sequence, not {rows}")
    require(length == limits.chunk, f"a chunk of {length} is not VLLM_DT_CHUNK_LEN={limits.chunk}")
    require(call.tkv[0] % length == 0, f"tkv {call.tkv[0]} is not a whole number of chunks")

    real, places = call.real_columns()[0], call.column_positions()[0]
    require(not call.positions[0, ~real].any(), "positions must count up from 0, with 0 on fillers")
    require(real[-BLOCK], "the prompt does not end in the last block of its chunk")
    require(real[places >= 0][: real.sum()].all(), "there are fillers among the prompt's tokens")

    written = call.slots[0, ::BLOCK] // BLOCK
    require(
        (call.slots.reshape(-1, BLOCK) == written[:, None] * BLOCK + np.arange(BLOCK)).all(),
        "a prefill's slots do not cover whole blocks",
    )
    own = (written == call.table[0, -len(written) :]) & (places[::BLOCK] >= 0)
    require(
        (own | (written == PAD_BLOCK)).all(),
        f"a prefill writes blocks {written.tolist()}, which do not end its table",
    )


def _check_decode(call: PagedCall, limits: CardLimits) -> None:
    rows = len(call.slots)
    require(rows >= limits.min_batch, f"a decode needs {limits.min_batch} rows, and has {rows}")
    require(call.real_columns().all(), "a row's position is not the last one before its tkv")
    require(
        (call.slots[:, 0] == call.table[:, -1] * BLOCK + (call.tkv - 1) % BLOCK).all(),
        "a row's slot is not where its table and tkv point",
    )
    # A row may be repeated to fill the batch.
    writes = np.hstack([call.slots, call.tokens, call.adapters, call.table])
    require(
        len(np.unique(writes, axis=0)) == len(np.unique(call.slots)),
        "two different rows write one slot of a shared block",
    )
