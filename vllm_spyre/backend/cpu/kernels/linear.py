"""The kernel of linear layers, whatever their weights' format."""

import math
from enum import Enum, auto

import torch

from vllm_spyre.backend.cpu.kernels.adapters import Expansion
from vllm_spyre.backend.cpu.kernels.formats import Format, panel_width
from vllm_spyre.backend.cpu.kernels.tile import CACHE_LINE, Prefetch
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Value
from vllm_spyre.backend.cpu.lang.kernel import Field, Job, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.shapes import round_up

BAND_BYTES = 320 * 1024  # of input rows, which stay in the L2 cache while all panels pass by
PREFETCH_BYTES = 8192


class Activation(Enum):
    SWIGLU = auto()  # silu(a panel's first vector) * its second
    GELU = auto()
    GELU_TANH = auto()


def row_stride(width: int, dtype: torch.dtype) -> int:
    """Rows that lie a large power of two apart would evict each other from the L1 cache."""
    size = round_up(width * dtype.itemsize, CACHE_LINE)
    return (size + CACHE_LINE if size % 512 == 0 else size) // dtype.itemsize


def tiles_in_a_band(format: Format) -> int:
    tile_bytes = format.input_width * format.input_dtype.itemsize * format.tile_height
    return max(BAND_BYTES // tile_bytes, 4)


@kernel
def linear(
    job: Job,
    source: Rows,
    target: Rows,
    panels: Pointer,
    bias: Pointer | None,
    residual: Rows | None,
    format: Format,
    activation: Activation | None,
    scale: float,
    reduced: Rows | None,
    up: Pointer | None,
    ranks: Pointer | None,
    ends: tuple[int, ...],
) -> None:
    """A task is one panel times one band of rows. The last four are for an `Expansion`."""
    lanes, width, tallest = processor().lanes, panel_width(), format.tile_height
    outputs = lanes if activation is Activation.SWIGLU else width  # the columns that a panel fills
    panel_count = -(-target.width // outputs)
    sums = Rows.on_stack(tallest, width)
    adapters = reduced and up and ranks and Expansion(job, reduced, up, ranks, ends, panel_count)

    def finish(sums: Pointer, panel: Value, row: Value) -> None:
        vectors = [(sums + half).load(lanes) for half in (0, lanes)]
        if bias is not None:
            biases = [(bias + panel * width + half).load(lanes) for half in (0, lanes)]
            vectors = [vector + addend for vector, addend in zip(vectors, biases, strict=True)]
        if activation is Activation.SWIGLU:
            gate, up = vectors
            vectors = [gate / (ir.exp(gate * -1.0) + 1.0) * up]
        elif activation:
            vectors = [*map(gelu if activation is Activation.GELU else gelu_tanh, vectors)]

        def write(value: Value, column: Value) -> None:
            value = value * scale
            if residual is not None:
                value += (residual[row] + column).load(value.lanes)
            (target[row] + column).store(value)

        whole_panels, rest = divmod(target.width, outputs)
        with ir.when(panel < whole_panels):
            for index, vector in enumerate(vectors):
                write(vector, panel * outputs + index * lanes)
        if rest:
            with ir.when(panel >= whole_panels):
                for index, vector in enumerate(vectors):
                    (sums + index * lanes).store(vector)
                for column in ir.loop(0, rest):
                    write(sums[column], panel * outputs + column)

    # Bands and tiles are cut evenly, since a short tile wastes the arithmetic units.
    all_tiles = ir.ceil_div(job.rows, tallest)
    for_every_thread = ir.minimum(ir.ceil_div(job[Field.THREADS] * 4, panel_count), all_tiles)
    bands = ir.maximum(ir.ceil_div(all_tiles, tiles_in_a_band(format)), for_every_thread)
    for task in job.share(bands * panel_count):
        band, index = task // panel_count, task % panel_count
        height = ir.ceil_div(job.rows, all_tiles)
        first, last = all_tiles * band // bands, all_tiles * (band + 1) // bands
        panel = panels + index * format.panel_bytes
        # One tile prefetches just ahead of itself. Several fetch a part of the next panel each.
        lead = ir.select(last - first > 1, format.panel_bytes, PREFETCH_BYTES)
        for tile in ir.loop(first, last):
            top = tile * height
            rows = ir.minimum(job.rows - top, height)
            ahead = Prefetch.part(panel + lead, format.panel_bytes, tile - first, last - first)
            if adapters:
                adapters.prefetch(index, top, rows)
            format.multiply(source.from_(top), rows, panel, sums, ahead)
            if adapters:
                adapters.add_to(sums, index, top, rows)
            for row in ir.loop(0, rows):
                finish(sums[row], index, top + row)


def gelu_tanh(value: Value) -> Value:
    power = ir.fma(value * value, 0.044715, 1.0) * value * -math.sqrt(8 / math.pi)
    return value / (ir.exp(power) + 1.0)


def gelu(value: Value) -> Value:
    """By formula 7.1.26 of Abramowitz and Stegun, whose erf is right to 1.5e-7."""
    size = ir.float_intrinsic("fabs", value)
    step = ir.value_of(1.0) / ir.fma(size, 0.3275911 * 0.5**0.5, 1.0)
    series = ir.fma(step, 1.061405429 / 2, -1.453152027 / 2)
    for coefficient in (1.421413741, -0.284496736, 0.254829592):
        series = ir.fma(series, step, coefficient / 2)
    tail = series * step * ir.exp_of_negative(value * value * -0.5, 5)
    return ir.fma(size * -1.0, tail, ir.maximum(value, 0.0))
