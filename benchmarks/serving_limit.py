"""The machine's own limit: the least time that its memory and its arithmetic allow a workload."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from benchmarks.serving_workloads import Workload
from vllm_spyre.backend.cpu.processor import unmet_need
from vllm_spyre.deployment import ModelSpec
from vllm_spyre.models.loading.quantized import quantize_module

STORED_BYTES = 2  # of a key, a value, or a weight that is not quantised
STREAMED = (2**18, 1024)  # 512 MB of 16-bit weights, which no cache holds
SQUARE = 1536

Ways = list[Callable[[], object]]


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float
    weight_bytes: int

    @classmethod
    def measure(cls, weights: str | None = None) -> "Machine":
        """Each rate is the best of PyTorch's and our own kernel's, so that it bounds them both."""
        reads, products = _reads(), _products(weights)
        size = STREAMED[0] * STREAMED[1] * STORED_BYTES
        rates = size / _best_seconds(reads), 2 * SQUARE**3 / _best_seconds(products)
        return cls(*rates, 1 if weights else STORED_BYTES)

    def seconds(self, model: ModelSpec, workload: Workload) -> float:
        prefill = sum(_flops(model, 0, prompt, logits=1) for prompt, _ in workload.lengths)
        return prefill / self.flops + self.decode_seconds(model, workload)

    def decode_seconds(self, model: ModelSpec, workload: Workload) -> float:
        """As if every batch were full. A step reads its weights, and each row's whole cache."""
        spans = [(prompt, prompt + new - 1) for prompt, new in workload.lengths]
        steps = sum(stop - start for start, stop in spans) / workload.clients
        per_token = 2 * model.layers * model.kv_heads * model.head_size * STORED_BYTES
        read = steps * _used_by_a_token(model) * self.weight_bytes
        read += per_token * sum(_tokens_seen(*span) for span in spans)
        flops = sum(_flops(model, start, stop, logits=stop - start) for start, stop in spans)
        return max(read / self.bytes_per_second, flops / self.flops)


def _flops(model: ModelSpec, start: int, stop: int, logits: int) -> int:
    """For a model whose head is tied to its embedding, as small models' are."""
    head = model.vocab_size * model.hidden_size
    attention = 2 * model.layers * model.heads * model.head_size * _tokens_seen(start, stop)
    return 2 * ((_used_by_a_token(model) - head) * (stop - start) + head * logits + attention)


def _used_by_a_token(model: ModelSpec) -> int:
    """A batch reads more experts than that, unless all of its tokens choose alike."""
    unused = model.experts.unused_parameters(model.hidden_size) if model.experts else 0
    return model.parameters - unused


def _tokens_seen(start: int, stop: int) -> int:
    return sum(range(start + 1, stop + 1))


@cache
def _reads() -> Ways:
    large = _linear(*STREAMED)
    ways: Ways = [large.weight.view(torch.float32).sum]
    if not unmet_need():
        ways.append(partial(_packed(large), torch.randn(1, STREAMED[1])))
    return ways


@cache
def _products(weights: str | None) -> Ways:
    """Ways to multiply two square matrices, in this precision or a finer one."""
    square, layer = torch.randn(SQUARE, SQUARE), _linear(SQUARE, SQUARE)
    ways: Ways = [partial(torch.mm, square, square)]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        ways.append(partial(torch.mm, square.bfloat16(), square.bfloat16()))
    if weights:
        ways.append(partial(torch._int_mm, square.char(), square.char()))
        quantize_module(layer)
    if not unmet_need():
        ways.append(partial(_packed(layer), square))
    return ways


def _linear(outputs: int, inputs: int) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
    # Random, since a virtual machine's host may merge equal pages, which a cache then holds.
    layer.weight = torch.nn.Parameter(torch.rand(outputs, inputs, dtype=torch.bfloat16), False)
    return layer


def _packed(layer: torch.nn.Linear) -> torch.nn.Module:
    from vllm_spyre.backend.cpu.kernels.weights import Arena, PackedWeights
    from vllm_spyre.backend.cpu.lowering.modules import PackedLinear

    return PackedLinear(PackedWeights([layer], Arena()))


def _best_seconds(ways: Ways) -> float:
    return min(min(timeit.repeat(way, number=1, repeat=5)) for way in ways)
