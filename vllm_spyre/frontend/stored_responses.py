"""Gives each tenant its own stored responses, and tells when a background one has ended.

vLLM keeps them in dicts, under ids that a client may choose.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

from vllm_spyre.frontend.caller import current_tenant

_STORES = ("response_store", "msg_store", "event_store")


OnEnd = Callable[[str, asyncio.Task[None]], None]  # given a response's id, and its task


def divide_stores(serving: Any, on_end: OnEnd) -> None:
    for name in (*_STORES, "background_tasks"):
        getattr(serving, name)  # if vLLM has renamed it, the start must fail
        setattr(serving, name, _TenantsOwn() if name in _STORES else _Tasks(on_end))


class _TenantsOwn(MutableMapping[str, Any]):
    """A dict that holds only what the current caller's tenant has put in it."""

    def __init__(self) -> None:
        self._all: defaultdict[str | None, dict[str, Any]] = defaultdict(dict)

    @property
    def _own(self) -> dict[str, Any]:
        tenant = current_tenant()
        return self._all[tenant.name if tenant else None]

    def __getitem__(self, key: str) -> Any:
        return self._own[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._own[key] = value

    def __delitem__(self, key: str) -> None:
        del self._own[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)


class _Tasks(_TenantsOwn):
    def __init__(self, on_end: OnEnd) -> None:
        super().__init__()
        self._on_end = on_end

    def __setitem__(self, key: str, value: Any) -> None:
        value.add_done_callback(partial(self._on_end, key))  # which runs as the same tenant
        super().__setitem__(key, value)
