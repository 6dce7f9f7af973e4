"""Runs the draft model: a block of a prompt at a time, or one more guess for several texts."""

import time

import numpy as np

from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.sampling.draw import Multinomial
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, blocks_for
from vllm_spyre.speculation.cache import DraftCache
from vllm_spyre.speculation.draft import Draft
from vllm_spyre.speculation.timing import CallTimes

# A text that lags by no more than this catches up as extra rows of a decode call.
MOST_LAG = 12


class DraftModel:
    def __init__(self, decoder: PagedDecoder, times: CallTimes) -> None:
        self._decoder, self.times = decoder, times
        self.limits: PagedLimits = decoder.backend.deployment.limits
        self._cache = DraftCache(self.limits.num_blocks)
        self._multinomial = Multinomial(decoder.backend.deployment.model.vocab_size)
        self.prefill_seconds = self.decode_seconds = 0.0

    def can_serve(self, draft: Draft) -> bool:
        """Whether there is room for one more guess, in its context and in the cache."""
        if draft.text.has_images or len(draft.tokens) >= self.limits.max_model_len:
            return False
        return blocks_for(len(draft.tokens)) - len(draft.blocks) <= self._cache.room

    def seconds_to_catch_up(self, draft: Draft) -> float:
        cached = 0 if draft.blocks else self._cache.count_known(_shareable(draft)) * BLOCK_SIZE
        return self.times.prefill(max(cached, _block_edge(draft)), len(draft.tokens))

    def seconds_for_a_block(self, draft: Draft) -> float:
        start = _block_edge(draft)
        return self.times.prefill(start, min(start + BLOCK_SIZE, len(draft.tokens)))

    def seconds_for_a_round(self, drafts: list[Draft], with_lag: bool = False) -> float:
        lengths = [len(draft.tokens) for draft in drafts]
        rows = sum(draft.lag for draft in drafts) if with_lag else len(drafts)
        return self.times.decode(rows, sum(lengths) / len(lengths), max(lengths))

    def prefill_a_block(self, draft: Draft) -> None:
        """A text's last block also gives a guess."""
        started = time.perf_counter()
        if self._make_room(draft):
            start = _block_edge(draft)
            end = min(start + BLOCK_SIZE, len(draft.tokens))
            logits = self._decoder.prefill(draft.tokens, start, end, draft.blocks).numpy()
            draft.computed = end
            self._publish(draft)
            if not draft.lag:
                self._guess(draft, logits[0])
        self.prefill_seconds += time.perf_counter() - started

    def run_a_round(self, drafts: list[Draft]) -> None:
        """One more guess for as many of these as one call holds. None may lag by over MOST_LAG."""
        started, rows, last_rows = time.perf_counter(), list[tuple[int, int, list[int]]](), {}
        for draft in drafts:
            if len(rows) + draft.lag <= self.limits.max_batch and self._make_room(draft):
                positions = range(draft.computed, len(draft.tokens))
                rows += [(draft.tokens[at], at, draft.blocks) for at in positions]
                last_rows[draft] = len(rows) - 1
        if not rows:
            return
        tokens, places, blocks = map(list, zip(*rows, strict=True))
        logits = self._decoder.decode(tokens, places, blocks).numpy()
        for draft, row in last_rows.items():
            draft.computed = len(draft.tokens)
            self._guess(draft, logits[row])
        seconds = time.perf_counter() - started
        self.times.note_decode(places, seconds)
        self.decode_seconds += seconds

    def release(self, draft: Draft) -> None:
        self._publish(draft)  # a chat's next turn begins with this one's answer
        self._cache.release(draft.blocks)
        draft.drop_guesses()
        draft.blocks, draft.computed = [], 0

    def _make_room(self, draft: Draft) -> bool:
        if not self.can_serve(draft):
            return False
        if not draft.blocks:
            draft.blocks = self._cache.share(_shareable(draft))
            draft.computed = len(draft.blocks) * BLOCK_SIZE
        missing = blocks_for(len(draft.tokens)) - len(draft.blocks)
        draft.blocks += [self._cache.take() for _ in range(missing)]
        return True

    def _publish(self, draft: Draft) -> None:
        keys = draft.block_keys(min(draft.computed, draft.known))
        for key, block in zip(keys, draft.blocks, strict=False):
            self._cache.publish(key, block)

    def _guess(self, draft: Draft, row: np.ndarray) -> None:
        """A sampled text's guess is drawn with the noise that the sampler will use at that place.

        So two models that give the same probabilities always agree, however high the temperature.
        """
        text = draft.text
        with np.errstate(all="ignore"):
            if text.seed is None or text.draw is None:
                token = int(row.argmax())
            else:
                token = self._multinomial.draw(row, text.draw, text.seed, len(draft.tokens))
            confidence = 1 / np.exp(row - row[token]).sum()
        draft.guess(token, float(np.nan_to_num(confidence)))


def _block_edge(draft: Draft) -> int:
    return draft.computed - draft.computed % BLOCK_SIZE


def _shareable(draft: Draft) -> list[int]:
    """No more than the target shared, and never the last token, whose logits are needed."""
    return draft.block_keys(min(draft.text.cached, draft.known - 1))
