"""How much the server queues, and who still gets in once it is full."""

import math
from dataclasses import dataclass

from vllm_spyre.frontend.body_limits import MAX_SEQUENCES
from vllm_spyre.frontend.ledger import Account, Held, Kind, Ledger
from vllm_spyre.frontend.request_budget import PROMPT_TOKENS

LARGEST_REQUESTS = 4  # that the queue holds by default
# How far past the bound light clients may fill it. A flood of one kind leaves room for the next.
CEILINGS = {Kind.REQUEST: 1.5, Kind.FAIRNESS_ID: 1.75, Kind.TENANT: 2}


@dataclass(frozen=True)
class Demand:
    """What a request adds to the queue."""

    sequences: int = 0
    prompt_tokens: int = 0  # with each prompt counted n times
    last_prompt_tokens: int = 0
    new_tokens: int = 0  # that are set aside for its answers

    def __add__(self, later: "Demand") -> "Demand":
        return Demand(
            self.sequences + later.sequences,
            self.prompt_tokens + later.prompt_tokens,
            later.last_prompt_tokens,
            self.new_tokens + later.new_tokens,
        )

    @property
    def tokens_to_fit(self) -> int:
        """As in vLLM, a prompt of any length fits while those before it are below the bound."""
        return self.prompt_tokens - self.last_prompt_tokens + 1


@dataclass(frozen=True)
class QueueBound:
    sequences: int
    prompt_tokens: int

    @classmethod
    def of_flags(cls, sequences: int | None, prompt_tokens: int | None) -> "QueueBound":
        return cls(
            LARGEST_REQUESTS * MAX_SEQUENCES if sequences is None else sequences,
            LARGEST_REQUESTS * PROMPT_TOKENS.most if prompt_tokens is None else prompt_tokens,
        )

    def lacks(self, ledger: Ledger, account: Account, weight: float, demand: Demand) -> Held | None:
        """What the queue has no room for, if anything."""
        for what, bound, to_fit, amount in (
            (Held.SEQUENCES, self.sequences, demand.sequences, demand.sequences),
            (Held.PROMPT_TOKENS, self.prompt_tokens, demand.tokens_to_fit, demand.prompt_tokens),
        ):
            totals = ledger.totals(what)
            if sum(totals) + to_fit <= bound:
                continue
            share = ledger.held(account, what) + amount
            # A client takes no more than the room that it finds, so some is left for lighter ones.
            if share > math.ceil(CEILINGS[account.kind] * bound) - sum(totals):
                return what
            # Beside a tenant or a fairness id, all the clients of a cheaper kind count as one.
            if share / weight >= max([ledger.heaviest(what), *totals[: account.kind]]):
                return what
        return None
