"""Fair shares and priorities, as docs/tenants.md promises them."""

import json
import random
from collections import Counter

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.support.scheduler_rig import continuous_rig, drafts, longest_stalls, static_rig
from vllm_spyre.deployment import Costs
from vllm_spyre.scheduler.prices import PagedPrices
from vllm_spyre.shapes import PagedLimits

pytestmark = pytest.mark.quick


def add_batch(rig, client, count, prompt=20, new_tokens=200, **fields):
    names = [f"{client} {len(rig.answers) + index}" for index in range(count)]
    for name in names:
        rig.add(name, prompt, new_tokens, client=client, **fields)
    return names


def run(rig, steps):
    return [rig.step() for _ in range(steps)]


def steps_until_heard(rig, name):
    before = len(rig.steps)
    rig.run_until(lambda: rig.heard[name])
    return len(rig.steps) - before


def rows_by_client(steps):
    return Counter(name.split()[0] for step in steps for name in step.spans)


def preempted(rig):
    return [name for step in rig.steps for name in step.preempted]


def test_prices_are_the_costs_of_the_calls():
    limits = PagedLimits(1024, 8, 8, max_volume=2048, num_blocks=99, chunk_size=128)
    prices = PagedPrices(Costs(3, 2, 0.01, 0.001), limits)
    assert prices.prefill(0, 100) == pytest.approx(3.128)
    assert prices.prefill(512, 640) == pytest.approx(3.64)  # its cached tokens are only read
    assert prices.prefill(0, 256) == pytest.approx(3.128 + 3.256)
    # A call holds only two rows of 1,024 tokens, so each of those pays for half of it.
    assert prices.decode([10, 1000], rows=4) == pytest.approx([0.5 + 0.64, 1 + 10.24])


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("caching", [True, False])
def test_a_chat_starts_at_once_beside_a_batch_and_no_work_is_repeated(tiny_llama, rows, caching):
    rig = continuous_rig(tiny_llama, max_num_seqs=rows, enable_prefix_caching=caching)
    add_batch(rig, "batch", 8)
    run(rig, 30)
    rig.add("chat", 10, 4, client="chat")
    assert steps_until_heard(rig, "chat") == 1
    rig.run_until(lambda: "chat" in rig.endings)
    assert len(rig.steps) <= 31 + 2 * 3
    rig.finish()
    assert not preempted(rig) and longest_stalls(rig.steps)[0] == 1


def test_a_chat_starts_at_once_beside_long_answers_of_separate_clients(tiny_llama):
    rig = continuous_rig(tiny_llama)
    for client in "abcd":
        add_batch(rig, client, 1)
    run(rig, 40)
    rig.add("chat", 10, 4, client="chat")
    assert steps_until_heard(rig, "chat") == 1
    assert rig.scheduler.get_request_counts() == (4, 1)
    rig.finish()
    assert longest_stalls(rig.steps)[0] == 1


def test_a_chat_does_not_wait_behind_a_client_that_is_owed_work_and_has_its_rows(tiny_llama):
    rig = continuous_rig(tiny_llama, max_model_len=1024)
    add_batch(rig, "costly", 2, prompt=600, new_tokens=400)
    run(rig, 15)
    add_batch(rig, "cheap", 20, prompt=2, new_tokens=60)
    run(rig, 350)
    rig.add("chat", 10, 4, client="chat")
    assert steps_until_heard(rig, "chat") <= 2


def test_a_chat_does_not_wait_for_a_long_prompt(tiny_llama):
    rig = continuous_rig(tiny_llama)
    rig.add("long", 1000, 2, client="long")
    rig.step()
    rig.add("chat", 10, 4, client="chat")
    assert steps_until_heard(rig, "chat") == 1
    rig.finish()


def test_a_prompt_waits_for_another_that_is_computing_its_prefix(tiny_llama):
    rig = continuous_rig(tiny_llama)
    rig.add("first", [7] * 1000, 1, client="first")
    rig.step()
    rig.add("second", [7] * 512 + [8], 1, client="second")
    rig.finish()
    assert [step.spans["second"] for step in rig.steps if "second" in step.spans] == [(512, 513)]


def test_a_light_client_evicts_when_the_cache_is_full(tiny_llama):
    rig = continuous_rig(tiny_llama, num_gpu_blocks_override=20)  # 19 are for requests
    batch = add_batch(rig, "batch", 8, prompt=200, new_tokens=50)
    run(rig, 20)
    rig.add("chat", 250, 4, client="chat")  # four blocks, where three are free
    assert steps_until_heard(rig, "chat") == 2
    assert preempted(rig) == [batch[3]]
    rig.finish()


def test_evictions_waste_little_however_often_a_light_client_comes(tiny_llama):
    rig = continuous_rig(tiny_llama, num_gpu_blocks_override=20, enable_prefix_caching=False)
    add_batch(rig, "batch", 12, prompt=330, new_tokens=50)  # three fit, in six blocks each
    for number in range(60):
        rig.add(f"chat {number}", 100, 1, client=f"chat{number}")
        run(rig, 8)
    rig.finish()
    chunks = rows_by_client(step for step in rig.steps if step.kind == "prefill")["batch"]
    assert preempted(rig) and chunks - 12 * 3 <= 0.05 * len(rig.steps)


@pytest.mark.parametrize("new_tokens", [20, 600])
def test_busy_clients_get_shares_by_weight(tiny_llama, tmp_path, new_tokens):
    costs = {"prefill_call_seconds": 8, "decode_call_seconds": 8, "kv_token_seconds": 0}
    (file := tmp_path / "costs.json").write_text(json.dumps({"version": 2, **costs}))
    rig = continuous_rig(tiny_llama, max_num_seqs=8, env={"VLLM_SPYRE_COSTS": str(file)})
    add_batch(rig, "small", 200, new_tokens=new_tokens, weight=1)
    run(rig, 50)
    add_batch(rig, "large", 400, new_tokens=new_tokens, weight=3)
    run(rig, 50)
    work = Counter()
    for step in run(rig, 1000):  # every step costs the same, and its rows share that
        for name in step.spans:
            work[name.split()[0]] += 1 / len(step.spans)
    assert work["large"] / work["small"] == pytest.approx(3, rel=0.05)
    assert not preempted(rig)


def test_cached_tokens_are_not_charged_as_computed_ones(tiny_llama):
    rig = continuous_rig(tiny_llama)
    add_batch(rig, "cached", 150, prompt=[7] * 500, new_tokens=1)
    add_batch(rig, "fresh", 50, prompt=500, new_tokens=1)
    run(rig, 200)
    ended = Counter(name.split()[0] for name in rig.endings)
    assert ended["cached"] > 2 * ended["fresh"] > 0  # one chunk each, against four


def test_idle_time_earns_no_credit(tiny_llama):
    rig = continuous_rig(tiny_llama)
    add_batch(rig, "late", 1, new_tokens=900)  # it is there, but asks for little
    add_batch(rig, "early", 400, new_tokens=1)
    run(rig, 300)
    add_batch(rig, "late", 200, new_tokens=1)
    starts = rows_by_client(step for step in run(rig, 60) if step.kind == "prefill")
    assert starts["early"] >= starts["late"] - 9  # the head start is eight


def test_a_stream_of_new_clients_starves_no_older_one(tiny_llama):
    rig = continuous_rig(tiny_llama)
    batch = add_batch(rig, "batch", 20, new_tokens=1)
    for _ in range(600):
        while len(rig.scheduler.requests) < 25:
            rig.add(name := f"new{len(rig.answers)}", 20, 1, client=name)
        rig.step()
    assert set(batch) <= rig.endings.keys()


def test_a_crowd_of_clients_is_grouped_by_length_as_one_client_would_be(tiny_llama):
    rig = continuous_rig(tiny_llama)
    lengths = random.Random(0).sample(range(10, 120), 24)
    for length in lengths:
        rig.add(str(length), length, 2, client=str(length))
    rig.finish()
    assert list(map(int, rig.start_order())) == lengths[:8] + sorted(lengths[8:])


def test_in_a_crowd_the_answers_to_one_prompt_start_together(tiny_llama):
    rig = continuous_rig(tiny_llama)
    for number in range(12):
        add_batch(rig, f"c{number}", 3, prompt=[number + 10] * (130 + number), new_tokens=2)
    rig.finish()
    clients = [name.split()[0] for name in rig.start_order()]
    assert clients[clients.index("c11") :][:3] == ["c11"] * 3


def test_accounts_do_not_pile_up(tiny_llama):
    rig = continuous_rig(tiny_llama)
    for name in map(str, range(1000)):
        request = rig.add(name, 3, 1, client=name)
        shares = rig.scheduler.queue.tickets[request].account.shares
        rig.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    assert len(shares._accounts) < 200


CROWDED = {
    "rows": ({}, {}),
    "blocks": ({"num_gpu_blocks_override": 20}, {"prompt": 200, "new_tokens": 56}),
    "a long prompt": ({}, {"prompt": 900, "new_tokens": 5}),
    "drafts": ({"speculative_config": drafts(2), "num_gpu_blocks_override": 24}, {"prompt": 300}),
    "a target for the gap": ({"env": {"VLLM_SPYRE_TOKEN_GAP_SECONDS": "1e-9"}}, {}),
    "an adapter's turn": (
        {"backend": "eager", "enable_lora": True, "max_loras": 1},
        {"lora_request": LoRARequest("busy", 1, "/busy")},
    ),
}


@pytest.mark.parametrize("taken", CROWDED)
@pytest.mark.parametrize("after", [3, 21])
def test_an_urgent_request_starts_within_two_steps(tiny_llama, taken, after):
    flags, work = CROWDED[taken]
    rig = continuous_rig(tiny_llama, scheduling_policy="priority", **flags)
    add_batch(rig, "same", 6, priority=1, **work)
    run(rig, after)
    adapter = LoRARequest("other", 2, "/other") if "lora_request" in work else None
    rig.add("urgent", 300, 4, client="same", priority=0, lora_request=adapter)
    assert any("urgent" in step.spans for step in run(rig, 2))
    rig.finish()


def test_ever_more_urgent_requests_each_start_within_two_steps(tiny_llama):
    rig = continuous_rig(tiny_llama, scheduling_policy="priority", max_num_seqs=2)
    for priority in range(0, -10, -1):
        rig.add(str(priority), 20, 100, priority=priority)
        assert any(str(priority) in step.spans for step in run(rig, 2))
    assert set(run(rig, 2)[-1].spans) == {"-9", "-8"}
    rig.finish()


def test_priorities_count_for_nothing_under_the_default_policy(tiny_llama):
    rig = continuous_rig(tiny_llama, max_num_seqs=1)
    for name, priority in [("first", 5), ("second", -5)]:
        rig.add(name, 10, 5, priority=priority)
    rig.finish()
    assert rig.start_order() == ["first", "second"]


@pytest.mark.parametrize("fields", [{"client": "chat"}, {"client": "batch", "priority": -1}])
def test_a_light_or_urgent_request_is_in_the_next_static_batch(tiny_llama, fields):
    rig = static_rig(tiny_llama, (64, 8, 2), scheduling_policy="priority")
    add_batch(rig, "batch", 20, new_tokens=8)
    run(rig, 11)
    rig.add("chat", 10, 4, **fields)
    assert steps_until_heard(rig, "chat") == 6
    rig.finish()


def test_static_batches_are_shared_by_weight(tiny_llama):
    rig = static_rig(tiny_llama, (64, 4, 4))
    add_batch(rig, "small", 200, new_tokens=4, weight=1)
    add_batch(rig, "large", 400, new_tokens=4, weight=3)
    run(rig, 80)
    rows = rows_by_client(run(rig, 320))
    assert rows["large"] / rows["small"] == pytest.approx(3, rel=0.05)
