"""What is fetched. The resolver is a stub, and a socket connects to nothing but the mock."""

import asyncio
import io
import os
import socket
from ipaddress import ip_address
from urllib.parse import unquote

import pytest
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

from harness.vision import picture
from tests.support.callers import as_tenant
from tests.support.web import web_server
from vllm_spyre.config.tenants import Tenant
from vllm_spyre.frontend import media
from vllm_spyre.frontend.addresses import is_public
from vllm_spyre.frontend.registries import register_front_end
from vllm_spyre.frontend.request_budget import Budget, current_budget

PUBLIC, UNREACHABLE = "93.184.215.14", "93.184.215.15"  # nothing is ever sent to either
NOT_PUBLIC = """127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254
    100.64.0.1 100.100.100.200 192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1
    255.255.255.255 :: ::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff0e::1 ::ffff:127.0.0.1
    ::ffff:0.0.0.0 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1"""


def test_which_addresses_are_public():
    assert [address for address in NOT_PUBLIC.split() if is_public(address)] == []
    public = [PUBLIC, "172.32.0.1", "2606:2800::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]
    assert all(map(is_public, public))


def answer(path):
    if "/to/" in path:
        return 302, {"Location": unquote(path.partition("/to/")[2])}, b""
    picture(8, 6).save(file := io.BytesIO(), "PNG")
    return 200, {}, file.getvalue()


@pytest.fixture
def web(monkeypatch):
    """The mock plays PUBLIC too. `dialled` has each address that a socket was asked for."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    envs.disable_envs_cache()  # which an engine in this process has turned on
    monkeypatch.setenv("VLLM_MEDIA_FETCH_MAX_RETRIES", "1")
    names = {"public.test": [PUBLIC], "inner.test": ["127.0.0.1"], "mixed.test": [PUBLIC, "::1"]}
    names |= {"fickle.test": [PUBLIC], "spare.test": [UNREACHABLE, PUBLIC]}
    parse_address, connect = socket.getaddrinfo, socket.socket.connect

    def resolve(host, port, *_, **__):
        found = names.get(host, [host])
        names["fickle.test"] = ["127.0.0.1"] if host == "fickle.test" else names["fickle.test"]
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [parse_address(address, port, **numeric)[0] for address in found]

    def dial(sock, address):
        server.dialled.append(str(ip_address(address[0])))
        if address[:2] not in {(PUBLIC, 80), server.server_address}:
            raise ConnectionRefusedError(111, "Not the mock")
        connect(sock, server.server_address)

    with web_server(answer) as server:
        server.dialled = []
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket.socket, "connect", dial)
        yield server


@pytest.fixture(params=["sync", "async"])
def fetch(request, web):
    register_front_end("auto")

    async def fetch_async(connector, url):
        async with await connector.connection.get_async_client():
            return await connector.fetch_image_async(url)

    def run(url, *allowed):
        media._shared_connection.cache_clear()  # each call has its own event loop
        connector = MEDIA_CONNECTOR_REGISTRY.load("http", allowed_media_domains=list(allowed))
        if request.param == "sync":
            return connector.fetch_image(url).size
        with asyncio.Runner(
            loop_factory=asyncio.SelectorEventLoop
        ) as runner:  # uvloop has no stubs
            return runner.run(fetch_async(connector, url)).size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio.events, "_event_loop_policy", asyncio.DefaultEventLoopPolicy())
        yield run
    media._shared_connection.cache_clear()


def refused():
    return pytest.raises(VLLMValidationError, match="--allowed-media-domains")


def test_no_spelling_of_a_private_host_is_dialled(fetch, web):
    hosts = """127.0.0.1 inner.test mixed.test unknown.test 2130706433 0x7f.1 0177.0.0.1 127.1 0
        [::1] [::ffff:127.0.0.1] [::ffff:7f00:1] public.test@127.0.0.1"""
    for host in hosts.split():
        with refused():
            fetch(f"http://{host}:{web.server_port}/a")
    assert web.dialled == []


def test_a_public_host_is_fetched_from_under_its_name(fetch, web):
    assert fetch("http://spare.test/to/%2Fa") == (8, 6)
    assert [host for _, host in web.seen] == ["spare.test", "spare.test"]


def test_a_second_lookup_changes_nothing(fetch, web):
    assert fetch("http://fickle.test/a") == (8, 6)
    assert web.dialled == [PUBLIC]


def test_a_redirect_is_checked_too(fetch, web):
    url = f"http://public.test/to/http://inner.test:{web.server_port}/a"
    for allowed in ((), ("public.test",)):
        with refused():
            fetch(url, *allowed)
    assert set(web.dialled) == {PUBLIC}
    assert fetch(url, "public.test", "Inner.test") == (8, 6)


def test_the_operator_allows_a_host_by_its_name(fetch, web):
    assert fetch(f"{web.url}/a", "127.0.0.1") == (8, 6)
    for other in (f"inner.test:{web.server_port}", "public.test"):
        with refused():
            fetch(f"http://{other}/a", "127.0.0.1")
    assert len(web.seen) == 1


def test_a_proxy_is_given_only_checked_addresses(fetch, web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)
    with refused():
        fetch("http://inner.test/a")
    assert fetch("http://fickle.test/a") == fetch("http://inner.test/a", "inner.test") == (8, 6)
    assert web.seen == [
        (f"http://{PUBLIC}/a", "fickle.test"),
        ("http://inner.test/a", "inner.test"),
    ]


def test_each_tenant_has_its_own_downloads(fetch, web, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path))
    for name in "aba":
        with as_tenant(Tenant(name)):
            fetch("http://public.test/a.png")
    assert len(web.seen) == 2


def test_each_salt_has_its_own_downloads(fetch, web, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path))
    for salt in ("a", "b", "a"):
        token = current_budget.set(Budget(cache_salt=salt))
        fetch("http://public.test/a.png")
        current_budget.reset(token)
    assert len(web.seen) == 2
