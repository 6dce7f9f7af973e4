"""The machine's own limit: the least time that its memory and its arithmetic allow a workload."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from benchmarks.serving_workloads import Workload
from vllm_spyre.backend.cpu.processor import unmet_need
from vllm_spyre.deployment import ModelSpec

STORED_BYTES = 2  # of a weight, a key or a value: the least that is not lossy
STREAMED = (2**18, 1024)  # 512 MB of 16-bit weights, which no cache holds
SQUARE = 1536

Ways = list[Callable[[], object]]


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> "Machine":
        """Each rate is the best of PyTorch's and our own kernel's, so that it bounds them both."""
        reads, products = _probes()
        size = STREAMED[0] * STREAMED[1] * STORED_BYTES
        return cls(size / _best_seconds(reads), 2 * SQUARE**3 / _best_seconds(products))

    def seconds(self, model: ModelSpec, workload: Workload) -> float:
        prefill = sum(_flops(model, 0, prompt, logits=1) for prompt, _ in workload.lengths)
        return prefill / self.flops + self.decode_seconds(model, workload)

    def decode_seconds(
        self, model: ModelSpec, workload: Workload, kv_bytes: int = STORED_BYTES
    ) -> float:
        """As if every batch were full. A step reads all the weights, and each row's whole cache."""
        spans = [(prompt, prompt + new - 1) for prompt, new in workload.lengths]
        steps = sum(stop - start for start, stop in spans) / workload.clients
        per_token = 2 * model.layers * model.kv_heads * model.head_size * kv_bytes
        read = steps * model.parameters * STORED_BYTES
        read += per_token * sum(_tokens_seen(*span) for span in spans)
        flops = sum(_flops(model, start, stop, logits=stop - start) for start, stop in spans)
        return max(read / self.bytes_per_second, flops / self.flops)


def _flops(model: ModelSpec, start: int, stop: int, logits: int) -> int:
    """For a model whose head is tied to its embedding, as small models' are."""
    head = model.vocab_size * model.hidden_size
    attention = 2 * model.layers * model.heads * model.head_size * _tokens_seen(start, stop)
    return 2 * ((model.parameters - head) * (stop - start) + head * logits + attention)


def _tokens_seen(start: int, stop: int) -> int:
    return sum(range(start + 1, stop + 1))


@cache
def _probes() -> tuple[Ways, Ways]:
    """Ways to read a large matrix, and ways to multiply two square ones."""
    large, square = _linear(*STREAMED), torch.randn(SQUARE, SQUARE)
    reads: Ways = [large.weight.view(torch.float32).sum]
    products: Ways = [partial(torch.mm, square, square)]
    if not unmet_need():
        reads.append(partial(_packed(large), torch.randn(1, STREAMED[1])))
        products.append(partial(_packed(_linear(SQUARE, SQUARE)), square))
    return reads, products


def _linear(outputs: int, inputs: int) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(torch.ones(outputs, inputs, dtype=torch.bfloat16), False)
    return layer


def _packed(layer: torch.nn.Linear) -> torch.nn.Module:
    from vllm_spyre.backend.cpu.linear import Arena, PackedWeights
    from vllm_spyre.backend.cpu.modules import PackedLinear

    return PackedLinear(PackedWeights([layer], Arena()))


def _best_seconds(ways: Ways) -> float:
    return min(min(timeit.repeat(way, number=1, repeat=8)) for way in ways)
