"""Legal paged traffic gets transformers' answers from two graphs, and raises no alarm."""

import gc
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from harness.reference import random_tokens
from tests.support.card_rig import PAGED, ReadsBeforeStores, Rig
from vllm_spyre import shapes
from vllm_spyre.backend.emulator.backend import EmulatorBackend
from vllm_spyre.backend.sendnn import tracing
from vllm_spyre.errors import DeviceError
from vllm_spyre.execute.tensors import chunk_inputs, decode_inputs


def test_warm_up_traces_two_graphs_and_loads_both(one_layer):
    counters = Rig(one_layer).warm_up().backend.device.counters
    assert (counters.graphs, counters.loads) == (2, 2)
    assert counters.calls == {"prefill": 1, "decode": 1}


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 128, 129, 192, 300, 511])
def test_every_prompt_length(paged, length):
    tokens, blocks = random_tokens(length + 1), [9, 3, 31, 4, 8, 1, 20, 7]
    paged.assert_right(paged.prefill(tokens[:-1], blocks), tokens[:-1])
    paged.assert_right(paged.decoder.decode(tokens[-1:], [length], [blocks]), tokens)
    assert paged.backend.graphs == paged.backend.device.counters.graphs == 2


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_batch_size_and_table_width(paged, rows, width):
    sequences = [random_tokens(length) for length in [64 * width, 7, 30 * width, 2][:rows]]
    tables = [list(range(1 + 4 * row, 5 + 4 * row)) for row in range(rows)]
    for tokens, blocks in zip(sequences, tables, strict=True):
        paged.prefill(tokens[:-1], blocks)
    counters = paged.backend.device.counters
    before = counters.padded_kv_tokens
    last, positions = [s[-1] for s in sequences], [len(s) - 1 for s in sequences]
    paged.assert_right(paged.decoder.decode(last, positions, tables), *sequences)
    assert counters.padded_kv_tokens - before == rows * width * 64
    assert (counters.graphs, counters.loads) == (2, 2)


@pytest.mark.parametrize(("chunk_size", "min_batch"), [(64, 1), (256, 2)])
def test_other_chunk_sizes_and_a_repeated_row(one_layer, chunk_size, min_batch):
    rig = Rig(one_layer, replace(PAGED, chunk_size=chunk_size, min_batch=min_batch)).warm_up()
    for length in (5, 64, 200, 300):
        tokens, blocks = random_tokens(length + 1), [5, 4, 3, 2, 1]
        rig.assert_right(rig.prefill(tokens[:-1], blocks), tokens[:-1])
        rig.assert_right(rig.decoder.decode(tokens[-1:], [length], [blocks]), tokens)
    assert rig.backend.graphs == 2


@pytest.mark.parametrize("hit_blocks", [1, 2])
def test_prefix_hit_beside_its_running_owner(paged, hit_blocks):
    first = random_tokens(151)
    second = first[: 64 * hit_blocks] + random_tokens(40, seed=1)
    tables = [[1, 2, 3], [*[1, 2][:hit_blocks], 4]]
    paged.prefill(first[:-1], tables[0])
    paged.assert_right(paged.prefill(second[:-1], tables[1], start=64 * hit_blocks), second[:-1])
    logits = paged.decoder.decode([first[-1], second[-1]], [150, len(second) - 1], tables)
    paged.assert_right(logits, first, second)


def test_a_chunk_may_be_run_again_block_by_block(paged):
    tokens, blocks = random_tokens(151, seed=2), [1, 2, 3]
    paged.prefill(tokens[:-1], blocks)
    for start in (0, 64):
        paged.assert_right(
            paged.decoder.prefill(tokens, start, start + 64, blocks), tokens[: start + 64]
        )
    paged.assert_right(paged.decoder.decode(tokens[-1:], [150], [blocks]), tokens)


@pytest.mark.parametrize(("length", "columns"), [(5, 65), (64, 65), (65, 128)])
def test_left_fillers_are_not_computed(paged, monkeypatch, length, columns):
    device, tokens = paged.backend.device, random_tokens(length)
    monkeypatch.setattr(device, "attend", attend := Mock(wraps=device.attend))
    paged.assert_right(paged.prefill(tokens, [1, 2]), tokens)
    assert attend.call_args.args[0].shape[1] == columns


def test_a_health_probe_disturbs_nothing(paged):
    tokens = random_tokens(10)
    paged.prefill(tokens[:-1], [1])
    paged.decoder.probe()
    paged.assert_right(paged.decoder.decode(tokens[-1:], [9], [[1]]), tokens)


def draft_step(rig, tokens, first, blocks):
    positions = list(range(first, len(tokens)))
    logits = rig.decoder.decode(tokens[first:], positions, [blocks] * len(positions))
    rig.assert_right(logits, *(tokens[: position + 1] for position in positions))


def test_rejected_drafts_are_overwritten_even_in_a_filled_block(paged):
    tokens, blocks = random_tokens(70), [6, 2]
    paged.prefill(tokens[:62], blocks)
    draft_step(paged, [*tokens[:63], 9, 9, 9], 62, blocks)
    draft_step(paged, tokens[:64], 63, blocks)
    draft_step(paged, [*tokens[:66], 9], 64, blocks)
    draft_step(paged, tokens, 66, blocks)


def test_a_faulty_device_can_take_the_place_of_the_real_one(one_layer, monkeypatch):
    monkeypatch.setattr(EmulatorBackend, "device_class", ReadsBeforeStores)
    rig, tokens = Rig(one_layer).warm_up(), random_tokens(8)
    rig.prefill(tokens[:4], [1])
    draft_step(rig, tokens[:5], 4, [1])
    with pytest.raises(AssertionError, match="not close"):
        draft_step(rig, tokens, 5, [1])


def test_embeddings_in_place_of_ids(one_layer):
    rig, tokens = Rig(one_layer), random_tokens(71)

    def call(inputs):
        return rig.call(replace(inputs, tokens=rig.model.base_model.embedding(inputs.tokens)))

    def run(length, rows):
        call(chunk_inputs(shapes.chunk_layout(0, length, [1, 2], 128), tokens))
        layout = shapes.decode_layout([length] * rows, [[1, 2]] * rows)
        return call(decode_inputs(layout, [tokens[length]] * rows))

    with rig.backend.compiling():
        run(5, rows=1)
    rig.assert_right(run(70, rows=3), tokens, tokens, tokens)
    assert rig.backend.graphs == 2


@pytest.mark.parametrize(("cast", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_logits_have_the_dtype_that_the_graph_gives_them(one_layer, monkeypatch, cast, dtype):
    if not cast:
        monkeypatch.setattr(tracing, "_Float32Logits", lambda model: model)
    rig = Rig(one_layer).warm_up()
    assert rig.call(chunk_inputs(shapes.chunk_layout(0, 2, [1], 128), [5, 6])).dtype == dtype


def test_engines_share_no_graphs_and_leave_no_weights_behind(paged, tiny_llama):
    other, tokens = Rig(tiny_llama), random_tokens(9)
    with pytest.raises(DeviceError, match="No program was warmed up"):
        other.prefill(tokens, [1])
    other.warm_up()
    for rig in (paged, other):
        rig.assert_right(rig.prefill(tokens, [1]), tokens)
        assert rig.backend.graphs == 2

    device = other.backend.device
    remains = [weakref.ref(other.model), weakref.ref(next(iter(device._kv.values())))]
    del other, rig
    gc.collect()
    assert [remain() for remain in remains] == [None, None]
