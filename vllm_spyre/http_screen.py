"""ASGI middleware for what vLLM's routes leave unguarded, unbounded, or answer with a 500."""

import json
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from vllm_spyre.http_errors import name_the_field

MAX_ITEMS = 16384  # in a list of inputs, documents or messages, and of n x prompts
_KEYLESS_POSTS = ("/ping", "/tokenize", "/detokenize")  # they never reach the engine


class KeyScreen:
    """vLLM asks for its API key under /v1, and serves the same models at /invocations or /score."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and not self._may_pass(scope):
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _may_pass(self, scope: Scope) -> bool:
        keys = [key for key in scope["app"].state.args.api_key or [envs.VLLM_API_KEY] if key]
        if not keys or scope["path"].removeprefix(scope.get("root_path") or "") in _KEYLESS_POSTS:
            return True
        return AuthenticationMiddleware(self.app, keys).verify_token(Headers(scope=scope))


class BodyScreen:
    """Looks at a body as its route reads it, so that vLLM's handlers word the refusal."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()
        sent: set[str] = set()
        refusal: Message = {}  # its head, held until the length of its body is known

        async def screened() -> Message:
            message = await receive()
            if message["type"] != "http.request":
                return message
            body.extend(message.get("body", b""))
            if 0 < (limit := envs.VLLM_HTTP_MAX_REQUEST_BODY_SIZE) < len(body):
                raise HTTPException(413, f"The body is over {limit} bytes. Split the request.")
            if not message.get("more_body"):
                fields = _parse(body)
                if fault := _find_fault(fields):
                    raise HTTPException(400, fault)
                sent.update(name for name, value in fields.items() if value is not None)
                body.clear()  # a stream may last for minutes
            return message

        async def reworded(message: Message) -> None:
            if message.get("status") == 400:
                refusal.update(message)
                return
            if refusal:
                if not message.get("more_body"):
                    message["body"] = name_the_field(message.get("body", b""), sent)
                    MutableHeaders(scope=refusal)["content-length"] = str(len(message["body"]))
                await send(dict(refusal))
                refusal.clear()
            await send(message)

        await self.app(scope, screened, reworded)


def _parse(body: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}  # vLLM says what is wrong
    return fields if isinstance(fields, dict) else {}


def _find_fault(fields: dict[str, Any]) -> str | None:
    if not isinstance(fields.get("structured_outputs"), dict | None):
        return 'structured_outputs must be an object, such as {"regex": "[0-9]+"}.'
    if not isinstance(fields.get("messages", []), list):
        return 'messages must be a list, such as [{"role": "user", "content": "Hello"}].'
    for name, value in fields.items():
        if _count(value) > MAX_ITEMS:
            return f"{name!a} may hold {MAX_ITEMS} items at most. Split the request."
        try:
            json.dumps([name, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return f"{name!a} holds half of a Unicode character. Send whole ones."
        except RecursionError:
            return f"{name!a} is nested too deeply."
    if isinstance(n := fields.get("n"), int) and n * _count(fields.get("prompt")) > MAX_ITEMS:
        return f"n times the number of prompts may be {MAX_ITEMS} at most. Split the request."
    return None


def _count(value: Any) -> int:
    """A list of token ids is one item."""
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    return len(value) if is_batch else 1
