"""Commands in processes of their own, forked from a launcher that has already imported vLLM."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from harness.environment import FOR_COMMANDS

ROOT = Path(__file__).parents[1]
SMALL_FLAGS = ("--max-model-len", 512, "--max-num-seqs", 4, "--max-num-batched-tokens", 128)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


@cache
def _launcher():
    command = [sys.executable, "-m", "harness.launcher"]
    environ = {**FOR_COMMANDS, "VLLM_PLUGINS": "spyre", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = subprocess.Popen(command, cwd=ROOT, env=environ, **pipes)
    atexit.register(process.kill)
    return process


class Command:
    """A child of the launcher, with the faults that its device can be given."""

    def __init__(self, folder, argv, env, fault, cwd):
        self.folder, self.status = folder, None
        self.set_fault(fault)
        env = {"VLLM_RPC_BASE_PATH": str(folder), **env}
        order = {"argv": list(map(str, argv)), "env": env, "folder": str(folder)}
        order["cwd"] = str(cwd or folder)
        _launcher().stdin.write(json.dumps(order).encode() + b"\n")
        self.pid = int(_launcher().stdout.readline())

    def set_fault(self, fault):
        (self.folder / "next").write_text(fault)
        (self.folder / "next").replace(self.folder / "fault")

    def wait_until_hanging(self):
        wait_for((self.folder / "hanging").exists)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def poll(self):
        with suppress(FileNotFoundError):
            self.status = int((self.folder / "status").read_text())
        return self.status

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout=90):
        wait_for(lambda: self.poll() is not None, timeout)
        return self.status

    def processes(self):
        members = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self.pid and process.status() != "zombie":
                    members.append(process)
        return members

    def assert_leaves_nothing(self):
        self.wait()
        wait_for(lambda: not self.processes(), seconds=10)
        assert not list(self.folder.glob("vllm-spyre-*"))


@contextmanager
def launch(*argv, env=None, fault="", cwd=None):
    """`argv` starts with vllm, vllm-spyre or python3."""
    # pytest's own folders are too long for a socket's name.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = Command(Path(folder), argv, env or {}, fault, cwd)
        try:
            yield command
        finally:
            for process in command.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            command.wait()


def run(*argv):
    """What a command prints, if it succeeds."""
    with launch(*argv) as command:
        assert command.wait(timeout=500) == 0, command.log
        return command.log
