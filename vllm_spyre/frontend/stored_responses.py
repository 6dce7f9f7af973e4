"""Gives each tenant its own stored responses.

vLLM keeps them in dicts, under ids that a client may choose.
"""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

from vllm_spyre.frontend.caller import current_tenant

_STORES = ("response_store", "msg_store", "event_store", "background_tasks")


def divide_stores(serving: Any) -> None:
    for name in _STORES:
        getattr(serving, name)  # if vLLM has renamed it, the start must fail
        setattr(serving, name, _TenantsOwn())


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
