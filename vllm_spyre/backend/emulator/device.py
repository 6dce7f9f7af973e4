"""The emulated card: a dynamo back end that keeps weights and KV, and checks each call."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from vllm_spyre.backend.eager import paged_attention as torch_paged
from vllm_spyre.backend.emulator import matrices, rules
from vllm_spyre.backend.emulator.graph import Graph
from vllm_spyre.backend.emulator.ledger import Ledger
from vllm_spyre.backend.emulator.rules import require

Inputs = Mapping[str, torch.Tensor]
Form = Callable[[torch.Tensor], object]  # turns a host's weight into the device's


@dataclass
class Counters:
    """All but `graphs` count only what really runs, which calls in warm-up mode do not."""

    graphs: int = 0
    loads: int = 0  # first runs of a program, which are slow on a card
    calls: Counter[str] = field(default_factory=Counter)  # by phase: prefill, decode or encode
    padded_kv_tokens: int = 0  # rows x padded context, summed over decode calls


class Device:
    def __init__(self, variables: Mapping[str, str], min_batch: int = 1, adapters: int = 0) -> None:
        self.limits = rules.CardLimits.read(variables, min_batch, adapters)
        self.counters = Counters()
        self._warming: set[str] | None = None  # the phases seen so far, in warm-up mode
        self._loaded: dict[Graph, tuple[dict[int, torch.Tensor], list[object]]] = {}
        self._weights: dict[tuple[int, torch.Size, Form], Any] = {}
        # The real KV, and the host tensors last returned in its place, by their ids.
        self._kv: dict[int, torch.Tensor] = {}
        self._returned: dict[int, torch.Tensor] = {}
        self._ledger: Ledger | None = None
        # Static batches: the (rows, prompt length) now running, and the longest warmed tkv of each.
        self._shape = (0, 0)
        self._warmed_tkv: Counter[tuple[int, int]] = Counter()

    def compile(
        self,
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., list[torch.Tensor]]:
        require(self._warming is not None, "a graph was traced outside warm-up mode")
        graph = Graph(module, examples, self.limits.decoder)
        paged = self.limits.chunk is not None
        require(graph.is_paged == paged, "paged operators and VLLM_DT_CHUNK_LEN go together")
        require(
            bool(options and options.get("sendnn.dynamic")) == paged,
            "paged operators and the option sendnn.dynamic go together",
        )
        self.counters.graphs += 1
        return partial(self._call, graph)

    @contextmanager
    def warmup_mode(self) -> Iterator[None]:
        phases = self._warming = set()
        try:
            yield
        finally:
            self._warming = None
        require(
            not self.limits.decoder or phases == {"prefill", "decode"},
            "a decoder's warm-up must hold a prefill and a decode",
        )

    def release(self) -> None:
        """Free the weights and the KV."""
        self._loaded, self._weights, self._kv, self._returned = {}, {}, {}, {}

    def store(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stands in for spyre::paged_attn_store."""
        torch_paged.store(keys, values, key_cache, value_cache, slot_mapping=slots)
        return key_cache, value_cache

    def attend(
        self,
        query: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        scale: float,
        tkv: torch.Tensor,
        left_pad: torch.Tensor,
        table: torch.Tensor,
        sinks: torch.Tensor | None = None,
        sliding_window: int = 0,
    ) -> torch.Tensor:
        """Stands in for spyre::paged_attn_compute, and for its form with sinks."""
        return torch_paged.attend(
            query,
            key_cache,
            value_cache,
            nheads=query.shape[2],
            kvheads=key_cache.shape[2],
            p_dropout=0.0,
            scale=scale,
            block_table=table,
            current_tkv_mask=tkv,
            left_padded_prompt_mask=left_pad,
            sinks=sinks,
            sliding_window=sliding_window,
        )

    def store_scaled(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Stands in for spyre::scaled_paged_attn_store."""
        keys, values, key_cache, value_cache, key_scale, value_scale, slots = arguments
        rules.check_scales(len(keys), key_scale, value_scale)
        return self.store(keys, values, key_cache, value_cache, slots)

    def attend_scaled(self, *arguments: Any) -> torch.Tensor:
        """Stands in for spyre::scaled_paged_attn_compute. The store has seen that scales are 1."""
        query, key_cache, value_cache, _key_scale, _value_scale, *others = arguments
        return self.attend(query, key_cache, value_cache, *others)

    def _call(self, graph: Graph, *arguments: Any) -> list[torch.Tensor]:
        inputs = {name: arguments[index] for name, index in graph.inputs.items()}
        cache = [arguments[index] for index in graph.cache]
        rules.check_tensors(inputs)
        self._check_fed_back(cache)
        if graph.is_paged:
            phase, tkv = self._check_paged(inputs, cache)
        elif self.limits.decoder:
            phase, tkv = self._check_static(inputs, cache)
        else:
            phase, tkv = self._check_encoder(inputs)

        rows = len(inputs["tokens"])
        if self._warming is not None:
            require(inputs["tokens"].any(), "a warm-up input of all zeros can hang it")
            self._warming.add(phase)
            return self._hand_over(graph, self._placeholders(graph, rows, tkv))
        self.counters.calls[phase] += 1
        self.counters.padded_kv_tokens += rows * tkv if phase == "decode" else 0
        needed = graph.without_left_fillers(arguments) if graph.is_paged else arguments
        return self._hand_over(graph, graph.run(self, *self._on_device(graph, needed)))

    def _check_fed_back(self, cache: list[torch.Tensor]) -> None:
        require(
            not self._returned or all(id(tensor) in self._returned for tensor in cache),
            "the cache passed in is not the one that the last call returned",
        )
        require(not any(tensor._version for tensor in cache), "the host wrote to a KV tensor")

    def _check_paged(self, inputs: Inputs, cache: list[torch.Tensor]) -> tuple[str, int]:
        num_blocks, block_size = cache[0].shape[:2]
        require(block_size == rules.BLOCK, f"blocks hold {rules.BLOCK} tokens, not {block_size}")
        call = rules.PagedCall.read(inputs)
        rules.check_paged(call, self.limits, num_blocks)
        if self._warming is None:
            self._ledger = self._ledger or Ledger(num_blocks)
            self._ledger.record(call)
        return "prefill" if call.is_prefill else "decode", call.table.shape[1] * rules.BLOCK

    def _check_static(self, inputs: Inputs, cache: list[torch.Tensor]) -> tuple[str, int]:
        rows, _, tkv = inputs["mask"].shape
        self.limits.check_size(rows, tkv)
        rules.check_mask(inputs["mask"])
        if not cache:
            rules.check_padded_prompt(tkv)
            self._shape = (rows, tkv)
        if self._warming is not None:
            self._warmed_tkv[self._shape] = max(self._warmed_tkv[self._shape], tkv)
        # Dynamo would let this pass, because the decode graph's length is dynamic.
        require(
            tkv <= self._warmed_tkv[self._shape],
            f"the shape (prompt {self._shape[1]}, batch {rows}) was not warmed up to tkv {tkv}",
        )
        return "decode" if cache else "prefill", tkv

    def _check_encoder(self, inputs: Inputs) -> tuple[str, int]:
        rows, length = inputs["tokens"].shape
        self.limits.check_size(rows, length)
        rules.check_padded_prompt(length)
        return "encode", length

    def _placeholders(self, graph: Graph, rows: int, tkv: int) -> list[torch.Tensor]:
        """Warm-up mode only records, so its results have the right shapes and no meaning."""
        results = []
        for dtype, shape in graph.results:
            if not self._is_kv(shape):
                results.append(torch.zeros(rows, *shape[1:]))
                continue
            kv = _untouched_zeros(
                shape if graph.is_paged else [rows, shape[1], tkv, shape[3]], dtype
            )
            results.append(graph.scaled_class(kv, torch.ones(rows)) if graph.scaled_class else kv)
        return results

    def _on_device(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        if graph not in self._loaded:
            self.counters.loads += 1
            self._loaded[graph] = (
                {index: self._load(arguments[index], _widen) for index in graph.weights},
                [self._load(arguments[index], matrices.pack) for index in graph.matrices],
            )
        weights, packed = self._loaded[graph]
        held = {
            **{index: _widen(arguments[index]) for index in graph.inputs.values()},
            **{index: self._kv[id(arguments[index])] for index in graph.cache},
            **weights,
        }
        return [held.get(index, argument) for index, argument in enumerate(arguments)] + packed

    def _load(self, weight: torch.Tensor, form: Form) -> Any:
        key = (weight.data_ptr(), weight.shape, form)  # programs and tied weights share one copy
        if key not in self._weights:
            self._weights[key] = form(weight)
        return self._weights[key]

    def _hand_over(self, graph: Graph, results: Sequence[Any]) -> list[torch.Tensor]:
        """Keep the KV, and give the host blank tensors of the same shapes."""
        self._kv, self._returned = {}, {}
        for_host = []
        for result, (dtype, shape) in zip(results, graph.results, strict=True):
            if self._is_kv(shape):
                blank = torch.empty(result.shape, dtype=dtype)
                self._kv[id(blank)] = result._data if graph.scaled_class else result
                self._returned[id(blank)] = blank
                for_host.append(
                    graph.scaled_class(blank, result._scale) if graph.scaled_class else blank
                )
            else:
                for_host.append(result.to(dtype))
        return for_host

    def _is_kv(self, shape: Sequence[int]) -> bool:
        return self.limits.decoder and len(shape) == 4


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Takes up memory only where it is written."""
    if dtype == torch.float8_e4m3fn:
        return torch.from_numpy(np.zeros(shape, dtype=np.uint8)).view(dtype)
    return torch.from_numpy(np.zeros(shape, dtype=np.float32))
