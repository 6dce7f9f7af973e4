"""Under data parallel, lets the prefix router choose a rank before vLLM's balancer does."""

import mmap
import os
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from vllm_spyre import host
from vllm_spyre.deployment import Deployment
from vllm_spyre.frontend.prefix_router import PrefixRouter, Prompt
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.invocation import first_adapted

logger = get_logger(__name__)


class _Routing:
    def __init__(self, router: PrefixRouter) -> None:
        self.router = router
        self._last: tuple[list[int], list[Any], Prompt] | None = None

    def prompt_of(self, request: Any) -> Prompt:
        """A request's n completions come one after another, and share its list of tokens."""
        tokens, adapter = request.prompt_token_ids, request.lora_request
        marks = [(0, request.cache_salt)]
        if adapter:
            path = adapter.lora_path
            marks.append((first_adapted(path, tokens), (adapter.lora_name, path)))
        marks += [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
        if not (self._last and self._last[0] is tokens and self._last[1] == marks):
            self._last = tokens, marks, Prompt.of(tokens, marks)
        return self._last[2]


_ROUTINGS: WeakKeyDictionary[Any, _Routing | None] = WeakKeyDictionary()


def route_by_prefix(balance: Any, client: Any, request: Any) -> Any:
    """`client` is vLLM's DPLBAsyncMPClient, and `request` an EngineCoreRequest."""
    if client not in _ROUTINGS:
        _ROUTINGS[client] = _routing_for(client)
    if not (routing := _ROUTINGS[client]):
        return balance(client, request)
    prompt = routing.prompt_of(request)
    if request.data_parallel_rank is None and not request.params.skip_reading_prefix_cache:
        rank = routing.router.choose(prompt, _loads(client))
        if rank is not None:
            request = replace(request, data_parallel_rank=rank)
            client.lb_engines[rank][0] += client.client_count  # as vLLM counts its own choices
    engine = balance(client, request)
    routing.router.note(prompt, client.core_engines.index(engine))
    return engine


def _routing_for(client: Any) -> _Routing | None:
    deployment = Deployment.stored_in(client.vllm_config.additional_config)
    if not (deployment.mode.is_paged and client.vllm_config.cache_config.enable_prefix_caching):
        return None
    return _Routing(PrefixRouter(len(client.core_engines), deployment.limits, _shared_memory))


def _loads(client: Any) -> list[float]:
    """As vLLM's balancer scores them: requests in flight, and any queue at a full cache."""
    return [
        max(client.client_count * client.engine_inflight[engine], waiting + running)
        + waiting * 6 * max(cache_usage - 0.5, 0)
        for engine, (waiting, running, cache_usage) in zip(
            client.core_engines, client.lb_engines, strict=True
        )
    ]


def _shared_memory(size: int) -> bytearray | mmap.mmap:
    """The turns of one conversation may arrive at any of the API servers."""
    if not (folder := host.server_folder()):
        return bytearray(size)
    path = Path(folder, f"prefixes-{size}")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("ab+") as file:
            # On a full disk, a write to a sparse mapped file would end the process.
            file.write(bytes(max(size - os.path.getsize(path), 0)))
            file.flush()
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        logger.warning(
            "%s cannot be written: %s. Each API server routes by the prompts that it has seen.",
            path,
            error.strerror,
        )
        return bytearray(size)
