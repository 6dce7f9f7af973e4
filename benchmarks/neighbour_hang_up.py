"""Shows that a hang-up's cost is linear: the CPU time to drop a queue, and one ten times as long.

    python -m benchmarks.neighbour_hang_up [--requests 1 10] [--policy priority]

Each request has 1,024 prompts with `n` 16. Exits with 1 if the cost of a sequence doubles.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import harness.environment  # noqa: F401  (it sets variables before torch loads)

# isort: split
import psutil

from benchmarks.neighbour import wait_until_only
from benchmarks.neighbour_cases import COMPLETIONS, DEPLOYMENTS, most_sequences
from harness.server import Server, serve

BODY = most_sequences()
SEQUENCES = len(BODY["prompt"]) * BODY["n"]


def cpu_seconds(server: Server) -> list[float]:
    """Of the API server, and of the engine."""
    api = psutil.Process(server.process.pid)
    engine = sum(sum(child.cpu_times()[:2]) for child in api.children(recursive=True))
    return [sum(api.cpu_times()[:2]), engine]


def hang_up(server: Server, requests: int) -> list[float]:
    """The engine is paused, so that none of its time is the model's."""
    server.post("/pause?mode=keep&clear_cache=false").raise_for_status()
    with ExitStack() as clients:
        for _ in range(requests):
            client = clients.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            headers = {"Content-Type": "application/json"}
            client.request("POST", COMPLETIONS, json.dumps(BODY), headers)
        wait_until_idle(server)
        before = cpu_seconds(server)
    wait_until_idle(server)
    spent = [b - a for a, b in zip(before, cpu_seconds(server), strict=True)]
    server.post("/resume").raise_for_status()
    server.post(COMPLETIONS, model=None, prompt="Hello", max_tokens=1).raise_for_status()
    wait_until_only(server, running=0)
    if (served := server.metric("vllm:generation_tokens_total")) > SEQUENCES / 100:
        raise RuntimeError(f"{served:.0f} tokens were made for clients that had left.")
    return spent


def wait_until_idle(server: Server) -> None:
    last = 0.0
    while (now := sum(cpu_seconds(server))) - last > 0.04:
        last = now
        time.sleep(1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 10], help="at each size")
    parser.add_argument("--policy", choices=["fcfs", "priority"], default="fcfs")
    args = parser.parse_args()
    decoder, costs = DEPLOYMENTS[0], []
    flags = [*decoder.flags, "--scheduling-policy", args.policy]
    env = {"VLLM_SERVER_DEV_MODE": "1"}  # for /pause
    print("| Sequences | API server, CPU s | Engine, CPU s | Each sequence, µs |")
    print("|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(decoder.save(folder), *flags, backend="eager", env=env, cold=True) as server,
    ):
        for requests in args.requests:
            api, engine = hang_up(server, requests)
            sequences = requests * SEQUENCES
            costs.append((api + engine) / sequences)
            print(
                f"| {sequences:,} | {api:.2f} | {engine:.2f} | {costs[-1] * 1e6:.0f} |", flush=True
            )
    return int(costs[-1] >= 2 * costs[0])


if __name__ == "__main__":
    sys.exit(main())
