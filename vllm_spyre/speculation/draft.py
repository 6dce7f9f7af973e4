"""One text as the draft model has it: the tokens that are known, and then its guesses."""

from itertools import accumulate
from operator import mul

from vllm_spyre.shapes import BLOCK_SIZE
from vllm_spyre.speculation.acceptance import Acceptance
from vllm_spyre.speculation.proposer import Text


class Draft:
    """Guesses stay for as long as the text follows them, whether or not they were sent."""

    def __init__(self, text: Text, known: int, acceptance: Acceptance, root: int) -> None:
        """Only texts with the same `root` share blocks."""
        self.text, self._acceptance = text, acceptance
        self.rate = acceptance.for_a_text()
        self.tokens, self.known = text.tokens[:known], known
        self._confidences: list[float] = []  # one for each guess
        self.blocks: list[int] = []
        self.computed = 0  # the tokens whose keys and values are in the blocks
        self._keys = [root]

    @property
    def guesses(self) -> list[int]:
        return self.tokens[self.known :]

    @property
    def lag(self) -> int:
        """The tokens to compute for one more guess."""
        return len(self.tokens) - self.computed

    @property
    def tokens_left(self) -> int:
        return self.text.max_len - self.known

    def chances(self) -> list[float]:
        """For each guess, that it is right and so are all before it."""
        each = (self._acceptance.chance(confidence, self.rate) for confidence in self._confidences)
        return list(accumulate(each, mul))

    def chance_of_one_more(self) -> float:
        return (self.chances() or [1.0])[-1] * self.rate.value

    def hope_for(self, rate: float) -> None:
        self.rate = self._acceptance.for_a_text(rate)

    def guess(self, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self._confidences.append(confidence)

    def follow_text(self) -> None:
        for token in self.text.tokens[self.known :]:
            if self._confidences:
                is_hit = token == self.tokens[self.known]
                self._acceptance.observe(self._confidences.pop(0), self.rate, is_hit)
                if not is_hit:
                    self.drop_guesses()
            if len(self.tokens) == self.known:
                self.tokens.append(token)
            self.known += 1

    def drop_guesses(self) -> None:
        del self.tokens[self.known :]
        self._confidences.clear()
        self.computed = min(self.computed, self.known)

    def block_keys(self, tokens: int) -> list[int]:
        """Of the full blocks among so many known tokens. A collision could only spoil guesses."""
        while len(self._keys) <= tokens // BLOCK_SIZE:
            end = len(self._keys) * BLOCK_SIZE
            self._keys.append(hash((self._keys[-1], *self.tokens[end - BLOCK_SIZE : end])))
        return self._keys[1 : 1 + tokens // BLOCK_SIZE]
