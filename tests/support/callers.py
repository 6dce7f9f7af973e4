"""Runs front-end code as the key screen would have it run for a tenant."""

from contextlib import contextmanager

from starlette.datastructures import Headers

from vllm_spyre.frontend.caller import Caller, current_caller


@contextmanager
def as_tenant(tenant):
    token = current_caller.set(Caller.of(tenant, Headers()))
    try:
        yield
    finally:
        current_caller.reset(token)
