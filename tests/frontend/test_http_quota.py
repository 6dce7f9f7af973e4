"""Tenants' limits, the queue's bound and their metrics, on one server."""

import json
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from harness.commands import SMALL_FLAGS, wait_for
from harness.reference import random_tokens
from harness.server import serve

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
TENANTS = {
    "operator": {"operator": True},
    "single": {"max_concurrent_requests": 1},
    "metered": {"tokens_per_minute": 300},
    "talker": {"tokens_per_minute": 60},
    **{name: {} for name in ("heavy", "light", "counted", "impatient")},
}
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": "Hello", "max_output_tokens": 2},
}


def key(tenant):
    return f"the-secret-key-of-{tenant}"


def auth(tenant):
    return {"Authorization": f"Bearer {key(tenant)}", "Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    tenants = {name: {"keys": [key(name)], **fields} for name, fields in TENANTS.items()}
    file.write_text(json.dumps({"version": 1, "tenants": tenants}))
    env = {
        "VLLM_SPYRE_TENANTS_FILE": str(file),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    }
    flags = (*SMALL_FLAGS, "--max-num-queued-reqs", 8)
    with serve(tiny_llama, *flags, backend="eager", env=env) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def post(server, tenant, route=COMPLETIONS, **body):
    body = {"model": server.model, **BODIES.get(route, {}), **body}
    return requests.post(server.url + route, json=body, headers=auth(tenant), timeout=120)


@contextmanager
def stream(server, tenant, **body):
    """Yields once the head has come, and hangs up at the end."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        body = {**BODIES[COMPLETIONS], "stream": True, **body}
        connection.request("POST", COMPLETIONS, json.dumps(body), auth(tenant))
        with connection.getresponse() as reply:
            assert reply.status == 200
            yield reply


@contextmanager
def paused(server):
    assert post(server, "operator", "/pause?mode=keep&clear_cache=false").ok
    try:
        yield
    finally:
        assert post(server, "operator", "/resume").ok


def series(server, tenant):
    return {
        sample.labels.get("reason") or sample.name.removeprefix("vllm:spyre_tenant_"): sample.value
        for family in text_string_to_metric_families(server.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("tenant") == tenant
    }


def assert_refused(reply, status):
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert reply.headers["content-type"] == "application/json"
    assert int(reply.headers["retry-after"]) >= 1


def test_a_hang_up_gives_its_place_back(server):
    assert all(post(server, "single", stream=i % 2 == 0).ok for i in range(6))
    with paused(server), stream(server, "single"):
        assert_refused(post(server, "single", stream=True), 429)
    wait_for(lambda: post(server, "single").ok)
    assert series(server, "single")["concurrency"] >= 1


def test_a_background_response_holds_its_place_until_it_is_cancelled(server):
    with paused(server):
        started = post(server, "single", RESPONSES, background=True)
        assert started.ok
        assert_refused(post(server, "single"), 429)
        assert post(server, "single", f"{RESPONSES}/{started.json()['id']}/cancel").ok
    wait_for(lambda: post(server, "single").ok)


def test_a_background_stream_that_fails_ends_and_gives_its_place_back(server):
    body = {"background": True, "stream": True, "top_logprobs": 500, "request_id": "resp_bad"}
    reply = post(server, "single", RESPONSES, include=["message.output_text.logprobs"], **body)
    assert "event: response.incomplete" in reply.text
    stored = requests.get(f"{server.url}{RESPONSES}/resp_bad", headers=auth("single"), timeout=60)
    assert stored.json()["status"] == "failed"
    assert post(server, "single").ok


def test_priorities_are_neither_served_nor_refused_under_the_default_policy(server):
    assert post(server, "light", priority=-5).ok


def test_each_route_gives_the_429_as_its_status(server):
    long = {COMPLETIONS: {"max_tokens": 200}, RESPONSES: {"max_output_tokens": 200}}
    with paused(server), stream(server, "metered", prompt=[5] * 10, max_tokens=290):
        for route in BODIES:
            for is_stream in (False, True):
                body = long.get(route, long[COMPLETIONS])
                assert_refused(post(server, "metered", route, stream=is_stream, **body), 429)
        for is_stream in (False, True):
            body = {"background": True, "stream": is_stream, **long[RESPONSES]}
            assert_refused(post(server, "metered", RESPONSES, **body), 429)
        assert_refused(post(server, "metered", prompt=[[5] * 50] * 4, stream=True), 429)
    wait_for(lambda: series(server, "metered")["requests_total"] == 1)
    assert post(server, "metered", prompt=[5] * 250).ok  # what was set aside has come back
    assert post(server, "metered", prompt=[[5] * 200] * 2).status_code == 400
    counts = series(server, "metered")
    assert (counts["tokens"], counts["invalid"]) == (11, 1)


def test_an_open_answer_ends_once_its_tenant_is_deep_in_debt(server):
    reply = post(server, "talker", "/v1/chat/completions", max_tokens=None, ignore_eos=True).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert 100 < reply["usage"]["total_tokens"] < 400  # the context would allow 512
    assert_refused(post(server, "talker"), 429)
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def test_a_full_queue_refuses_the_heaviest_and_takes_a_light_one(server):
    with ExitStack() as streams:
        with paused(server):
            heavy = streams.enter_context(stream(server, "heavy", prompt=["x"] * 3, n=2))
            assert_refused(post(server, "heavy", prompt=["x"] * 2, n=2, stream=True), 503)
            streams.enter_context(stream(server, "heavy", n=2))
            assert_refused(post(server, "heavy"), 503)
            light = streams.enter_context(stream(server, "light"))
        for reply in (heavy, light):
            text = reply.read()
            assert text.endswith(b"[DONE]\n\n") and b"error" not in text
    assert series(server, "heavy")["queue"] == server.metric("vllm:admission_rejections_total") == 2
    wait_for(lambda: post(server, "heavy", prompt=["x"] * 8).ok)


def test_the_series_count_what_was_served(server):
    for _ in range(2):
        assert post(server, "counted", prompt=random_tokens(300), max_tokens=5, ignore_eos=True).ok
    assert post(server, "counted", "/pause").status_code == 403
    assert post(server, "nobody").status_code == 401
    counts = series(server, "counted")
    expected = {
        "requests_total": 2,
        "prompt_tokens_total": 600,
        "generation_tokens_total": 10,
        "queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "forbidden": 1,
    }
    assert {name: counts[name] for name in expected} == expected
    assert 0 < counts["cached_tokens_total"] < 300
    assert 0 < counts["queue_time_seconds_sum"] < counts["time_to_first_token_seconds_sum"]
    assert series(server, "")["unauthorized"] == 1
    assert "secret" not in server.get("/metrics").text


def test_tokens_count_though_their_client_never_saw_them(server):
    body = {"prompt": [5] * 10, "max_tokens": 500, "n": 8, "ignore_eos": True}
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body), auth("impatient"))
        wait_for(lambda: series(server, "impatient").get("generation_tokens_total"))
    wait_for(lambda: series(server, "impatient")["requests_total"] == 1)
    assert series(server, "impatient")["generation_tokens_total"] < 8 * 500
    assert post(server, "impatient", n=8).ok
