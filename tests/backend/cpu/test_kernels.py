"""Each kernel against plain PyTorch. Widths are compiled in, so they are few; the rest is drawn."""

import pytest
import torch
import torch.nn.functional as F
from fms.modules.layernorm import LayerNormParameterized
from fms.modules.positions import RotaryEmbedding
from fms.utils.activation import str_to_activation
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.kernels import threads
from tests.support.nvfp4 import as_nvfp4
from vllm_spyre.backend.cpu import paged_attention as cpu_paged
from vllm_spyre.backend.cpu.kernels import rowwise
from vllm_spyre.backend.cpu.kernels.activations import KernelActivation, swap_activations
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.kernels.weights import Arena, PackedWeights
from vllm_spyre.backend.cpu.lang.launch import Launch, Steps, Team, run_step
from vllm_spyre.backend.cpu.lowering.modules import PackedLinear
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.backend.eager import paged_attention as torch_paged
from vllm_spyre.models.loading.quantized import QuantizedMatrix, quantize_module, set_weight
from vllm_spyre.shapes import BLOCK_SIZE, blocks_for

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.on_every_host]
seeds = st.integers(0, 2**16)
quick = settings(max_examples=20)
TEAMS = [Team(threads) for threads in (1, 2, 5)]
FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def layer_of(kind, depth, width, bias=True):
    """`kind` is a dtype, our own int8, or a checkpoint's bits and group."""
    layer = nn.Linear(depth, width, bias, dtype=kind if kind in FLOATS else torch.float32)
    if kind == "int8":
        quantize_module(layer)
    elif kind == FP8:
        values = (torch.randn(width, depth) * 100).clamp(-448, 448).to(FP8)
        set_weight(layer, QuantizedMatrix.of(values, torch.rand(width, 1) / 1000, depth, 8))
    elif kind not in FLOATS:
        bits, group = kind
        values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (width, depth)).to(torch.int8)
        scales = (torch.randn(width, -(-depth // group)) / 2**bits).half()
        set_weight(layer, QuantizedMatrix.of(values, scales, group, bits))
    return layer


def as_read(layer, source):
    """The inputs, after the rounding that the layer's format is meant to give them."""
    if torch.is_tensor(layer.weight) or layer.weight.codes.dtype == FP8:
        in_bf16 = getattr(layer.weight, "dtype", None) == torch.bfloat16 and processor().bf16_dots
        return source.bfloat16().float() if in_bf16 else source
    size = 64 if layer.weight.rotated else 32
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    turn = torch.tensor(signs) / 8 if layer.weight.rotated else torch.eye(size)
    groups = F.pad(source, (0, -source.shape[1] % size)).unflatten(1, (-1, size)) @ turn
    steps = groups.abs().amax(-1, keepdim=True) / 127
    return (((groups / steps).round() * steps) @ turn).flatten(1)[:, : source.shape[1]]


def plain(layer, source):
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(as_read(layer, source), layer.weight.float(), bias)


def linear_steps(packed, source, *arguments):
    format = packed.format
    prepared = torch.empty(len(source), format.input_width, dtype=format.input_dtype)
    return Steps([rowwise.prepare(source, prepared, format), packed.step(prepared, *arguments)])


@pytest.mark.parametrize(
    ("kind", "depth", "widths", "bias"),
    [
        (torch.bfloat16, 70, [48, 16, 37], True),
        (torch.float16, 1800, [64], False),  # deep enough for several bands of rows
        (torch.float32, 5, [1], True),
        (FP8, 50, [40], True),
        ("int8", 192, [48, 21], True),
        ((8, 75), 75, [33], False),
        ((4, 64), 160, [50], True),
    ],
    ids=str,
)
@quick
@given(rows=st.integers(1, 130), team=st.sampled_from(TEAMS), seed=seeds)
@torch.no_grad()
def test_linear(kind, depth, widths, bias, rows, team, seed):
    torch.manual_seed(seed)
    layers = [layer_of(kind, depth, width, bias) for width in widths]
    source, residual = torch.randn(131, depth), torch.randn(131, sum(widths))
    target = torch.full((131, sum(widths) + 3), 7.0)
    steps = linear_steps(PackedWeights(layers, Arena()), source, target[:, :-3], 0.5, residual)
    Launch(steps, rows).run(team)

    expected = torch.full_like(target, 7.0)  # nothing else may be written
    product = torch.cat([plain(layer, source) for layer in layers], dim=1)
    expected[-rows:, :-3] = (product * 0.5 + residual)[-rows:]
    # An input that lies half-way between two integers may go to either.
    assert (~torch.isclose(target, expected, atol=2e-5)).any(1).sum() <= (kind not in FLOATS) * 2
    torch.testing.assert_close(target, expected, rtol=0, atol=0.03)
    last = target[-1].clone()
    Launch(steps, 1).run()
    assert torch.equal(target[-1], last)


@pytest.mark.parametrize("activation", Activation)
@quick
@given(rows=st.integers(2, 30), spread=st.sampled_from([0.01, 1, 300]), seed=seeds)
@torch.no_grad()
def test_activations(activation, rows, spread, seed):
    torch.manual_seed(seed)
    gate, up = (layer_of(torch.bfloat16, 24, 43) for _ in range(2))
    source, target = torch.randn(rows, 24) * spread, torch.empty(rows, 43)
    formula = "tanh" if activation is Activation.GELU_TANH else "none"
    layers, expected = [gate], F.gelu(plain(gate, source), approximate=formula)
    if activation is Activation.SWIGLU:
        layers, expected = [gate, up], F.silu(plain(gate, source)) * plain(up, source)
    Launch(linear_steps(PackedWeights(layers, Arena(), activation), source, target), rows).run()
    torch.testing.assert_close(target, expected, rtol=1e-5, atol=2e-6 * expected.abs().max())


@torch.no_grad()
def test_integer_inputs_keep_zeros_and_nan():
    layer, source = layer_of("int8", 70, 40, bias=False), torch.zeros(3, 70)
    source[1, 3], source[2, 69] = torch.nan, torch.inf
    target = PackedLinear(PackedWeights([layer], Arena()))(source)
    assert not target[0].any() and not target[1:].isfinite().any()


@pytest.mark.parametrize("kind", [*FLOATS, FP8, "int8", (8, 70), (4, 32)], ids=str)
@quick
@given(tokens=st.lists(st.integers(0, 74), min_size=1, max_size=30))
@torch.no_grad()
def test_embed(kind, tokens):
    table, ids = layer_of(kind, 70, 75, bias=False), torch.tensor(tokens)
    target = torch.empty(len(tokens), 70)
    run_step(PackedWeights([table], Arena()).lookup(target, 3.0), len(tokens), {"tokens": ids})
    torch.testing.assert_close(target, table.weight.float()[ids] * 3, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("size", [16, 96])
@quick
@given(rows=st.integers(1, 30), spread=st.sampled_from([0, 1e-3, 1, 1e4]), seed=seeds)
@torch.no_grad()
def test_rms_norm(size, rows, spread, seed):
    torch.manual_seed(seed)
    norm = LayerNormParameterized(size, eps=1e-5)
    source, target = torch.randn(rows, 96) * spread, torch.empty(rows, 96)
    run_step(rowwise.rms_norm(source, target, norm.weight.normal_(), size, norm.eps), rows)
    torch.testing.assert_close(target, norm(source.view(rows, -1, size)).flatten(1))


@quick
@given(positions=st.lists(st.integers(0, 299), min_size=1, max_size=30))
def test_rotate(positions):
    rope, ids = RotaryEmbedding(48, max_seq_len=300), torch.tensor(positions)[:, None]
    heads = torch.randn(len(ids), 1, 3, 48)
    expected, _ = rope.adjusted_qk(heads, heads, ids)
    target = torch.empty(len(ids), 3 * 48)
    step = rowwise.rotate(heads.flatten(1), target, rope.cached_freqs[None][1], 48)
    run_step(step, len(ids), {"position_ids": ids, "block_table": ids})
    torch.testing.assert_close(target, expected.flatten(1))


def paged_inputs(tables, lengths, tokens):
    """Each row holds the last `tokens` of its sequence."""
    width = max(map(len, tables)) + 1
    pads = torch.tensor([(width - len(table)) * BLOCK_SIZE for table in tables])
    slots = [
        [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(end - tokens, end)]
        for table, end in zip(tables, lengths, strict=True)
    ]
    return {
        "slot_mapping": torch.tensor(slots),
        "block_table": torch.tensor([[0] * (width - len(table)) + table for table in tables]),
        "left_padded_prompt_mask": pads,
        "current_tkv_mask": pads + torch.tensor(lengths),
    }


def junk_cache(blocks, kv_heads, head_size, dtype):
    """Only its size matters to `cpu_paged`."""
    shape = (blocks, BLOCK_SIZE, kv_heads, head_size + (dtype == FP8))
    return [torch.full(shape, torch.nan).to(dtype) for _ in range(2)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "dtype", "scale"),
    [
        (9, 3, 64, torch.float32, None),
        (2, 2, 16, torch.float16, 3.0),
        (8, 1, 48, torch.bfloat16, None),
        (60, 1, 32, FP8, 0.02),
    ],
)
@quick
@given(lengths=st.lists(st.integers(1, 200), min_size=1, max_size=3), data=st.data(), seed=seeds)
def test_attention(heads, kv_heads, head_size, dtype, scale, lengths, data, seed):
    tokens = data.draw(st.sampled_from([1, min(lengths)]) | st.integers(1, min(lengths)))
    results = []
    for variant in (cpu_paged, torch_paged):
        torch.manual_seed(seed)
        free = iter((torch.randperm(12) + 1).tolist())
        tables = [[next(free) for _ in range(blocks_for(length))] for length in lengths]
        cache = junk_cache(13, kv_heads, head_size, dtype)
        for table, length in zip(tables, lengths, strict=True):
            keys, values = torch.randn(2, 1, length, kv_heads, head_size)
            variant.store(keys, values, *cache, **paged_inputs([table], [length], length))
        query = torch.randn(len(lengths), tokens, heads, head_size)
        inputs = paged_inputs(tables, lengths, tokens)
        results.append(variant.attend(query, *cache, heads, kv_heads, 0.0, scale, **inputs))
    rounds_factors = dtype == torch.bfloat16 and processor().bf16_dots
    torch.testing.assert_close(*results, rtol=0, atol=0.02 if rounds_factors else 5e-5)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 0), (torch.float32, 300)])
@settings(max_examples=8)
@given(length=st.integers(500, 1100), tokens=st.integers(1, 40), seed=seeds)
def test_threads_that_share_a_context_give_the_same_bits(dtype, window, length, tokens, seed):
    torch.manual_seed(seed)
    table, cache = list(range(1, 1 + blocks_for(length))), junk_cache(19, 2, 16, dtype)
    keys, values = torch.randn(2, 1, length, 2, 16)
    cpu_paged.store(keys, values, *cache, **paged_inputs([table], [length], length))
    query, results = torch.randn(1, tokens, 4, 16), []
    for count, last in ((1, tokens), (7, tokens), (7, 1)):
        inputs = paged_inputs([table], [length], last)
        with threads(count):
            options = 4, 2, 0.0, 0.5, torch.ones(4), window
            results.append(cpu_paged.attend(query[:, -last:], *cache, *options, **inputs))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0][:, -1:], results[2])


@pytest.mark.parametrize("window", [0, 5, 300])
@quick
@given(length=st.integers(1, 700), data=st.data(), seed=seeds)
def test_attention_with_a_window_and_sinks(window, length, data, seed):
    torch.manual_seed(seed)
    tokens = data.draw(st.just(1) | st.integers(1, length))
    table, cache = list(range(1, 1 + blocks_for(length))), junk_cache(12, 2, 16, torch.float32)
    keys, values = torch.randn(2, 1, length, 2, 16)
    cpu_paged.store(keys, values, *cache, **paged_inputs([table], [length], length))
    passed = max(length - tokens + 1 - window, 0) // BLOCK_SIZE if window else 0
    table[:passed] = [0] * passed  # junk, which must not be read
    query, sinks = torch.randn(1, tokens, 4, 16), torch.tensor([2.0, -torch.inf, -3e38, -1.0])
    inputs = paged_inputs([table], [length], tokens)
    actual = cpu_paged.attend(query, *cache, 4, 2, 0.0, 0.5, sinks, window, **inputs)

    keys, values = (each[0].repeat_interleave(2, dim=1) for each in (keys, values))
    behind = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", query[0], keys) * 0.5
    scores = scores.masked_fill((behind < 0) | (behind >= (window or length)), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(4, tokens, 1)], -1).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights[..., :-1], values)
    torch.testing.assert_close(actual[0], expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("variant", [cpu_paged, torch_paged])
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_a_narrow_cache_rounds_to_nearest(variant, dtype):
    exact = torch.arange(120, dtype=torch.uint8).view(FP8).float()  # up to 240
    numbers = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.full([9], 1e-9)])
    # Each head ends in 240, so that its scale is the power of two that it is then multiplied by.
    heads = F.pad(torch.cat([numbers, -numbers]).view(16, 1, 1, 31), (0, 1), value=240)
    powers = 2.0 ** torch.arange(-16, 16, 2).view(16, 1, 1, 1)
    values = heads * powers
    cache = junk_cache(17, 1, 32, dtype)
    inputs = paged_inputs([[block] for block in range(1, 17)], [1] * 16, 1)
    variant.store(torch.zeros_like(values), values, *cache, **inputs)
    # With one token to see, attention returns its value.
    read = variant.attend(torch.zeros(16, 1, 60, 32), *cache, 60, 1, 0.0, 0.02, **inputs)
    rounded = heads.to(FP8).float() * powers if dtype == FP8 else values.clamp(-65504, 65504).half()
    assert torch.equal(read[:, :, :1], rounded.float())


def junk_nvfp4_cache(blocks, kv_heads, head_size):
    """Every scale is NaN, and every token's exponent is that of infinity."""
    shape = (blocks, kv_heads, BLOCK_SIZE * (head_size // 2 + head_size // 16 + 1))
    return [torch.full(shape, 255, dtype=torch.uint8) for _ in range(2)]


@pytest.mark.parametrize(("heads", "head_size", "window"), [(12, 64, 0), (12, 48, 70)])
@settings(max_examples=10)
@given(length=st.sampled_from([1, 2, 63, 65, 128, 257, 299]), data=st.data(), seed=seeds)
def test_attention_over_nvfp4(heads, head_size, window, length, data, seed):
    torch.manual_seed(seed)
    tokens = data.draw(st.just(1) | st.integers(1, min(length, 10)))
    table = (torch.randperm(10) + 1).tolist()[: blocks_for(length)]
    cache = junk_nvfp4_cache(11, 2, head_size)
    sizes = torch.rand(2, 1, length, 2, head_size // 16).repeat_interleave(16, -1)
    keys, values = torch.randn(sizes.shape) * sizes
    query, results = torch.randn(1, tokens, heads, head_size).bfloat16().float(), []
    with threads(3):
        cpu_paged.store(keys, values, *cache, **paged_inputs([table], [length], length))
    for count, last in ((1, tokens), (7, 1)):
        inputs, options = paged_inputs([table], [length], last), (heads, 2, 0.0, 0.5, None, window)
        with threads(count):
            results.append(cpu_paged.attend(query[:, -last:], *cache, *options, **inputs))
    assert torch.equal(results[0][:, -1:], results[1])

    keys, values = (as_nvfp4(each[0]).repeat_interleave(heads // 2, 1) for each in (keys, values))
    behind = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", query[0], keys) * 0.5
    scores = scores.masked_fill((behind < 0) | (behind >= (window or length)), -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    tolerance = 0.01 if processor().bf16_dots else 5e-5
    torch.testing.assert_close(results[0][0], expected, rtol=0, atol=tolerance)


def test_nvfp4_rounds_to_nearest_at_any_size_and_keeps_nan():
    # With a 6 in a group, its scale is a power of two. The other numbers are mostly ties.
    given = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, 0.74, 1.5, 2.51, 3.49, 5.01, 0, 0.5]
    rounded = [6, 0, 1, 1, 2, 2, 4, 4, 0.5, 0.5, 1.5, 3, 3, 6, 0, 0.5]
    groups = torch.tensor([1, -(2.0**-9), 0, -4])[:, None]
    powers = 2.0 ** torch.arange(-24, 24, 6).view(8, 1, 1, 1)
    values, expected = (
        ((torch.tensor(each) * groups).flatten() * powers).repeat(1, 1, 2, 1)
        for each in (given, rounded)
    )
    assert torch.equal(as_nvfp4(values), expected)
    values[0, 0, 0, 5] = expected[0, 0, 0, :16] = torch.nan
    cache = junk_nvfp4_cache(9, 2, 64)
    inputs = paged_inputs([[block] for block in range(1, 9)], [1] * 8, 1)
    cpu_paged.store(torch.zeros_like(values), values, *cache, **inputs)
    # With one token to see, attention returns its value.
    read = cpu_paged.attend(torch.zeros(8, 1, 12, 64), *cache, 12, 2, 0.0, 0.5, **inputs)
    torch.testing.assert_close(read[:, :, ::6], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu-tanh", "mish", "sigmoid", "tanh"])
def test_an_activation_by_itself(name):
    model = nn.Sequential(str_to_activation(name))
    inputs = torch.cat([torch.linspace(-12, 12, 107), torch.tensor([-1e4, -90, 90, 1e4])])
    inputs = inputs.view(3, 37)
    expected = model(inputs)
    swap_activations(model)
    assert isinstance(model[0], KernelActivation)
    torch.testing.assert_close(model(inputs), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8])
def test_a_narrow_cache_keeps_nan(dtype):
    values = torch.tensor([torch.nan, 1.0] * 16).view(1, 1, 1, 32)
    cache, inputs = junk_cache(2, 1, 32, dtype), paged_inputs([[1]], [1], 1)
    cpu_paged.store(torch.zeros_like(values), values, *cache, **inputs)
    read = cpu_paged.attend(torch.zeros_like(values), *cache, 1, 1, 0.0, 0.02, **inputs)
    torch.testing.assert_close(read, values, equal_nan=True)
