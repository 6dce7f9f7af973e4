"""Fair shares on a real server with tenants, on the CPU.

    python -m benchmarks.fairness_served [MODEL]

It fails if a light client waits too long, if sharing costs throughput, or if weights do not hold.
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests
import yaml

from harness.server import Server, serve
from vllm_spyre import host

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, CHUNK = 8, 256
WEIGHTS = {"batch": 1, "chat": 1, "large": 3}
CHATS, CHAT_TOKENS, NEW_TOKENS = 40, 50, 64
ROUNDS = 3


def complete(server: Server, tenant: str, lengths: list[int], new_tokens: int) -> float:
    """The seconds for one request, with a prompt of each length. No two share a prefix."""
    prompts = [random.choices(range(100, 30000), k=length) for length in lengths]
    body = {"prompt": prompts, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    headers, started = {"Authorization": f"Bearer {key_of(tenant)}"}, time.perf_counter()
    requests.post(f"{server.url}/v1/completions", json=body, headers=headers).raise_for_status()
    return time.perf_counter() - started


def key_of(tenant: str) -> str:
    return f"{tenant}-0123456789abcdef"


def batch_of(count: int) -> list[int]:
    return random.Random(count).choices(range(24, 320), k=count)


def chat_p99(server: Server) -> float:
    """An answer of one token ends with its first."""
    waits = []
    for _ in range(CHATS):
        time.sleep(random.uniform(0, 0.6))
        waits.append(complete(server, "chat", [CHAT_TOKENS], 1))
    return float(np.percentile(waits, 99))


def light_client(server: Server, pool: ThreadPoolExecutor) -> bool:
    idle, chunk = (
        chat_p99(server),
        np.median([complete(server, "chat", [CHUNK], 1) for _ in "12345"]),
    )
    batch = pool.submit(complete, server, "batch", batch_of(96), NEW_TOKENS)
    time.sleep(3)
    beside = chat_p99(server)
    assert not batch.done(), "the batch ended before the chats did"
    print(
        f"p99 to the first token: {beside:.3f} s beside a batch of {batch.result():.0f} s, "
        f"{idle:.3f} s idle. A chunk takes {chunk:.3f} s. The target is {2 * idle + chunk:.3f} s."
    )
    return beside <= 2 * idle + chunk


def throughput(server: Server, pool: ThreadPoolExecutor) -> bool:
    def seconds(*tenants: str) -> float:
        return max(pool.map(lambda name: complete(server, name, batch_of(12), NEW_TOKENS), tenants))

    ratios = [seconds("batch", "batch") / seconds("batch", "chat") for _ in range(ROUNDS)]
    print(f"Two tenants get {np.median(ratios):.3f} of one client's throughput ({ROUNDS} rounds).")
    return np.median(ratios) >= 0.95


def weights(server: Server, pool: ThreadPoolExecutor) -> bool:
    """Both send prompts that are alike, so tokens stand for work."""

    def generated() -> np.ndarray:
        lines = server.get("/metrics").text.splitlines()
        series = [
            line for line in lines if line.startswith("vllm:spyre_tenant_generation_tokens_t")
        ]
        return np.array(
            [
                sum(float(line.split()[-1]) for line in series if f'tenant="{name}"' in line)
                for name in ("large", "batch")
            ]
        )

    both = [pool.submit(complete, server, name, [40] * 400, 32) for name in ("large", "batch")]
    time.sleep(5)
    before = generated()
    time.sleep(25)
    large, small = generated() - before
    assert not any(batch.done() for batch in both), "a tenant ran out of work"
    print(f"Weights 3 and 1 got {large:.0f} and {small:.0f} tokens: {large / small:.3f} to 1.")
    return abs(large / small / 3 - 1) <= 0.05


def main() -> None:
    tenants = {name: {"keys": [key_of(name)], "weight": weight} for name, weight in WEIGHTS.items()}
    flags = ["--max-model-len", 1024, "--max-num-seqs", ROWS, "--max-num-batched-tokens", CHUNK]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        (file := Path(folder, "tenants.yaml")).write_text(
            yaml.dump({"version": 1, "tenants": tenants})
        )
        env = {"VLLM_SPYRE_TENANTS_FILE": str(file), "OMP_NUM_THREADS": str(host.cpu_count())}
        with serve(sys.argv[1] if sys.argv[1:] else MODEL, *flags, env=env, cold=True) as server:
            complete(server, "chat", [CHUNK], 8)
            passed = [check(server, pool) for check in (light_client, throughput, weights)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
