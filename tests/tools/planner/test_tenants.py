"""Tenants in traces, in `vllm-spyre plan` and in `vllm-spyre size`."""

import json
import random

import numpy as np
import pytest

from harness.engines import static_shapes
from vllm_spyre.config.limits.costs import Setup, save_costs
from vllm_spyre.deployment import Costs
from vllm_spyre.errors import ConfigError
from vllm_spyre.scheduler.base import PlannedScheduler
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.tools.planner import arrivals, prefixes, sizing, stretches
from vllm_spyre.tools.planner.backlog import Arrival, Backlog
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.replica import Replica
from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.targets import Lateness, Targets, groups_of
from vllm_spyre.tools.planner.trace import Entry, read_trace

ROUND_COSTS = "--prefill-call-seconds 1 --decode-call-seconds 0.5 --kv-token-seconds 0.001"
SERVER = {"format": "vllm-spyre-trace", "version": 2}


def row(tenant, prompt=10, output=1, **more):
    return {"tenant": tenant, "prompt_tokens": prompt, "output_tokens": output, **more}


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def by_name(report):
    return {tenant["name"]: tenant for tenant in report["tenants"]}


def entries(*tenants):
    return [Entry(10, 1, float(place), sender=Sender(name)) for place, name in enumerate(tenants)]


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (path := tmp_path / "trace").write_text(text)
        return read_trace(path, **options)

    return run


@pytest.fixture
def received(monkeypatch):
    """The requests that reach the scheduler."""
    requests, add = [], PlannedScheduler.add_request

    def note(scheduler, request):
        requests.append(request)
        add(scheduler, request)

    monkeypatch.setattr(PlannedScheduler, "add_request", note)
    return requests


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('Tenant,prompt,output\n"R&D, EU",1,2\n,1,2\n 007 ,1,2', ["R&D, EU", None, "007"]),
        ("prompt\toutput\tTenant ID\n1\t2\t\n1\t2\t客服", [None, "客服"]),
        (lines(*map(row, [7, 7.0, "7", 0, None, " ", float("nan")])), [*"7770", None, None, None]),
        (lines(row({"id": 1, "name": "a"}), {"prompt": 1, "output": 2}), ["a", None]),
        (lines({"input_lens": [1, 2], "output_lens": [1, 2], "tenant": "a"}), ["a", "a"]),
        ("team,user,priority,weight,prompt,output\na,b,high,0,1,2", [None]),
    ],
)
def test_names_as_people_save_them(read, text, names):
    assert [entry.sender[:3] for entry in read(text)] == [(name, 1, 0) for name in names]


def test_a_column_can_be_named_as_the_tenant_or_ignored(read):
    text = lines(row("a", metadata={"team": "b"}))
    assert read(text, roles={"metadata.team": "tenant"})[0].sender.tenant == "b"
    assert read(text, roles={"tenant": "ignored"}) == [Entry(10, 1)]
    with pytest.raises(ConfigError, match="two columns"):
        read(text, roles={"team": "tenant", "tenant": "tenant"})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row(["a"]), "not a name or a number"),
        (row(True), "not a name or a number"),
        (SERVER | row("a", weight=0), "weight is not a number above 0"),
        (SERVER | row("a", priority="high"), "priority is not a whole number"),
    ],
)
def test_a_bad_cell_is_named_by_its_line(read, bad, cause):
    with pytest.raises(ConfigError, match=f"line 2: .*{cause}"):
        read(lines(row("a"), bad))


@pytest.mark.parametrize(
    ("prefix", "hits"),
    [
        ({"hash_ids": [1]}, [0, 0, 512, 0]),
        ({"cached_tokens": 512}, [0, 0, 512, 0]),
        ({"hash_ids": [1], **SERVER}, [0, 512, 512, 512]),
    ],
)
def test_tenants_share_no_prefix_unless_a_server_saw_them_do_so(read, prefix, hits):
    trace = read(lines(*(row(name, 512, **prefix) for name in ("a", "b", "a", None))))
    assert prefixes.most_hits([(entry.shared, 512) for entry in trace]) == hits


def test_a_trace_keeps_its_tenants_however_it_is_changed():
    trace = entries(*"ab" * 1000)
    for changed in (
        arrivals.at_random(trace),
        arrivals.at_rate(trace, 3),
        arrivals.evenly(trace, 1),
        arrivals.repeated(trace[:1000], 2),
        stretches.with_hits(trace, [5] * 2000),
    ):
        assert [entry.sender for entry in changed] == [entry.sender for entry in trace]
    sampled = [entry.sender.tenant for entry in stretches.sample(trace, [0] * 2000)]
    assert sampled.count("a") == sampled.count("b") == 500


def test_the_backlog_holds_back_each_tenant_and_priority_apart():
    backlog, batch = Backlog(2), Sender("batch")
    for place, sender in enumerate([*[batch] * 4, Sender("chat"), Sender("batch", priority=-1)]):
        backlog.add(Arrival(place, Entry(1, 1, sender=sender), 1))
    assert ([arrival.row for arrival in backlog.take_due()], len(backlog)) == ([0, 1, 4, 5], 2)
    backlog.note_end(Sender("chat"))
    backlog.note_end(batch)
    assert ([arrival.row for arrival in backlog.take_due()], len(backlog)) == ([2], 1)


def test_a_light_tenant_reaches_the_scheduler_ahead_of_a_long_batch(embedder, plan, received):
    plan(embedder, [row("batch")] * 400 + [row("chat")])
    tenants = [Client.from_headers(request.trace_headers).tenant for request in received]
    assert tenants.index("chat") < 400 == tenants.count("batch")


def test_a_servers_weights_and_priorities_are_replayed(granite_8b, plan, received, log):
    rows = [SERVER | row("a", weight=3, priority=-1), SERVER | row(None, priority=2)]
    plan(granite_8b, rows, "--scheduling-policy priority")
    sent = [(Client.from_headers(r.trace_headers), r.priority) for r in received]
    assert sent == [(Client.for_tenant("a", 3), -1), (Client(), 2)]
    assert "no effect" not in log.text
    plan(granite_8b, rows)
    assert [request.priority for request in received[2:]] == [0, 0]
    assert "no effect without --scheduling-policy priority" in log.text


@pytest.fixture
def tenants_file(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(
        f"""
version: 1
tenants:
  a: {{keys: [{"a" * 16}], weight: 3, cache_group: both}}
  b: {{keys: [{"b" * 16}], cache_group: both, tokens_per_minute: 5}}
  "7": {{keys: [{"c" * 16}]}}
"""
    )
    return {"VLLM_SPYRE_TENANTS_FILE": str(path)}


@pytest.mark.parametrize("prefix", [{"hash_ids": [1, 2]}, {"cached_tokens": 1024}])
def test_the_file_gives_weights_and_caches(granite_8b, plan, tenants_file, received, log, prefix):
    rows = [
        SERVER | row(name, 1100, weight=9, timestamp_seconds=10 * place, **prefix)
        for place, name in enumerate(["a", "b", "7.0"])
    ]
    tenants = by_name(plan(granite_8b, rows, "--arrivals trace", tenants_file))
    hits = {name: tenant["cached_prompt_tokens"] for name, tenant in tenants.items()}
    assert hits == {"a": 0, "b": 1024, "7": 0}
    assert [Client.from_headers(request.trace_headers).weight for request in received] == [3, 1, 1]
    assert "no effect" not in log.text


def test_what_the_file_lacks_or_a_plan_leaves_out_is_said(granite_8b, command, tenants_file, log):
    status, _, err = command(granite_8b, [row("a"), row("A")], env=tenants_file)
    assert status == 1 and "line 2: the tenants file has no tenant A" in err
    assert "rate limits" not in command(granite_8b, [row("a")], env=tenants_file)[1]
    out = command(granite_8b, [row("a"), row("b")], env=tenants_file)[1]
    assert "rate limits of 1 tenant(s) are not modelled" in out
    assert command(granite_8b, [(10, 1)], env=tenants_file)[0] == 0
    assert "no request names a tenant" in log.text


def test_each_tenants_figures_by_hand(granite_8b, plan):
    # The first decodes in one block, and the others in ten and in two, long after one another.
    rows = [row("a", 10, 21), row("b", 600, 2), row(None, 100, 2), row("a", 0)]
    rows = [cells | {"timestamp_seconds": 100 * place} for place, cells in enumerate(rows)]
    report = plan(granite_8b, rows, f"{ROUND_COSTS} --arrivals trace")
    a, b, nobody = report["tenants"]
    assert a == {
        "name": "a",
        "weight": 1,
        "has_unmodelled_rate_limits": False,
        "requests": 2,
        "refused_requests": 1,
        "prompt_tokens": 10,
        "cached_prompt_tokens": 0,
        "generated_tokens": 21,
        "modelled_seconds": pytest.approx(1 + 20 * 0.564),
        "card_share": pytest.approx(12.28 / (12.28 + 3.14 + 1.628), abs=1e-6),
        "modelled_first_token_seconds": dict.fromkeys(("p50", "p90", "p99", "max"), 1),
        "modelled_token_gap_seconds": dict.fromkeys(("p50", "p90", "p99", "max"), 0.564),
    }
    assert (b["modelled_first_token_seconds"]["max"], b["modelled_seconds"]) == (2, 3.14)
    assert (nobody["name"], nobody["modelled_token_gap_seconds"]["max"]) == (None, 0.628)


def test_a_trace_with_empty_cells_is_planned_as_one_with_no_tenants(granite_8b, plan):
    report = plan(granite_8b, [row("", 600, 3), row(None, 100, 4)])
    assert report == plan(granite_8b, [(600, 3), (100, 4)]) and "tenants" not in report


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-tp 4 -dp 2 --request-rate 3 --max-num-seqs 4", {}),
        ("-tp 4 --max-model-len 2048 --num-gpu-blocks-override 64 --max-tokens open", {}),
        ("-tp 4 --request-rate 1", static_shapes((2048, 256, 4))),
    ],
)
def test_tenants_add_up_with_and_without_short_cuts(granite_8b, plan, monkeypatch, flags, env):
    draw = random.Random(0)
    rows = [row(name, draw.randint(1, 1500), draw.randint(1, 150)) for name in [*"aab", None] * 5]
    quick = plan(granite_8b, rows, flags, env)
    for key in ("requests", "generated_tokens", "modelled_seconds"):
        assert sum(tenant[key] for tenant in quick["tenants"]) == pytest.approx(quick[key], 1e-5)
    for key in ("modelled_first_token_seconds", "modelled_token_gap_seconds"):
        assert max(tenant[key]["max"] for tenant in quick["tenants"]) == quick[key]["max"]
    monkeypatch.setattr(Replica, "takes_short_cuts", False)
    assert plan(granite_8b, rows, flags, env)["tenants"] == quick["tenants"]


def test_the_text_stays_short_and_plain(granite_8b, command):
    rows = [row(f"large {number}", 10, 20) for number in range(10)]
    rows += [row(f"small {number}") for number in range(200)]
    rows += [row("\x1b[2J\n\ud800" + "x" * 999, timestamp=0)]
    rows = [cells | {"timestamp": 0 if "large" in cells["tenant"] else 100} for cells in rows]
    rows[-1] |= {"prompt_tokens": 30000}
    rows[-2] |= {"tenant": "slow", "prompt_tokens": 1100, "timestamp": 100.1}
    flags = f"-tp 4 {ROUND_COSTS} --arrivals trace --time-unit seconds"
    status, out, _ = command(granite_8b, rows, flags)
    table = out[out.index("Card  Weight") : out.index("Of 211 tenants")].splitlines()
    assert (status, len(table)) == (0, 16)
    assert all(line.isprintable() and len(line) < 160 for line in table)
    assert r"\x1b[2J\n\ud800xx" in table[1] and "small" in table[-1]


def miss_of(trace, late, rows=slice(None), start=0, stop=None):
    """`late` are the rows whose first token is late, in a replay of those from start to stop."""
    record = Record(part := trace[start:stop], 1)
    record.first_token_waits[:] = np.isin(np.arange(len(trace)), late)[start:stop] * 9
    return Lateness(Targets(1, 1), part, record, groups_of(trace), start).miss(rows)


def test_a_tenant_is_judged_on_its_own_requests_in_a_row():
    trace = entries(*(["chat"] + ["batch"] * 9) * 200)  # so 2 of the chat's 200 may be late
    assert miss_of(trace, [0, 10]) is None
    assert miss_of(trace, [1, 11, 21]) is None
    miss = miss_of(trace, [0, 1000, 1990])
    assert miss.why == "misses a first token within 1.0 s for the tenant chat"
    assert miss.group.rows == tuple(range(0, 2000, 10))
    # An excerpt allows as many as the whole trace does, and judges only the rows after its lead-in.
    assert miss_of(trace, [990, 1000, 1010], slice(100, 600), 900, 1550) is None
    assert miss_of(trace, [1000, 1010, 1490], slice(100, 600), 900, 1550).group == miss.group


def test_tenants_too_small_for_a_p99_are_judged_together():
    names = [name for number in range(100) for name in (f"user {number}", *["batch"] * 4)]
    assert miss_of(entries(*names), [0]) is None
    assert miss_of(entries(*names), [0, 5]).why.endswith("for the 100 small tenants")


@pytest.fixture
def size(granite_8b, command, tmp_path, monkeypatch):
    """With chunks of 1 s, for a first token within 1.5 s."""
    monkeypatch.setattr(sizing, "MOST_REPLICAS", 4)
    save_costs(Costs(1, 0.01, 0), Setup(4, 512), costs := tmp_path / "costs.json")
    flags = f"-tp 4 --max-num-batched-tokens 512 --costs {costs} --arrivals trace --json"
    flags += " --time-unit seconds --first-token-seconds 1.5 --token-gap-seconds 1"

    def run(rows, more=""):
        return json.loads(command(granite_8b, rows, f"{flags} {more}", verb="size")[1])

    return run


BATCH = [row("batch", timestamp=4 * place) for place in range(100)]


def test_size_does_not_sacrifice_a_small_tenant(size):
    rows = [*BATCH, row("chat", timestamp=8.1)]  # which finds one replica busy
    assert size(rows, "--column tenant=ignored")["replicas"] == 1
    answer = size(rows)
    assert answer["replicas"] == 2
    assert answer["decided_by"]["with_one_replica_fewer"].endswith("for the tenant chat")
    assert by_name(answer["report"])["chat"]["modelled_first_token_seconds"]["max"] == 1


def test_size_names_a_tenant_whose_target_is_out_of_reach(size):
    answer = size([*BATCH, row("long", 600, timestamp=10)])
    assert "--first-token-seconds is out of reach" in answer["out_of_reach"]
    assert "for the tenant long" in answer["out_of_reach"]
