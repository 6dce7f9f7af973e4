"""A mixture of experts. Tokens are grouped by expert, and only the chosen experts are read.

A *visit* is one token at one of its experts. Visits are sorted by expert, so that an expert's lie
together, and a *band* is some visits of one expert. A buffer of visits is given as one with a wide
row for each token.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from vllm_spyre.backend.cpu.kernels.activations import FORMULAS
from vllm_spyre.backend.cpu.kernels.formats import Format, panel_width
from vllm_spyre.backend.cpu.kernels.linear import PREFETCH_BYTES, tiles_in_a_band
from vllm_spyre.backend.cpu.kernels.tile import CACHE_LINE, Prefetch
from vllm_spyre.backend.cpu.kernels.weights import PackedWeights
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.ir import Value, Variable
from vllm_spyre.backend.cpu.lang.kernel import Job, Step, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor

GATES: dict[str, Callable[[Value], Value]] = {
    **FORMULAS,
    "ReLU": lambda value: ir.maximum(value, 0.0),
}
BAND_WORDS = 3  # its expert, its first visit and its count. One word before all bands counts them


class PackedExperts:
    """The same layers of every expert."""

    def __init__(self, each: Sequence[PackedWeights]) -> None:
        self._panels, self._format = [weights.panels for weights in each], each[0].format
        self._addresses = torch.tensor([panels.data_ptr() for panels in self._panels])

    def step(
        self,
        source: torch.Tensor,
        target: torch.Tensor,
        bands: torch.Tensor,
        chosen: int,
        gate: str | None,
    ) -> Step:
        sizes = len(self._panels), chosen, len(self._panels[0])
        step = multiply_bands(source, target, bands, self._addresses, self._format, *sizes, gate)
        return replace(step, tensors=[*step.tensors, *self._panels])


def band_height(format: Format) -> int:
    return tiles_in_a_band(format) * format.tile_height


def _visits(buffer: Rows, chosen: int) -> Rows:
    return Rows(buffer.first, buffer.width // chosen, buffer.width // chosen)


@kernel
def route(
    job: Job, scores: Rows, choices: Rows, shares: Rows, gains: Pointer | None, normalizes: bool
) -> None:
    """Each token's best experts, and their shares. A choice is an expert even if scores are NaN."""
    count, chosen = scores.width, choices.width
    left = Pointer.on_stack(count)
    for row in job.share(job.rows):
        for expert in ir.loop(0, count):
            (left + expert).store(scores[row][expert])
        for rank in ir.loop(0, chosen):
            best, highest = Variable(0), Variable(left[0])
            for expert in ir.loop(1, count):
                is_higher = left[expert] > highest.get()
                best.set(ir.select(is_higher, expert, best.get()))
                highest.set(ir.select(is_higher, left[expert], highest.get()))
            (choices[row] + rank).store(best.get())
            (shares[row] + rank).store(highest.get())
            (left + best.get()).store(ir.value_of(-torch.inf))
        top, total = shares[row][0], Variable(0.0)
        terms = shares if normalizes else scores
        for index in ir.loop(0, terms.width):
            total.set(total.get() + ir.exp(terms[row][index] - top))
        for rank in ir.loop(0, chosen):
            share = ir.exp(shares[row][rank] - top) / total.get()
            (shares[row] + rank).store(share * gains[choices[row][rank]] if gains else share)


@kernel
def sort_visits(
    job: Job, choices: Rows, places: Rows, bands: Rows, count: int, tallest: int
) -> None:
    """A counting sort, by one thread. `places` gets the number of each of a token's visits."""
    cursors = Pointer.on_stack(count, torch.int64)

    def advance(row: Value, rank: Value) -> Value:
        cursor = cursors + choices[row][rank]
        before = cursor[0]
        cursor.store(before + 1)
        return before

    for _ in job.share(1):
        for expert in ir.loop(0, count):
            (cursors + expert).store(ir.value_of(0))
        for row in ir.loop(0, job.rows):
            for rank in ir.loop(0, choices.width):
                advance(row, rank)
        start, written = Variable(0), Variable(0)
        for expert in ir.loop(0, count):
            visits = cursors[expert]
            parts = ir.ceil_div(visits, tallest)
            for part in ir.loop(0, parts):
                first, stop = visits * part // parts, visits * (part + 1) // parts
                band = bands.first + 1 + (written.get() + part) * BAND_WORDS
                for word, value in enumerate((expert, start.get() + first, stop - first)):
                    (band + word).store(value)
            (cursors + expert).store(start.get())
            start.set(start.get() + visits)
            written.set(written.get() + parts)
        bands.first.store(written.get())
        for row in ir.loop(0, job.rows):
            for rank in ir.loop(0, choices.width):
                (places[row] + rank).store(advance(row, rank))


@kernel
def scatter(job: Job, source: Rows, target: Rows, places: Rows, format: Format) -> None:
    """Prepare each token once, and copy it to all its visits, which are whole cache lines."""
    visits = _visits(target, places.width)
    for row in job.share(job.rows):
        first = visits[places[row][0]]
        format.prepare(source[row], first)
        for rank in ir.loop(1, places.width):
            other = visits[places[row][rank]].view(torch.uint8)
            for at in ir.loop(0, visits.width * first.dtype.itemsize, CACHE_LINE):
                (other + at).store((first.view(torch.uint8) + at).load(CACHE_LINE))


@kernel
def prepare_visits(job: Job, source: Rows, target: Rows, chosen: int, format: Format) -> None:
    for visit in job.share(job.rows * chosen):
        format.prepare(_visits(source, chosen)[visit], _visits(target, chosen)[visit])


@kernel
def multiply_bands(
    job: Job,
    source: Rows,
    target: Rows,
    bands: Rows,
    addresses: Pointer,
    format: Format,
    count: int,
    chosen: int,
    panels: int,
    gate: str | None,
) -> None:
    """A unit of work is one panel times one band. A row of the target has room for whole panels."""
    lanes, tallest = processor().lanes, format.tile_height
    inputs, outputs = _visits(source, chosen), _visits(target, chosen)
    sums = Rows.on_stack(tallest, panel_width())

    def band_of(unit: Value) -> Pointer:
        return bands.first + 1 + unit // panels * BAND_WORDS

    def panel_of(unit: Value) -> Pointer:
        first = Pointer.at(addresses[band_of(unit)[0]], torch.uint8)
        return first + unit % panels * format.panel_bytes

    def finish(sums: Pointer, target: Pointer, panel: Value) -> None:
        vectors = [(sums + half).load(lanes) for half in (0, lanes)]
        if gate:
            vectors = [GATES[gate](vectors[0]) * vectors[1]]
        for index, vector in enumerate(vectors):
            (target + (panel * len(vectors) + index) * lanes).store(vector)

    # A late thread finds a later step's bands, so the number of tasks must not depend on them.
    tasks = ir.minimum(job.rows * chosen, count) * panels
    for task in job.share(tasks):
        units = bands.first[0] * panels
        for unit in ir.loop(units * task // tasks, units * (task + 1) // tasks):
            first, visits, panel = band_of(unit)[1], band_of(unit)[2], panel_of(unit)
            tiles = ir.ceil_div(visits, tallest)
            # One tile prefetches just ahead of itself. Several fetch a part of the next panel each.
            following = panel_of(ir.minimum(unit + 1, units - 1)).address - panel.address
            lead = ir.select(tiles > 1, following, PREFETCH_BYTES)
            for tile in ir.loop(0, tiles):
                top = first + visits * tile // tiles
                rows = first + visits * (tile + 1) // tiles - top
                ahead = Prefetch.part(panel + lead, format.panel_bytes, tile, tiles)
                format.multiply(inputs.from_(top), rows, panel, sums, ahead)
                for row in ir.loop(0, rows):
                    finish(sums[row], outputs[top + row], unit % panels)


@kernel
def combine(
    job: Job,
    source: Rows,
    target: Rows,
    places: Rows,
    shares: Rows,
    addend: Rows | None,
    scale: float,
    residual: Rows | None,
) -> None:
    """target = (addend + each visit times its share) * scale + residual, in the order of choice."""
    lanes, visits = processor().lanes, _visits(source, places.width)
    whole = target.width // lanes * lanes
    for row in job.share(job.rows):
        own = [(visits[places[row][rank]], shares[row][rank]) for rank in range(places.width)]
        for start, stop, step in ((0, whole, lanes), (whole, target.width, 1)):
            for column in ir.loop(start, stop, step):
                total = (addend[row] + column).load(step) if addend else ir.value_of(0.0)
                for visit, share in own:
                    total = ir.fma((visit + column).load(step), share, total)
                total = total * scale
                if residual:
                    total += (residual[row] + column).load(step)
                (target[row] + column).store(total)
