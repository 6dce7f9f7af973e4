"""Who a request is for. The scheduler shares the card between clients."""

from collections.abc import Mapping
from dataclasses import dataclass

_NAME, _WEIGHT, _TENANT = "spyre-client", "spyre-weight", "spyre-tenant"


@dataclass(frozen=True)
class Client:
    """A tenant, a fairness id or one HTTP request. The default is the one caller of LLM(...).

    It travels in a request's trace headers, which reach the scheduler and come back with each
    output. vLLM takes only the W3C headers from HTTP, so a sender cannot forge these.
    """

    name: str = ""
    weight: float = 1.0
    tenant: str | None = None

    @classmethod
    def for_tenant(cls, tenant: str, weight: float = 1.0) -> "Client":
        return cls(f"tenant {tenant}", weight, tenant)

    @classmethod
    def from_headers(cls, headers: Mapping[str, str] | None) -> "Client":
        headers = headers or {}
        return cls(headers.get(_NAME, ""), float(headers.get(_WEIGHT, 1)), headers.get(_TENANT))

    def as_headers(self) -> dict[str, str]:
        if self.tenant is None:
            return {_NAME: self.name}
        return {_NAME: self.name, _WEIGHT: repr(self.weight), _TENANT: self.tenant}
