"""Finds or starts the one process that has imported vLLM's back ends, and has a single thread.

Every sandbox descends from it, since a fork from a process with threads may hang. All the processes
of a server share it. Whichever finds none starts it, and it ends with that process.

`ps` shows it as VLLM::GrammarForkServer, and its forks as VLLM::Grammar. They share most of their
pages, so their memory is counted by PSS, and not by a sum of RSS.
"""

import errno
import hashlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from vllm_spyre.grammars import wire
from vllm_spyre.grammars.sandbox import MIN_CLOCK_SECONDS, Sandbox, SandboxLostError
from vllm_spyre.grammars.sandbox_process import peer_of

IMPORT_SECONDS = 300.0  # by the clock, on a busy host with a cold disk

_DEFAULTS = {"VLLM_REGEX_COMPILATION_TIMEOUT_S": "0"}  # wall-clock time. Our limit is on CPU time
_ENVIRONMENT = {
    # Each of these libraries would keep a pool of threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # do not load a card's runtime
    "VLLM_LOGGING_LEVEL": "ERROR",  # the engine has already logged the same warnings
    "PYTHONFAULTHANDLER": "",  # crashes are expected, so print no stacks
}

_started: list[tuple["subprocess.Popen[bytes]", Connection]] = []  # each with its lifeline


def start() -> None:
    """Does nothing if one is running, and does not wait for its imports."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_address())
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        _started[:] = [each for each in _started if each[0].poll() is None]
        lifeline, held = wire.new_lifeline()
        with lifeline:
            # Python does this by vfork, which runs no library's fork handlers.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(listener.fileno())],
                env=_DEFAULTS | os.environ | _ENVIRONMENT | {"PYTHONPATH": ":".join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[listener.fileno(), lifeline.fileno()],
                process_group=0,  # Ctrl-C is for the server
            )
            wire.kill_on_hang_up(lifeline.fileno(), process.pid)
        _started.append((process, held))


def is_running() -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(_address()) != errno.ECONNREFUSED


def new_sandbox(seconds: float = MIN_CLOCK_SECONDS) -> Sandbox:
    """Holds an unloaded `Compiler`, and is busy until it has forked. Blocks `seconds` at most."""
    deadline = time.monotonic() + seconds
    while True:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            try:
                with suppress(ConnectionRefusedError, psutil.NoSuchProcess):
                    connection.connect(_address())
                    return Sandbox(connection, _server_behind(connection), IMPORT_SECONDS)
                start()
            except OSError as error:
                raise SandboxLostError(f"could not be started: {error}") from error
        if time.monotonic() > deadline:
            _kill_if_stopped()
            raise SandboxLostError("could not be started in time")
        time.sleep(0.01)


def _kill_if_stopped() -> None:
    """Until a fork server listens, only the process that started it knows its id."""
    for process, _ in _started:
        if process.poll() is None and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
            process.kill()


def _server_behind(connection: socket.socket) -> psutil.Process:
    pid, uid = peer_of(connection)
    if uid != os.geteuid():  # replies are pickles
        raise PermissionError(f"user {uid} has taken the fork server's address")
    return psutil.Process(pid)


def _address() -> bytes:
    """Abstract, so it leaves no file. multiprocessing gives its random key to all its children."""
    family = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
    return f"\0vllm-spyre-grammars-{family[:32]}".encode()
