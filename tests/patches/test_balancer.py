"""Routing by prefix, around vLLM's own balancer."""

from inspect import unwrap

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine.core_client import DPLBAsyncMPClient

from harness.engines import SMALL, make_config
from tests.support.balancers import engine_request, idle_balancer, make_idle
from vllm_spyre import host
from vllm_spyre.patches.balancer import route_by_prefix

pytestmark = pytest.mark.quick

PROMPT = range(500)


@pytest.fixture(scope="module")
def config(tiny_llama):
    return make_config(tiny_llama, **SMALL)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "server_folder", lambda: str(tmp_path / "shared"))
    return tmp_path / "shared"


def send(client, tokens=PROMPT, **fields):
    balance = unwrap(DPLBAsyncMPClient.get_core_engine_for_request)
    return route_by_prefix(balance, client, engine_request(tokens, **fields))


def image(name):
    place = PlaceholderRange(offset=70, length=100)
    return [MultiModalFeatureSpec(data=None, modality="image", identifier=name, mm_position=place)]


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("cache_salt", "ours", "theirs"),
        ("cache_salt", None, "\ud800"),
        ("lora_request", LoRARequest("a", 1, "a@old"), LoRARequest("a", 1, "a@new")),
        ("lora_request", LoRARequest("a", 1, "a@old"), None),
        ("mm_features", image("cat"), image("dog")),
    ],
)
def test_api_servers_agree_on_who_shares_a_cache(config, field, one, other):
    """Left to itself, each new balancer would choose rank 0."""
    assert send(idle_balancer(config), data_parallel_rank=1, **{field: one}) == 1
    assert send(idle_balancer(config), **{field: other}) == 0
    assert send(idle_balancer(config), **{field: one}) == 1


@pytest.mark.parametrize(("invocation", "rank"), [("450,451", 1), ("10,11", 0)])
def test_an_activated_lora_shares_the_base_models_prefix(config, invocation, rank):
    guard = LoRARequest("guard", 1, f"guard@digest,{invocation}")
    send(idle_balancer(config), data_parallel_rank=1)
    assert send(idle_balancer(config), lora_request=guard) == rank
    other = range(1, 500)
    send(idle_balancer(config), other, data_parallel_rank=1, lora_request=guard)
    assert send(idle_balancer(config), other) == rank


def test_a_request_that_names_its_rank_or_reads_no_cache_is_left_alone(config):
    send(idle_balancer(config, 3), data_parallel_rank=2)
    assert send(idle_balancer(config, 3), data_parallel_rank=1) == 1
    assert send(idle_balancer(config, 3), sampling_params=SamplingParams(prompt_logprobs=1)) == 0


def test_a_burst_of_one_prompt_spreads(config):
    client = idle_balancer(config)
    ranks = [send(client) for _ in range(40)]
    assert ranks[:2] == [0, 0] and ranks.count(0) == 20
    assert client.lb_engines == [[20, 0, 0], [20, 0, 0]]


def test_it_is_off_without_prefix_caching(tiny_llama, folder):
    client = idle_balancer(make_config(tiny_llama, **SMALL, enable_prefix_caching=False))
    assert [send(client) for _ in range(4)] == [0, 1, 0, 1]
    assert not folder.exists()


def test_it_routes_alone_if_the_folder_cannot_be_written(config, folder, log):
    folder.touch()
    client = idle_balancer(config)
    send(client, data_parallel_rank=1)
    make_idle(client)
    assert send(client) == 1
    assert "cannot be written" in log.text
