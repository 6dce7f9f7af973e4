"""With an API key set, everything needs it but the routes listed here.

vLLM asks for the key only under a few prefixes, and serves the same models outside them.
"""

from typing import Any

from fastapi import HTTPException
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.renderers.chat_utils.chat_message import has_non_text_content

from vllm_spyre.frontend.caller import Caller, current_caller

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
_LACKS_KEY = "spyre.lacks_key"  # in the scope of a request that an open route let in


class KeyScreen:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and self._lacks_key(scope):
            if not _is_open(scope):
                await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
                return
            scope[_LACKS_KEY] = True
        if scope["type"] != "lifespan":
            current_caller.set(Caller.of(None, Headers(scope=scope)))
        await self.app(scope, receive, send)

    def _lacks_key(self, scope: Scope) -> bool:
        keys = [key for key in scope["app"].state.args.api_key or [envs.VLLM_API_KEY] if key]
        guard = AuthenticationMiddleware(self.app, keys)
        return bool(keys) and not guard.verify_token(Headers(scope=scope))


def refuse_media_without_key(scope: Scope, body: dict[str, Any]) -> None:
    """To count the tokens of an image, /tokenize would fetch and decode it."""
    if scope.get(_LACKS_KEY) and has_non_text_content(body.get("messages")):
        raise HTTPException(401, "Messages that hold more than text need the API key.")


def _is_open(scope: Scope) -> bool:
    method, headers = scope.get("method"), Headers(scope=scope)
    if method == "OPTIONS":  # A browser's preflight has no key. The CORS middleware answers it.
        return "origin" in headers and "access-control-request-method" in headers
    route = get_route_path(scope).removesuffix("/")
    return ("GET" if method == "HEAD" else method, route) in OPEN_ROUTES
