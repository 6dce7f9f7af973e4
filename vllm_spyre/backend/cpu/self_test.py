"""Before a model is given to the kernels, each that it may use solves a small case.

They are compiled on the user's machine, for a processor that no test may ever have run on.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from vllm_spyre.backend.cpu import CPU_PAGED
from vllm_spyre.backend.cpu.kernels import attention, kv_cache, nvfp4, rowwise
from vllm_spyre.backend.cpu.kernels.activations import KernelActivation
from vllm_spyre.backend.cpu.kernels.adapters import PackedAdapters
from vllm_spyre.backend.cpu.kernels.formats import Pairs
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import Arena, Layer, PackedWeights, format_of
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, run_step
from vllm_spyre.backend.cpu.lowering.experts import KernelExperts
from vllm_spyre.backend.cpu.lowering.modules import PLAIN_LINEARS, PackedEmbedding, Packer
from vllm_spyre.deployment import NVFP4_GROUP, Deployment, ExpertSpec
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.lora import Factors
from vllm_spyre.models.loading.low_rank import LowRank
from vllm_spyre.models.loading.quantized import quantize_module, set_weight
from vllm_spyre.models.mixture import Experts, mixtures
from vllm_spyre.shapes import BLOCK_SIZE

logger = get_logger(__name__)

TOLERANCE = 0.05  # of a row's norm: several times what 8-bit inputs cost, and far below a fault
ROWS, OUTPUTS, WIDTH, RANK = 25, 40, 32, 16

Results = Iterator[tuple[torch.Tensor, torch.Tensor]]  # a kernel's, and PyTorch's
Cases = dict[str, Callable[[], Results]]


@torch.no_grad()
def failing_kernel(model: nn.Module, deployment: Deployment) -> str | None:
    """Names the first kernel that gives a wrong answer, or cannot be compiled."""
    activation = Activation.SWIGLU if deployment.mode.generates else Activation.GELU
    layers = _linears(model)
    cases = _linear_cases(layers, activation)
    if deployment.adapters:
        in_pairs = any(isinstance(format_of(layer), Pairs) for layer in layers)
        cases["adapters"] = partial(_adapters, torch.bfloat16 if in_pairs else torch.float32)
    for mixture in mixtures(model)[:1]:
        weight = mixture.experts.each[0].gate.weight
        cases["experts"] = partial(_experts, getattr(weight, "dtype", torch.int8))
    cases["norms, activations and rotations"] = _rowwise
    if deployment.attention == CPU_PAGED.name:
        cases["attention"] = partial(_attention, kv_cache.stored_as(deployment.kv_dtype))
    elif not deployment.mode.generates and layers:
        cases["attention"] = partial(_both_ways, attention.cache_dtype_for(format_of(layers[0])))
    return _first_failure(cases)


@torch.no_grad()
def failing_tower_kernel(model: nn.Module) -> str | None:
    layers = _linears(model)
    cases = _linear_cases(layers, Activation.GELU_TANH)
    cases["attention"] = partial(_both_ways, attention.cache_dtype_for(format_of(layers[0])))
    return _first_failure(cases)


def _linears(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module) in PLAIN_LINEARS]


def _linear_cases(layers: list[Any], activation: Activation) -> Cases:
    """The shallowest of each kind, since depth changes only a loop's count."""
    by_depth = sorted(layers, key=lambda layer: -layer.weight.shape[1])
    return {
        f"linear layers in {format_of(layer).kind}": partial(_linear, layer, activation)
        for layer in by_depth
    }


def _first_failure(cases: Cases) -> str | None:
    for name, case in cases.items():
        try:
            for actual, expected in case():
                error = (actual - expected).norm(dim=-1)
                if not (error <= TOLERANCE * expected.norm(dim=-1).max()).all():
                    return name
        except RuntimeError as error:  # as LLVM's are
            logger.warning("The CPU kernel for %s does not compile: %s", name, error)
            return name
    return None


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _linear(whole: Layer, activation: Activation) -> Results:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    set_weight(layer, whole.weight[:OUTPUTS])
    weight, is_gated = layer.weight.float(), activation is Activation.SWIGLU
    yield (
        PackedEmbedding(PackedWeights([layer], Arena()))(torch.arange(len(weight))),
        weight,
    )
    packed = PackedWeights([layer] * (1 + is_gated), Arena(), activation)
    format, floats = packed.format, _random(ROWS, weight.shape[1])
    source = torch.empty(ROWS, format.input_width, dtype=format.input_dtype)
    product, target = floats @ weight.T, torch.empty(ROWS, len(weight))
    expected = F.silu(product) * product if is_gated else F.gelu(product)
    steps = Steps([rowwise.prepare(floats, source, format), packed.step(source, target)])
    for rows in (*range(1, format.tile_height + 1), ROWS):  # each height has code of its own
        target.fill_(torch.nan)
        Launch(steps, rows).run()
        yield torch.cat([expected[:-rows], target[-rows:]]), expected


def _adapters(dtype: torch.dtype) -> Results:
    """Over weights of zero, so that the adapter is all of the result."""
    layer: Any = nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype)
    layer.weight.zero_()
    layer.adapters = LowRank(layer, slots=1, rank=RANK, width=RANK, dtype=dtype)
    adapters, packed = (
        PackedAdapters([layer], False, dtype == torch.bfloat16),
        PackedWeights([layer], Arena()),
    )
    factors = Factors(_random(RANK, WIDTH), _random(WIDTH, RANK))
    layer.adapters.fill(1, factors)
    source, ids = _random(ROWS, WIDTH).to(dtype), (torch.arange(ROWS) % 5 > 0).long()
    reduced, target = torch.empty(ROWS, RANK), torch.empty(ROWS, WIDTH)
    steps = [
        adapters.shrink(source, reduced),
        packed.step(source, target, adapters=adapters, reduced=reduced),
    ]
    Launch(Steps(steps), ROWS, inputs={"adapter_ids": ids}).run()
    yield target, source.float() @ factors.down.T @ factors.up.T * ids[:, None]


def _experts(dtype: torch.dtype) -> Results:
    """`dtype` is the weights', where int8 stands for any that are quantised."""
    spec = ExpertSpec(count=3, chosen=2, width=OUTPUTS, layers=())
    with torch.device("meta"):
        experts = Experts(spec, WIDTH, nn.SiLU())
    matrices: Any = [module for module in experts.modules() if hasattr(module, "weight")]
    for number, module in enumerate(matrices):
        set_weight(module, _random(*module.weight.shape).roll(number, 0) * WIDTH**-0.5)
    source = _random(ROWS, WIDTH)
    expected = experts(source, source)
    for layer in (layer for expert in experts.each for layer in expert.children()):
        if dtype == torch.int8:
            quantize_module(layer)
        else:
            layer.to(dtype)
    kernels = KernelExperts(experts, Packer(experts))
    for rows in (1, ROWS):
        yield kernels(source[:rows], source[:rows]), expected[:rows]


def _rowwise() -> Results:
    source, target = _random(ROWS, WIDTH), torch.empty(ROWS, WIDTH)
    weight, bias = _random(2, WIDTH)
    run_step(rowwise.rms_norm(source, target, weight, WIDTH, 1e-5), ROWS)
    yield target, F.rms_norm(source, [WIDTH], weight, 1e-5)
    run_step(rowwise.layer_norm(source, target, weight, bias, 1e-5), ROWS)
    yield target, F.layer_norm(source, [WIDTH], weight, bias, 1e-5)
    yield KernelActivation("SiLU")(source), F.silu(source)
    table, ids = _random(ROWS, WIDTH // 2, 2, 2), torch.arange(ROWS)
    inputs = dict.fromkeys(("tokens", "position_ids", "token_type_ids"), ids)
    run_step(rowwise.rotate(source, target, table, WIDTH), ROWS, inputs)
    yield target, (table @ source.view(ROWS, -1, 2, 1)).flatten(1)
    run_step(rowwise.add_embeddings(target, source, source, source), ROWS, inputs)
    yield target, 3 * source
    run_step(rowwise.add(source, target, source.flip(0)), ROWS)
    yield target, source + source.flip(0)


def _exact_in_nvfp4(numbers: torch.Tensor) -> torch.Tensor:
    """Small integers and a 6 in each group, times a power of two of that group's own."""
    groups = (2 * numbers).round().clamp(-4, 4).unflatten(-1, (-1, NVFP4_GROUP))
    groups[..., 0] = nvfp4.LARGEST
    return (groups * 0.5 ** (1 + groups[..., -1:].abs())).flatten(-2)


def _stored(dtype: torch.dtype, length: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One head's keys and values, as the cache rounds them, and the cache."""
    fresh = _random(2, length, WIDTH)
    fresh = _exact_in_nvfp4(fresh) if dtype == kv_cache.NVFP4_BYTES else fresh.to(dtype).float()
    cache = [*torch.empty(2, length + BLOCK_SIZE, WIDTH + 1, dtype=dtype)]
    step = kv_cache.store(*fresh, *cache, WIDTH)
    run_step(step, length, {"slot_mapping": torch.arange(length)})
    return fresh, cache


def _attention(dtype: torch.dtype) -> Results:
    length, group = attention.SEGMENT + ROWS, 4
    (keys, values), cache = _stored(dtype, length)
    inputs = {
        "block_table": torch.arange(length // BLOCK_SIZE + 1)[None],
        "current_tkv_mask": torch.tensor([length]),
        "left_padded_prompt_mask": torch.tensor([0]),
    }
    queries, target = _random(ROWS, group * WIDTH), torch.empty(ROWS, group * WIDTH)
    scores = queries.view(ROWS, group, WIDTH) @ keys.T * WIDTH**-0.5
    later = torch.arange(length) > torch.arange(length - ROWS, length)[:, None, None]
    expected = (scores.masked_fill(later, -torch.inf).softmax(-1) @ values).flatten(1)
    options = 1, None, None, 0, WIDTH, *attention.scratch(group, WIDTH)
    for rows in (1, 2, ROWS):
        run_step(attention.attend(queries, target, *cache, *options), rows, inputs)
        yield target[-rows:], expected[-rows:]


def _both_ways(dtype: torch.dtype) -> Results:
    (keys, values), cache = _stored(dtype, ROWS)
    queries, target = _random(ROWS, WIDTH), torch.empty(ROWS, WIDTH)
    spans = {"block_table": torch.tensor([[0, ROWS, 0, ROWS]])}
    run_step(attention.attend_both_ways(queries, target, *cache, WIDTH, None), ROWS, spans)
    yield target, (queries @ keys.T * WIDTH**-0.5).softmax(-1) @ values
