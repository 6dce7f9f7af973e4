"""A buyer's targets for latency. Each must hold at p99 in every stretch of the trace.

Each must also hold in every stretch of one tenant's own requests.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_spyre.tools.planner import stretches
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.report import Report, duration
from vllm_spyre.tools.planner.senders import shown
from vllm_spyre.tools.planner.stretches import Stretch
from vllm_spyre.tools.planner.trace import Entry, rows_by_tenant

FIRST_TOKEN, TOKEN_GAP = "--first-token-seconds", "--token-gap-seconds"
ROUNDING = 5e-7  # a report gives whole microseconds
FEWEST_FOR_A_P99 = 100  # requests. Tenants that have fewer are judged together.


@dataclass(frozen=True)
class Targets:
    first_token: float
    token_gap: float | None  # an encoder has none

    @property
    def late_gap(self) -> float:
        return (self.token_gap or np.inf) + ROUNDING

    def missed_by(self, report: Report) -> dict[str, float]:
        """Each target that is missed, by its flag, with the p99 that was reached."""
        waits = {
            FIRST_TOKEN: (report.first_token_p99, self.first_token),
            TOKEN_GAP: (report.token_gap_p99, self.token_gap or np.inf),
        }
        return {flag: reached for flag, (reached, target) in waits.items() if reached > target}

    def in_words(self, flag: str) -> str:
        if flag == TOKEN_GAP:
            return f"a token gap within {duration(self.token_gap or 0)}"
        wait = "a first token" if self.token_gap else "an answer"
        return f"{wait} within {duration(self.first_token)}"


class Group(NamedTuple):
    """Requests that must meet the targets by themselves: a tenant's, or all small tenants'."""

    name: str
    rows: np.ndarray  # in the trace
    tokens: dict[str, np.ndarray]  # how many each row has that could be late, by the target's flag


def groups_of(trace: Sequence[Entry], repeats: int = 1) -> list[Group]:
    """A trace that is another one `repeats` times over has the groups of that one."""
    fewest, tenants = FEWEST_FOR_A_P99 * repeats, rows_by_tenant(trace)
    groups = [([name], rows) for name, rows in tenants.items() if len(rows) >= fewest]
    if small := [name for name, rows in tenants.items() if len(rows) < fewest]:
        groups.append((small, sorted(row for name in small for row in tenants[name])))
    if len(groups) < 2:
        return []
    return [
        Group(_in_words(names), np.array(rows), _tokens([trace[row] for row in rows]))
        for names, rows in groups
    ]


def _in_words(tenants: list[str | None]) -> str:
    if len(tenants) > 1:
        return f"the {len(tenants):,} small tenants"
    return f"the tenant {shown(tenants[0])}" if tenants[0] else "the rows with no tenant"


def _tokens(trace: Sequence[Entry]) -> dict[str, np.ndarray]:
    served = np.array([entry.prompt_tokens > 0 for entry in trace])
    gaps = served * np.array([entry.output_tokens - 1 for entry in trace])
    return {FIRST_TOKEN: served, TOKEN_GAP: gaps}


class GroupStretch(NamedTuple):
    name: str
    rows: tuple[int, ...]  # in the trace


class Miss(NamedTuple):
    why: str
    stretch: Stretch | None = None  # where, if it is not the load as a whole
    group: GroupStretch | None = None  # who, if the requests meet the targets when taken together


class Lateness:
    """Counts what is late in a replay, during it or afterwards."""

    def __init__(
        self,
        targets: Targets,
        trace: Sequence[Entry],
        record: Record,
        groups: Sequence[Group],
        start: int = 0,
    ) -> None:
        """The `groups` may be those of a longer trace, in which this one begins at `start`."""
        self._targets, self._record, self._tokens = targets, record, _tokens(trace)
        self._groups, self._start = groups, start

    def miss(self, rows: slice) -> Miss | None:
        """What some stretch among these rows misses, if any does."""
        in_words = self._targets.in_words
        if flags := [flag for flag, strain in self._strains(rows).items() if strain.max() >= 1]:
            return Miss(f"misses {' and '.join(map(in_words, flags))}")
        for flag, group in self._group_misses(rows):
            return Miss(f"misses {in_words(flag)} for {group.name}", group=group)
        return None

    def hardest(self, count: int) -> list[Stretch]:
        """By their late tokens, and then by how long their first tokens took."""
        waits = stretches.sums(np.nan_to_num(self._record.first_token_waits).astype(float))
        strain = np.maximum(*self._strains(slice(None)).values())
        for flag, group in self._group_misses(slice(None)):
            late, own = np.zeros(self._record.requests), list(group.rows)
            late[own] = self._late(slice(None))[flag][own]
            strain = np.maximum(strain, stretches.sums(late) / late.sum())
        scores = strain + 1e-9 * waits / (waits.max() or 1)
        return stretches.highest(scores, self._record.requests, count)

    def _late(self, rows: slice) -> dict[str, np.ndarray]:
        is_late = self._record.first_token_waits[rows] > self._targets.first_token + ROUNDING
        return {FIRST_TOKEN: is_late, TOKEN_GAP: self._record.late_gaps[rows]}

    def _strains(self, rows: slice) -> dict[str, np.ndarray]:
        return {f: _strain(late, self._tokens[f][rows]) for f, late in self._late(rows).items()}

    def _group_misses(self, rows: slice) -> Iterator[tuple[str, GroupStretch]]:
        """A group's stretch may reach beyond these rows. Its requests there count as on time."""
        if not self._groups:
            return
        first, size = self._start + (rows.start or 0), stretches.STRETCH
        for flag, late in self._late(rows).items():
            for group in self._groups if late.any() else ():
                begin, end = group.rows.searchsorted([first, first + len(late)])
                if not (own := late[group.rows[begin:end] - first]).any():
                    continue
                near = slice(max(begin - size, 0), min(end + size, len(group.rows)))
                own = np.pad(own, (begin - near.start, near.stop - end))
                if (strain := _strain(own, group.tokens[flag][near])).max() >= 1:
                    worst = group.rows[near][strain.argmax() :][:size]
                    yield flag, GroupStretch(group.name, tuple(worst.tolist()))


def _strain(late: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """For each stretch: its late tokens, as a share of the fewest that a p99 does not allow."""
    return stretches.sums(late) / (stretches.sums(tokens) // 100 + 1)
