"""Time of a prefill chunk and of a decode step on `cpu`, for each format of the KV cache.

Run it from the repository's root: python -m benchmarks.kv_cache_speed [MODEL]
"""

import sys
import time
from statistics import median

from huggingface_hub import snapshot_download

from harness.decoders import start_decoder
from harness.engines import GRANITE
from vllm_spyre.deployment import FP8, NVFP4
from vllm_spyre.shapes import blocks_for

CONTEXTS, CHUNK = (1024, 8192, 32768), 128


def milliseconds(call, *arguments, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


def main(name=GRANITE):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    longest = max(CONTEXTS)
    tokens, blocks = list(range(100, 100 + longest)), list(range(1, 1 + blocks_for(longest)))
    for kv_dtype in ("bfloat16", FP8, NVFP4):
        fields = {"dtype": "bfloat16", "kv_dtype": kv_dtype, "max_model_len": longest}
        decoder = start_decoder(folder, "cpu", **fields)
        # Copies of one real block take as long to read as a whole prompt, and far less to make.
        decoder.prefill(tokens, 0, CHUNK, blocks[:2])
        for layer in decoder._program.cache:
            for cache in layer:
                cache[3 : len(blocks) + 1] = cache[2]
        for context in CONTEXTS:
            own = blocks[: blocks_for(context)]
            chunk = milliseconds(decoder.prefill, tokens, context - CHUNK, context, own, repeats=3)
            step = milliseconds(decoder.decode, [100], [context - 1], [own], repeats=15)
            print(f"{kv_dtype}, {context} tokens: chunk {chunk:.0f} ms, decode step {step:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
