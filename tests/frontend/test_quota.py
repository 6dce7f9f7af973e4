"""Tenants' limits and the queue's bound, with a clock of our own and no server."""

import asyncio
import errno
import os
from pathlib import Path

import pytest
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.datastructures import Headers

from vllm_spyre.config.tenants import Tenant
from vllm_spyre.frontend import ledger
from vllm_spyre.frontend.body_limits import MAX_SEQUENCES
from vllm_spyre.frontend.caller import FAIRNESS_HEADERS, Caller
from vllm_spyre.frontend.ledger import Held, Ledger
from vllm_spyre.frontend.queue_bound import QueueBound
from vllm_spyre.frontend.quota import TOP_UP_TOKENS, Quotas, Ticket
from vllm_spyre.frontend.request_budget import PROMPT_TOKENS, Budget, current_budget
from vllm_spyre.metrics.tenants import MOST_TENANTS, TenantMetrics

pytestmark = pytest.mark.quick

METERED = Tenant("metered", tokens_per_minute=600)  # ten a second


class Front:
    """One API server. What it admits stays in its engine until the test ends it."""

    def __init__(self, sequences=None, tokens=None, **shared):
        self.now = 1000.0
        self.ledger = Ledger(clock=lambda: self.now, **shared)
        bound = QueueBound.of_flags(sequences, tokens)
        self.quotas = Quotas(self.ledger, bound, TenantMetrics(None, "m"), lambda flag: None)

    def send(self, who=None, prompts=(1,), n=1, max_tokens=0, is_open=False):
        """`who` is a tenant, a fairness id or nobody."""
        headers = Headers({FAIRNESS_HEADERS[0]: who} if isinstance(who, str) else {})
        ticket = Ticket(self.quotas, Caller.of(who if isinstance(who, Tenant) else None, headers))
        ticket.enter()
        if not ticket.refusal:
            self.add(ticket, prompts, n, max_tokens, is_open)
        if ticket.refusal:
            ticket.reply_ended()
        return ticket

    def add(self, ticket, prompts, n=1, max_tokens=0, is_open=False):
        async def add_one(length):
            async with ticket.adding(length, n, max_tokens):
                for _ in range(0 if ticket.refusal else n):
                    ticket.sequence_began()

        async def add_all():
            current_budget.set(Budget(max_tokens_is_open=is_open))
            await asyncio.gather(*map(add_one, prompts))

        asyncio.run(add_all())

    def status(self, *args, **kwargs):
        refusal = self.send(*args, **kwargs).refusal
        return refusal.status if refusal else 200

    def holds(self):
        return [sum(self.ledger.totals(what)) for what in Held]

    def tokens_left(self, tenant=METERED):
        """Read from the wait for a whole allowance, so to the nearest ten."""
        ticket = self.send(tenant, [600])
        return 600 - 10 * ticket.refusal.retry_after if ticket.refusal else 600


def finish(ticket, prompt=1, cached=0, generated=0):
    ticket.prompt_done(prompt, cached)
    ticket.generated(generated)
    ticket.sequence_ended()
    ticket.reply_ended()


def test_concurrent_requests_are_limited_for_one_tenant_alone():
    front, two = Front(), Tenant("two", max_concurrent_requests=2)
    first, _ = front.send(two), front.send(two, [1] * 50)
    refusal = front.send(two).refusal
    assert (refusal.status, refusal.reason, refusal.retry_after) == (429, "concurrency", 1)
    assert front.status(Tenant("other", max_concurrent_requests=2)) == 200
    finish(first)
    assert [front.status(two), front.status(two)] == [200, 429]
    assert front.status(Tenant("two", max_concurrent_requests=3)) == 200  # as after a reload


def test_a_background_response_counts_until_its_work_ends():
    front, one = Front(), Tenant("one", max_concurrent_requests=1)
    ticket = front.send(one)
    ticket.reply_ended()
    assert front.status(one) == 429
    finish(ticket)
    assert front.holds() == [0, 0, 0]
    front.add(ticket, [1])  # its next turn, after a tool's answer
    assert front.status(one) == 429


def test_retry_after_is_the_first_second_at_which_the_request_passes():
    front = Front()
    finish(front.send(METERED, [400], max_tokens=100), prompt=400, generated=100)
    refusal = front.send(METERED, [300], max_tokens=50).refusal
    assert (refusal.status, refusal.reason, refusal.retry_after) == (429, "tokens", 25)
    front.now += 24
    assert front.send(METERED, [300], max_tokens=50).refusal.retry_after == 1
    front.now += 1
    assert front.status(METERED, [300], max_tokens=50) == 200


def test_a_burst_stops_at_the_limit_and_idle_time_earns_no_more():
    front = Front()
    finish(front.send(METERED))
    front.now += 3600
    assert [front.status(METERED, [50], max_tokens=50) for _ in range(8)] == [200] * 6 + [429] * 2


def test_a_batch_is_refused_whole():
    front = Front()
    front.send(METERED, [300])
    assert front.status(METERED, [40] * 4, n=2) == 429
    assert front.holds() == [1, 1, 300]
    assert front.status(METERED, [30] * 5, n=2) == 200


def test_what_no_minute_could_cover_gets_a_400():
    refusal = Front().send(METERED, [500], max_tokens=101).refusal
    assert (refusal.status, refusal.retry_after) == (400, None)
    assert "601 tokens" in refusal.message
    assert Front().status(METERED, [590], max_tokens=4000, is_open=True) == 200


def test_cached_and_unused_tokens_are_given_back():
    front = Front()
    ticket = front.send(METERED, [300], max_tokens=200)
    assert front.tokens_left() == 100
    finish(ticket, prompt=300, cached=260, generated=30)
    assert front.tokens_left() == 600 - 40 - 30


def test_a_hang_up_pays_for_what_may_have_run():
    front = Front()
    ticket = front.send(METERED, [100] * 4, max_tokens=50)
    ticket.prompt_done(100, 0)
    ticket.generated(20)
    ticket.reply_ended()
    for _ in range(3):
        ticket.prompt_aborted(100)
    for _ in range(4):
        ticket.sequence_ended()
    assert front.holds() == [0, 0, 0]
    assert front.tokens_left() == 600 - 120 - 100


def test_open_answers_end_once_the_debt_is_a_minute():
    front, used = Front(), 0
    tickets = [front.send(METERED, [0], max_tokens=4000, is_open=True) for _ in range(12)]
    running = [ticket for ticket in tickets if not ticket.refusal]
    assert len(running) == 10
    while running and used < 10_000:
        for ticket in running:
            ticket.generated(1)
        used += len(running)
        running = [ticket for ticket in running if not ticket.is_overdrawn]
    assert abs(used - 2 * 600) <= 10 * TOP_UP_TOKENS


def test_a_beam_search_is_stopped_only_by_a_minute_of_debt():
    front, steps = Front(), 0
    ticket = front.send(METERED, [250], max_tokens=1)
    while not ticket.refusal and steps < 20:
        ticket.prompt_done(250, 0)
        ticket.sequence_ended()
        steps += 1
        front.add(ticket, [250], max_tokens=1)
    assert (steps, ticket.refusal.status) == (5, 429)


@pytest.mark.parametrize(("limit", "wait"), [(6000, None), (None, None), (120, 50)])
def test_a_new_limit_applies_at_once(limit, wait):
    front = Front()
    front.send(METERED, [600])
    refusal = front.send(Tenant("metered", tokens_per_minute=limit), [100]).refusal
    assert (refusal and refusal.retry_after) == wait


def test_the_default_bound_takes_the_largest_requests_and_then_only_light_ones():
    front = Front()
    largest = {"prompts": [PROMPT_TOKENS.most // MAX_SEQUENCES] * 16, "n": MAX_SEQUENCES // 16}
    assert [front.status(**largest) for _ in range(5)] == [200] * 4 + [503]
    assert front.status() == 200


def test_the_heaviest_by_weight_is_refused():
    front, big, small = Front(sequences=40), Tenant("big", weight=3), Tenant("small")
    assert front.status(big, n=24) == front.status(small, n=16) == 200
    refusal = front.send(small).refusal
    assert (refusal.status, refusal.reason, refusal.retry_after) == (503, "queue", 5)
    assert front.status(big) == 200


def test_prompt_tokens_count_until_their_first_output():
    front = Front(tokens=1000)
    ticket = front.send("heavy", [1000])
    assert [front.status("heavy"), front.status("light", [20])] == [503, 200]
    ticket.prompt_done(1000, 0)
    assert front.status("heavy") == 200
    assert front.status("heavy", [500] * 3) == 400


def test_a_flood_stops_at_the_bound_and_named_clients_get_in():
    front = Front(sequences=20)
    assert [front.status() for _ in range(30)] == [200] * 20 + [503] * 10
    assert front.status("light", n=3) == front.status(Tenant("light"), n=3) == 200


def test_floods_of_each_kind_leave_room_for_the_next():
    front = Front(sequences=20)
    front.send(n=20)
    for make, ceiling in ((lambda _: None, 30), (str, 35), (lambda i: Tenant(str(i)), 40)):
        for i in range(30):
            front.send(make(i))
        assert front.holds()[Held.SEQUENCES] == ceiling


def test_several_heavy_tenants_leave_room_for_a_light_one():
    front = Front(sequences=64)
    for name in "abcd":
        for _ in range(70):
            front.send(Tenant(name))
    assert front.status(Tenant("light")) == 200


def test_rows_are_reused_but_not_while_a_tenant_owes(monkeypatch):
    monkeypatch.setattr(ledger, "ROWS", 2)
    front = Front(sequences=5)
    finish(front.send(METERED, [300]), prompt=300)
    for name in "abc":
        finish(front.send(Tenant(name)))
    assert front.tokens_left() == 300
    assert [front.status(str(i)) for i in range(6)] == [200] * 5 + [503]


def test_api_servers_share_the_limits_and_the_bound(tmp_path):
    one, two = (Front(4, file=tmp_path / "ledger", process=i, processes=2) for i in range(2))
    single = Tenant("single", max_concurrent_requests=1)
    ticket = one.send(single)
    assert two.status(single) == 429
    finish(ticket)
    assert [one.status(METERED, [400]), two.status(METERED, [400])] == [200, 429]
    assert [two.status(single), one.status(), two.status(), one.status()] == [200, 200, 200, 503]


def test_a_frozen_api_server_holds_up_another_once(tmp_path, monkeypatch):
    one, two = (Front(file=tmp_path / "ledger", process=i, processes=2) for i in range(2))
    pauses = []
    monkeypatch.setattr(ledger.time, "sleep", pauses.append)
    with one.ledger.locked():
        assert [two.status(METERED, [400]) for _ in range(3)] == [200, 429, 429]
    assert 0 < sum(pauses) <= 0.02


def test_labels_are_bounded_and_no_file_grows(tmp_path):
    metrics = TenantMetrics(str(tmp_path), "model/" * 40)
    sizes = {file: file.stat().st_size for file in tmp_path.iterdir()}
    for i in range(2 * MOST_TENANTS):
        metrics.of(str(i).ljust(63, "x")).requests.add(1)
    assert {file: file.stat().st_size for file in tmp_path.iterdir()} == sizes
    counts = {
        sample.labels["tenant"]: sample.value
        for family in MultiProcessCollector(None, str(tmp_path)).collect()
        for sample in family.samples
        if sample.name == "vllm:spyre_tenant_requests_total"
    }
    assert (len(counts), counts["(other)"]) == (MOST_TENANTS + 2, MOST_TENANTS)


def test_a_full_disk_costs_only_the_series(tmp_path, monkeypatch, log):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fail)
    metrics = TenantMetrics(str(tmp_path), "m")
    for name in "ab":
        metrics.of(name).requests.add(1)
    assert log.text.count("will lack the tenants' series") == 1
