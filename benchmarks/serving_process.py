"""Starts `vllm serve` on this machine, and stops it again."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.serving_workloads import Client


@dataclass(frozen=True)
class Server:
    client: Client
    process: psutil.Process
    start_up_seconds: float

    @property
    def engine_peak_bytes(self) -> int:
        children = self.process.children(recursive=True)
        (engine,) = (child for child in children if "EngineCor" in child.name())
        status = Path(f"/proc/{engine.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextmanager
def serve(model: str, *flags: str, backend: str = "cpu", sequences: int = 8) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", model, "--device", "spyre"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "2048"]
    command += ["--max-num-seqs", str(sequences), *flags]
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environ = {**os.environ, **local, "VLLM_SPYRE_DYNAMO_BACKEND": backend}
    with tempfile.NamedTemporaryFile() as log:
        started = time.perf_counter()
        process = psutil.Popen(command, env=environ, stdout=log, stderr=subprocess.STDOUT)
        try:
            while (client := _connect(port)) is None:
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield Server(client, process, time.perf_counter() - started)
        finally:
            children = process.children(recursive=True) if process.poll() is None else []
            for member in [*children, process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def _connect(port: int) -> Client | None:
    try:
        return Client(f"http://127.0.0.1:{port}")
    except OSError:
        return None
