"""vLLM's data-parallel balancer, with no engines behind it."""

from collections import Counter
from uuid import uuid4

from msgspec.structs import replace
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import DPLBAsyncMPClient


def idle_balancer(config=None, ranks=2):
    """Its engines are named by their ranks."""
    client = object.__new__(DPLBAsyncMPClient)
    client.vllm_config, client.core_engines = config, list(range(ranks))
    client.client_count, client.eng_start_index, client.streaming_reqs = 1, 0, set()
    make_idle(client)
    return client


def make_idle(client):
    client.reqs_in_flight, client.engine_inflight = {}, Counter()
    client.lb_engines = [[0, 0, 0.0] for _ in client.core_engines]


def engine_request(tokens, **fields):
    plain = EngineCoreRequest(
        uuid4().hex, list(tokens), None, SamplingParams(), None, 0, *[None] * 3
    )
    return replace(plain, **fields)
