"""Kernels that treat each row by itself."""

from collections.abc import Callable, Iterator

from vllm_spyre.backend.cpu.kernels.formats import Format, panel_width
from vllm_spyre.backend.cpu.lang import ir
from vllm_spyre.backend.cpu.lang.kernel import Field, Job, kernel
from vllm_spyre.backend.cpu.lang.pointers import Pointer, Rows
from vllm_spyre.backend.cpu.processor import processor

ROWS_PER_TASK = 8


def _shared_rows(job: Job) -> Iterator[ir.Value]:
    size = ir.minimum(ir.ceil_div(job.rows, job[Field.THREADS]), ROWS_PER_TASK)
    size = ir.maximum(size, 1)
    for task in job.share(ir.ceil_div(job.rows, size)):
        yield from ir.loop(task * size, ir.minimum(task * size + size, job.rows))


def _mean(term: Callable[[ir.Value], ir.Value], start: Pointer, size: int) -> ir.Value:
    lanes = processor().lanes
    total = ir.Variable(ir.constants([0.0] * lanes))
    for column in ir.loop(0, size, lanes):
        total.set(total.get() + term((start + column).load(lanes)))
    return ir.across(ir.Value.__add__, total.get()) / size


def _inverse_deviation(start: Pointer, size: int, center: ir.Operand, eps: float) -> ir.Value:
    variance = _mean(lambda value: (value - center) * (value - center), start, size)
    return ir.value_of(1.0) / ir.float_intrinsic("sqrt", variance + eps)


@kernel
def prepare(job: Job, source: Rows, target: Rows, format: Format) -> None:
    """Round a linear layer's inputs as its format takes them."""
    for row in _shared_rows(job):
        format.prepare(source[row], target[row])


@kernel
def add(job: Job, source: Rows, target: Rows, other: Rows) -> None:
    """A row must be a whole number of vectors."""
    lanes = processor().lanes
    for row in _shared_rows(job):
        for column in ir.loop(0, source.width, lanes):
            first, second = ((each[row] + column).load(lanes) for each in (source, other))
            (target[row] + column).store(first + second)


@kernel
def rms_norm(job: Job, source: Rows, target: Rows, weight: Pointer, size: int, eps: float) -> None:
    """Norm each `size` columns by themselves: a whole row, or one head. Vectors divide `size`."""
    lanes = processor().lanes
    for row in _shared_rows(job):
        for start in ir.loop(0, source.width, size):
            factor = _inverse_deviation(source[row] + start, size, 0.0, eps)
            for column in ir.loop(0, size, lanes):
                value = (source[row] + start + column).load(lanes) * factor
                (target[row] + start + column).store(value * (weight + column).load(lanes))


@kernel
def layer_norm(
    job: Job, source: Rows, target: Rows, weight: Pointer, bias: Pointer, eps: float
) -> None:
    """A row must be a whole number of vectors."""
    lanes = processor().lanes
    for row in _shared_rows(job):
        mean = _mean(lambda value: value, source[row], source.width)
        factor = _inverse_deviation(source[row], source.width, mean, eps)
        for column in ir.loop(0, source.width, lanes):
            value, gain, shift = ((at + column).load(lanes) for at in (source[row], weight, bias))
            (target[row] + column).store(ir.fma((value - mean) * factor, gain, shift))


@kernel
def rotate(job: Job, source: Rows, target: Rows, table: Pointer, head_size: int) -> None:
    """RoPE. `table` is FMS's: a 2 x 2 matrix for each position and pair of neighbouring columns."""
    lanes = processor().lanes
    diagonal = [2 * lane + lane % 2 for lane in range(lanes)]
    off_diagonal = [index ^ 1 for index in diagonal]
    partners = [lane ^ 1 for lane in range(lanes)]
    for row in _shared_rows(job):
        position = job.per_row(Field.POSITION_IDS)[row]
        for column in ir.loop(0, head_size, lanes):
            matrices = (table + (position * head_size + column) * 2).load(2 * lanes)
            cosines, sines = matrices.shuffle(diagonal), matrices.shuffle(off_diagonal)
            for start in ir.loop(column, source.width, head_size):
                value = (source[row] + start).load(lanes)
                (target[row] + start).store(ir.fma(value, cosines, value.shuffle(partners) * sines))


@kernel
def embed(job: Job, target: Rows, panels: Pointer, format: Format, scale: float) -> None:
    """Look each token up in a table that is packed as a linear layer's weights are."""
    for row in _shared_rows(job):
        token = job.per_row(Field.TOKENS)[row]
        panel = panels + token // panel_width() * format.panel_bytes
        format.read_column(panel, token % panel_width(), target[row])
        for column in ir.loop(0, target.width) if scale != 1 else ():
            (target[row] + column).store(target[row][column] * scale)


@kernel
def add_embeddings(
    job: Job, target: Rows, words: Pointer, positions: Pointer, types: Pointer
) -> None:
    """Sums an encoder's three embeddings, from plain tables. A row is whole vectors."""
    lanes = processor().lanes
    tables = {Field.TOKENS: words, Field.TOKEN_TYPE_IDS: types, Field.POSITION_IDS: positions}
    for row in _shared_rows(job):
        starts = [table + job.per_row(ids)[row] * target.width for ids, table in tables.items()]
        for column in ir.loop(0, target.width, lanes):
            word, kind, position = ((start + column).load(lanes) for start in starts)
            (target[row] + column).store(word + kind + position)
