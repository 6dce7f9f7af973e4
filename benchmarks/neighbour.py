"""Sends each route the worst that it still allows, and measures what everyone else notices.

    python -m benchmarks.neighbour [--only TEXT ...] [--list] [--cpu-time]

Prints a row for each request, and exits with 1 if one costs a neighbour 1 s or the server 500 MB.
A gap or a wait is the longest seen, less its idle value. Memory is the growth of all the server's
processes. The models are tiny, so that the figures are the server's and not a model's.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import harness.environment  # noqa: F401  (it sets variables before torch loads)

# isort: split
import psutil
import requests

from benchmarks.neighbour_cases import DEPLOYMENTS, Case
from harness.server import Server, kill_with_children, serve

MOST_SECONDS = 1  # above idle
MOST_MEGABYTES = 500
MEMORY_CAP = 2000  # megabytes of growth, at which the server is killed
LONGEST_REFUSAL = 1000  # bytes
BUSY_SLOWDOWN = 3  # with --cpu-time, a client waits so much longer before it hangs up
GRAMMAR = "VLLM::Grammar"
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting")
NEIGHBOUR = {"prompt": "Hello", "max_tokens": 30_000, "allowed_token_ids": [64], "stream": True}


class Watcher:
    """Watches a server from the side, as other clients and an orchestrator would."""

    def __init__(self, server: Server, streams: bool, cpu_time: bool) -> None:
        self._server, self._streams, self._cpu_time = server, streams, cpu_time
        api = psutil.Process(server.process.pid)
        # A grammar's process may rightly end, and is counted by its own share of memory.
        others = [child for child in api.children(recursive=True) if child.name() != GRAMMAR]
        self._processes = [api, *others]
        self._done = threading.Event()
        self.gap = self.health = self.growth = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._done.clear()
        self.gap = self.health = self.growth = 0.0
        probes: list[Callable[[], None]] = [self._poll_health, self._poll_memory]
        probes += [self._stream] * self._streams
        threads = [threading.Thread(target=self._run, args=[probe]) for probe in probes]
        for thread in threads:
            thread.start()
        time.sleep(0.3)
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join()

    def _run(self, probe: Callable[[], None]) -> None:
        try:
            probe()
        except (requests.RequestException, psutil.Error):
            self.gap = self.health = float("inf")

    def _clocks(self) -> list[float]:
        if self._cpu_time:
            return [sum(process.cpu_times()[:2]) for process in self._processes]
        return [time.monotonic()]

    def _stream(self) -> None:
        url = f"{self._server.url}/v1/completions"
        with requests.post(url, json=NEIGHBOUR, stream=True, timeout=120) as reply:
            reply.raise_for_status()
            last = self._clocks()
            for _ in reply.iter_content(None):
                now = self._clocks()
                self.gap = max(self.gap, *(b - a for a, b in zip(last, now, strict=True)))
                last = now
                if self._done.is_set():
                    return
        raise requests.RequestException("The neighbour's stream ended.")

    def _poll_health(self) -> None:
        while not self._done.wait(0.05):
            start = self._clocks()[0]
            self._server.get("/health").raise_for_status()
            self.health = max(self.health, self._clocks()[0] - start)

    def _poll_memory(self) -> None:
        start = self._megabytes()
        while not self._done.wait(0.05):
            self.growth = max(self.growth, self._megabytes() - start)
            if self.growth > MEMORY_CAP:
                kill_with_children(self._server.process)

    def _megabytes(self) -> float:
        total = sum(process.memory_info().rss for process in self._processes)
        # A grammar's process is forked, and shares nearly all its pages.
        for child in set(self._processes[0].children(recursive=True)) - set(self._processes):
            with suppress(psutil.Error):
                total += child.memory_full_info().pss
        return float(total) / 1e6


@dataclass(frozen=True)
class Row:
    case: Case
    outcome: str
    gap: float | None
    health: float
    growth: float

    @property
    def passes(self) -> bool:
        is_quick = max(self.gap or 0, self.health) < MOST_SECONDS
        return is_quick and self.growth < MOST_MEGABYTES and self.outcome in self.case.outcomes

    def __str__(self) -> str:
        gap = "" if self.gap is None else f"{max(self.gap, 0):.2f}"
        cells = [f"`{self.case.route}`", self.case.name, self.outcome, gap]
        cells += [f"{max(self.health, 0):.2f}", f"{self.growth:.0f}"]
        return f"| {' | '.join(cells)} |" + ("" if self.passes else " MISS")


def send(server: Server, case: Case, body: bytes | None, patience: float) -> str:
    """The reply's status, or that the client left."""
    method = "GET" if body is None else "POST"
    headers = {"Content-Type": "application/json"}
    deadline = time.monotonic() + patience
    try:
        reply = requests.request(
            method,
            server.url + case.route,
            data=body,
            headers=headers,
            timeout=patience,
            stream=True,
        )
        if reply.ok:
            with reply:
                return read_late(server, reply) if case.sleeps else read(reply, deadline)
    except requests.RequestException:
        return "hung up" if time.monotonic() > deadline and not case.sleeps else "lost"
    if len(reply.content) > LONGEST_REFUSAL:
        return f"{reply.status_code} of {len(reply.content)} bytes"
    if str(reply.status_code) not in case.outcomes:
        print(reply.text[:LONGEST_REFUSAL], file=sys.stderr)
    return str(reply.status_code)


def read(reply: requests.Response, deadline: float) -> str:
    is_stream = "text/event-stream" in reply.headers["Content-Type"]
    for _ in reply.iter_content(2**16):
        if is_stream and time.monotonic() > deadline:
            return "hung up"
    return str(reply.status_code)


def read_late(server: Server, reply: requests.Response) -> str:
    time.sleep(1)
    while sum(map(server.metric, GAUGES)) > 1:  # the neighbour
        time.sleep(3)
    end = b""
    for piece in reply.iter_content(2**16):
        end = (end + piece)[-LONGEST_REFUSAL:]
    return "ended in an error" if b'"error":{' in end.replace(b" ", b"") else "200"


def wait_until_only(server: Server, running: int) -> None:
    """Aborting what a client left behind is part of its cost."""
    deadline = time.monotonic() + 30
    with suppress(requests.RequestException):
        time.sleep(0.2)
        while sum(map(server.metric, GAUGES)) > running and time.monotonic() < deadline:
            time.sleep(0.2)


def measure(server: Server, cases: list[Case], streams: bool, cpu_time: bool) -> Iterator[Row]:
    watcher = Watcher(server, streams, cpu_time)
    for _ in range(2):  # the first time warms the server up
        with watcher.watching():
            time.sleep(1)
    idle_gap, idle_health = watcher.gap, watcher.health
    for case in cases:
        body = None if case.body is None else json.dumps(case.body()).encode()
        patience = case.patience * (BUSY_SLOWDOWN if cpu_time else 1)
        with watcher.watching(), ThreadPoolExecutor(case.clients) as pool:
            sent = [pool.submit(send, server, case, body, patience) for _ in range(case.clients)]
            outcome = " and ".join(sorted({each.result() for each in sent}))
            wait_until_only(server, int(streams))
        gap = watcher.gap - idle_gap if streams else None
        yield Row(case, outcome, gap, watcher.health - idle_health, watcher.growth)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="of a route, a case or a model"
    )
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    parser.add_argument(
        "--cpu-time", action="store_true", help="use the server's CPU time, on a busy machine"
    )
    args = parser.parse_args()
    labels = {case: f"{d.name} {case.route} {case.name}" for d in DEPLOYMENTS for case in d.cases}
    chosen = {case: label for case, label in labels.items() if any(t in label for t in args.only)}
    if args.list:
        print(*chosen.values(), sep="\n")
        return 0
    print("| Route | Request | Reply | Neighbour's gap, s | `/health`, s | Memory, MB |")
    print("|---|---|---|--:|--:|--:|")
    rows = []
    for deployment in DEPLOYMENTS:
        cases = [case for case in deployment.cases if case in chosen]
        if not cases:
            continue
        # Operators often raise vLLM's 1,024 inputs for embeddings.
        env = {} if deployment.streams else {"VLLM_MAX_COMPLETION_PROMPTS": "4096"}
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(
                deployment.save(folder), *deployment.flags, backend="eager", env=env, cold=True
            ) as server,
        ):
            for row in measure(server, cases, deployment.streams, args.cpu_time):
                print(row, flush=True)
                rows.append(row)
    return 0 if rows and all(row.passes for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
