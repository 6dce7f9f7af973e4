"""One server with a tenants file, as its tenants and its operator see it."""

import json
import secrets

import pytest
import requests
import yaml

from harness.adapters import save_adapter
from harness.commands import SMALL_FLAGS, wait_for
from harness.server import serve
from tests.support.collector import collect

TENANTS = {
    "a": {"highest_priority": -5},
    "b": {},
    "left": {"cache_group": "a"},
    "right": {"cache_group": "a"},
    "batch": {"highest_priority": 10},
    "tuner": {"load_adapters": True},
}
HITS = "vllm:prefix_cache_hits_total"
SHORT = {"prompt": "Hello", "max_tokens": 1}


def key_of(name):
    return f"secret-key-of-tenant-{name}"


def write(folder, tenants):
    listed = {name: {"keys": [key_of(name)], **fields} for name, fields in tenants.items()}
    (folder / "tenants.yaml").write_text(yaml.safe_dump({"version": 1, "tenants": listed}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tenants")


@pytest.fixture(scope="module")
def collector():
    with collect() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tiny_llama, folder, collector):
    write(folder, TENANTS)
    env = {
        "VLLM_SPYRE_TENANTS_FILE": str(folder / "tenants.yaml"),
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder),
        "OTEL_EXPORTER_OTLP_TRACES_INSECURE": "true",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    flags = (*SMALL_FLAGS, "--enable-scale-out", "--enable-lora", "--scheduling-policy", "priority")
    tracing = ("--otlp-traces-endpoint", collector.endpoint)
    with serve(tiny_llama, *flags, *tracing, backend="eager", env=env) as server:
        yield server
        assert "secret-key" not in server.log + server.get("/metrics").text


@pytest.fixture
def ask(server):
    def ask(name, route, body=None, headers=None):
        return requests.request(
            "GET" if body is None else "POST",
            server.url + route,
            json=None if body is None else {"model": server.model, **body},
            headers={"Authorization": f"Bearer {key_of(name)}", **(headers or {})},
            timeout=120,
        )

    return ask


def long_requests():
    """Each has a new prompt of over one chunk."""
    text = secrets.token_hex(120)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    ids = {"token_ids": list(text.encode()), "sampling_params": {"max_tokens": 1}}
    scoring = {"query": text, "items": ["a"], "label_token_ids": [5]}
    return {
        "completion": ("/v1/completions", {"prompt": text, "max_tokens": 1}),
        "stream": ("/v1/chat/completions", chat | {"stream": True}),
        "beams": ("/v1/chat/completions", chat | {"use_beam_search": True}),
        "batch": ("/v1/chat/completions/batch", chat | {"messages": [chat["messages"]]}),
        "anthropic": ("/v1/messages", chat),
        "cohere": ("/cohere/v2/chat", chat),
        "sagemaker": ("/invocations", chat),
        "responses": ("/v1/responses", {"input": text, "max_output_tokens": 1}),
        "tokens": ("/inference/v1/generate", ids),
        "scoring": ("/generative_scoring", scoring),
    }


@pytest.mark.parametrize("kind", long_requests())
def test_a_prefix_is_cached_for_its_tenant_or_its_group_alone(server, ask, kind):
    route, body = long_requests()[kind]

    def hits(name, **salt):
        before = server.metric(HITS)
        reply = ask(name, route, body | salt, {"spyre-tenant": "a", "spyre-client": "tenant a"})
        assert reply.ok, reply.text
        return server.metric(HITS) > before

    assert [hits(name) for name in ("a", "b", "left", "a", "right")] == [0, 0, 0, 1, 1]
    assert not hits("b", cache_salt="tenant:a:")
    assert [hits(name, cache_salt="s") for name in "aba"] == [0, 0, 1]


def test_stored_responses_are_their_tenants_own(ask):
    def create(name, text, **fields):
        return ask(name, "/v1/responses", {"input": text, "max_output_tokens": 2, **fields})

    def input_tokens(name):
        return create(name, "", previous_response_id="resp_1").json()["usage"]["input_tokens"]

    mine = create("a", "Hello", request_id="resp_1").json()
    before = input_tokens("a")
    for other in ("b", "left"):
        assert ask(other, "/v1/responses/resp_1").status_code == 404
        assert create(other, "More", previous_response_id="resp_1").status_code == 404
    assert create("b", "Another text, which is longer", request_id="resp_1").ok
    assert ask("a", "/v1/responses/resp_1").json() == mine
    assert input_tokens("b") > input_tokens("a") == before


def test_only_its_tenant_cancels_or_follows_a_background_response(ask):
    route = "/v1/responses/resp_2"
    body = {"input": "Hi", "request_id": "resp_2", "background": True, "ignore_eos": True}
    assert ask("a", "/v1/responses", body | {"max_output_tokens": 400}).ok
    assert ask("b", f"{route}/cancel", {}).status_code == 404
    assert ask("b", f"{route}?stream=true").status_code == 404
    assert (
        ask("b", "/inference/v1/abort_requests", {"request_ids": ["resp_2_0"]}).status_code == 403
    )
    assert ask("b", "/v1/responses", body | {"max_output_tokens": 400}).ok
    assert ask("b", f"{route}/cancel", {}).json()["status"] == "cancelled"
    assert ask("a", route).json()["status"] != "cancelled"
    ask("a", f"{route}/cancel", {})


def test_a_priority_above_the_tenants_is_refused(ask):
    def status(name, priority=0, header=""):
        body = SHORT | {"priority": priority, "stream": True}
        return ask(name, "/v1/completions", body, {"X-Vllm-Priority": header}).status_code

    assert [status("a", priority) for priority in (-5, -6, "-6", -6.0)] == [200, 403, 403, 403]
    assert [status("a", header=header) for header in ("-5", "-6", "-1_0")] == [200, 403, 403]
    assert [status("batch", priority) for priority in (0, 9, 10)] == [200, 403, 200]
    for route, body in long_requests().values():
        reply = ask("b", route, body | {"priority": -1})
        assert (reply.status_code, "priority of 0 or more" in reply.text) == (403, True), route


def test_only_an_allowed_tenant_loads_adapters(ask, tiny_llama, folder):
    path = save_adapter(tiny_llama, folder / "tuned")
    config = json.loads((file := folder / "tuned/adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": tiny_llama}))
    load = {"lora_name": "other", "lora_path": path}
    assert ask("a", "/v1/load_lora_adapter", load).status_code == 403
    assert ask("tuner", "/v1/load_lora_adapter", load).ok
    # The resolver loads the one that a request names.
    named = [
        ask(name, "/v1/completions", SHORT | {"model": "tuned"}) for name in ("a", "tuner", "a")
    ]
    assert [reply.status_code for reply in named] == [404, 200, 200]


def test_a_span_names_its_tenant(ask, collector):
    def tenants():
        spans = [
            {each.key: each.value.string_value for each in span.attributes}
            for span in collector.named("llm_request")
        ]
        return [s["spyre.tenant"] for s in spans if "traced" in s["gen_ai.request.id"]]

    for name in ("a", "b"):
        assert ask(name, "/v1/completions", SHORT, {"X-Request-Id": "traced"}).ok
    wait_for(lambda: len(tenants()) == 2)
    assert tenants() == ["a", "b"]


def test_the_file_is_reloaded(server, ask, folder):
    write(folder, TENANTS | {"new": {"weight": 0}})
    wait_for(lambda: "The last good file stays" in server.log)
    assert [ask(name, "/v1/models").status_code for name in ("b", "new")] == [200, 401]
    write(folder, {"new": {}})
    wait_for(lambda: ask("new", "/v1/models").ok)
    assert ask("b", "/v1/models").status_code == 401
    write(folder, TENANTS)
    wait_for(lambda: ask("b", "/v1/models").ok)
