"""What needs the key, over the table of routes that vLLM really builds."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, WebSocketRoute
from starlette.testclient import TestClient, WebSocketDenialResponse
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from harness.engines import SMALL, make_config
from vllm_spyre.errors import ConfigError
from vllm_spyre.frontend.api_key import OPEN_ROUTES, KeyScreen
from vllm_spyre.frontend.launch import refuse_what_undoes_tenants
from vllm_spyre.tools.cli.server_flags import check_server_flags

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "HEAD")
MANUAL = (Path(__file__).parents[2] / "docs/security.md").read_text()
LISTED = set(re.findall(r"`(GET|POST) (/\w+)`", "".join(re.findall(r"^\|.*", MANUAL, re.M))))
KEY = {"Authorization": "Bearer second"}


def parse(*flags):
    return make_arg_parser(FlexibleArgumentParser()).parse_args(flags)


@pytest.fixture(scope="module")
def config(tiny_llama):
    return make_config(tiny_llama, "eager", **SMALL)


@pytest.fixture
def client_of(config, monkeypatch):
    """Of an application with no engine, and with every optional route."""
    envs.disable_envs_cache()  # which an engine in this process has turned on
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")

    def build(*flags):
        args = parse("--enable-scale-out", "--enable-offline-docs", *flags)
        app = build_app(args, ("generate", "realtime"), config.model_config)
        app.state.vllm_config, app.state.engine_client = config, mock.AsyncMock()
        app.state.engine_client.errored = False
        return TestClient(app, raise_server_exceptions=False)

    return build


def test_the_manual_lists_the_open_routes():
    assert LISTED == OPEN_ROUTES


@pytest.mark.parametrize("root", ["", "/health"])
def test_every_route_needs_the_key_but_those_in_the_manual(client_of, root):
    client = client_of("--api-key", "first", "second", "--root-path", root)
    client.app.delete("/new")(lambda: "a route that vLLM adds later")
    routes = client.app.routes
    assert {Mount, WebSocketRoute} <= {kind for route in routes for kind in type(route).__mro__}
    paths = {re.sub("{.*?}", "x", route.path) for route in routes}
    paths |= {f"{route.path}/file" for route in routes if isinstance(route, Mount)}
    assert {"/adapters/x", "/health_generate", "/load", "/openapi.json"} <= paths
    let_in = {
        (method, path)
        for path in paths
        for method in METHODS
        if client.request(method, root + path).status_code != 401
    }
    expected = {(method, path) for method, path in LISTED if path in paths}
    assert let_in == expected | {("HEAD", path) for method, path in expected if method == "GET"}
    assert client.delete(f"{root}/new", headers=KEY).status_code == 200
    assert client.delete(f"{root}/new", headers={"Authorization": "Bearer x"}).status_code == 401


def test_a_websocket_needs_the_key_from_the_environment(client_of, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "second")
    client = client_of()

    async def greet(socket):
        await socket.accept()
        await socket.send_text("hello")

    client.app.routes.insert(0, WebSocketRoute("/ping", greet))
    with pytest.raises(WebSocketDenialResponse), client.websocket_connect("/ping"):
        pass
    with client.websocket_connect("/ping", headers=dict(KEY)) as socket:
        assert socket.receive_text() == "hello"


def test_a_preflight_needs_no_key_and_reaches_no_route(client_of):
    client = client_of("--api-key", "second", "--allowed-origins", '["http://127.0.0.1"]')
    client.app.options("/new")(lambda: "a secret")
    headers = {"Origin": "http://127.0.0.1", "Access-Control-Request-Method": "POST"}
    reply = client.options("/new", headers=headers)
    assert (reply.status_code, reply.text) == (200, "OK")


def test_with_no_key_set_nothing_needs_one(client_of):
    assert client_of().get("/version").status_code == 200


@pytest.fixture
def tenants_file(tmp_path, monkeypatch):
    """Each tenant's key is its name, four times over."""
    rights = {"user": {}, "tuner": {"load_adapters": True}, "admin": {"operator": True}}
    tenants = {name: {"keys": [name * 4], **fields} for name, fields in rights.items()}
    (path := tmp_path / "tenants.yaml").write_text(yaml.dump({"version": 1, "tenants": tenants}))
    monkeypatch.setenv("VLLM_SPYRE_TENANTS_FILE", str(path))
    return path


@pytest.fixture
def screened(tenants_file):
    """The key screen alone, around an application that answers anything."""

    def build(root=""):
        app = Starlette(middleware=[Middleware(KeyScreen)])
        app.router.default = PlainTextResponse("served")
        return TestClient(app, root_path=root)

    return build


@pytest.mark.parametrize("root", ["", "/v1"])
def test_each_tenant_is_kept_to_its_routes(screened, root):
    surface = yaml.safe_load((Path(__file__).parents[1] / "vllm_surface.yaml").read_text())
    routes = {(method, path) for method, paths in surface["routes"].items() for path in paths}
    routes.remove(("ANY", "/metrics"))
    adapters = {("POST", "/v1/load_lora_adapter"), ("POST", "/v1/unload_lora_adapter")}
    adapters |= {("POST", "/adapters"), ("DELETE", "/adapters/x")}
    reads = """get_world_size health_generate is_paused is_sleeping kv_event_sources load
        server_info weight_info v1/plugin v1/models/plugin"""
    writes = """abort_requests collective_rpc finish_weight_update inference/v1/abort_requests
        init_weight_transfer_engine is_scaling_elastic_ep pause release_kv_cache_memory
        reset_encoder_cache reset_mm_cache reset_prefix_cache resume scale_elastic_ep
        shutdown_weight_transfer_engine sleep start_draft_weight_update start_profile
        start_weight_update stop_profile update_weight_version update_weights wake_up
        weight_checker v1/models"""
    operators = {("GET", f"/{path}") for path in reads.split()}
    operators |= {("POST", f"/{path}") for path in writes.split()}
    routes |= adapters | operators

    def refused(status, **headers):
        replies = {(m, path): client.request(m, root + path, headers=headers) for m, path in routes}
        assert {reply.status_code for reply in replies.values()} == {200, status}
        return {route for route, reply in replies.items() if reply.status_code == status}

    with screened(root) as client:
        assert refused(401) == refused(401, **{"x-api-key": "user" * 4}) == routes - LISTED
        assert refused(403, Authorization="Bearer " + "user" * 4) == adapters | operators
        assert refused(403, Authorization="bearer " + "tuner" * 4) == operators
        assert refused(403, Authorization="Bearer " + "admin" * 4) == adapters
        headers = {"Authorization": "Bearer " + "user" * 4}
        with pytest.raises(WebSocketDenialResponse) as denial:
            client.websocket_connect(f"{root}/v1/models", headers=headers).__enter__()
        assert denial.value.status_code == 403


def test_no_tenants_or_no_file_lets_nobody_in(screened, tenants_file):
    tenants_file.write_text("version: 1\ntenants: {}")
    with screened() as client:
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers={"Authorization": "Bearer "}).status_code == 401
    tenants_file.unlink()
    with pytest.raises(ConfigError, match="cannot be read"), screened():
        pass
    assert screened().get("/v1/models").status_code == 401


def test_what_would_undo_a_tenants_file_is_refused(tenants_file):
    refuse_what_undoes_tenants(parse())
    with pytest.raises(ConfigError, match="Move the key to a tenant"):
        AsyncEngineArgs.from_cli_args(parse("--api-key", "k"))
    with pytest.raises(ConfigError, match="checks no API key"):
        check_server_flags(parse("--grpc"))
    for name in ("VLLM_API_KEY", "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"):
        with mock.patch.dict("os.environ", {name: "1"}), pytest.raises(ConfigError, match=name):
            refuse_what_undoes_tenants(parse())


@pytest.fixture
def grpc_extra():
    """Stands in for vllm[grpc]. A start that is not refused ends at the engine."""
    names = """grpc_health grpc_health.v1 grpc_reflection grpc_reflection.v1alpha smg_grpc_proto
        smg_grpc_servicer smg_grpc_servicer.vllm.health_servicer smg_grpc_servicer.vllm.servicer"""
    stand_ins = {name: mock.MagicMock() for name in names.split()}
    sys.modules.update(stand_ins)
    started = mock.Mock(side_effect=RuntimeError("started"))
    with mock.patch("vllm.v1.engine.async_llm.AsyncLLM.from_vllm_config", started):
        yield started
    for name in (*stand_ins, "vllm.entrypoints.launchers.grpc_server"):
        sys.modules.pop(name, None)


def test_grpc_does_not_start_with_a_key(grpc_extra, tiny_llama, monkeypatch):
    from vllm.entrypoints.cli.serve import ServeSubcommand

    monkeypatch.setenv("VLLM_SPYRE_DYNAMO_BACKEND", "eager")
    flags = ("--model", tiny_llama, "--max-model-len", "256", "--host", "127.0.0.1")
    for start in (ServeSubcommand.cmd, check_server_flags):
        with pytest.raises(ConfigError, match="checks no API key"):
            start(parse(*flags, "--grpc", "--api-key", "k"))

    def run_module():
        sys.modules.pop("vllm.entrypoints.launchers.grpc_server", None)
        with mock.patch.object(sys, "argv", ["", *flags]), pytest.raises(SystemExit):
            runpy.run_module("vllm.entrypoints.launchers.grpc_server", run_name="__main__")

    with mock.patch.dict("os.environ", VLLM_API_KEY="k"):
        run_module()
    assert not grpc_extra.called
    run_module()
    assert grpc_extra.called
