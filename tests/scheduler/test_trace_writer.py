"""The trace that a server writes of its own requests."""

import json
import os
import threading
from pathlib import Path

import pytest
from vllm.v1.request import RequestStatus

from tests.support.scheduler_rig import continuous_rig
from vllm_spyre.scheduler import trace_writer
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.settings import TRACE_KEY
from vllm_spyre.tools.planner.senders import Sender
from vllm_spyre.tools.planner.trace import read_trace

pytestmark = pytest.mark.quick


def writing_to(model, path):
    return continuous_rig(model, env={"VLLM_SPYRE_TRACE_FILE": str(path)})


def rows_in(path, rig):
    rig.scheduler.shutdown()
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_row_has_lengths_prefixes_and_timings(tiny_llama, tmp_path):
    rig = writing_to(tiny_llama, path := tmp_path / "trace.jsonl")
    rig.add("first turn", [7] * 100, 50)
    rig.finish()
    rig.add("second turn", [7] * 100 + rig.answers["first turn"] + [8] * 50, 2)
    rig.finish()
    rig.add("aborted", 10, 2)
    rig.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    first, second, aborted = rows_in(path, rig)

    keys = ("version", "timestamp", "prompt_tokens", "output_tokens", "cached_tokens")
    assert [second[key] for key in keys] == [2, 2, 200, 2, 128]
    assert second["hash_ids"][:2] == first["hash_ids"] + first["output_hash_ids"]
    assert first["queue_seconds"] < first["first_token_seconds"] < first["total_seconds"]
    assert (aborted["finish_reason"], aborted["first_token_seconds"]) == ("abort", None)
    assert [key for key in first if isinstance(first[key], str)] == ["format", "finish_reason"]
    assert path.stat().st_mode & 0o077 == 0


def test_tenants_are_appended_to_a_trace_of_version_1(tiny_llama, tmp_path):
    released = Path(__file__).parents[1] / "released" / "0.2.0" / "trace.jsonl"
    (path := tmp_path / "trace.jsonl").write_bytes(released.read_bytes())
    rig = writing_to(tiny_llama, path)
    for client, priority in (Client.for_tenant("chat", 2.5), -1), (Client("a fairness id"), 0):
        rig.add(client.name, 10, 2, trace_headers=client.as_headers(), priority=priority)
        rig.finish()
    rig.scheduler.shutdown()
    *earlier, chat, other = read_trace(path)
    assert earlier == read_trace(released)
    assert (chat.sender, other.sender) == (Sender("chat", 2.5, -1), Sender())
    assert "fairness" not in path.read_text()


def test_ids_are_equal_only_among_the_engines_of_one_start(tiny_llama, tmp_path, monkeypatch):
    path = tmp_path / "trace.jsonl"
    for key in ("01", "01", "02"):
        monkeypatch.setenv(TRACE_KEY, key)
        rig = writing_to(tiny_llama, path)
        rig.add("same", [7] * 64, 1)
        rig.finish()
        rows = rows_in(path, rig)
    assert rows[0]["hash_ids"] == rows[1]["hash_ids"] != rows[2]["hash_ids"]


def test_a_full_disk_costs_rows_and_one_warning(tiny_llama, tmp_path, monkeypatch, log):
    rig = writing_to(tiny_llama, path := tmp_path / "trace.jsonl")
    room, write = iter([50, 0, 999]), os.write

    def write_what_fits(file, line):
        if b"vllm-spyre-trace" in line and not (line := line[: next(room)]):
            raise OSError(28, "No space left on device")
        return write(file, line)

    monkeypatch.setattr(os, "write", write_what_fits)
    for length in (10, 20, 30):
        rig.add(str(length), length, 2)
        rig.finish()
    rig.scheduler.shutdown()
    assert log.text.count("is losing rows") == 1
    assert [entry.prompt_tokens for entry in read_trace(path)] == [30]


def test_a_disk_that_hangs_holds_up_no_request(tiny_llama, tmp_path, monkeypatch, log):
    monkeypatch.setattr(trace_writer, "QUEUED_ROWS", 2)
    recovered = threading.Event()
    monkeypatch.setattr(trace_writer.TraceWriter, "_append", lambda *_: recovered.wait())
    rig = writing_to(tiny_llama, tmp_path / "trace.jsonl")
    for number in range(5):
        rig.add(str(number), 10, 2)
    rig.finish()
    assert "does not keep up" in log.text
    recovered.set()
    rig.scheduler.shutdown()


@pytest.mark.parametrize("name", ["", "missing/trace.jsonl"])
def test_a_path_that_cannot_be_written_stops_the_start(tiny_llama, tmp_path, name):
    with pytest.raises(ValueError, match=r"VLLM_SPYRE_TRACE_FILE=.* cannot be written"):
        writing_to(tiny_llama, tmp_path / name)
