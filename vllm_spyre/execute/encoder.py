"""Runs a batch through an encoder: padded to a shape for the card, and end to end on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.backend.inputs import EncoderInputs
from vllm_spyre.models.encoder import Encoder
from vllm_spyre.shapes import StaticShape

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Text:
    tokens: Sequence[int]
    second_text: range = range(0)  # the tokens whose type is 1


class BatchEncoder:
    def __init__(self, backbone: torch.nn.Module, family: Encoder, backend: Backend) -> None:
        self._skips_pads, self._takes_types = bool(family.first_position), family.takes_token_types
        self._deployment = backend.deployment
        self._pad_id = backend.deployment.model.pad_id
        self._program = backend.build(backbone)

    def encode(
        self, shape: StaticShape, batch: Sequence[Text], first_tokens_only: bool = False
    ) -> torch.Tensor:
        """The hidden states of each input's own tokens, end to end: [tokens, hidden]."""
        if not self._deployment.pads_inputs:
            inputs = EncoderInputs(**self._packed(batch), first_tokens_only=first_tokens_only)
            return self._program(inputs)[0]
        if not self._deployment.backend.pads_encoders:
            shape = StaticShape(max(len(item.tokens) for item in batch), 0, len(batch))
        padded = self._padded(shape, batch)
        own_tokens = padded["attention_mask"][: len(batch)].bool()
        inputs = EncoderInputs(**padded, first_tokens_only=first_tokens_only)
        return self._program(inputs)[: len(batch)][own_tokens]

    def _packed(self, batch: Sequence[Text]) -> Tensors:
        rows = [self._row(item) for item in batch]
        inputs = {name: torch.cat([row[name] for row in rows])[None] for name in rows[0]}
        return {**inputs, "input_lengths": torch.tensor([len(item.tokens) for item in batch])}

    def _padded(self, shape: StaticShape, batch: Sequence[Text]) -> Tensors:
        # A shape may be longer than the position table.
        length = min(shape.prompt_len, self._deployment.limits.max_model_len)
        fillers = [self._row(Text([0] * length))] * (shape.batch_size - len(batch))
        rows = [*map(self._row, batch), *fillers]
        inputs = {
            name: torch.zeros(shape.batch_size, shape.prompt_len, dtype=torch.int64)
            for name in (*rows[0], "attention_mask")
        }
        inputs["tokens"].fill_(self._pad_id)
        for index, row in enumerate(rows):
            own = slice(shape.prompt_len - len(row["tokens"]), None)
            inputs["attention_mask"][index, own] = 1
            for name, values in row.items():
                inputs[name][index, own] = values
        return inputs

    def _row(self, item: Text) -> Tensors:
        tokens = torch.tensor(item.tokens, dtype=torch.int64)
        positions = torch.arange(len(tokens))
        # RoBERTa does not count a pad token, even one amid the text.
        if self._skips_pads:
            counted = tokens != self._pad_id
            positions = counted.cumsum(0) * counted + self._pad_id
        row = {"tokens": tokens, "position_ids": positions}
        if self._takes_types:
            row["token_type_ids"] = torch.zeros_like(tokens)
            row["token_type_ids"][item.second_text.start : item.second_text.stop] = 1
        return row
