"""Holds each HTTP request to its tenant's limits and to the queue's bound, and counts its use."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

from vllm_spyre.frontend.caller import Caller
from vllm_spyre.frontend.ledger import MINUTE, Account, Held, Kind, Ledger
from vllm_spyre.frontend.queue_bound import Demand, QueueBound
from vllm_spyre.frontend.request_budget import current_budget
from vllm_spyre.metrics.tenants import Reason, TenantMetrics

ANSWER_TOKENS = 1024  # the most that is set aside for one answer
OPEN_ANSWERS = 10  # without a max_tokens, this many requests fit in a minute's allowance
TOP_UP_TOKENS = 16  # taken at a time by an answer that outgrows what was set aside
# Nobody knows when a request will end, so these two waits are only advice.
CONCURRENCY_RETRY_SECONDS, QUEUE_RETRY_SECONDS = 1, 5
_QUEUE_FLAGS = {Held.SEQUENCES: "max_num_queued_reqs", Held.PROMPT_TOKENS: "max_num_queued_tokens"}


@dataclass(frozen=True)
class Refusal:
    status: HTTPStatus
    reason: Reason
    message: str
    retry_after: int | None = None


@dataclass(frozen=True)
class Quotas:
    """What the requests of one API server process share."""

    ledger: Ledger
    bound: QueueBound
    metrics: TenantMetrics
    count_full_queue: Callable[[str], None]  # in vLLM's own series, by the name of its flag


class Ticket:
    """One HTTP request. It counts until both its reply and its last sequence have ended."""

    def __init__(self, quotas: Quotas, caller: Caller) -> None:
        self.refusal: Refusal | None = None
        self.is_admitted = False
        self.is_overdrawn = False  # its tenant is a whole minute in debt, so its answers must end
        self.series = quotas.metrics.of(caller.client.tenant)
        self._quotas, self._ledger, self._caller = quotas, quotas.ledger, caller
        self._tokens_per_minute = caller.tenant.tokens_per_minute if caller.tenant else None
        self._account: Account | None = None
        self._held = dict.fromkeys(Held, 0)
        self._asked = Demand()  # by prompts that are still to be judged
        self._credit = 0  # tokens taken from the allowance, and not yet used
        self._parts = 0  # prompts on their way to the engine, and sequences in it
        self._unseen_prompt = 0  # the length of the first that was aborted before any output
        self._is_replying, self._is_counted = True, False

    def enter(self) -> None:
        """Takes one of the tenant's concurrent requests, or sets `refusal`."""
        tenant = self._caller.tenant
        most = tenant.max_concurrent_requests if tenant else None
        with self._ledger.locked():
            account = self._ledger.account(_kind(self._caller), self._caller.client)
            if tenant and account.row is None:
                self.refusal = _full_queue()
            elif most and self._ledger.held(account, Held.REQUESTS) >= most:
                self.refusal = self._too_many(
                    Reason.CONCURRENCY, f"{most} requests at once", CONCURRENCY_RETRY_SECONDS
                )
            else:
                self._account = account
                self._hold(Held.REQUESTS, 1)
                if tenant:
                    self._ledger.set_limit(account, self._tokens_per_minute or 0)

    def look_ahead(self, sequences: int) -> None:
        """Spares the tokenizer a request that the queue is sure to refuse."""
        if self._account and not (self.is_admitted or self.refusal):
            self.refusal = self._judge_queue(self._account, Demand(sequences))

    @asynccontextmanager
    async def adding(
        self, prompt_tokens: int, n: int, max_tokens: int | None
    ) -> AsyncIterator[None]:
        """Around each prompt's way to the engine. The caller must heed `refusal`."""
        tokens = n * prompt_tokens
        answer = ANSWER_TOKENS if max_tokens is None else min(max_tokens, ANSWER_TOKENS)
        self._asked += Demand(n, tokens, tokens, n * answer)
        self._parts += 1
        try:
            # vLLM starts a batch's prompts together, so after one pause all of them have asked.
            await asyncio.sleep(0)
            if self._asked.sequences:
                self._admit()
            yield
        finally:
            self._end_part()

    async def wait_for_verdict(self) -> None:
        """A background response has its reply ready while its prompt is being judged."""
        while self._asked.sequences and self._parts:
            await asyncio.sleep(0)

    def sequence_began(self) -> None:
        self._parts += 1

    def prompt_done(self, prompt_tokens: int, cached_tokens: int) -> None:
        self._release(Held.PROMPT_TOKENS, prompt_tokens)
        self.series.prompt_tokens.add(prompt_tokens)
        self.series.cached_tokens.add(cached_tokens)
        self._use(prompt_tokens - cached_tokens)

    def generated(self, tokens: int) -> None:
        self.series.generation_tokens.add(tokens)
        self._use(tokens)

    def prompt_aborted(self, prompt_tokens: int) -> None:
        """An engine says nothing of a prompt before its first token, so one may have been run."""
        self._release(Held.PROMPT_TOKENS, prompt_tokens)
        self._unseen_prompt = self._unseen_prompt or prompt_tokens

    def sequence_ended(self) -> None:
        self._release(Held.SEQUENCES, 1)
        self._end_part()

    def reply_ended(self) -> None:
        self._is_replying = False
        self._settle()

    def _admit(self) -> None:
        demand, self._asked = self._asked, Demand()
        if not (self._account or self.refusal):  # a background response has outlived its reply
            self.enter()
        if self.refusal or not (account := self._account):
            return
        with self._ledger.locked():
            if not self.is_admitted:
                self.refusal = self._judge(account, demand)
            elif self.is_overdrawn:  # as at a later step of a beam search
                self.refusal = self._judge_tokens(account, self._cost(demand))
            if self.refusal:
                return
            self._hold(Held.SEQUENCES, demand.sequences)
            self._hold(Held.PROMPT_TOKENS, demand.prompt_tokens)
            if not self.is_admitted:
                self._take(account, self._cost(demand))
            self.is_admitted = True

    def _judge(self, account: Account, demand: Demand) -> Refusal | None:
        """What could never be served comes first, since "try again" would be untrue of it."""
        cost, most = self._cost(demand), self._quotas.bound.prompt_tokens
        if self._tokens_per_minute and cost > self._tokens_per_minute:
            return _too_large(
                f"This request needs {cost} tokens for its prompts and answers, and its tenant may "
                f"use {self._tokens_per_minute} a minute. Split it, or lower max_tokens or n."
            )
        if demand.tokens_to_fit > max(most, 1):
            return _too_large(
                f"The server queues {most} prompt tokens at most (--max-num-queued-tokens), and "
                "this request alone has more. Split it."
            )
        return self._judge_tokens(account, cost) or self._judge_queue(account, demand)

    def _judge_tokens(self, account: Account, cost: int) -> Refusal | None:
        if not (limit := self._tokens_per_minute):
            return None
        if not (seconds := math.ceil(round(self._ledger.seconds_until(account, cost), 3))):
            return None
        return self._too_many(Reason.TOKENS, f"{limit} tokens a minute", seconds)

    def _judge_queue(self, account: Account, demand: Demand) -> Refusal | None:
        what = self._quotas.bound.lacks(self._ledger, account, self._caller.client.weight, demand)
        if what is None:
            return None
        self._quotas.count_full_queue(_QUEUE_FLAGS[what])
        return _full_queue()

    def _too_many(self, reason: Reason, limit: str, seconds: int) -> Refusal:
        message = f"Tenant {self._caller.client.tenant} may use {limit}. Try again in {seconds} s."
        return Refusal(HTTPStatus.TOO_MANY_REQUESTS, reason, message, seconds)

    def _cost(self, demand: Demand) -> int:
        answers = demand.new_tokens
        budget = current_budget.get()
        if (limit := self._tokens_per_minute) and budget and budget.max_tokens_is_open:
            answers = min(answers, limit // OPEN_ANSWERS, max(limit - demand.prompt_tokens, 0))
        return demand.prompt_tokens + answers

    def _use(self, tokens: int) -> None:
        if self._tokens_per_minute and self._account:
            self._credit -= tokens
            if self._credit < 0:
                with self._ledger.locked():
                    self._take(self._account, TOP_UP_TOKENS - self._credit)

    def _take(self, account: Account, tokens: int) -> None:
        if self._tokens_per_minute:
            self._ledger.spend(account, tokens)
            self._credit += tokens
            if tokens > 0:
                self.is_overdrawn = self._ledger.seconds_until(account, 0) >= MINUTE

    def _hold(self, what: Held, amount: int) -> None:
        if self._account:
            self._ledger.hold(self._account, what, amount)
            self._held[what] += amount

    def _release(self, what: Held, amount: int) -> None:
        self._hold(what, -min(amount, self._held[what]))

    def _end_part(self) -> None:
        self._parts -= 1
        self._settle()

    def _settle(self) -> None:
        """Once nothing of it is in the engine, a request gives back all that it has not used."""
        if self._parts or not self._account:
            return
        if owed := self._tokens_per_minute and self._unseen_prompt - self._credit:
            with self._ledger.locked():
                self._take(self._account, owed)
        self._asked, self._credit, self._unseen_prompt = Demand(), 0, 0
        for what in (Held.SEQUENCES, Held.PROMPT_TOKENS):
            self._release(what, self._held[what])
        if not self._is_replying:
            self._release(Held.REQUESTS, 1)
            self._account = None
            if self.is_admitted and not self._is_counted:
                self._is_counted = True
                self.series.requests.add(1)


def _kind(caller: Caller) -> Kind:
    if caller.tenant:
        return Kind.TENANT
    return Kind.FAIRNESS_ID if caller.has_fairness_id else Kind.REQUEST


def _full_queue() -> Refusal:
    message = f"The queue is full. Try again in {QUEUE_RETRY_SECONDS} s, or on another server."
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, Reason.QUEUE, message, QUEUE_RETRY_SECONDS)


def _too_large(message: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, Reason.INVALID, message)
