"""ASGI middleware for what vLLM's routes leave unguarded, unbounded, or answer with a 500."""

import asyncio
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from starlette._utils import get_route_path
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.generate.base.serving import PRIORITY_HEADER
from vllm.entrypoints.serve import create_error_response

from vllm_spyre.deployment import Deployment
from vllm_spyre.frontend.api_key import refuse_media_without_key
from vllm_spyre.frontend.body_limits import judge, priority_of
from vllm_spyre.frontend.body_size import BodyError, parse
from vllm_spyre.frontend.caller import current_tenant
from vllm_spyre.frontend.permissions import why_too_urgent
from vllm_spyre.frontend.refusals import word_refusal
from vllm_spyre.frontend.request_budget import Budget, current_budget

_SMALL_BODY = 2**14  # bytes, which are judged sooner than a thread would start on them

_FIXED_WEIGHTS = "weights are fixed at start-up. Restart the server to change them"
# vLLM would pause, drain or resize the engine before it found that these cannot work.
_UNSERVED_ROUTES = {
    "/scale_elastic_ep": "restart the server with another --data-parallel-size",
    "/sleep": "no known call frees a card's memory. /pause stops the engine",
    "/release_kv_cache_memory": "the KV cache is fixed at start-up",
    "/init_weight_transfer_engine": _FIXED_WEIGHTS,
    "/start_weight_update": _FIXED_WEIGHTS,
    "/start_draft_weight_update": _FIXED_WEIGHTS,
    "/update_weights": _FIXED_WEIGHTS,
    "/finish_weight_update": _FIXED_WEIGHTS,
}
_ADAPTER_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class BodyScreen:
    """Bounds what a request may cost."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif reason := _why_unserved(route := get_route_path(scope), scope):
            error = create_error_response(f"{route} is not supported: {reason}.")
            await JSONResponse(error.model_dump(), 400)(scope, receive, send)
        else:
            if route == scope["app"].openapi_url:  # it takes seconds to build, and is then kept
                await asyncio.to_thread(scope["app"].openapi)
            exchange = _Exchange(scope, receive, send)
            current_budget.set(exchange.budget)
            await exchange.run(self.app)


class _Exchange:
    """Looks at a body as its route reads it, and words the refusal as vLLM does."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.budget = _open_budget(scope)
        self._scope, self._receive, self._send = scope, receive, send
        self._body = bytearray()
        self._fields: list[str] = []  # those that the client set
        self._refusal: Message = {}  # its head, held until the length of its body is known
        self._objection: HTTPException | None = None  # to the body
        self._headers = MutableHeaders()  # that inner middleware gave its reply, as for CORS

    async def run(self, app: ASGIApp) -> None:
        """Inner middleware, such as that of Cohere's API, makes another error of an objection."""
        try:
            await app(self._scope, self.receive, self.send)
        except Exception:
            if not self._objection:
                raise
        if self._objection:
            status = HTTPStatus(self._objection.status_code)
            error = create_error_response(self._objection.detail, status.phrase, status)
            del self._headers["content-length"]
            reply = JSONResponse(error.model_dump(), status, self._headers)
            await reply(self._scope, self._receive, self._send)

    async def receive(self) -> Message:
        try:
            return await self._receive_and_judge()
        except HTTPException as objection:
            self._objection = objection
            raise

    async def _receive_and_judge(self) -> Message:
        message = await self._receive()
        if message["type"] != "http.request":
            return message
        self._body.extend(message.get("body", b""))
        if 0 < (limit := envs.VLLM_HTTP_MAX_REQUEST_BODY_SIZE) < len(self._body):
            raise HTTPException(413, f"The body is over {limit} bytes. Split the request.")
        if not message.get("more_body"):
            if len(self._body) <= _SMALL_BODY:
                self._judge()
            else:
                await asyncio.to_thread(self._judge)
        return message

    def _judge(self) -> None:
        body, self._body = bytes(self._body), bytearray()  # a stream may last for minutes
        state = self._scope["app"].state
        context = state.vllm_config.model_config.max_model_len
        try:
            fields = parse(body)
            refuse_media_without_key(self._scope, fields)
            _refuse_too_urgent(self._scope, fields)
            judge(fields, context, self.budget, state.args.enable_prompt_token_ids)
        except BodyError as error:
            raise HTTPException(400, str(error)) from None
        self._fields = [name for name, value in fields.items() if value is not None]
        nested = fields.get("sampling_params")  # as /inference/v1/generate has them
        self.budget.given = {*self._fields, *(nested if isinstance(nested, dict) else ())}

    async def send(self, message: Message) -> None:
        if self._objection:
            self._headers.raw.extend(message.get("headers", ()))
            return
        if message.get("status") == 500 and self._blames_an_adapter():
            message["status"] = 400
        if message.get("status") == 400:
            self._refusal.update(message)
            return
        if self._refusal:
            if not message.get("more_body"):
                message["body"] = word_refusal(message.get("body", b""), self._fields)
                MutableHeaders(scope=self._refusal)["content-length"] = str(len(message["body"]))
            await self._send(dict(self._refusal))
            self._refusal.clear()
        await self._send(message)

    def _blames_an_adapter(self) -> bool:
        """vLLM answers a bad adapter with a 500."""
        is_load = get_route_path(self._scope) == _ADAPTER_ROUTES[0]
        return is_load and not self._scope["app"].state.engine_client.errored


def _refuse_too_urgent(scope: Scope, body: dict[str, Any]) -> None:
    has_priorities = scope["app"].state.vllm_config.scheduler_config.policy == "priority"
    if not (has_priorities and (tenant := current_tenant())):
        return
    asked = [priority_of(body)]
    with suppress(ValueError):  # vLLM ignores a header that is not a number
        asked.append(int(Headers(scope=scope).get(PRIORITY_HEADER, "")))
    for priority in asked:
        if reason := why_too_urgent(tenant, priority):
            raise HTTPException(403, reason)


def _open_budget(scope: Scope) -> Budget:
    if scope["path"].endswith(("/render", "/derender")):  # these queue nothing
        return Budget()
    queue = scope["app"].state.vllm_config.scheduler_config
    return Budget(queue_places=queue.max_num_queued_reqs, queue_tokens=queue.max_num_queued_tokens)


def _why_unserved(route: str, scope: Scope) -> str | None:
    if route not in _ADAPTER_ROUTES:
        return _UNSERVED_ROUTES.get(route)
    deployment = Deployment.stored_in(scope["app"].state.vllm_config.additional_config)
    if deployment.backend.compiles:
        return "on the card's path, adapters are compiled in. Restart with other --lora-modules"
    if not (deployment.adapters and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING):
        return "it needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    return None
