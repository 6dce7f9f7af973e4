"""What a draft model gains, on real servers with and without it.

    python -m benchmarks.speculation [CASE...] [--rounds N]

The two servers take turns at the same requests, so that a slow moment of the machine falls on both.
Times include the prefill. It fails if a target is missed, or if an answer differs.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache
from pathlib import Path

from benchmarks.serving_workloads import WORKLOADS, Client
from harness.drafts import drafted_by
from harness.engines import SMOLLM
from harness.server import Server, serve
from vllm_spyre import host
from vllm_spyre.deployment import Costs

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS = {
    "none": None,
    "real": drafted_by(SMOLLM),
    "random": drafted_by(SMOLLM, draft_load_config={"load_format": "dummy"}),
}
# None of these has text for its answer to quote.
CHATS = (
    "Explain why the sky is blue.",
    "Write a short letter to a neighbour, asking them to water my plants.",
    "Write a Python function that checks whether a number is prime.",
    "Give me some advice on preparing for a job interview.",
    "Tell me a story about a fox who wanted to fly.",
    "What were the main causes of the First World War?",
    "How do I cook rice without a rice cooker?",
    "Compare trains and planes for a journey of 500 km.",
)
NEW_TOKENS = 96
# What `kernel-timings` gives for Granite 3.3 8B on one card, with chunks of 512.
GRANITE_8B = Costs(0.3043, 0.1273, 1.28e-6, 1.22e-5)

servers = ExitStack()


@cache
def server_with(drafter: str, backend: str) -> Server:
    flags = ["--max-model-len", 2048, "--max-num-seqs", 8, "--no-enable-prefix-caching"]
    if DRAFTERS[drafter]:
        flags += ["--speculative-config", json.dumps(DRAFTERS[drafter])]
    env = {"OMP_NUM_THREADS": str(host.cpu_count())}  # the tests' servers have one
    if backend == "emulator":
        costs = Path(servers.enter_context(tempfile.TemporaryDirectory()), "costs.json")
        costs.write_text(json.dumps({"version": 2, **asdict(GRANITE_8B)}))
        # Widened heads would only slow the emulator, which has to keep up with those costs.
        env |= {"VLLM_SPYRE_EMULATOR_COSTS": str(costs), "VLLM_SPYRE_WIDEN_HEADS": "0"}
    server = servers.enter_context(serve(TARGET, *flags, backend=backend, env=env))
    server.post("/v1/completions", prompt="Hello", max_tokens=1).raise_for_status()
    return server


def chat(server: Server, question: str, temperature: float, seed: int) -> tuple[float, list[int]]:
    started, messages = time.perf_counter(), [{"role": "user", "content": question}]
    body = {"temperature": temperature, "seed": seed, "max_tokens": NEW_TOKENS}
    reply = server.post("/v1/chat/completions", messages=messages, return_token_ids=True, **body)
    reply.raise_for_status()
    return time.perf_counter() - started, reply.json()["choices"][0]["token_ids"]


def counts(server: Server) -> list[float]:
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return [server.metric(f"vllm:spec_decode_num_{name}_total") for name in names]


def decode_call(server: Server) -> str:
    lines = server.get("/metrics").text.splitlines()
    total, count = (
        next(float(line.split()[-1]) for line in lines if name in line and '"decode"' in line)
        for name in ("device_call_seconds_sum", "device_call_seconds_count")
    )
    return f"{1000 * total / count:.0f} ms"


def one_client(drafter: str, backend: str, temperature: float, rounds: int) -> float:
    pair = server_with("none", backend), server_with(drafter, backend)
    before, seconds, tokens, differing = counts(pair[1]), [0.0, 0.0], [0, 0], 0
    for seed in range(rounds):
        for question in CHATS:
            results = [chat(server, question, temperature, seed) for server in pair]
            differing += results[0][1] != results[1][1]
            for side, (taken, answer) in enumerate(results):
                seconds[side] += taken
                tokens[side] += len(answer)
    steps, sent, accepted = (now - old for now, old in zip(counts(pair[1]), before, strict=True))
    plain, drafted = (count / taken for count, taken in zip(tokens, seconds, strict=True))
    print(
        f"  at {temperature}: {plain:.1f} to {drafted:.1f} tokens/s ({drafted / plain:.2f}x). "
        f"{steps:.0f} drafted steps, with {sent / max(steps, 1):.2f} drafts and "
        f"{1 + accepted / max(steps, 1):.2f} tokens each. {differing} answers differ.",
        flush=True,
    )
    if backend == "emulator":
        print(f"    Its decode calls took {' and '.join(map(decode_call, pair))} on average.")
    return 0 if differing else drafted / plain


def many_clients(name: str, temperature: float, rounds: int) -> float:
    clients = [Client(server_with(kind, "cpu").url, temperature) for kind in ("none", "real")]
    ratios = []
    for number in range(rounds):
        requests, order = WORKLOADS[name].draw(), (1, 0) if number % 2 else (0, 1)
        seconds = {side: clients[side].send(requests, WORKLOADS[name].clients) for side in order}
        ratios.append(seconds[0] / seconds[1])
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"  at {temperature}: {statistics.median(ratios):.2f}x ({each})", flush=True)
    return statistics.median(ratios)


# Each has its target when greedy, its usual number of rounds, and what runs it.
CASES = {
    "single": (1.3, 1, lambda *how: one_client("real", "cpu", *how)),
    "random": (0.97, 1, lambda *how: one_client("random", "cpu", *how)),
    "mixed": (0.97, 3, lambda *how: many_clients("mixed", *how)),
    "long": (0.97, 3, lambda *how: many_clients("long", *how)),
    "card": (2, 1, lambda *how: one_client("real", "emulator", *how)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int)
    args, missed = parser.parse_args(), []
    with servers:
        for name in args.cases:
            target, rounds, run = CASES[name]
            print(f"{name}, with a target of {target}x:", flush=True)
            greedy, sampled = (run(temperature, args.rounds or rounds) for temperature in (0, 0.7))
            if greedy < target or not sampled:
                missed.append(name)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
