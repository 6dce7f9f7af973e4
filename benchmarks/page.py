"""Seconds to a page's first token from granite-docling, beside transformers in each of its types.

    python -m benchmarks.page

Ours is a server, which also decodes the image. transformers runs in this process. They take turns.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import transformers

from benchmarks.image_beside_text import ALL_CORES, EXAMPLE, first_token_seconds, new_page
from harness.server import serve
from vllm_spyre import host


def library_seconds(model: torch.nn.Module, processor: object, page_number: int) -> float:
    content = [{"type": "image"}, {"type": "text", "text": EXAMPLE["INSTRUCTION"]}]
    page, started = new_page(page_number), time.perf_counter()
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[page], return_tensors="pt").to(model.dtype)
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    args, name = parser.parse_args(), EXAMPLE["MODEL"]
    torch.set_num_threads(host.cpu_count())
    processor = transformers.AutoProcessor.from_pretrained(name)
    with serve(name, backend="cpu", env=ALL_CORES, cold=True) as server:
        contestants = {"vllm-spyre": partial(first_token_seconds, server)}
        for dtype in ["float32", *["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]:
            model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
            contestants[f"transformers, {dtype}"] = partial(library_seconds, model, processor)
        rounds = [[each(page) for each in contestants.values()] for page in range(args.rounds)]
    for name, seconds in zip(contestants, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {', '.join(f'{each:.1f}' for each in seconds)} s")
    ratio = statistics.median(min(theirs) / ours for ours, *theirs in rounds)
    print(f"Ours is {ratio:.2f} times as fast as the faster of those.")


if __name__ == "__main__":
    main()
