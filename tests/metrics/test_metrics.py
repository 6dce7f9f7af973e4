"""The figures are worked out by hand, for chunks of 128 and blocks of 64."""

import errno
import json
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from vllm import LLM

from harness.encoders import save_encoder
from harness.engines import SMALL, generate, greedy, make_config, static_shapes, variables
from harness.reference import random_tokens
from vllm_spyre.backend.meter import DeviceCall
from vllm_spyre.deployment import Deployment
from vllm_spyre.host import server_folder
from vllm_spyre.metrics.files import SeriesFiles
from vllm_spyre.metrics.steps import StepMetrics
from vllm_spyre.runner.step import Row, Step

ROOT = Path(__file__).parents[2]


def figures(families):
    """Our series, named as in `steps_total decode`."""
    return {
        " ".join(
            [sample.name.removeprefix("vllm:spyre_")]
            + [sample.labels[label] for label in ("phase", "limit", "le") if label in sample.labels]
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("vllm:spyre_")
    }


def assert_holds(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@contextmanager
def metered(model, expected, env, **flags):
    with variables("eager", env):
        yield LLM(model, **flags)
        assert_holds(figures(MultiProcessCollector(None, server_folder()).collect()), expected)


@pytest.fixture
def full_disk(monkeypatch):
    def fail(file, *arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fail)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115


def test_an_engine_serves_without_metrics_when_their_folder_is_full(tiny_llama, full_disk, log):
    with variables("eager"):
        assert len(generate(LLM(tiny_llama, **SMALL), [[1, 2]])[0].outputs[0].token_ids) == 8
        assert f"{server_folder()} cannot hold them (No space left on device)" in log.text
        assert not list(Path(server_folder()).iterdir())


def test_several_api_servers_name_their_full_folder(tiny_llama, tmp_path, full_disk):
    with pytest.raises(ValueError, match=f"{tmp_path}: No space left on device"):
        make_config(tiny_llama, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})


def test_the_files_take_their_room_before_they_are_mapped(tmp_path):
    SeriesFiles(tmp_path)
    sizes = [(file.stat().st_blocks * 512, file.stat().st_size) for file in tmp_path.iterdir()]
    assert len(sizes) == 3 and all(taken >= size for taken, size in sizes)


def test_a_server(serve):
    server = serve()

    def scrape():
        return list(text_string_to_metric_families(server.get("/metrics").text))

    assert server.get("/health_generate").ok
    idle = figures(scrape())
    assert idle["warmup_seconds"] > 0
    assert_holds(idle, {"limit max_volume": 2048, "limit chunk_size": 128, "deployment_info": 1})
    assert {value for name, value in idle.items() if re.search("_total|_count", name)} == {0}

    server.process.set_fault("hang")
    with ThreadPoolExecutor() as pool:
        request = {"prompt": random_tokens(150), "max_tokens": 5, "ignore_eos": True}
        reply = pool.submit(server.post, "/v1/completions", **request)
        server.process.wait_until_hanging()
        assert figures(scrape()) == idle  # answered in the middle of a call
        server.process.set_fault("slow")
        assert reply.result().ok

    families = scrape()
    expected = {
        "device_call_seconds_count prefill": 2,
        "device_call_seconds_count decode": 4,
        "device_call_seconds_bucket decode 0.04": 0,  # a slow call sleeps for 0.05 s
        "device_call_seconds_bucket decode 60.0": 4,
        "real_tokens_total prefill": 150,
        "padded_tokens_total prefill": 256,
        "real_kv_tokens_total": 151 + 152 + 153 + 154,
        "padded_kv_tokens_total": 4 * 192,
        "batch_occupancy_sum decode": 4 * 1 / 4,
    }
    assert_holds(figures(families), expected)

    served = {sample.name for family in families for sample in family.samples}
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    charted = set(re.findall(r"vllm:\w+", json.dumps(dashboard)))
    alerted = set(re.findall(r"vllm:\w+", (ROOT / "docs/fleet.md").read_text()))
    assert charted | alerted <= served
    manual = (ROOT / "docs/metrics.md").read_text()
    for family in families:
        if family.name.startswith("vllm:spyre_"):
            assert any(name.startswith(family.name) for name in charted), family.name
            assert family.name.removeprefix("vllm:spyre_") in manual


def test_a_step_that_the_volume_limit_splits(tiny_llama):
    expected = {
        "steps_total decode": 2,
        "device_call_seconds_count decode": 2 * 2,  # a call holds two rows of 256
        "rows_over_volume_total": 2 * 2,
        "real_tokens_total decode": 2 * 4,
        "padded_kv_tokens_total": 2 * 4 * 256,
        "batch_occupancy_sum decode": 2 * 4 / 8,
    }
    env = {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "512", "VLLM_SPYRE_CP_INTERLEAVE_STEPS": "0"}
    with metered(tiny_llama, expected, env, **SMALL) as llm:
        generate(llm, [random_tokens(200, seed) for seed in range(4)], greedy(3))


def test_static_batches(tiny_llama):
    expected = {
        "real_tokens_total prefill": 10 + 20,
        "padded_tokens_total prefill": 4 * 64,
        "batch_occupancy_sum prefill": 2 / 4,
        "real_tokens_total decode": 2 + 1,
        "padded_tokens_total decode": 4 + 4,
        "batch_occupancy_sum decode": 2 / 4 + 1 / 4,
        "real_kv_tokens_total": 11 + 21 + 22,
        "padded_kv_tokens_total": 4 * 65 + 4 * 66,
        "rows_sat_out_total": 0,
    }
    with metered(tiny_llama, expected, static_shapes((64, 4, 4))) as llm:
        generate(llm, [random_tokens(10), random_tokens(20)], [greedy(2), greedy(3)])


def test_pooling(tmp_path):
    expected = {"steps_total encode": 1, "real_tokens_total encode": 10 + 20}
    model = save_encoder(tmp_path, "BertModel")
    with metered(model, expected, {}) as llm:
        llm.embed([{"prompt_token_ids": [5] * length} for length in (10, 20)], use_tqdm=False)


def test_drafts_and_requests_that_sit_out(tiny_llama, tmp_path):
    deployment = Deployment.stored_in(make_config(tiny_llama, **SMALL).additional_config)
    metrics = StepMetrics(SeriesFiles(tmp_path), deployment)
    metrics.note_sampled(["drafts", "waits", "finished", "preempted"])
    row = Row(SimpleNamespace(id="drafts"), start=10, end=11, drafts=[5, 6])
    step = Step([row], 3, started=[], departed={"finished", "preempted"}, tower_work=None)
    metrics.record(step, [DeviceCall("decode", 3, 1, 64, 0.5)])
    expected = {"rows_sat_out_total": 1, "real_kv_tokens_total": 11 + 12 + 13}
    assert_holds(figures(MultiProcessCollector(None, tmp_path).collect()), expected)
