"""What happened in a replay. Times are modelled seconds."""

from array import array
from collections.abc import Sequence
from math import inf

import numpy as np

from vllm_spyre.tools.planner.calls import Work
from vllm_spyre.tools.planner.drafting import DrafterFigures
from vllm_spyre.tools.planner.trace import Entry, rows_by_tenant

# The waits are the longest that ended with a step, or 0. Steps that are alike may share a row.
STEP_COLUMNS = (
    *("end", "running", "waiting", "first_token_wait", "token_gap"),
    *Work._fields,
    "draft_seconds",  # for which the card then waited for drafts
)
# Each token of a step counts the whole wait for that step.
GAP_COLUMNS = ("end", "seconds", "count")


class Usage:
    """What one tenant got."""

    def __init__(self, rows: list[int]) -> None:
        self.rows = rows  # its requests in the trace
        self.seconds = 0.0  # its part of the calls
        self._gaps = array("f")  # seconds and count, in turn

    def add_gaps(self, seconds: float, count: int) -> None:
        self._gaps.extend((seconds, count))

    def gap_columns(self) -> dict[str, np.ndarray]:
        return _named(GAP_COLUMNS[1:], np.array(self._gaps))


class Record:
    def __init__(
        self,
        trace: Sequence[Entry],
        replicas: int,
        late_gap: float = inf,
        drafter: DrafterFigures | None = None,
    ) -> None:
        requests = len(trace)
        self.requests, self.replicas, self.late_gap = requests, replicas, late_gap
        self.finished = self.refused = self.preemptions = 0
        self.drafter, self.drafts, self.accepted_drafts = drafter, 0, 0
        self.cut_short = 0  # stopped by a length limit before their true end
        self.steps: list[array] = []  # a replica's STEP_COLUMNS, step after step
        self.token_gaps = array("f")  # GAP_COLUMNS
        self.tenants = {name: Usage(rows) for name, rows in rows_by_tenant(trace).items()}
        # For each request of the trace:
        self.first_token_waits = np.full(requests, np.nan, np.float32)
        self.late_gaps = np.zeros(requests, int)  # how many were longer than `late_gap`
        self.cached_tokens = np.zeros(requests, int)  # of its prompt, when it first started

    def columns(self, replica: int | None = None) -> dict[str, np.ndarray]:
        """Of one replica's steps, or of them all."""
        steps = np.concatenate(self.steps) if replica is None else np.array(self.steps[replica])
        return _named(STEP_COLUMNS, steps)

    def gap_columns(self) -> dict[str, np.ndarray]:
        return _named(GAP_COLUMNS, np.array(self.token_gaps))


def _named(names: tuple[str, ...], rows: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(names, rows.reshape(-1, len(names)).T, strict=True))
