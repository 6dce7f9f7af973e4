"""Each of the emulator's checks on paged calls, shown firing on a hand-made call."""

from dataclasses import replace

import pytest
import torch

from harness.reference import random_tokens
from tests.support.card_rig import PAGED, Rig
from vllm_spyre.backend.emulator import rules
from vllm_spyre.backend.emulator.device import Device
from vllm_spyre.backend.emulator.ledger import Ledger
from vllm_spyre.backend.inputs import PagedInputs
from vllm_spyre.errors import DeviceError

pytestmark = pytest.mark.quick

VARIABLES = {
    "COMPILATION_MODE": "offline_decoder",
    "VLLM_DT_MAX_CONTEXT_LEN": "512",
    "VLLM_DT_MAX_BATCH_SIZE": "4",
    "VLLM_DT_MAX_BATCH_TKV_LIMIT": "1024",
    "VLLM_DT_CHUNK_LEN": "128",
}


def refused(complaint):
    return pytest.raises(DeviceError, match=complaint)


def slots_of(*blocks):
    return [block * 64 + offset for block in blocks for offset in range(64)]


def prefill(positions=(*range(70), *[0] * 58), written=(1, 2), table=(1, 2), left_pad=0):
    """As it stands, a legal prefill of 70 tokens."""
    values = [[7] * len(positions)], [positions], [slots_of(*written)], [table]
    return PagedInputs(*map(torch.tensor, (*values, [64 * len(table)], [left_pad])))


def decode(rows=1, token=7, position=70, slot=134, table=(1, 2), tkv=71, left_pad=0):
    """As it stands, the legal step after `prefill()`."""
    values = [token], [position], [slot], table, tkv, left_pad
    return PagedInputs(*(torch.tensor([value] * rows) for value in values))


def batch(*calls):
    tensors = [list(vars(call).values())[:6] for call in calls]
    return PagedInputs(*map(torch.cat, zip(*tensors, strict=True)))


def test_the_calls_that_the_others_spoil_are_legal(paged):
    paged.call(prefill())
    paged.assert_right(paged.call(decode(rows=4))[:1], [7] * 71)


BAD_CALLS = {
    "the table is ragged": batch(
        decode(), decode(position=5, slot=197, table=(-1, 3), tkv=70, left_pad=64)
    ),
    "outside the cache's 32": decode(table=(32, 2)),
    "row 1 ends at tkv 6, outside the last column": batch(
        decode(), decode(position=5, slot=197, table=(3, 0), tkv=6)
    ),
    "row 0 ends at tkv 129, outside the last column": decode(tkv=129),
    "5 rows are over VLLM_DT_MAX_BATCH_SIZE=4": decode(rows=5),
    "4 rows x 320 tokens are over VLLM_DT_MAX_BATCH_TKV_LIMIT=1024": decode(
        rows=4, table=(0, 0, 0, 1, 2), tkv=263, left_pad=192
    ),
    "tkv 576 is over VLLM_DT_MAX_CONTEXT_LEN=512": decode(
        table=(*[0] * 7, 1, 2), tkv=519, left_pad=448
    ),
    "3 tokens of left padding": decode(position=67, left_pad=3),
    "keeps real data in the pad block": decode(table=(1, 0), slot=6),
    "names a block twice": decode(table=(2, 2)),
    "position is not the last one before its tkv": decode(position=69),
    "slot is not where its table and tkv point": decode(slot=135),
    "two different rows write one slot": batch(decode(), decode(token=8)),
    "block 2 does not hold position 70": decode(position=71, slot=135, tkv=72),
    "a chunk of 64 is not VLLM_DT_CHUNK_LEN=128": prefill(range(64), written=[1], table=[1]),
    "tkv 192 is not a whole number of chunks": prefill(range(64, 192), (2, 3), (1, 2, 3)),
    "does not end in the last block": prefill([*range(60), *[0] * 68]),
    "with 0 on fillers": prefill([*range(70), *[256] * 58]),
    "fillers among the prompt's tokens": prefill([*range(9), 0, *range(10, 128)]),
    "do not cover whole blocks": replace(prefill(), slot_mapping=torch.arange(65, 193)[None]),
    r"writes blocks \[1, 3\], which do not end its table": prefill(written=(1, 3)),
    r"writes blocks \[1, 2\], which do not end its table": prefill(
        [*[0] * 64, *range(64)], left_pad=64
    ),
    r"blocks \[30\] are not in the cache.*sent to the pad block": prefill(
        written=(0, 2), table=(30, 2)
    ),
    "block 29 does not hold position 0": prefill(range(128, 256), (3, 4), (29, 30, 3, 4)),
    "block_table is not contiguous from the start": replace(
        decode(), block_table=torch.tensor([[0, 0], [1, 2]])[1:]
    ),
    # These three would need a graph of their own.
    r"block_table \[2, 2\] int64 \(not contiguous\)": replace(
        decode(rows=2), block_table=torch.tensor([[1, 1], [2, 2]]).T
    ),
    r"No program was warmed up.*tokens \[2, 128\]": batch(prefill(), prefill()),
    r"No program was warmed up.*slot_mapping \[1, 1\] int32": replace(
        decode(), slot_mapping=decode().slot_mapping.int()
    ),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_a_bad_call(paged, complaint):
    paged.call(prefill())
    with refused(complaint):
        paged.call(BAD_CALLS[complaint])
    assert paged.backend.device.counters.graphs == 2


def test_inference_mode(paged):
    with torch.inference_mode(), refused("inference_mode"):
        paged.call(prefill())


@pytest.mark.parametrize("same_prefix", [True, False], ids=["hit not redirected", "early free"])
def test_a_prefill_into_a_shared_block(paged, same_prefix):
    owner = random_tokens(100, seed=3)
    paged.prefill(owner, [1, 2])
    paged.prefill((owner[:64] if same_prefix else []) + random_tokens(64, seed=4), [1, 3])
    with refused(r"a write into shared blocks \[1\]"):
        paged.decoder.decode([5], [100], [[1, 2]])


def test_a_decode_into_a_shared_block(paged):
    paged.prefill(random_tokens(100), [1, 2])
    with refused("block 1 does not hold position 31.*a write into a shared block"):
        paged.decoder.decode([5, 5], [100, 30], [[1, 2], [1]])


def test_a_hit_on_a_block_of_other_tokens(paged):
    paged.prefill(random_tokens(100), [1, 2])
    with refused(r"blocks \[1\] are not in the cache"):
        paged.prefill(random_tokens(100, seed=1), [1, 3], start=64)


@pytest.mark.parametrize(
    "use",
    [torch.sum, torch.clone, torch.Tensor.zero_, torch.Tensor.float, lambda kv: kv[1].copy_(kv[2])],
)
def test_host_kv_is_a_ghost(paged, use):
    keys, _ = paged.decoder._program.cache[0]
    assert (keys.shape, keys.dtype) == ((32, 64, 2, 16), torch.float16)
    with refused("host KV tensor"):
        use(keys)


def test_a_cache_that_was_not_fed_back(paged):
    stale = paged.decoder._program.cache
    paged.call(prefill())
    with torch.no_grad(), refused("not the one that the last call returned"):
        paged.decoder._program.run(decode(), stale)


def test_a_cache_of_another_size(paged):
    cache = [tuple(torch.zeros(2, 64, 64, 2, 16, dtype=torch.float16).clone()) for _ in range(2)]
    with torch.no_grad(), refused(r"No program was warmed up.*KV \[64, 64, 2, 16\]"):
        paged.decoder._program.run(decode(), cache)


def test_faults_in_warm_up(one_layer):
    rig = Rig(one_layer, replace(PAGED, min_batch=2))
    with refused("must hold a prefill and a decode"), rig.backend.compiling():
        rig.call(prefill())
    with refused("all zeros"), rig.backend.compiling():
        rig.decoder.prefill([0, 0], 0, 2, [1])
    with refused("a decode needs 2 rows, and has 1"), rig.backend.compiling():
        rig.call(decode())
    rig.decoder._program.cache[0][0].plain.zero_()
    with refused("the host wrote to a KV tensor"):
        rig.call(prefill())


def test_weights_that_are_not_fp16(one_layer):
    with refused("is torch.bfloat16, and must be cast to fp16"):
        Rig(one_layer, dtype="bfloat16").warm_up()
    with refused("is torch.float32, and must be cast to fp16"):
        rules.check_weight("head", torch.nn.Parameter(torch.ones(2, 2)), is_decoder=True)


@pytest.mark.parametrize(
    ("call", "cache_shape", "complaint"),
    [
        (prefill(), (33, 64), "33 blocks are not a multiple of VLLM_DT_MAX_BATCH_SIZE=4"),
        (prefill(), (32, 16), "blocks hold 64 tokens, not 16"),
        (batch(prefill(), prefill()), (32, 64), "a prefill holds one sequence, not 2"),
    ],
)
def test_calls_that_only_a_wrong_warm_up_could_trace(call, cache_shape, complaint):
    tensors = {name: tensor for name, tensor, _ in call.tensors()}
    with refused(complaint):
        Device(VARIABLES)._check_paged(tensors, [torch.empty(cache_shape)])


def test_tensors_that_only_a_wrong_warm_up_could_trace():
    with refused("tokens is torch.int32, not torch.int64"):
        rules.check_tensors({"tokens": torch.ones(1, 1, dtype=torch.int32)})
    with refused("mask is torch.float32, not torch.float16"):
        rules.check_tensors({"mask": torch.zeros(1, 1, 1)})
    with refused("tokens is not contiguous"):
        rules.check_tensors({"tokens": torch.ones(2, 2, dtype=torch.int64).T})
    with torch.inference_mode(), refused("inference_mode breaks its compiler"):
        rules.check_tensors({})


@pytest.mark.parametrize(
    "setting",
    ["VLLM_DT_MAX_CONTEXT_LEN=32832", "VLLM_DT_MAX_BATCH_SIZE=1", "VLLM_DT_CHUNK_LEN=100"],
)
def test_variables_that_the_compiler_refuses(setting):
    with refused(setting):
        Device(VARIABLES | dict([setting.split("=")]))


@pytest.mark.parametrize(
    ("chunk", "options", "complaint"),
    [
        ("128", {"sendnn.dynamic": True}, "paged operators and VLLM_DT_CHUNK_LEN"),
        ("", {"sendnn.dynamic": True}, "paged operators and the option sendnn.dynamic"),
    ],
)
def test_a_graph_that_does_not_match_its_settings(chunk, options, complaint):
    device = Device(VARIABLES | {"VLLM_DT_CHUNK_LEN": chunk})
    double = torch.compile(lambda x: x * 2, backend=device.compile, options=options)
    with pytest.raises(RuntimeError, match="outside warm-up mode"):
        double(torch.ones(2))
    with pytest.raises(RuntimeError, match=complaint), device.warmup_mode():
        double(torch.ones(2))


@pytest.mark.parametrize(
    ("call", "ids", "complaint"),
    [
        (decode(), [3], "an adapter outside the 2 that were compiled"),
        (prefill(), [1] * 64 + [2] * 64, "one sequence names several adapters"),
        (prefill(), [1] * 64 + [0] * 64, "leaves its adapter"),
        (prefill(written=(0, 2)), [0] * 9 + [1] * 119, "hold the keys of another adapter than 1"),
        (decode(), [2], "hold the keys of another adapter than 2"),
        (decode(), [0], "hold the keys of another adapter than 0"),
    ],
)
def test_the_choice_of_adapter(call, ids, complaint):
    def run(inputs, ids):
        call = rules.PagedCall.read({**vars(inputs), "adapter_ids": torch.tensor([ids])})
        rules.check_paged(call, rules.CardLimits.read(VARIABLES, 1, adapters=2), 32)
        ledger.record(call)

    ledger = Ledger(32)
    run(prefill(), [1] * 128)
    with refused(complaint):
        run(call, ids)
