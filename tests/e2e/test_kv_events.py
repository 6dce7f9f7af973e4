"""A subscriber, as a router would be, rebuilds the prefix cache from the engine's events alone."""

import random
from collections import Counter

import msgspec
import pytest
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_utils import get_block_hash, maybe_convert_block_hash

from harness.adapters import INVOCATION, activated, invoking, lora_requests, save_adapter
from harness.engines import greedy, make_llm, scheduler_of
from harness.reference import random_tokens
from tests.support.stressed_engines import POISON, TIGHT, adapters_of
from vllm_spyre.shapes import BLOCK_SIZE


class Index:
    """It reads plain msgpack, and names a block as a router can: by tokens, adapter and salt."""

    def __init__(self, socket):
        self._socket, self._names = socket, {None: ()}
        self.copies = Counter()  # of each hash
        self.events = []

    def read_until(self, is_done):
        while not is_done():
            assert self._socket.poll(30_000), "the events do not add up to the cache"
            _topic, _number, batch = self._socket.recv_multipart()
            for event in msgspec.msgpack.decode(batch)[1]:
                self._apply(event)

    def _apply(self, event):
        self.events.append(event)
        if event["type"] == "AllBlocksCleared":
            self.copies.clear()
        elif event["type"] == "BlockRemoved":
            self.copies.subtract(event["block_hashes"])
        else:
            assert event["block_size"] == BLOCK_SIZE
            name = self._names[event["parent_block_hash"]]
            for place, block in enumerate(event["block_hashes"]):
                tokens = event["token_ids"][place * BLOCK_SIZE :][:BLOCK_SIZE]
                name = self._names[block] = (*name, *(event["extra_keys"][place] or ()), *tokens)
                self.copies[block] += 1
                assert event["lora_name"] in (None, *(event["extra_keys"][place] or ())[:1])

    def hit(self, prompt, adapter=None, salt=None):
        first = prompt.index(INVOCATION[0]) if INVOCATION[0] in prompt else 0
        held, name = {self._names[block] for block in +self.copies}, ()
        for start in range(0, len(prompt), BLOCK_SIZE):
            is_adapted = adapter and first < start + BLOCK_SIZE
            offset = is_adapted and max(first - start, 0)
            keys = filter(None, [is_adapted and adapter.lora_name, not start and salt, offset])
            name = (*name, *keys, *prompt[start : start + BLOCK_SIZE])
            if name not in held:
                break
        return start


class Watched:
    """An engine with seven blocks, and its subscriber."""

    def __init__(self, llm, socket):
        self.llm, self.index = llm, Index(socket)
        self.preemptions = 0

    def cache(self):
        blocks = scheduler_of(self.llm).kv_cache_manager.block_pool.blocks
        hashes = (get_block_hash(block.block_hash) for block in blocks if block.block_hash)
        return Counter(map(maybe_convert_block_hash, hashes))

    def run(self, *requests, max_tokens=1):
        """Each is a prompt, an adapter and a salt. The index must be exact after every step."""
        engine, outputs = self.llm.llm_engine, []
        for number, (prompt, adapter, salt) in enumerate(requests):
            inputs = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
            engine.add_request(str(number), inputs, greedy(max_tokens), lora_request=adapter)
        while engine.has_unfinished_requests():
            outputs += [output for output in engine.step() if output.finished]
            self.preemptions += any(r.num_preemptions for r in scheduler_of(self.llm).waiting)
            self.catch_up()
        return outputs

    def catch_up(self):
        self.index.read_until(lambda: self.index.copies == self.cache())

    def hit(self, prompt, adapter=None, salt=None):
        """The engine must then report what the index foretold."""
        foretold = self.index.hit(prompt, adapter, salt)
        assert self.run((prompt, adapter, salt))[0].num_cached_tokens == foretold
        return foretold


@pytest.fixture(scope="module")
def watched(model):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        # The engine connects to the subscriber, as it does to llm-d's router.
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        events = KVEventsConfig(enable_kv_cache_events=True, endpoint=f"tcp://127.0.0.1:{port}")
        socket.subscribe("")
        llm = make_llm(model, "cpu", **TIGHT, enable_lora=True, kv_events_config=events)
        publisher = scheduler_of(llm).kv_event_publisher
        while not socket.poll(100):  # ZMQ drops what is sent before a subscription has arrived
            publisher.publish(KVEventBatch(0, []))
        yield Watched(llm, socket)
        publisher.shutdown()


def test_it_foretells_each_hit_through_evictions_adapters_and_salts(watched, model):
    rng, adapters = random.Random(0), [None, *lora_requests(adapters_of(model))[:2]]
    stem = random_tokens(64)
    kinds = [(adapter, salt) for adapter in adapters for salt in (None, "secret")]
    hits = Counter(
        watched.hit(stem + random_tokens(70, rng.randint(1, 2)), *rng.choice(kinds))
        for _ in range(60)
    )
    assert hits.keys() == {0, 64, 128}
    assert any(event["type"] == "BlockRemoved" for event in watched.index.events)


def test_activated_loras_share_what_lies_before_the_invocation(watched, model, tmp_path):
    one, other = (
        LoRARequest(name, number, save_adapter(model, tmp_path / name, number, **activated()))
        for number, name in enumerate(["one", "other"], 20)
    )
    prompt = invoking(random_tokens(250, 60), 70)
    assert watched.hit(prompt, one, "secret") == 0
    stored = [e for e in watched.index.events if e["type"] == "BlockStored"][-3:]
    assert [(event["lora_name"], event["lora_id"], event["extra_keys"]) for event in stored] == [
        (None, None, [["secret"]]),
        ("one", 20, [["one", 6]]),  # the same chunk filled both of these
        ("one", 20, [["one"]]),
    ]
    askers = [(one, "secret"), (None, "secret"), (other, "secret"), (one, None)]
    assert [watched.hit(prompt, *asker) for asker in askers] == [192, 64, 64, 0]
    rng = random.Random(0)
    for _ in range(30):
        prompt = invoking(random_tokens(200, 61), rng.choice([0, 62, 64, 130, 195]))
        watched.hit(prompt, rng.choice([None, one, other]), rng.choice([None, "secret"]))


def test_preemption(watched):
    prompts = [random_tokens(120, seed) for seed in (10, 11, 12)]
    watched.run(*[(prompt, None, None) for prompt in prompts], max_tokens=80)
    assert watched.preemptions
    for prompt in prompts:
        watched.hit(prompt)


def test_a_block_that_is_cached_twice_is_stored_and_removed_twice(watched):
    prompt = random_tokens(128, 20)  # its last block is computed again, for the last token
    for _ in range(2):
        watched.run((prompt, None, None))
    assert max(watched.index.copies.values()) == 2
    watched.run((random_tokens(440, 21), None, None))
    assert watched.hit([*prompt, 1]) == 0


def test_spoiled_blocks_are_removed(watched):
    prefix = random_tokens(70, 30)
    assert [watched.hit(prefix) for _ in range(2)] == [0, 64]
    (output,) = watched.run(([*prefix, POISON, *random_tokens(100)], None, None))
    assert output.outputs[0].finish_reason == "error"
    assert watched.hit(prefix) == 0


def test_a_reset(watched):
    prompt = random_tokens(70, 40)
    assert [watched.hit(prompt) for _ in range(2)] == [0, 64]
    assert watched.llm.reset_prefix_cache()
    watched.catch_up()
    assert watched.hit(prompt) == 0


def test_new_weights_under_an_adapters_name_have_new_hashes(watched, model, tmp_path):
    prompt, stored = random_tokens(70, 50), []
    for seed in range(2):
        adapter = LoRARequest("a", 9, save_adapter(model, tmp_path, seed), load_inplace=True)
        assert watched.run((prompt, adapter, None))[0].num_cached_tokens == 0
        stored.append(watched.index.events[-1])
    assert [event["extra_keys"] for event in stored] == [[["a"]]] * 2  # with no path or digest
    assert stored[0]["block_hashes"] != stored[1]["block_hashes"]
