"""The tenants file: who may use the server, and how much of it."""

import msgspec


class Tenant(msgspec.Struct, frozen=True):
    name: str
    weight: float = 1.0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
