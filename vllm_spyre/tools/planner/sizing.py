"""Searches for the fewest cards that serve a trace within the targets.

Candidates compete on the stretches that seem hardest, and the winner is tried on the whole trace.
If it misses somewhere, that stretch joins the hard ones and they compete again.

The traffic is taken to go on after the trace ends. So its rate must be within the replicas' peak
throughput, and a trace that ends long before its answers do is repeated, and must pass again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from vllm_spyre.tools.planner import arrivals, stretches
from vllm_spyre.tools.planner.candidates import Candidate
from vllm_spyre.tools.planner.replay import count_too_long, describe_length_limit
from vllm_spyre.tools.planner.report import Report, duration
from vllm_spyre.tools.planner.standalone import CardConfig
from vllm_spyre.tools.planner.targets import GroupStretch, Miss
from vllm_spyre.tools.planner.trials import Pass, Question, Trials

MOST_REPLICAS = 1024
RATE_PRECISION = 1.03


def fewest(attempt: Callable[[int], Miss | None], guess: int, least: int, most: int) -> int | Miss:
    """The lowest count that passes: an exponential search from `guess`, and then a bisection."""
    failed, passed, miss = least - 1, most + 1, None
    count, stride = min(max(guess, least), most), 1
    while passed - failed > 1:
        if outcome := attempt(count):
            failed, miss = count, outcome
        else:
            passed = count
        if miss and passed <= most:
            count = (failed + passed) // 2
        else:
            count = min(failed + stride, most) if miss else max(passed - stride, least)
            stride *= 2
    return miss if miss and passed > most else passed


@dataclass(frozen=True)
class Answer:
    trials: Trials
    replicas: int

    @property
    def cards(self) -> int:
        return self.replicas * self.trials.candidate.tensor_parallel

    @property
    def replay(self) -> Pass:
        outcome = self.trials.confirm(self.replicas)
        assert isinstance(outcome, Pass), "a search gives only what it has confirmed"
        return outcome

    @property
    def with_one_fewer(self) -> Miss | None:
        return self.trials.screen(self.replicas - 1) if self.replicas > 1 else None

    def highest_rate(self) -> float:
        """Confirmed on the whole trace, like the count."""
        known, step = self.trials.question.rate, RATE_PRECISION
        rate = self._highest_screened(self.replicas, known, self.replicas * self.trials.capacity)
        while rate > known and (
            self.trials.screen(self.replicas, rate)
            or isinstance(self.trials.confirm(self.replicas, rate), Miss)
        ):
            step *= step  # whole replays are slow, so take ever larger steps
            rate = float(f"{rate / step:.3g}")
        return max(rate, known)

    def highest_rate_with_a_spare(self, without: float) -> float:
        """On the hardest stretches, of which most are known by now."""
        replicas = self.replicas + 1
        ceiling = min(replicas * self.trials.capacity, without * (replicas / self.replicas) ** 3)
        return self._highest_screened(replicas, without, ceiling)

    def for_the_average_load(self) -> int:
        """The replicas that would do if the requests came evenly, with their lengths well mixed."""
        question = self.trials.question
        sample = stretches.sample(question.trace, self.replay.record.cached_tokens)
        even = arrivals.evenly(sample, 1 / question.rate)
        question = replace(question, trace=even, hard_stretches=[])
        trials = Trials(self.trials.candidate, self.trials.card, question)
        trials.capacity = self.trials.capacity
        found = fewest(trials.screen, self.trials.least_replicas, 1, self.replicas - 1)
        return self.replicas if isinstance(found, Miss) else found

    def _highest_screened(self, replicas: int, low: float, high: float) -> float:
        high = min(high, 1e6 * low)
        while high > low * RATE_PRECISION:
            middle = float(f"{(low * high) ** 0.5:.3g}")
            if self.trials.screen(replicas, middle):
                high = middle
            else:
                low = middle
        return low


@dataclass
class Search:
    """`configure` gives a candidate's config, or start-up's reason to refuse it."""

    question: Question
    configure: Callable[[Candidate], CardConfig | str]
    best: Answer | None = None
    losers: dict[str, str] = field(default_factory=dict)  # why each lost, by its label
    # For each target that a request alone misses everywhere: the least p99, and who reached it.
    out_of_reach: dict[str, tuple[float, str]] | None = None
    _trials: dict[str, Trials | str] = field(default_factory=dict)  # or why there can be none
    _least: dict[str, int] = field(default_factory=dict)  # replicas, as the whole trace has shown
    _alone: dict[object, Report] = field(default_factory=dict)
    # Tenants' stretches that were missed, perhaps because no count of cards can serve them in time.
    _doubtful: list[GroupStretch] = field(default_factory=list)

    def run(self, groups: Sequence[Sequence[Candidate]]) -> None:
        self.question.note_hard(stretches.busiest(self.question.trace))
        self._compete(groups)
        while best := self.best:
            if isinstance(outcome := best.trials.confirm(best.replicas), Pass):
                return
            if not outcome.stretch:  # the miss is of the whole trace, such as a cut answer
                break
            self._least[best.trials.candidate.label] = best.replicas + 1
            self._doubt(outcome)
            self._compete(groups)
        # Stretches have not settled it. They can hide such a miss, and they lack prefixes that were
        # cached long before them. So search again, on the whole trace.
        may_be_cold = any(self.question.most_hits) and not self.out_of_reach
        if self.question.is_long and (self.best or may_be_cold):
            self.question, self._trials = replace(self.question, trusts_stretches=False), {}
            self.run(groups)

    @property
    def drafts_take_time(self) -> bool:
        return any(r.drafts and r.drafts.modelled_wait_seconds for r in self._alone.values())

    def trim(self) -> None:
        """Tries fewer replicas on the whole trace, where caches are warmer than in a stretch."""
        if best := self.best:

            def attempt(replicas: int) -> Miss | None:
                outcome = best.trials.confirm(replicas)
                return outcome if isinstance(outcome, Miss) else None

            found = fewest(attempt, best.replicas, 1, best.replicas)
            self.best = best if isinstance(found, Miss) else Answer(best.trials, found)

    def _compete(self, groups: Sequence[Sequence[Candidate]]) -> None:
        earlier, self.best, self.losers, self.out_of_reach = self.best, None, {}, None
        doubts = len(self._doubtful)
        for group in groups:
            for candidate in group:
                if not self._try(candidate, earlier.cards if earlier else 0):
                    break
        if not self.best and len(self._doubtful) > doubts:  # to learn which target is out of reach
            self._compete(groups)

    def _doubt(self, miss: Miss) -> None:
        if miss.group and miss.group not in self._doubtful:
            self._doubtful.append(miss.group)

    def _try(self, candidate: Candidate, likely_cards: int) -> bool:
        """Returns False if it refuses requests, as the rest of its group then would."""
        label, cards, best = candidate.label, candidate.tensor_parallel, self.best
        most = MOST_REPLICAS
        if best:
            wins_a_tie = best.trials.candidate.stalls_streams and not candidate.stalls_streams
            most = (best.cards - (not wins_a_tie)) // cards
        if not most:
            self.losers[label] = f"takes {cards} card(s) at least, which is no fewer"
            return True
        if label not in self._trials:
            self._trials[label] = self._prepare(candidate)
        if isinstance(trials := self._trials[label], str):
            self.losers[label] = trials
            return not trials.startswith("refuses")
        if not (best or self._is_within_reach(trials)):
            return True
        guess = most if best else ceil(likely_cards / cards) or trials.least_replicas
        least = min(self._least.get(label, 1) - 1, most) or 1  # the last that is known to miss
        if isinstance(found := fewest(trials.screen, guess, least, most), Miss):
            self.losers[label] = f"on {most * cards:,} card(s), {found.why}"
            if not best:
                self._doubt(found)
            return True
        if best:
            self.losers[best.trials.candidate.label] = f"takes {best.cards} card(s)"
        self.best = Answer(trials, found)
        return True

    def _prepare(self, candidate: Candidate) -> Trials | str:
        if isinstance(card := self.configure(candidate), str):
            return f"does not start: {card}"
        if refused := count_too_long(self.question.trace, card):
            return f"refuses {refused:,} request(s), which are over {describe_length_limit(card)}"
        return Trials(candidate, card, self.question)

    def _is_within_reach(self, trials: Trials) -> bool:
        label, targets = trials.candidate.label, self.question.targets
        missed: dict[str, float] = {}
        whom: dict[str, str] = {}
        parts: list[tuple[str, Sequence[int]]]
        parts = [("", range(*stretch)) for stretch in self.question.hard_stretches]
        parts += [(f" for {group.name}", group.rows) for group in self._doubtful]
        for who, rows in parts:
            for flag, p99 in targets.missed_by(self._report_alone(trials, rows)).items():
                if p99 > missed.get(flag, 0):
                    missed[flag], whom[flag] = p99, who
        if missed:
            misses = (f"{targets.in_words(f)}{whom[f]} ({duration(s)})" for f, s in missed.items())
            self.losers[label] = f"even for a request alone, misses {' and '.join(misses)}"
        reached = {flag: (p99, label + whom[flag]) for flag, p99 in missed.items()}
        known = reached if self.out_of_reach is None else self.out_of_reach
        self.out_of_reach = {
            flag: min(known[flag], reached[flag], key=lambda pair: pair[0])
            for flag in known
            if flag in reached
        }
        return not missed

    def _report_alone(self, trials: Trials, rows: Sequence[int]) -> Report:
        """A lone request's latency depends only on the count of cards and the size of a call."""
        limits, cards = trials.deployment.limits, trials.candidate.tensor_parallel
        key = rows, cards, limits.chunk_size if trials.deployment.mode.is_paged else limits
        if key not in self._alone:
            self._alone[key] = trials.alone(rows)
        return self._alone[key]
