"""Appends a row to a trace for each finished request, for `vllm-spyre plan` and `size` to read."""

import atexit
import json
import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from vllm_spyre.log import get_logger
from vllm_spyre.scheduler.clients import Client
from vllm_spyre.scheduler.request import Request
from vllm_spyre.settings import TRACE_KEY
from vllm_spyre.shapes import BLOCK_SIZE

logger = get_logger(__name__)

FORMAT = {"format": "vllm-spyre-trace", "version": 2}  # every row begins so
QUEUED_ROWS = 4096  # if the disk hangs, further rows are dropped, so that memory is bounded
CLOSING_SECONDS = 2
ID_BYTES = 6  # so that an id is exact in any reader of JSON


@dataclass(slots=True)
class _Progress:
    started: float
    cached_tokens: int
    first_token: float | None = None


class TraceWriter:
    """The engine only queues rows. A thread writes them, so that no disk can delay a step."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._key = bytes.fromhex(os.environ.get(TRACE_KEY, "")) or os.urandom(32)
        self._progress: dict[str, _Progress] = {}
        self._rows: queue.Queue[tuple[dict[str, Any], list[bytes]] | None]
        self._rows = queue.Queue(QUEUED_ROWS)
        self._is_torn = False  # whether the last write ended inside a row
        self._has_warned = False
        self._thread = threading.Thread(target=self._write_rows, name="trace", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # LLM(...) may never shut its engine down

    def note_starts(self, cached_tokens: dict[str, int]) -> None:
        for request_id, cached in cached_tokens.items():  # a preempted request starts again
            self._progress.setdefault(request_id, _Progress(time.time(), cached))

    def note_result(self, request: Request) -> None:
        progress = self._progress.get(request.request_id)
        if progress and progress.first_token is None and not request.is_prefill_chunk:
            progress.first_token = time.time()

    def note_end(self, request: Request, finish_reason: str) -> None:
        def since_arrival(moment: float | None) -> float | None:
            return moment and round(moment - request.arrival_time, 6)

        progress = self._progress.pop(request.request_id, None)
        # The client's name may hold a fairness id, which is a sender's own text. It stays out.
        client = Client.from_headers(request.trace_headers)
        row = {
            **FORMAT,
            "timestamp": round(request.arrival_time, 6),
            "tenant": client.tenant,
            "weight": client.weight,
            "priority": request.priority,
            "prompt_tokens": request.num_prompt_tokens,
            "output_tokens": request.num_output_tokens,
            "cached_tokens": progress.cached_tokens if progress else 0,
            "queue_seconds": since_arrival(progress.started if progress else None),
            "first_token_seconds": since_arrival(progress.first_token if progress else None),
            "total_seconds": since_arrival(time.time()),
            "finish_reason": finish_reason,
        }
        try:
            self._rows.put_nowait((row, list(request.block_hashes)))
        except queue.Full:
            self._warn("the disk does not keep up")

    def close(self) -> None:
        atexit.unregister(self.close)
        with suppress(queue.Full):
            self._rows.put(None, timeout=CLOSING_SECONDS)
            self._thread.join(CLOSING_SECONDS)

    def _write_rows(self) -> None:
        for row, hashes in iter(self._rows.get, None):
            ids, in_prompt = list(map(self._id_of, hashes)), row["prompt_tokens"] // BLOCK_SIZE
            row |= {
                "hash_block_tokens": BLOCK_SIZE,
                "hash_ids": ids[:in_prompt],
                "output_hash_ids": ids[in_prompt:],  # which a chat's next turn may begin with
            }
            try:
                self._append(json.dumps(row, separators=(",", ":")).encode() + b"\n")
            except OSError as error:
                self._warn(error.strerror or str(error))

    def _id_of(self, block_hash: bytes) -> int:
        """vLLM's own hash would let a reader test guesses at the text. The key is never stored."""
        return int.from_bytes(blake2b(block_hash, key=self._key, digest_size=ID_BYTES).digest())

    def _append(self, line: bytes) -> None:
        """One write for a row, so that engines can share the file. It may be moved at any time."""
        line = b"\n" * self._is_torn + line
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            self._is_torn = os.write(file, line) < len(line)
        finally:
            os.close(file)
        if self._is_torn:
            raise OSError("the disk is full")

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The trace %s is losing rows: %s. Serving goes on.", self._path, cause)
