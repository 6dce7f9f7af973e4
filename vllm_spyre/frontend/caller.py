"""Who sent the HTTP request that is being served."""

import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import blake2b

from starlette.datastructures import Headers

from vllm_spyre.config.tenants import Tenant
from vllm_spyre.scheduler.clients import Client

FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")


@dataclass(frozen=True)
class Caller:
    client: Client
    tenant: Tenant | None = None
    has_fairness_id: bool = False

    @classmethod
    def of(cls, tenant: Tenant | None, headers: Headers) -> "Caller":
        if tenant:
            return cls(Client.for_tenant(tenant.name, tenant.weight), tenant)
        if fairness_id := next(filter(None, map(headers.get, FAIRNESS_HEADERS)), None):
            # A digest, since the name goes with every token and a header may be long.
            digest = blake2b(fairness_id.encode(), digest_size=8).hexdigest()
            return cls(Client(f"id {digest}"), has_fairness_id=True)
        return cls(Client(f"request {secrets.token_hex(8)}"))


# Tasks inherit it from the key screen. LLM(...) and run-batch have none.
current_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def current_tenant() -> Tenant | None:
    caller = current_caller.get()
    return caller.tenant if caller else None


def within_tenant(salt: str | None) -> str | None:
    """The salt under which to cache what a client sends with `salt`. Every cache must use it."""
    tenant = current_tenant()
    return tenant.salt(salt) if tenant else salt
