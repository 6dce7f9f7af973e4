"""With an API key or a tenants file, everything needs a key but the routes listed here.

vLLM asks for the key only under a few prefixes, and serves the same models outside them.
"""

import asyncio
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.renderers.chat_utils.chat_message import has_non_text_content

from vllm_spyre.config.tenants import Tenant
from vllm_spyre.frontend.caller import Caller, current_caller
from vllm_spyre.frontend.live_tenants import LiveTenants
from vllm_spyre.frontend.permissions import why_forbidden
from vllm_spyre.settings import read_settings

# docs/security.md has the same list.
OPEN_ROUTES = {
    ("GET", "/health"),
    ("GET", "/ready"),
    ("GET", "/ping"),
    ("POST", "/ping"),
    ("GET", "/metrics"),
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
}
_LACKS_KEY = "spyre.lacks_key"  # in a request's scope. Only an open route lets such a one in


class KeyScreen:
    """Finds who is calling, and keeps them to the routes that they may use."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        path = read_settings().tenants_file
        self._tenants = LiveTenants(path) if path else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(scope, receive, send)
            return
        headers = Headers(scope=scope)
        tenant = self._tenant_of(headers)
        scope[_LACKS_KEY] = not tenant if self._tenants else self._lacks_api_key(scope)
        current_caller.set(Caller.of(tenant, headers))
        await (_refusal(scope, tenant) or self.app)(scope, receive, send)

    async def _run_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._tenants:
            await self.app(scope, receive, send)
            return
        try:
            self._tenants.load()
        except Exception as error:  # uvicorn would assume that we have no lifespan
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        following = asyncio.create_task(self._tenants.follow())
        try:
            await self.app(scope, receive, send)
        finally:
            following.cancel()

    def _tenant_of(self, headers: Headers) -> Tenant | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._tenants and scheme.lower() == "bearer":
            return self._tenants.current.with_key(key)
        return None

    def _lacks_api_key(self, scope: Scope) -> bool:
        keys = [key for key in scope["app"].state.args.api_key or [envs.VLLM_API_KEY] if key]
        guard = AuthenticationMiddleware(self.app, keys)
        return bool(keys) and not guard.verify_token(Headers(scope=scope))


def refuse_media_without_key(scope: Scope, body: dict[str, Any]) -> None:
    """To count the tokens of an image, /tokenize would fetch and decode it."""
    if scope.get(_LACKS_KEY) and has_non_text_content(body.get("messages")):
        raise HTTPException(401, "Messages that hold more than text need the API key.")


def _refusal(scope: Scope, tenant: Tenant | None) -> JSONResponse | None:
    method, route = scope.get("method", ""), get_route_path(scope).removesuffix("/")
    method = "GET" if method == "HEAD" else method
    if (method, route) in OPEN_ROUTES or _is_preflight(scope):
        return None
    if scope[_LACKS_KEY]:
        return JSONResponse({"error": "Unauthorized"}, 401)
    if tenant and (reason := why_forbidden(tenant, method, route)):
        status = HTTPStatus.FORBIDDEN
        error = create_error_response(reason, status.phrase, status)
        return JSONResponse(error.model_dump(), status)
    return None


def _is_preflight(scope: Scope) -> bool:
    """A browser's preflight has no key. The CORS middleware answers it."""
    if scope.get("method") != "OPTIONS":
        return False
    headers = Headers(scope=scope)
    return "origin" in headers and "access-control-request-method" in headers
