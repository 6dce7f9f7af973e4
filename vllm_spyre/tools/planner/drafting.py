"""A drafter that is known only by its figures. The engine's own budget chooses its depth.

Each draft is one more row of a decode call, and is accepted at random, with a fixed seed. The card
waits while drafts are made, which adds to latency but not to card time. Prompts are read beside the
card's calls. Each token of a step counts the whole pause before that step as its gap.

The engine also guesses ahead, stops at a doubtful guess and tries n-grams first, so the modelled
gain is on the low side. N-grams alone are a best case: they take no time, and always find a match.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from vllm_spyre.deployment import Costs
from vllm_spyre.shapes import PagedLimits
from vllm_spyre.speculation.budget import best_plan
from vllm_spyre.speculation.model import MOST_LAG
from vllm_spyre.tools.planner.calls import PagedCostModel


@dataclass(frozen=True)
class DrafterFigures:
    acceptance: float  # the chance that a draft is accepted, if all before it are
    tokens_per_second: float = inf  # for one text
    prompt_tokens_per_second: float = inf
    max_model_len: float = inf

    def round_seconds(self, texts: int) -> float:
        """One more draft for each text. A further row costs as much as a token of a prompt."""
        return 1 / self.tokens_per_second + (texts - 1) / self.prompt_tokens_per_second


@dataclass(slots=True)
class _Text:
    length: int
    max_len: int
    lag: float  # the tokens that the drafter has yet to read
    hits: list[bool]  # whether it would guess each token to come, from the last one back
    drafts: int = 0  # in its next step


class ModelledDrafter:
    def __init__(self, figures: DrafterFigures, limits: PagedLimits, costs: Costs) -> None:
        self._figures, self._limits = figures, limits
        self._cost_model = PagedCostModel(limits, costs)
        self._texts: dict[str, _Text] = {}

    def add(self, text_id: str, length: int, cached: int, max_len: int, to_come: int) -> None:
        """The id seeds its hits, so a request has the same luck under every schedule."""
        hits = np.random.default_rng(int(text_id)).random(to_come) < self._figures.acceptance
        lag = length - cached if self._figures.prompt_tokens_per_second < inf else 0
        self._texts[text_id] = _Text(length, max_len, lag, hits.tolist())

    def remove(self, text_id: str) -> None:
        self._texts.pop(text_id, None)

    def accepted(self, text_id: str, drafts: int) -> int:
        """How many of a step's drafts are right. The answer's last token counts as the target's."""
        hits = self._texts[text_id].hits
        hits = hits[-1 : max(len(hits) - 1 - drafts, 0) : -1]
        return [*hits, False].index(False)

    def note_tokens(self, text_id: str, count: int) -> None:
        text = self._texts[text_id]
        del text.hits[-count:]
        if not text.drafts and self._figures.prompt_tokens_per_second < inf:
            text.lag += count
        text.length, text.drafts = text.length + count, 0

    def read_for(self, seconds: float) -> None:
        """Catches up beside a call of the card, if drafts could pay. The nearest text is first."""
        served = [text for text in self._texts.values() if self._room(text)]
        lagging = [text for text in served if text.lag]
        if lagging and self._depth(served, round_seconds=0):
            tokens = seconds * self._figures.prompt_tokens_per_second
            for text in sorted(lagging, key=lambda text: text.lag):
                read = min(text.lag, tokens)
                text.lag, tokens = text.lag - read, tokens - read

    def propose(self, ids: Collection[str]) -> tuple[dict[str, int], float]:
        """How many drafts these texts get, and the seconds for which the card waits for them."""
        texts = {text_id: self._texts[text_id] for text_id in ids}
        ready = [text for text in texts.values() if text.lag <= MOST_LAG and self._room(text)]
        if not (ready and (depth := self._depth(ready, self._figures.round_seconds(len(ready))))):
            return {}, 0.0
        for text in ready:
            text.drafts, text.lag = min(depth, self._room(text)), 0
        rounds = (sum(text.drafts > done for text in ready) for done in range(depth))
        seconds = sum(self._figures.round_seconds(rows) for rows in rounds if rows)
        return {text_id: text.drafts for text_id, text in texts.items() if text.drafts}, seconds

    def _room(self, text: _Text) -> int:
        """For drafts: the step adds one token of its own."""
        return int(max(min(text.max_len - 1, self._figures.max_model_len) - text.length, 0))

    def _depth(self, drafted: Sequence[_Text], round_seconds: float) -> int:
        """As in the engine, prompts that are being prefilled count, since they will soon decode."""
        batch = list(self._texts.values())[: self._limits.max_num_seqs]
        own, chosen = [text.length - 1 for text in drafted], set(map(id, drafted))
        rows = [text.length - 1 for text in batch]
        rows += [t.length - 1 for t in batch if id(t) not in chosen for _ in range(t.drafts)]

        def step(drafts: int) -> float:
            seconds = self._cost_model.decode(rows + own * (drafts // len(own))).seconds
            return seconds or 1e-12  # a user may set the costs to 0

        rates = [self._figures.acceptance] * len(drafted)
        return best_plan(len(batch), rates, self._limits.max_drafts, step, round_seconds).depth
