"""Drafts a request's next tokens from what followed the same words earlier in its text."""

from vllm_spyre.speculation.proposer import Proposer, Text

# A draft takes a decode row, so it is sent only when it is at least this likely to be accepted.
MIN_ACCEPTANCE = 0.4
INITIAL_HIT_RATE = 0.8
# The weight of the newest guess in the running hit rate.
HIT_RATE_STEP = 0.25


class NgramProposer(Proposer):
    def __init__(self, min_ngram: int, max_ngram: int, max_drafts: int) -> None:
        self._sizes = min_ngram, max_ngram, max_drafts
        self._texts: dict[str, tuple[Text, NgramDrafter]] = {}

    def add(self, text: Text) -> None:
        self._texts[text.id] = text, NgramDrafter(*self._sizes, text.max_len)

    def remove(self, text_id: str) -> None:
        self._texts.pop(text_id, None)

    def propose(self, ids: list[str]) -> dict[str, list[int]]:
        texts = map(self._texts.__getitem__, ids)
        return {text.id: drafter.propose(text.tokens) for text, drafter in texts}


class NgramDrafter:
    """Tracks the hit rate of its guesses, even of those that it did not send as drafts. So a
    request stops drafting while its guesses miss, and starts again as soon as they hit."""

    def __init__(self, min_ngram: int, max_ngram: int, max_drafts: int, max_len: int) -> None:
        self._ngram_sizes = range(min_ngram, max_ngram + 1)
        self._max_drafts, self._max_len = max_drafts, max_len
        # One character to a token: `str.rfind` takes microseconds and needs no index.
        self._text = ""
        # Where the text is being copied from: the position of the guess for the next token.
        self._source: int | None = None
        self.hit_rate = INITIAL_HIT_RATE

    def propose(self, tokens: list[int]) -> list[int]:
        """`tokens` is the whole text so far. Between calls, it only grows."""
        self._check_guesses(tokens)
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        if self._source is None:
            self._source = self._find_source()
        if self._source is None:
            return []
        # A copy that reaches the end of the text goes on to copy itself.
        period = len(tokens) - self._source
        limit = min(self._max_drafts, self._max_len - len(tokens) - 1)  # the step adds one more
        return [
            tokens[self._source + ahead % period]
            for ahead in range(limit)
            if self.hit_rate ** (ahead + 1) >= MIN_ACCEPTANCE
        ]

    def _check_guesses(self, tokens: list[int]) -> None:
        for token in tokens[len(self._text) :]:
            if self._source is None:
                return
            hit = token == tokens[self._source]
            self.hit_rate += HIT_RATE_STEP * (hit - self.hit_rate)
            self._source = self._source + 1 if hit else None

    def _find_source(self) -> int | None:
        """The position after the latest earlier copy of the longest ending."""
        source = None
        for size in self._ngram_sizes:
            # A longer ending cannot lie later than a shorter one.
            start = self._text.rfind(self._text[-size:], 0, source or len(self._text) - 1)
            if start < 0:
                break
            source = start + size
        return source
