"""Says whether a grammar can be read, for vLLM's code on the event loop, which cannot await."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from vllm_spyre.grammars import fork_server, limits
from vllm_spyre.grammars.sandbox import (
    CallError,
    Sandbox,
    SandboxCrashedError,
    SandboxLostError,
)

Reader = Callable[[object, Any], None]  # raises for what it cannot read


class GrammarPrecheck:
    """Has a sandbox read part of a request while the loop waits.

    If that takes too long the answer is yes, since the engine validates the whole grammar anyway.
    """

    def __init__(self) -> None:
        self._verdicts: LRUCache[bytes, bool] = LRUCache(limits.KEPT_VERDICTS)
        self._sandbox: Sandbox | None = None
        # When past checks will have taken no more than their share of the loop's time.
        self._within_share_at = 0.0

    def wait_until_ready(self) -> None:
        """Call it at start-up, or early requests would pass unchecked for want of a sandbox."""
        with suppress(SandboxLostError):  # the first check tries again
            self._sandbox = fork_server.new_sandbox()
            self._sandbox.wait()

    def passes(self, reader: Reader, subject: object, salt: str | None = None) -> bool:
        """Without the salt, a quick verdict would show that another client sent the subject."""
        if (key := digest((reader.__name__, subject, salt))) not in self._verdicts:
            started = time.monotonic()
            overspent = (self._within_share_at - started) * limits.PRECHECK_SHARE
            if overspent > limits.PRECHECK_SECONDS:
                return True
            with suppress(SandboxLostError, TimeoutError):  # which say nothing of the subject
                self._verdicts[key] = self._read(reader, subject, started)
            spent = time.monotonic() - started
            since = max(self._within_share_at, started)
            self._within_share_at = since + spent / limits.PRECHECK_SHARE
        return bool(self._verdicts.get(key, True))

    def _read(self, reader: Reader, subject: object, started: float) -> bool:
        def seconds_left() -> float:
            return started + limits.PRECHECK_CLOCK_SECONDS - time.monotonic()

        if not (self._sandbox and self._sandbox.is_alive):
            self._sandbox = fork_server.new_sandbox(seconds_left())
        if not self._sandbox.wait(seconds_left()):  # the fork server is starting again
            raise TimeoutError
        try:
            self._sandbox.send(reader, subject, seconds=limits.PRECHECK_SECONDS)
            if not self._sandbox.wait(seconds_left()):
                self._sandbox.close()
                raise TimeoutError
            self._sandbox.result()
        except CallError:
            return False
        except SandboxCrashedError:
            pass
        return True


def digest(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
