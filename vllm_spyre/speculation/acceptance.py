"""How likely a guess is to be accepted, from how earlier guesses fared."""

from bisect import bisect

FIRST_RATE = 0.7
# A guess's confidence is the probability that the draft model gave it.
CONFIDENCE_EDGES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)
FIRST_RATES = (0.3, 0.4, 0.55, 0.65, 0.75, 0.85, 0.92, 0.97)


class HitRate:
    """A running mean of about the last `memory` guesses. Its first value counts as `weight`."""

    def __init__(self, value: float, weight: float, memory: float) -> None:
        self.value, self._weight, self._memory = value, weight, memory

    def observe(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (is_hit - self.value) / self._weight


class Acceptance:
    """Over all the texts of one kind, greedy or sampled."""

    def __init__(self) -> None:
        self.overall = HitRate(FIRST_RATE, weight=16, memory=200)
        self._by_confidence = [HitRate(rate, weight=4, memory=200) for rate in FIRST_RATES]

    def for_a_text(self, hoped: float | None = None) -> HitRate:
        """A grammar, an adapter or a language may make one text much harder than the others."""
        return HitRate(hoped or self.overall.value, weight=8, memory=32)

    def chance(self, confidence: float, own: HitRate) -> float:
        typical = self._by_confidence[bisect(CONFIDENCE_EDGES, confidence)].value
        # A text's own rate is noisy, so it counts only where it is far from the usual one.
        usual = max(self.overall.value, 1e-3)
        return max(typical * min(1.25 * own.value / usual, 1), own.value - usual)

    def observe(self, confidence: float, own: HitRate, is_hit: bool) -> None:
        for rate in (self.overall, self._by_confidence[bisect(CONFIDENCE_EDGES, confidence)], own):
            rate.observe(is_hit)
