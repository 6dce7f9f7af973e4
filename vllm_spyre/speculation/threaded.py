"""Proposes from a draft model. It has a thread of its own, so that it can work while the card does,
and so that serving can go on if it fails or hangs."""

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from math import inf
from queue import SimpleQueue
from typing import Any

from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.log import get_logger
from vllm_spyre.speculation.drafter import Drafter
from vllm_spyre.speculation.model import DraftModel
from vllm_spyre.speculation.proposer import Proposer, Text, Usage
from vllm_spyre.speculation.timing import time_calls

logger = get_logger(__name__)

CLOSING_SECONDS = 3


class ModelProposer(Proposer):
    """Only its thread touches the `Drafter`, which gets its jobs in order."""

    _drafter: Drafter

    def __init__(self, decoder: PagedDecoder, patience: float) -> None:
        """A draft model that takes `patience` seconds over one job counts as failed."""
        self._decoder, self._patience = decoder, patience
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._has_failed = self._overlaps = False
        self._thread = threading.Thread(target=self._serve, name="drafter", daemon=True)
        self._waited = 0.0
        self._last_step: tuple[list[int], float] = [], 0.0
        self._alone_since: float | None = None  # while it prefills, and no text needs drafts

    def warm_up(self, target: PagedDecoder) -> None:
        self._overlaps = target.backend.deployment.backend.compiles
        target_times, own_times = time_calls(target), time_calls(self._decoder)
        self._decoder.backend.seal()
        self._drafter = Drafter(DraftModel(self._decoder, own_times), target_times, self._overlaps)
        logger.info(
            "A decode call takes the target %.1f ms, or %.1f ms with its drafts, and the draft "
            "model %.1f ms.",
            1000 * target_times.decode(1, 0, 0),
            1000 * target_times.decode(1 + target_times.limits.max_drafts, 0, 0),
            1000 * own_times.decode(1, 0, 0),
        )
        self._thread.start()
        atexit.register(self.close)  # LLM(...) may never shut its engine down

    def add(self, text: Text) -> None:
        self._submit(self._drafter.add, text, len(text.tokens))

    def remove(self, text_id: str) -> None:
        self._submit(self._drafter.remove, text_id)

    @contextmanager
    def beside_step(self, positions: list[int]) -> Iterator[None]:
        started, is_over = time.perf_counter(), threading.Event()
        if self._overlaps:
            self._submit(self._work_beside, started, positions, is_over)
        try:
            yield
        finally:
            is_over.set()
        self._last_step = positions, time.perf_counter() - started

    def propose(self, ids: list[str]) -> dict[str, list[int]]:
        started, alone_since = time.perf_counter(), self._alone_since
        try:
            if alone_since is None:
                drafts: dict[str, list[int]]
                drafts = self._submit(self._propose, ids, *self._last_step).result(self._patience)
                return drafts
            if started - alone_since > self._patience:
                raise TimeoutError
        except TimeoutError:
            self._fail(f"it did not answer in {self._patience:g} s")
        finally:
            self._waited += time.perf_counter() - started
        return {}

    def usage(self) -> Usage:
        model = self._drafter.model
        return Usage(model.prefill_seconds, model.decode_seconds, self._waited, self._has_failed)

    def close(self) -> None:
        """A process aborts if it exits while another thread is inside PyTorch."""
        atexit.unregister(self.close)
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join(CLOSING_SECONDS)

    def _propose(self, ids: list[str], positions: list[int], seconds: float) -> Any:
        self._drafter.note_step(positions, seconds)
        return self._drafter.propose(ids)

    def _work_beside(self, started: float, positions: list[int], is_over: threading.Event) -> None:
        drafter, deadline = self._drafter, inf  # a chunk is followed by no wait for drafts
        if rows := len(positions):
            deadline = started + drafter.target.decode(rows, sum(positions) / rows, max(positions))
        while not is_over.is_set() and (draft := drafter.work_ahead(deadline, is_over.is_set)):
            if not drafter.has_drafts_to_make:
                self._alone_since = time.perf_counter()
            drafter.model.prefill_a_block(draft)
            self._alone_since = None

    def _submit(self, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        result = Future[Any]()
        if self._has_failed:
            result.set_result({})
        else:
            self._jobs.put((partial(job, *arguments), result))
        return result

    def _serve(self) -> None:
        for job, result in iter(self._jobs.get, None):
            try:
                result.set_result({} if self._has_failed else job())
            except Exception as error:
                self._fail(repr(error), error)
                result.set_result({})

    def _fail(self, cause: str, error: Exception | None = None) -> None:
        self._alone_since = None
        if not self._has_failed:
            self._has_failed = True
            logger.error(
                "The draft model failed: %s. Serving goes on without drafts, and answers are the "
                "same. Restart the server to have drafts again.",
                cause,
                exc_info=error,
            )


class OtherRank(Proposer):
    """Only the first rank drafts, but all must join in the calls with which it times the target."""

    def warm_up(self, target: PagedDecoder) -> None:
        time_calls(target)
