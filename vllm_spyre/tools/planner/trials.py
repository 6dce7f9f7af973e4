"""Replays of one candidate: quick ones of the hardest stretches, and whole ones to confirm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, inf, nan
from typing import NamedTuple

from vllm_spyre.tools.planner import arrivals, prefixes, stretches
from vllm_spyre.tools.planner.candidates import Candidate
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.replay import Replay
from vllm_spyre.tools.planner.report import Report
from vllm_spyre.tools.planner.standalone import CardConfig
from vllm_spyre.tools.planner.stretches import STRETCH, Stretch
from vllm_spyre.tools.planner.targets import Group, Lateness, Miss, Targets, groups_of
from vllm_spyre.tools.planner.trace import Entry

LONG = 1500  # requests, beyond which a search replays only some stretches
FAR_APART = 1e4  # seconds, in which any request has ended
SETTLED = 1.25  # a replay that outlasts its arrivals by more has not reached its steady load
MOST_REPEATED = 20_000  # requests, when such a trace is sent again and again
LEAD_IN_TARGETS = 10  # a stretch's lead-in lasts at least this many first-token targets
NEW_HARD_STRETCHES = 2  # from each replay of the whole trace
MOST_HARD_STRETCHES = 3
MISS_CHECKS = 100  # how often a replay checks whether it has missed a target, and so can stop

Show = Callable[[str], None]  # takes a line of progress


def show_nothing(text: str) -> None:
    pass


@dataclass(frozen=True)
class Question:
    trace: Sequence[Entry]  # at the buyer's rate
    rate: float
    targets: Targets
    show: Show = show_nothing
    hard_stretches: list[Stretch] = field(default_factory=list)  # the likeliest to miss come first
    trusts_stretches: bool = True

    @property
    def is_long(self) -> bool:
        return self.trusts_stretches and len(self.trace) > LONG

    @cached_property
    def most_hits(self) -> list[int]:
        return prefixes.most_hits([(entry.shared, entry.prompt_tokens) for entry in self.trace])

    @cached_property
    def groups(self) -> list[Group]:
        return groups_of(self.trace)

    def note_hard(self, found: Sequence[Stretch]) -> None:
        """Puts these first among the hard stretches, in place of any that they mostly overlap."""
        for stretch in reversed(found):
            others = [s for s in self.hard_stretches if abs(s.start - stretch.start) > STRETCH // 4]
            self.hard_stretches[:] = [stretch, *others][:MOST_HARD_STRETCHES]


class Pass(NamedTuple):
    """A replay of the whole trace that met the targets."""

    report: Report
    record: Record
    hardest: Stretch


class Trials:
    def __init__(self, candidate: Candidate, card: CardConfig, question: Question) -> None:
        self.candidate, self.card, self.question = candidate, card, question
        self.deployment = card.deployment
        assert self.deployment.costs
        self.costs = self.deployment.costs
        self._screened: dict[tuple[int, float | None, Stretch], Miss | None] = {}
        self._confirmed: dict[tuple[int, float | None], Pass | Miss] = {}

    def screen(self, replicas: int, rate: float | None = None) -> Miss | None:
        """Replays the hard stretches, unless the whole trace is short or has been tried."""
        question = self.question
        if not question.is_long or (replicas, rate) in self._confirmed:
            return outcome if isinstance(outcome := self.confirm(replicas, rate), Miss) else None
        trace = self._trace_at(rate)
        for stretch in list(question.hard_stretches):
            if (key := (replicas, rate, stretch)) not in self._screened:
                self._screened[key] = self._excerpt(trace, stretch, replicas)
            if miss := self._screened[key]:
                question.note_hard([stretch])
                return miss
        return self._falls_behind(replicas, rate)

    def confirm(self, replicas: int, rate: float | None = None) -> Pass | Miss:
        if (replicas, rate) not in self._confirmed:
            self._confirmed[replicas, rate] = self._whole(replicas, rate)
        return self._confirmed[replicas, rate]

    @cached_property
    def capacity(self) -> float:
        """The requests a second of one replica that always has a queue."""
        trace = arrivals.evenly(stretches.sample(self.question.trace, self.question.most_hits), 0)
        steps, limits = self._record(trace, 1, "at once").columns(), self.deployment.limits
        # Once the queue is gone, later arrivals would have shared each call.
        places = limits.max_num_seqs if self.deployment.mode.is_paged else limits.max_batch
        unused = (steps["waiting"] == 0) * (1 - steps["running"] / places).clip(0)
        shared = steps["seconds"]
        if self.deployment.mode.is_paged:
            shared = (1 - steps["is_prefill"]) * steps["calls"] * self.costs.decode_call_seconds
        waits = (1 - unused) * steps["draft_seconds"]
        seconds = float((steps["seconds"] - unused * shared + waits).sum())
        return len(trace) / seconds if seconds > 0 else inf

    @property
    def least_replicas(self) -> int:
        return max(ceil(self.question.rate / self.capacity), 1)

    def alone(self, rows: Sequence[int]) -> Report:
        """What no count of cards can beat: each request has a replica to itself."""
        entries = [self.question.trace[row] for row in rows]
        hits = [self.question.most_hits[row] for row in rows]
        warm_up = Entry(max(hits), 1, shared=((0, max(hits)),))
        requests = [warm_up, *stretches.with_hits(entries, hits)]
        record = self._record(arrivals.evenly(requests, FAR_APART), 1, "alone")
        record.first_token_waits[0] = nan
        return Report.of(record, requests)

    def _trace_at(self, rate: float | None) -> Sequence[Entry]:
        return arrivals.at_rate(self.question.trace, rate) if rate else self.question.trace

    def _excerpt(self, trace: Sequence[Entry], stretch: Stretch, replicas: int) -> Miss | None:
        lead = LEAD_IN_TARGETS * self.question.targets.first_token
        rows = stretches.surroundings(trace, stretch, lead)
        judged = slice(stretch.start - rows.start, stretch.stop - rows.start)
        miss, *_ = self._judge(trace[rows], replicas, str(stretch), judged, start=rows.start)
        return miss and miss._replace(stretch=stretch)

    def _whole(self, replicas: int, rate: float | None) -> Pass | Miss:
        trace = self._trace_at(rate)
        # A miss in the likeliest stretch says most, so a long replay goes on until that is past.
        past = self.question.hard_stretches[0].stop + STRETCH if self.question.is_long else 0
        miss, lateness, record = self._judge(trace, replicas, "the whole trace", slice(None), past)
        hardest = lateness.hardest(NEW_HARD_STRETCHES)
        self.question.note_hard(hardest)
        if miss:
            return miss._replace(stretch=hardest[0])
        report = Report.of(record, trace)
        if report.cut_short_requests:
            return Miss(f"cuts {report.cut_short_requests:,} answers short")
        miss = self._falls_behind(replicas, rate) or self._sustained(trace, record, report)
        return miss or Pass(report, record, hardest[0])

    def _falls_behind(self, replicas: int, rate: float | None) -> Miss | None:
        """Above capacity the queue grows for ever, even if the trace ends before anyone is late."""
        if (rate or self.question.rate) > (most := replicas * self.capacity):
            return Miss(f"falls behind, at {most:.3g} requests a second")
        return None

    def _sustained(self, trace: Sequence[Entry], record: Record, report: Report) -> Miss | None:
        """A trace that is short beside its answers never reaches full load, so it is repeated."""
        span, elapsed = report.arrival_span_seconds, report.modelled_elapsed_seconds
        if not span or elapsed <= SETTLED * span:
            return None
        times = min(ceil(2 * elapsed / span) - 1, MOST_REPEATED // len(trace))
        if times < 2:
            return None
        longer = arrivals.repeated(stretches.with_hits(trace, record.cached_tokens), times)
        title, groups = f"the trace {times} times", groups_of(longer, times)
        miss, *_ = self._judge(longer, record.replicas, title, slice(None), groups=groups)
        return miss and Miss(f"{miss.why} once the load has settled")

    def _judge(
        self,
        trace: Sequence[Entry],
        replicas: int,
        title: str,
        rows: slice,
        least: int = 0,
        start: int = 0,
        groups: Sequence[Group] = (),
    ) -> tuple[Miss | None, Lateness, Record]:
        """Why the targets are missed among `rows`, if they are.

        It stops at the first miss, once `least` requests are done. The trace is the question's
        from `start` on, unless it comes with its own `groups`.
        """
        targets, replay = self.question.targets, self._replay(trace, replicas)
        lateness = Lateness(targets, trace, replay.record, groups or self.question.groups, start)
        next_check = 0
        for done in replay.run():
            if done >= next_check:
                next_check = done + len(trace) // MISS_CHECKS
                self._show(replicas, title, done, trace)
                if done >= least and lateness.miss(rows):
                    break
        return lateness.miss(rows), lateness, replay.record

    def _record(self, trace: Sequence[Entry], replicas: int, title: str) -> Record:
        replay = self._replay(trace, replicas)
        for done in replay.run():
            self._show(replicas, title, done, trace)
        return replay.record

    def _replay(self, trace: Sequence[Entry], replicas: int) -> Replay:
        return Replay(self.card, self.costs, trace, replicas, self.question.targets.late_gap)

    def _show(self, replicas: int, title: str, done: int, trace: Sequence[Entry]) -> None:
        self.question.show(f"{replicas} x {self.candidate.label}: {title}, {done / len(trace):.0%}")
