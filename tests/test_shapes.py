"""The card's geometry: hand-worked tables, then properties of every layout."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.decoders import start_decoder
from vllm_spyre import shapes
from vllm_spyre.shapes import DecodeLayout, PagedLimits, StaticShape

pytestmark = pytest.mark.quick

BLOCKS = [5, 9, 2]
THREE_ROWS = shapes.decode_layout([150, 64, 10], [BLOCKS, [7, 3], [4]])
POSITIONS = st.lists(st.integers(0, 1023), min_size=1, max_size=8)


def limits(max_batch=32, max_volume=131072, **fields):
    return PagedLimits(32768, 96, max_batch, max_volume, 8192, 512, **fields)


def layout_of(positions):
    blocks = [list(range(1 + 20 * row, 21 + 20 * row)) for row in range(len(positions))]
    return shapes.decode_layout(positions, blocks), blocks


def test_a_prompt_of_two_chunks():
    assert [shapes.chunk_end(150, done, 128) for done in (0, 64)] == [64, 150]
    first = shapes.chunk_layout(0, 64, BLOCKS, 128)
    assert (first.positions, first.columns) == (range(64), range(64, 128))
    assert (first.table, first.written, first.tkv, first.left_pad) == ([0, 5], [0, 5], 128, 64)
    last = shapes.chunk_layout(64, 150, BLOCKS, 128)
    assert (last.positions, last.columns) == (range(64, 150), range(86))
    assert (last.table, last.written, last.tkv, last.left_pad) == ([0, 5, 9, 2], [9, 2], 256, 64)


def test_a_hit_inside_a_chunk_is_rerun_into_the_pad_block():
    chunk = shapes.chunk_layout(128, 150, BLOCKS, 128)
    assert (chunk.positions, chunk.fresh) == (range(64, 150), range(64, 86))
    assert (chunk.table, chunk.written) == ([0, 5, 9, 2], [0, 2])


def test_a_decode_of_three_rows():
    assert vars(THREE_ROWS) == {
        "tables": [[5, 9, 2], [0, 7, 3], [0, 0, 4]],
        "tkv": [151, 129, 139],
        "left_pad": [0, 64, 128],
        "slots": [150, 192, 266],
    }
    later = shapes.decode_layout([192, 106, 52], [[*BLOCKS, 6], [7, 3], [4]])
    assert later.tkv == [193, 235, 245]


def test_a_split_pads_each_part_to_its_own_width():
    assert shapes.split_decode(THREE_ROWS, [1]) == [
        DecodeLayout([[5, 9, 2]], [151], [0], [150]),
        DecodeLayout([[7, 3], [0, 4]], [65, 75], [0, 64], [192, 266]),
    ]


@pytest.mark.parametrize("boundaries", [[0], [3], [1, 1], [2, 1], [4], [-1]])
def test_an_empty_slice_is_an_error(boundaries):
    with pytest.raises(ValueError, match="empty slice"):
        shapes.split_decode(THREE_ROWS, boundaries)


def test_a_short_batch_repeats_its_last_row():
    row = DecodeLayout([[4]], [11], [0], [266])
    assert shapes.fill_decode(row, 2) == DecodeLayout([[4], [4]], [11, 11], [0, 0], [266, 266])
    assert shapes.fill_decode(THREE_ROWS, 2) == THREE_ROWS


def test_too_few_blocks_are_an_error():
    with pytest.raises(ValueError, match="1 blocks do not hold 100 tokens"):
        shapes.chunk_layout(0, 100, [1], 128)


@pytest.mark.parametrize(("start", "end"), [(10, 150), (0, 150), (64, 64)])
def test_tokens_that_are_not_one_chunk_are_an_error(start, end):
    with pytest.raises(ValueError, match="not part of one chunk"):
        shapes.chunk_layout(start, end, BLOCKS, 128)


@pytest.mark.parametrize("size", [64, 128, 192, 512])
def test_every_length_and_hit_is_laid_out_as_slices_of_the_padded_prompt(size):
    for length in range(1, 1100):
        blocks = list(range(1, -(-length // 64) + 1))
        pad = -(-length // size) * size - 64 * len(blocks)
        padded_table = [0] * (pad // 64) + blocks
        for hit in range(0, length, 64):
            start = hit
            for left in range((pad + hit) // size * size, pad + length, size):
                end = shapes.chunk_end(length, start, size)
                chunk = shapes.chunk_layout(start, end, blocks, size)
                assert chunk.positions == range(max(left - pad, 0), min(left + size - pad, length))
                assert chunk.columns == range(chunk.positions[0] + pad - left, end + pad - left)
                assert chunk.fresh == range(start + pad - left, end + pad - left)
                assert (chunk.left_pad, chunk.tkv) == (pad, left + size)
                assert chunk.table == padded_table[: (left + size) // 64]
                uncached = [block if block > hit // 64 else 0 for block in chunk.table]
                assert chunk.written == uncached[left // 64 :]
                start = end
            assert start == length


@given(POSITIONS)
def test_every_decode_row_ends_in_the_last_column(positions):
    layout, blocks = layout_of(positions)
    assert layout.positions == positions
    assert min(layout.left_pad) == 0
    for row, position in enumerate(positions):
        table, tkv = layout.tables[row], layout.tkv[row]
        assert (tkv - 1) // 64 == len(table) - 1 == max(positions) // 64
        assert table == [0] * (layout.left_pad[row] // 64) + blocks[row][: position // 64 + 1]
        assert layout.slots[row] == table[-1] * 64 + (tkv - 1) % 64


@given(POSITIONS, st.sets(st.integers(1, 7)))
def test_each_part_of_a_split_equals_its_rows_laid_out_alone(positions, cuts):
    layout, blocks = layout_of(positions)
    edges = [0, *sorted(cut for cut in cuts if cut < len(positions)), len(positions)]
    alone = [shapes.decode_layout(positions[a:b], blocks[a:b]) for a, b in pairwise(edges)]
    assert shapes.split_decode(layout, edges[1:-1]) == alone


def legal_cuts(widths, card):
    """Every way to cut the rows, with the volume of each call."""
    for count in range(len(widths)):
        for cuts in combinations(range(1, len(widths)), count):
            parts = [widths[a:b] for a, b in pairwise([0, *cuts, len(widths)])]
            volumes = [max(len(part), card.min_batch) * max(part) * 64 for part in parts]
            if max(map(len, parts)) <= card.max_batch and max(volumes) <= card.max_volume:
                yield cuts, volumes


WIDTHS = st.lists(st.integers(1, 16), min_size=1, max_size=8).map(sorted)
CARDS = st.builds(
    limits,
    max_batch=st.integers(2, 8),
    max_volume=st.sampled_from([2048, 3072, 8192]),
    min_batch=st.integers(1, 2),
    call_cost=st.sampled_from([0, 100, 700, 5000]),
)


@given(WIDTHS, CARDS)
def test_micro_batches_are_the_cheapest_legal_cut(widths, card):
    ways = dict(legal_cuts(widths, card))
    volumes = ways[tuple(shapes.micro_batch_boundaries(widths, card))]
    assert shapes.decode_volumes(widths, card) == volumes

    def cost(volumes):
        return len(volumes) * card.call_cost + sum(volumes)

    assert cost(volumes) == min(map(cost, ways.values()))


@given(WIDTHS, CARDS, st.randoms(use_true_random=False))
def test_any_spilled_rows_save_a_call(widths, card, rng):
    def fewest_calls(rows):
        return min((len(volumes) for _, volumes in legal_cuts(rows, card)), default=0)

    rest = sorted(rng.sample(widths, len(widths) - shapes.spilled_rows(widths, card)))
    assert fewest_calls(rest) < fewest_calls(widths)


def test_one_long_row_is_cut_off_when_its_padding_outweighs_a_call():
    card = limits(call_cost=100_000)
    assert shapes.micro_batch_boundaries([16] * 31 + [219], card) == [31]
    assert shapes.micro_batch_boundaries([16] * 31 + [64], card) == []
    assert shapes.spilled_rows([16] * 31 + [65], card) == 1


def test_the_smallest_static_shape_that_fits_is_picked():
    small, wide, long = StaticShape(64, 20, 1), StaticShape(64, 20, 4), StaticShape(512, 100, 1)
    warmed = [long, wide, small]
    assert shapes.pick_shape(warmed, 64, 20) == small
    assert shapes.pick_shape(warmed, 64, 20, rows=2) == wide
    assert shapes.pick_shape(warmed, 64, 21) == long
    assert shapes.pick_shape(warmed, 65, 20, rows=2) is None
    assert shapes.static_new_tokens(warmed, 30, 7, context=1024) == 7
    assert shapes.static_new_tokens(warmed, 30, 1024 - 30, context=1024) == 100


def test_split_batches_give_the_logits_of_the_whole_batch(tiny_llama, monkeypatch):
    decoder = start_decoder(tiny_llama)
    lengths, tables = [150, 10, 200, 64], [[5, 9, 2], [4], [1, 6, 8, 10], [7, 3]]
    for length, blocks in zip(lengths, tables, strict=True):
        prompt, start = [(length * i) % 256 for i in range(length)], 0
        while start < length:
            end = shapes.chunk_end(length, start, 128)
            decoder.prefill(prompt, start, end, blocks)
            start = end
    whole = decoder.decode([1, 2, 3, 4], lengths, tables).clone()
    for cuts in ([1], [2], [3], [1, 3], [1, 2, 3]):
        monkeypatch.setattr(shapes, "micro_batch_boundaries", lambda *_, cuts=cuts: cuts)
        parts = decoder.decode([1, 2, 3, 4], lengths, tables)
        torch.testing.assert_close(parts, whole, atol=1e-4, rtol=0)
