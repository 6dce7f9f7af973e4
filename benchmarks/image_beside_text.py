"""What a text stream notices while granite-docling encodes a page.

    python -m benchmarks.image_beside_text

It fails unless the stream's longest gap is under a tenth of the page's time to its first token.
"""

import runpy
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import requests
from PIL.Image import Image

from harness.server import Server, serve
from harness.vision import chat
from vllm_spyre import host

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/page_to_text.py"))
STREAM = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "stream": True}
ALL_CORES = {"OMP_NUM_THREADS": str(host.cpu_count())}  # the tests' servers have one
ROUNDS = 2


def new_page(number: int) -> Image:
    page = EXAMPLE["draw_page"]().resize((768, 1024))
    page.putpixel((0, 0), (number, 0, 0))
    return page


def first_token_seconds(server: Server, page_number: int) -> float:
    """A new page number makes a new image, which no cache holds."""
    messages, started = chat(new_page(page_number), EXAMPLE["INSTRUCTION"]), time.perf_counter()
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
    reply.raise_for_status()
    return time.perf_counter() - started


def stream(server: Server, arrivals: list[float], done: threading.Event) -> None:
    with requests.post(f"{server.url}/v1/completions", json=STREAM, stream=True) as reply:
        for _ in reply.iter_content(None):
            arrivals.append(time.perf_counter())
            if done.is_set():
                return
    arrivals.append(float("inf"))  # it ended too soon to tell


def main() -> int:
    print("| First token alone, s | Beside the stream, s | Longest gap, s | Median gap, ms |")
    print("|--:|--:|--:|--:|")
    passes = True
    with serve(EXAMPLE["MODEL"], backend="cpu", env=ALL_CORES, cold=True) as server:
        first_token_seconds(server, 255)
        for page in range(0, 2 * ROUNDS, 2):
            alone = first_token_seconds(server, page)
            arrivals: list[float] = []
            reader = threading.Thread(
                target=stream, args=(server, arrivals, done := threading.Event())
            )
            reader.start()
            time.sleep(1)
            beside = first_token_seconds(server, page + 1)
            done.set()
            reader.join()
            gaps = sorted(later - earlier for earlier, later in pairwise(arrivals))
            median = 1000 * gaps[len(gaps) // 2]
            print(f"| {alone:.1f} | {beside:.1f} | {gaps[-1]:.2f} | {median:.0f} |", flush=True)
            passes &= gaps[-1] < alone / 10
    return 0 if passes else 1


if __name__ == "__main__":
    sys.exit(main())
