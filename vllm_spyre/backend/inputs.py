"""The tensors of one call to a model, and how the model takes them.

A field made with `_input` is passed to the model under its own name. Its dimensions tell the card's
back end which sizes to leave dynamic, and the CPU's where the padding lies.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

import torch

from vllm_spyre.shapes import BLOCK_SIZE

KVCache = list[tuple[torch.Tensor, torch.Tensor]]
Forward = Callable[..., Any]  # called as an FMS decoder or a transformers encoder is


class Dim(Enum):
    ROWS = auto()
    TOKENS = auto()
    CONTEXT = auto()


def _input(*dims: Dim, **options: Any) -> Any:
    return field(metadata={"dims": dims}, **options)


@dataclass(frozen=True)
class Inputs(ABC):
    tokens: torch.Tensor = _input(Dim.ROWS, Dim.TOKENS)  # ids, or embeddings with one more dim
    position_ids: torch.Tensor = _input(Dim.ROWS, Dim.TOKENS)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor, tuple[Dim, ...]]]:
        for each in fields(self):
            if "dims" in each.metadata and (tensor := getattr(self, each.name)) is not None:
                yield each.name, tensor, each.metadata["dims"]

    @property
    def keywords(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor, _ in self.tensors() if name != "tokens"}

    @property
    def is_prefill(self) -> bool:
        return self.position_ids.shape[1] > 1

    @property
    def phase(self) -> str:
        return "prefill" if self.is_prefill else "decode"

    @property
    def size(self) -> tuple[int, int, int]:
        """Rows, tokens in each, and the keys that they read: padding included."""
        rows, width = self.position_ids.shape
        return rows, width, self.context

    @property
    @abstractmethod
    def context(self) -> int: ...

    @property
    @abstractmethod
    def reads_cache(self) -> bool: ...

    @property
    @abstractmethod
    def dynamic_dims(self) -> tuple[Dim, ...]:
        """Those that a compiled graph of this phase must leave open."""

    @abstractmethod
    def call(
        self, forward: Forward, cache: KVCache | None, attention: str
    ) -> tuple[torch.Tensor, KVCache | None]:
        """Returns the output, and the next call's cache."""


@dataclass(frozen=True)
class PagedInputs(Inputs):
    """One prefill chunk [1, C] or one decode batch [B, 1]. The output is [rows x wanted, vocab]."""

    # With several groups of layers, these two have one more dim, with an entry for each group.
    slot_mapping: torch.Tensor = _input(Dim.ROWS, Dim.TOKENS)
    block_table: torch.Tensor = _input(Dim.ROWS, Dim.CONTEXT)
    current_tkv_mask: torch.Tensor = _input(Dim.ROWS)
    left_padded_prompt_mask: torch.Tensor = _input(Dim.ROWS)
    adapter_ids: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)  # with LoRA
    # Beside embeddings, for a model whose layers have embeddings of their own.
    token_ids: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)
    # How many later tokens each one sees, in a chunk with two-way images.
    lookahead: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)
    # In a chunk, for a model with `deepstack_layers`. It has one more dim.
    deepstack_features: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)
    # The card computes every column. A back end that is free to may compute only these.
    fresh: range = range(1)
    wanted: int = 1  # logits are needed for this many of the last fresh columns

    reads_cache = True

    @property
    def context(self) -> int:
        return self.block_table.shape[1] * BLOCK_SIZE

    @property
    def dynamic_dims(self) -> tuple[Dim, ...]:
        # A chunk's length never changes, but IBM's graph leaves it open.
        return (Dim.TOKENS if self.is_prefill else Dim.ROWS), Dim.CONTEXT

    @property
    def last_n_tokens(self) -> int:
        return BLOCK_SIZE if self.is_prefill else 1

    def call(
        self, forward: Forward, cache: KVCache | None, attention: str
    ) -> tuple[torch.Tensor, KVCache | None]:
        logits, cache = forward(
            self.tokens,
            **self.keywords,
            mask=None,
            past_key_value_states=cache,
            use_cache=True,
            last_n_tokens=self.last_n_tokens,
            attn_name=attention,
        )
        stop = self.fresh.stop - (self.position_ids.shape[1] - self.last_n_tokens)
        return logits[:, stop - self.wanted : stop].flatten(0, 1), cache


@dataclass(frozen=True)
class StaticInputs(Inputs):
    """A padded batch: [B, P] in prefill, then [B, 1]. The output is each row's last logits."""

    mask: torch.Tensor = _input(Dim.ROWS, Dim.TOKENS, Dim.CONTEXT)  # additive

    @property
    def context(self) -> int:
        return self.mask.shape[2]

    @property
    def reads_cache(self) -> bool:
        return not self.is_prefill

    @property
    def dynamic_dims(self) -> tuple[Dim, ...]:
        return () if self.is_prefill else (Dim.CONTEXT,)

    def call(
        self, forward: Forward, cache: KVCache | None, attention: str
    ) -> tuple[torch.Tensor, KVCache | None]:
        logits, cache = forward(
            self.tokens,
            **self.keywords,
            past_key_value_states=cache,
            use_cache=True,
            last_n_tokens=1,
            attn_name=attention,
        )
        return logits[:, -1], cache


@dataclass(frozen=True)
class EncoderInputs(Inputs):
    """Texts padded to [B, P], or end to end in one row. The output is the last hidden states."""

    token_type_ids: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)
    attention_mask: torch.Tensor | None = _input(Dim.ROWS, Dim.TOKENS, default=None)  # if padded
    input_lengths: torch.Tensor | None = _input(default=None)  # if end to end
    first_tokens_only: bool = False  # if so, a program may leave the other tokens' states as 0

    phase = "encode"
    reads_cache = False
    dynamic_dims = ()

    @property
    def context(self) -> int:
        return self.position_ids.shape[1]

    def call(
        self, forward: Forward, cache: KVCache | None, attention: str
    ) -> tuple[torch.Tensor, None]:
        return forward(input_ids=self.tokens, **self.keywords).last_hidden_state, None
