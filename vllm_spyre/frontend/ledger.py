"""What each client holds and has spent, in memory that all of a server's API processes share.

A process writes only its own column of what is held, so those counts are exact without a lock.
The lock makes a check and the count that follows it one step.
"""

import fcntl
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from hashlib import blake2b
from pathlib import Path

import numpy as np

from vllm_spyre.scheduler.clients import Client

ROWS = 4096  # for each kind of client
MINUTE = 60.0
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 100, 0.0002


class Kind(IntEnum):
    """From the easiest to make more of, to the hardest."""

    REQUEST = 0
    FAIRNESS_ID = 1
    TENANT = 2


class Held(IntEnum):
    REQUESTS = 0
    SEQUENCES = 1
    PROMPT_TOKENS = 2


@dataclass(frozen=True)
class Account:
    kind: Kind
    row: int | None  # once all rows are taken, a client counts only in the total of its kind


class Ledger:
    def __init__(
        self,
        file: Path | None = None,
        process: int = 0,
        processes: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A process that serves alone needs no file."""
        accounts = (len(Kind), ROWS)
        layout = np.dtype(
            [
                ("totals", "i8", (len(Held), len(Kind), processes)),
                ("held", "i8", (len(Held), len(Kind), processes, ROWS)),
                ("key", "u8", accounts),
                ("weight", "f8", accounts),
                ("tokens_per_minute", "f8", accounts),  # 0 for no limit
                ("refilled_at", "f8", accounts),  # when the allowance will be whole again
            ]
        )
        self._file = _open(file, layout.itemsize) if file else -1
        table = np.ndarray((), layout, mmap.mmap(self._file, layout.itemsize))
        self._totals, self._held, self._keys, self._weights, self._limits, self._refilled_at = (
            table[name] for name in layout.names or ()
        )
        self._process, self._clock = process, clock
        self._lock_tries = _LOCK_TRIES

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_locked = self._file >= 0 and self._lock()
        try:
            yield
        finally:
            if is_locked:
                fcntl.flock(self._file, fcntl.LOCK_UN)

    def _lock(self) -> bool:
        """A dead process loses the lock. A frozen one keeps it, so the others go on without."""
        for attempt in range(self._lock_tries):
            if attempt:
                time.sleep(_LOCK_PAUSE_SECONDS)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            self._lock_tries = _LOCK_TRIES
            return True
        self._lock_tries = 1
        return False

    def account(self, kind: Kind, client: Client) -> Account:
        """It stays the client's for as long as that holds a request or has tokens to win back."""
        key = np.frombuffer(blake2b(client.name.encode(), digest_size=8).digest(), "u8")[0]
        if (row := _first(self._keys[kind] == key)) is None:
            is_idle = ~self._held[Held.REQUESTS, kind].any(axis=0)
            if (row := _first(is_idle & (self._refilled_at[kind] <= self._clock()))) is None:
                return Account(kind, None)
            self._keys[kind, row], self._limits[kind, row] = key, 0
        self._weights[kind, row] = client.weight
        return Account(kind, row)

    def hold(self, account: Account, what: Held, amount: int) -> None:
        self._totals[what, account.kind, self._process] += amount
        if account.row is not None:
            self._held[what, account.kind, self._process, account.row] += amount

    def held(self, account: Account, what: Held) -> int:
        if account.row is None:
            return 0
        return int(self._held[what, account.kind, :, account.row].sum())

    def totals(self, what: Held) -> list[int]:
        """One for each kind."""
        return [int(total) for total in self._totals[what].sum(axis=1)]

    def heaviest(self, what: Held) -> float:
        """The most that any one client holds, over its weight."""
        held = self._held[what].sum(axis=1)
        return float(np.max(held[held > 0] / self._weights[held > 0], initial=0))

    def set_limit(self, account: Account, tokens_per_minute: int) -> None:
        """What was spent carries over to a new limit, up to one minute of that."""
        at, now = (account.kind, account.row), self._clock()
        if (old := self._limits[at]) != tokens_per_minute:
            spent = max(self._refilled_at[at] - now, 0) * old / MINUTE
            minutes = min(spent / tokens_per_minute, 1) if tokens_per_minute else 0
            self._limits[at], self._refilled_at[at] = tokens_per_minute, now + minutes * MINUTE

    def seconds_until(self, account: Account, tokens: int) -> float:
        """Until the allowance holds this many. With 0, that is how long its debt will last."""
        at = account.kind, account.row
        if not (limit := self._limits[at]):
            return 0
        to_refill = max(self._refilled_at[at] - self._clock(), 0)
        return float(max(to_refill - MINUTE * (limit - tokens) / limit, 0))

    def spend(self, account: Account, tokens: int) -> None:
        """A negative number gives tokens back."""
        at = account.kind, account.row
        if limit := self._limits[at]:
            start = max(self._refilled_at[at], self._clock())
            self._refilled_at[at] = start + MINUTE * tokens / limit


def _first(matches: np.ndarray) -> int | None:
    row = int(matches.argmax())
    return row if matches[row] else None


def _open(path: Path, size: int) -> int:
    """Takes the room first: on a full disk, a write to a sparse mapped file ends the process."""
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    while (missing := size - os.fstat(file).st_size) > 0:
        os.write(file, bytes(missing))
    return file
