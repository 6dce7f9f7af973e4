"""Fixed workloads, and a client that sends them to an OpenAI-compatible server.

Prompts are random token ids and every request generates an exact number of tokens, so that any two
servers do the same work. The lengths never change. The ids always do, so no prefix cache can help.
"""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle


@dataclass(frozen=True)
class Workload:
    requests: int
    clients: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each request's prompt tokens and new tokens."""
        draw = random.Random(0).randint
        return [(draw(*self.prompt_tokens), draw(*self.new_tokens)) for _ in range(self.requests)]

    @property
    def generated(self) -> int:
        return sum(new for _, new in self.lengths)

    def draw(self) -> list[tuple[list[int], int]]:
        return [(random.choices(range(100, 30000), k=prompt), new) for prompt, new in self.lengths]


WORKLOADS = {
    "single": Workload(requests=2, clients=1, prompt_tokens=(60, 70), new_tokens=(96, 96)),
    "mixed": Workload(requests=16, clients=8, prompt_tokens=(24, 320), new_tokens=(16, 128)),
    "long": Workload(requests=4, clients=4, prompt_tokens=(900, 1500), new_tokens=(24, 48)),
}
WARM_UP = Workload(requests=1, clients=1, prompt_tokens=(8, 8), new_tokens=(2, 2))


class Client:
    """Requests go to each of its `models` in turn."""

    def __init__(self, url: str, temperature: float = 0) -> None:
        self._temperature = temperature
        self.url = url.rstrip("/").removesuffix("/v1")
        with urllib.request.urlopen(f"{self.url}/v1/models", timeout=30) as reply:
            self.models = [card["id"] for card in json.load(reply)["data"]][:1]

    def seconds(self, workload: Workload) -> float:
        return self.send(workload.draw(), workload.clients)

    def send(self, requests: list[tuple[list[int], int]], clients: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(self._stream, cycle(self.models), *zip(*requests, strict=True)))
        return time.perf_counter() - started

    def _stream(self, model: str, prompt: list[int], new_tokens: int) -> None:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": self._temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(post, timeout=1800) as reply:
            events = [line for line in reply if line.startswith(b"data: {")]
        usage = json.loads(events[-1].removeprefix(b"data: ")).get("usage") or {}
        if usage.get("completion_tokens") != new_tokens:
            raise RuntimeError(f"{self.url} was asked for {new_tokens} tokens: {events[-1]!r}")
