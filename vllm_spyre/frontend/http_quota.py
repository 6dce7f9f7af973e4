"""ASGI middleware that gives each request its ticket, and sends and counts the refusals."""

import asyncio
import logging
from collections import deque
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import Any

import psutil
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_spyre import host
from vllm_spyre.errors import ConfigError
from vllm_spyre.frontend.caller import current_caller
from vllm_spyre.frontend.ledger import Ledger
from vllm_spyre.frontend.queue_bound import QueueBound
from vllm_spyre.frontend.quota import Quotas, Refusal, Ticket
from vllm_spyre.metrics.tenants import Reason, TenantMetrics

_REASON = "spyre.refusal"  # in the scope of a request that its ticket refused
_REASONS = {401: Reason.UNAUTHORIZED, 403: Reason.FORBIDDEN}
_REASONS |= dict.fromkeys((400, 413, 422), Reason.INVALID)
# These log a traceback for any error, so a flood of refusals would fill the log.
_NOISY_ROUTES = ("anthropic.api_router", "anthropic.serving", "cohere.api_router", "cohere.serving")


def open_quotas(client: Any) -> Quotas:
    """`client` is vLLM's AsyncLLM."""
    for name in _NOISY_ROUTES:
        logging.getLogger(f"vllm.entrypoints.{name}").addFilter(_is_not_of_a_refusal)
    queue, core = client.scheduler_config, client.engine_core
    return Quotas(
        _shared_ledger(core.client_index, core.client_count) if core.client_count > 1 else Ledger(),
        QueueBound.of_flags(queue.max_num_queued_reqs, queue.max_num_queued_tokens),
        TenantMetrics(host.server_folder(), client.model_config.served_model_name),
        client._record_admission_rejection,
    )


def _is_not_of_a_refusal(record: logging.LogRecord) -> bool:
    exchange = current_exchange.get()
    return not (exchange and exchange.ticket.refusal)


def _shared_ledger(process: int, processes: int) -> Ledger:
    """It is named after the launcher, since the folder may hold the files of an earlier server."""
    launcher, folder = psutil.Process(psutil.Process().ppid()), host.server_folder() or ""
    file = Path(folder, f"ledger-{launcher.pid}-{launcher.create_time():.0f}")
    try:
        return Ledger(file, process, processes)
    except OSError as error:
        raise ConfigError(
            f"The API servers cannot share their queue's counts in {folder}: {error.strerror}. "
            "Make room there, or set PROMETHEUS_MULTIPROC_DIR to an empty folder elsewhere."
        ) from None


class RefusalCounter:
    """Lies outside the key screen, so that it sees those refusals too."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        quotas = _quotas_of(scope) if scope["type"] == "http" else None

        async def count_and_send(message: Message) -> None:
            status = message.get("status")
            if quotas and status and (reason := scope.get(_REASON) or _REASONS.get(status)):
                caller = current_caller.get()
                quotas.metrics.of(caller.client.tenant if caller else None).refusals[reason].add(1)
            await send(message)

        current_caller.set(None)  # a request may inherit the context of its connection's last one
        await self.app(scope, receive, count_and_send)


class QuotaScreen:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_exchange.set(None)
        caller = current_caller.get()
        if not (caller and _brings_work(scope) and (quotas := _quotas_of(scope))):
            await self.app(scope, receive, send)
            return
        exchange = Exchange(Ticket(quotas, caller), scope, receive, send)
        current_exchange.set(exchange)
        await exchange.run(self.app)


def _quotas_of(scope: Scope) -> Quotas | None:
    """An app has none if it only renders, or if it is mounted without its lifespan."""
    return getattr(scope["app"].state, "quotas", None)


def _brings_work(scope: Scope) -> bool:
    """A tenant at its limit can still read and cancel its responses, or resume the engine."""
    if scope.get("method") != "POST" or scope["path"].endswith("/cancel"):
        return False
    headers = Headers(scope=scope)
    return headers.get("content-length", "0") != "0" or "transfer-encoding" in headers


class Exchange:
    """vLLM begins a stream before it queues its prompts. Its head waits here for the verdict."""

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        self.ticket = ticket
        self._scope, self._receive, self._send = scope, receive, send
        self._unsent: deque[Message] = deque()
        self._sending = asyncio.Lock()
        self._has_begun = False
        self._route: asyncio.Timeout | None = None  # to end it by

    async def run(self, app: ASGIApp) -> None:
        try:
            self.ticket.enter()
            if not self.ticket.refusal:
                async with asyncio.timeout(None) as self._route:
                    await app(self._scope, self._receive, self.send)
        except Exception:
            if not self._refusal:
                raise
        finally:
            self._route = None
            self.ticket.reply_ended()
        if refusal := self._refusal:
            await self._refuse(refusal)

    @property
    def _refusal(self) -> Refusal | None:
        return None if self._has_begun else self.ticket.refusal

    async def send(self, message: Message) -> None:
        self._unsent.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            await self.ticket.wait_for_verdict()
            self.ticket.reply_ended()  # first, since its client may send the next one at once
        elif not (self._has_begun or self.ticket.is_admitted or self._refusal):
            return
        await self.flush()

    async def flush(self) -> None:
        if self._refusal and self._unsent and self._route:
            self._route.reschedule(0)  # a background stream would wait for its events for ever
            self._route = None
        async with self._sending:
            while self._unsent and not self._refusal:
                self._has_begun = True
                await self._send(self._unsent.popleft())

    async def _refuse(self, refusal: Refusal) -> None:
        """In place of whatever the route made of it, but with its headers, as for CORS."""
        status = refusal.status
        headers = MutableHeaders(raw=list(self._unsent[0]["headers"]) if self._unsent else [])
        del headers["content-length"], headers["content-type"]
        if refusal.retry_after:
            headers["retry-after"] = str(refusal.retry_after)
        kind = "BadRequestError" if status is HTTPStatus.BAD_REQUEST else status.phrase
        error = {"message": refusal.message, "type": kind, "param": None, "code": status.value}
        self._scope[_REASON] = refusal.reason
        reply = JSONResponse({"error": error}, status, headers)
        await reply(self._scope, self._receive, self._send)


# Tasks inherit it from the screen, as does the one that runs a background response.
current_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
