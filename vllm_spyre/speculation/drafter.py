"""Decides what the draft model works on, and which guesses become drafts.

Time is priced in tokens, at the rate that the batch can reach. Any work must be expected to yield
more tokens than its time would.
"""

import time
from collections.abc import Callable
from functools import cache
from itertools import count
from statistics import fmean

from vllm_spyre.speculation.acceptance import Acceptance
from vllm_spyre.speculation.budget import Plan, StepSeconds, best_plan, drafts_to_send
from vllm_spyre.speculation.draft import Draft
from vllm_spyre.speculation.model import MOST_LAG, DraftModel
from vllm_spyre.speculation.ngram import NgramDrafter
from vllm_spyre.speculation.proposer import Text
from vllm_spyre.speculation.timing import CallTimes

NGRAM_SIZES = 3, 5
CONFIDENT_NGRAM = 0.9  # a hit rate at which the draft model could add nothing
PREFILL_MARGIN = 1.5  # a prefill must save this many times its cost, as an answer may end early
FIRST_ANSWER_LENGTH = 128
# While guesses miss, this share of the time goes on trials. In a trial, one text is treated as if
# its guesses had been hitting. If they still miss, that wears off in about TRIAL_STEPS.
TRIAL_SHARE = 0.01
TRIAL_RATE = 0.8
TRIAL_STEPS = 12
LEAST_CHANCE = 0.05  # of a guess that is made while the card works


class Drafter:
    def __init__(self, model: DraftModel, target: CallTimes, overlaps: bool) -> None:
        """If it `overlaps` with the target, it can also work during the target's calls."""
        self.model, self.target, self._overlaps = model, target, overlaps
        self._most = target.limits.max_drafts
        self._acceptance = {is_greedy: Acceptance() for is_greedy in (False, True)}
        self._drafts: dict[str, Draft] = {}
        self._ngrams: dict[Draft, NgramDrafter] = {}
        self._sent: dict[Draft, int] = {}  # for each text that is decoding, in its next step
        self._quoting: set[Draft] = set()
        self._answer_length = float(FIRST_ANSWER_LENGTH)
        self._trial_seconds = 0.0
        self._is_after_a_decode = False
        self._roots: dict[int, int] = {}
        self._new_root = count().__next__

    def add(self, text: Text, known: int) -> None:
        # Texts share our cache only if they share the target's first block, as it was last filled.
        # So whatever divides the target's cache, as a salt does, divides ours.
        if not text.cached or text.first_block not in self._roots:
            self._roots[text.first_block] = self._new_root()
        acceptance, root = self._acceptance[text.seed is None], self._roots[text.first_block]
        draft = self._drafts[text.id] = Draft(text, known, acceptance, root)
        self._ngrams[draft] = NgramDrafter(*NGRAM_SIZES, self._most, text.max_len)

    def remove(self, text_id: str) -> None:
        if draft := self._drafts.pop(text_id, None):
            draft.follow_text()
            self.model.release(draft)
            del self._ngrams[draft]
            self._quoting.discard(draft)
            if self._sent.pop(draft, None) is not None:
                length = draft.known - draft.text.prompt_len
                self._answer_length += (length - self._answer_length) / 8

    def note_step(self, positions: list[int], seconds: float) -> None:
        self._is_after_a_decode = bool(positions)
        if positions:
            self.target.note_decode(positions, seconds)
            self._trial_seconds += TRIAL_SHARE * seconds

    def propose(self, ids: list[str]) -> dict[str, list[int]]:
        drafts = [self._drafts[text_id] for text_id in ids]
        self._sent |= dict.fromkeys(drafts, 0)
        ngrams = {draft: self._follow(draft) for draft in drafts}
        step = self._step_seconds(sum(self._sent.values()))
        served = [draft for draft in drafts if self._wants_guesses(draft)]
        # After a prefill, other prompts may be about to join the batch.
        if self._is_after_a_decode:
            self._begin_a_trial(served, step)
            self._prefill_if_it_pays(served, step)
        plan = self._plan(ready := [draft for draft in served if draft.lag <= MOST_LAG], step)
        if plan.depth:
            self._guess_while_it_pays(ready, plan, step)

        offers = [self._offer(draft, ngrams[draft]) for draft in drafts]
        counts = drafts_to_send([chances for _, chances in offers], step, plan.tokens_per_second)
        self._sent |= zip(drafts, counts, strict=True)
        return {
            text_id: tokens[:sent]
            for text_id, (tokens, _), sent in zip(ids, offers, counts, strict=True)
            if sent
        }

    def work_ahead(self, deadline: float, is_over: Callable[[], bool]) -> Draft | None:
        """Guesses on while the card works, until that ends at about `deadline`.

        Returns a text whose prompt could use the time that is left.
        """
        served = [draft for draft in self._drafts.values() if self._wants_guesses(draft)]
        if not best_plan(*self._batch(served), self._step_seconds(0), round_seconds=0).depth:
            return None
        while not is_over() and (drafts := list(filter(self._is_worth_a_free_guess, served))):
            seconds = self.model.seconds_for_a_round(drafts, with_lag=True)
            if time.perf_counter() + seconds > deadline:
                break
            self.model.run_a_round(drafts)
        lagging = [d for d in served if d.lag > MOST_LAG and self.model.can_serve(d)]
        draft = min(lagging, key=lambda draft: draft.lag, default=None)
        fits = draft and time.perf_counter() + self.model.seconds_for_a_block(draft) < deadline
        return draft if fits or not self.has_drafts_to_make else None

    @property
    def has_drafts_to_make(self) -> bool:
        """Whether any text that is decoding would lose drafts if the model were busy."""
        return any(draft.lag <= MOST_LAG or draft in self._quoting for draft in self._sent)

    def _follow(self, draft: Draft) -> list[int]:
        """Takes in the text's new tokens, and gives what would follow if it is quoting itself."""
        draft.follow_text()
        ngrams = self._ngrams[draft]
        tokens = ngrams.propose(draft.text.tokens)
        self._quoting.discard(draft)
        if tokens and ngrams.hit_rate >= CONFIDENT_NGRAM:
            self._quoting.add(draft)
        if draft.blocks and draft.known >= self.model.limits.max_model_len:
            self.model.release(draft)
        return tokens

    def _wants_guesses(self, draft: Draft) -> bool:
        return draft not in self._quoting and draft.tokens_left > 1 and self.model.can_serve(draft)

    def _step_seconds(self, other_drafts: int) -> StepSeconds:
        lengths = [draft.known for draft in self._drafts.values()] or [0]
        rows, mean, longest = self._texts + other_drafts, fmean(lengths), max(lengths)
        return cache(lambda drafts: self.target.decode(rows + drafts, mean, longest))

    @property
    def _texts(self) -> int:
        """Those that are being prefilled count too, since they will soon decode."""
        return max(min(len(self._drafts), self.target.limits.max_num_seqs), 1)

    def _batch(self, drafts: list[Draft]) -> tuple[int, list[float], int]:
        return self._texts, [draft.rate.value for draft in drafts], self._most

    def _plan(self, drafts: list[Draft], step: StepSeconds) -> Plan:
        round_seconds = self.model.seconds_for_a_round(drafts) if drafts else 0
        return best_plan(*self._batch(drafts), step, round_seconds)

    def _prefill_if_it_pays(self, served: list[Draft], step: StepSeconds) -> None:
        """One block in a step, so that no stream stalls and no new prompt waits for long."""
        lagging = [d for d in served if d.lag > MOST_LAG and not self._is_prefilled_free(d, step)]
        if not lagging or not (plan := self._plan(served, step)).depth:
            return
        saved_on_a_token = step(0) / self._texts - 1 / plan.tokens_per_second

        def gain(draft: Draft) -> float:
            written = draft.known - draft.text.prompt_len
            to_come = min(draft.tokens_left, max(self._answer_length - written, written))
            cost = PREFILL_MARGIN * self.model.seconds_to_catch_up(draft)
            return to_come * saved_on_a_token - cost

        if gain(best := max(lagging, key=gain)) > 0:
            self.model.prefill_a_block(best)

    def _is_prefilled_free(self, draft: Draft, step: StepSeconds) -> bool:
        """Whether `work_ahead` will find the time for its blocks."""
        fits = self.model.seconds_for_a_block(draft) < step(0) / 2
        return self._overlaps and (fits or not self.has_drafts_to_make)

    def _guess_while_it_pays(self, ready: list[Draft], plan: Plan, step: StepSeconds) -> None:
        price, rows = plan.tokens_per_second, plan.depth * len(ready)
        row_cost = price * (step(rows) - step(0)) / rows
        for depth in range(self._most):
            due = [d for d in ready if len(d.guesses) <= depth < d.tokens_left - 1]
            gains = {draft: draft.chance_of_one_more() - row_cost for draft in due}
            if due := [draft for draft in due if gains[draft] > 0]:
                cost = price * self.model.seconds_for_a_round(due)
                if depth and sum(gains[draft] for draft in due) < cost:
                    return
                self.model.run_a_round(due)

    def _is_worth_a_free_guess(self, draft: Draft) -> bool:
        """If the step accepts all its drafts and its own token was guessed, the next has drafts."""
        wanted = min(self._sent.get(draft, 0) + 1 + self._most, draft.tokens_left - 1)
        is_ready = draft.lag <= MOST_LAG and self.model.can_serve(draft)
        is_likely = draft.chance_of_one_more() > LEAST_CHANCE
        return is_ready and len(draft.guesses) < wanted and is_likely

    def _begin_a_trial(self, served: list[Draft], step: StepSeconds) -> None:
        if not served or self._plan(served, step).depth:
            return
        draft = min(served, key=lambda draft: draft.lag)
        round_seconds = self.model.seconds_for_a_round([draft])
        wasted = TRIAL_STEPS * (2 * round_seconds + step(1) - step(0))
        if self._trial_seconds < self.model.seconds_to_catch_up(draft) + wasted:
            return
        could_pay = best_plan(self._texts, [TRIAL_RATE], self._most, step, round_seconds).depth
        if could_pay and draft.tokens_left > 2 * TRIAL_STEPS:
            self._trial_seconds = 0.0
            draft.hope_for(TRIAL_RATE)

    def _offer(self, draft: Draft, quote: list[int]) -> tuple[list[int], list[float]]:
        """The model's guesses or the n-gram's, whichever promise more, with their chances."""
        rate, most = self._ngrams[draft].hit_rate, min(self._most, draft.tokens_left - 1)
        quoted = quote, [rate**place for place in range(1, len(quote) + 1)]
        guessed = draft.guesses[:most], draft.chances()[:most]
        if draft in self._quoting or not guessed[0] or draft.rate.value < rate / 2:
            return quoted if sum(quoted[1]) > sum(guessed[1]) else guessed
        return guessed
