"""What one HTTP request may cost, over all the sequences that it starts.

Tokens are known only once vLLM has parsed the request and tokenized its prompts. So the screen
opens a budget, and admission charges each prompt to it.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind, SamplingParams


@dataclass(frozen=True)
class Allowance:
    most: int
    what: str
    fix: str


PROMPT_TOKENS = Allowance(2**21, "prompt tokens, each counted n times", "Split it, or lower n.")
TOKENIZED = Allowance(PROMPT_TOKENS.most, "prompt tokens", "Split it.")
NEW_TOKENS = Allowance(2**22, "new tokens", "Lower max_tokens or n, or send fewer prompts.")
_FEWER = "Lower logprobs, top_logprobs, prompt_logprobs, max_tokens or n, or send fewer prompts."
_OR_STREAM = f"{_FEWER} A stream may hold more."
# The event loop builds a reply in one go, and an entry of a chat costs it three times as much.
LOGPROBS = Allowance(2**18, "logprobs", _FEWER)
CHAT_LOGPROBS = Allowance(90_000, "logprobs of a chat", _OR_STREAM)
STREAMED_LOGPROBS = Allowance(2**20, "streamed logprobs", _FEWER)
EVENT_LOGPROBS = 2**15  # of the tokens that `stream_interval` puts in one event
BEAM_CANDIDATES = Allowance(2**18, "candidates of a beam search", "Lower n or max_tokens.")
FLOATS = Allowance(2**22, "numbers in its vectors", "Send less input, or ask for base64.")
PACKED_FLOATS = Allowance(2**24, "numbers in its vectors", "Send less input.")


@dataclass
class Budget:
    prompts: int = 1  # that are still to be charged
    is_batch: bool = False
    queue_places: int | None = None  # --max-num-queued-reqs
    queue_tokens: int | None = None  # --max-num-queued-tokens
    cache_salt: str | None = None
    is_chat: bool = False
    is_responses: bool = False  # /v1/responses, whose streams end with the whole reply
    max_tokens_is_open: bool = False
    given: set[str] = field(default_factory=set)  # the fields that the client set
    wants_floats: bool = False  # as JSON numbers
    openings: set[str] = field(default_factory=set)  # of its long texts, which no refusal repeats
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _spent: Counter[Allowance] = field(default_factory=Counter)
    _pooled: int = 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """vLLM starts all the prompts of a batch at once. Other clients run between any two."""
        async with self._turn:
            await asyncio.sleep(0)
            yield

    def too_many_for_the_queue(self, sequences: int) -> str | None:
        """vLLM would answer "try again later", though not even an empty queue could take them."""
        if self.queue_places is None or sequences <= max(self.queue_places, 1):
            return None
        return (
            f"The server queues {self.queue_places} sequences at most (--max-num-queued-reqs), "
            "and each input counts n times. Split the request, or lower n."
        )

    def charge_tokenizer(self, length: int) -> None:
        """The routes that only render prompts never reach admission."""
        self._charge(TOKENIZED, length)

    def charge_pooling(self, params: PoolingParams, length: int, width: int) -> None:
        vectors = length if params.task in ("token_embed", "token_classify") else 1
        self._pooled += 1  # an embedder scores a query as one more input
        if problem := self.too_many_for_the_queue(self._pooled):
            raise VLLMValidationError(problem)
        self._check_queued_tokens()
        self._charge(PROMPT_TOKENS, length)
        self._charge(FLOATS if self.wants_floats else PACKED_FLOATS, vectors * width)

    def charge_generation(self, params: SamplingParams, length: int, vocab_size: int) -> None:
        """Lowers an open max_tokens, or that of one chat, to what the budget affords."""
        if is_beam_step(params):  # each step sends the prompts again, so only its candidates count
            self._charge(
                BEAM_CANDIDATES, len(params.allowed_token_ids or ()) or params.logprobs or 0
            )
            return
        if self.is_batch:
            self._check_queued_tokens()
        self._charge(PROMPT_TOKENS, params.n * length)
        self._charge(LOGPROBS, params.n * length * _entries(params.prompt_logprobs, vocab_size))
        if params.prompt_logprob_token_ids is not None:
            self._charge(PACKED_FLOATS, params.n * params.prompt_logprob_token_ids.size)
        per_token = {NEW_TOKENS: params.n}
        if entries := _entries(params.num_logprobs, vocab_size):
            per_token[self._logprobs_of(params)] = params.n * entries
        # Chat clients send a high max_tokens by habit, and mostly stop long before it.
        if self.max_tokens_is_open or (self.is_chat and params.n == self.prompts == 1):
            share = min(self._left(a) // (cost * self.prompts) for a, cost in per_token.items())
            params.max_tokens = min(params.max_tokens or share, max(share, params.min_tokens, 1))
        for allowance, cost in per_token.items():
            self._charge(allowance, cost * params.max_tokens)
        if STREAMED_LOGPROBS in per_token:
            _check_event(min(params.stream_interval or 1, params.max_tokens), entries)
        self.prompts = max(self.prompts - 1, 1)

    def _check_queued_tokens(self) -> None:
        """vLLM takes a prompt of any length, as long as those before it are below the limit."""
        if self.queue_tokens and self._spent[PROMPT_TOKENS] >= self.queue_tokens:
            raise VLLMValidationError(
                f"The server queues {self.queue_tokens} prompt tokens at most "
                "(--max-num-queued-tokens), and this request alone has more. Split it."
            )

    def _logprobs_of(self, params: SamplingParams) -> Allowance:
        if params.output_kind == RequestOutputKind.DELTA and not self.is_responses:
            return STREAMED_LOGPROBS
        return CHAT_LOGPROBS if self.is_chat else LOGPROBS

    def _left(self, allowance: Allowance) -> int:
        return allowance.most - self._spent[allowance]

    def _charge(self, allowance: Allowance, amount: int) -> None:
        self._spent[allowance] += amount
        if self._left(allowance) < 0:
            raise VLLMValidationError(
                f"A request may take {allowance.most} {allowance.what}. {allowance.fix}"
            )


def _check_event(tokens: int, entries: int) -> None:
    if tokens > 1 and tokens * entries > EVENT_LOGPROBS:
        raise VLLMValidationError(
            f"An event of a stream may hold {EVENT_LOGPROBS} logprobs. Lower stream_interval."
        )


def is_beam_step(params: SamplingParams) -> bool:
    wants_prompt = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    return params.max_tokens == params.n == 1 and not (params.detokenize or wants_prompt)


def _entries(alternatives: int | None, vocab_size: int) -> int:
    """At one position: the token itself, and what its list costs even when it is empty."""
    if alternatives is None:
        return 0
    return 1 + (vocab_size if alternatives == -1 else max(alternatives, 1))


# Tasks inherit it from the screen. LLM(...) has none: its caller waits on nobody else.
current_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def current_salt() -> str | None:
    """As the client sent it, whether or not vLLM's route passes it on."""
    budget = current_budget.get()
    return budget.cache_salt if budget else None
