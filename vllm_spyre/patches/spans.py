"""Names the tenant in each request's OpenTelemetry span."""

from contextvars import ContextVar
from typing import Any

from vllm_spyre.scheduler.clients import Client

ATTRIBUTE = "spyre.tenant"
# One task ends the spans of all requests, so its caller says nothing of theirs.
_tenant: ContextVar[str | None] = ContextVar("traced_tenant", default=None)


def note_tenant(trace: Any, processor: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    token = _tenant.set(Client.from_headers(output.trace_headers).tenant)
    try:
        trace(processor, output, *args, **kwargs)
    finally:
        _tenant.reset(token)


def add_tenant(make_span: Any, *args: Any, **kwargs: Any) -> Any:
    if tenant := _tenant.get():
        kwargs["attributes"] = {**kwargs["attributes"], ATTRIBUTE: tenant}
    return make_span(*args, **kwargs)
