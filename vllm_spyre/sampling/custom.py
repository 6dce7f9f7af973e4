"""Runs users' logits processors, which are written to vLLM's own interface.

A processor sees one row at a time, as a batch of one whose tokens are all committed. So an error
belongs to one request, and a processor needs no knowledge of drafts.
"""

from copy import copy

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    build_custom_logits_processors,
)

from vllm_spyre.sampling.rules import Rule
from vllm_spyre.shapes import RUNNING_PER_ROW


class HostBuffer:
    """One array, under the three names by which processors read vLLM's buffers."""

    def __init__(self, *shape: int) -> None:
        self.np = np.zeros(shape, np.int32)
        self.cpu = self.gpu = torch.from_numpy(self.np)


class SlotTable:
    """The fields of vLLM's `LogitsProcRequestState`, with a slot for each running request."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        self.device = torch.device("cpu")
        self.max_num_reqs = vllm_config.scheduler_config.max_num_seqs
        self.vocab_size = vllm_config.model_config.get_vocab_size()
        self.all_token_ids = HostBuffer(self.max_num_reqs, vllm_config.model_config.max_model_len)
        self.prompt_len = HostBuffer(self.max_num_reqs)
        self.prefill_len = HostBuffer(self.max_num_reqs)
        self.total_len = HostBuffer(self.max_num_reqs)

    def start(self, slot: int, tokens: list[int], prompt_len: int) -> None:
        self.prompt_len.np[slot] = prompt_len
        self.prefill_len.np[slot] = len(tokens)
        self.total_len.np[slot] = 0
        self.catch_up(slot, tokens)

    def catch_up(self, slot: int, tokens: list[int]) -> None:
        known = self.total_len.np[slot]
        self.all_token_ids.np[slot, known : len(tokens)] = tokens[known:]
        self.total_len.np[slot] = len(tokens)


class CustomProcessors:
    """Those of `--logits-processors`, and those installed under `vllm.logits_processors`."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        # A processor may size its own state by max_num_seqs, and more requests than that may run.
        vllm_config = copy(vllm_config)
        vllm_config.scheduler_config = copy(vllm_config.scheduler_config)
        vllm_config.scheduler_config.max_num_seqs *= RUNNING_PER_ROW
        self._table = SlotTable(vllm_config)
        self._processors: list[LogitsProcessor] = build_custom_logits_processors(
            vllm_config,
            self._table,
            is_pooling_model=False,
            custom_logitsprocs=vllm_config.model_config.logits_processors or (),
        )
        self._free_slots = list(range(self._table.max_num_reqs))
        self._slots: dict[str, int] = {}

    def add(
        self, request_id: str, params: SamplingParams, tokens: list[int], prompt_len: int
    ) -> list[Rule]:
        """Returns a rule for each processor that takes an interest in the request."""
        if not self._processors:
            return []
        slot = self._slots[request_id] = self._free_slots.pop()
        self._table.start(slot, tokens, prompt_len)
        rules = []
        for processor in self._processors:
            if processor.add_request(slot, params):
                rules.append(self._as_rule(processor, slot))
            processor.apply_staged_writes()
        return rules

    def remove(self, request_id: str) -> None:
        if request_id in self._slots:
            self._free_slots.append(self._slots.pop(request_id))

    def _as_rule(self, processor: LogitsProcessor, slot: int) -> Rule:
        def rule(row: np.ndarray, tokens: list[int]) -> None:
            self._table.catch_up(slot, tokens)
            slots = torch.tensor([slot], dtype=torch.int32)
            context = LogitsContext(
                expanded_idx_mapping=slots,
                idx_mapping=slots,
                idx_mapping_np=slots.numpy(),
                expanded_local_pos=torch.zeros(1, dtype=torch.int32),
                input_ids=torch.tensor(tokens[-1:], dtype=torch.int32),
                pos=torch.tensor([len(tokens) - 1]),
                seq_lens_upper_bound_np=np.array([len(tokens)], np.int32),
            )
            logits = torch.from_numpy(row)[None]
            logits.copy_(processor.apply(logits, context))

        return rule
