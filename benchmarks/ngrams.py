"""Tokens per second for one client, with and without n-gram drafts.

python benchmarks/ngrams.py [MODEL]
"""

import os
import statistics
import sys
import time

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the idle engine takes no CPU

from vllm import LLM, SamplingParams

ROUNDS = 11
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
PASSAGE = (
    "The lighthouse stood on a spit of black rock, a mile from the village. Its keeper climbed the "
    "two hundred steps each evening, trimmed the wick, and wrote the name of every passing ship in "
    "a green book. In winter the spray froze on the glass, and he went out on the gallery with a "
    "kettle to melt it. When the light was finally made automatic, he asked only to keep the book, "
    "and it lies today in the village library, open at the night of the great storm."
)
TASKS = {
    "quoting": (
        f"Repeat this text exactly, word for word:\n\n{PASSAGE}",
        SamplingParams(temperature=0, max_tokens=100, ignore_eos=True),
    ),
    "free writing": (
        "Write a story about a journey.",
        SamplingParams(temperature=1, seed=0, max_tokens=100, ignore_eos=True),
    ),
}


def run(llm, question, params):
    """Seconds for the whole request, prefill included, and its tokens."""
    started = time.perf_counter()
    (output,) = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
    return time.perf_counter() - started, output.outputs[0].token_ids


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = {"max_model_len": 1024, "max_num_seqs": 1, "enable_prefix_caching": False}
    engines = [LLM(model, **flags), LLM(model, **flags, speculative_config=NGRAM)]
    for name, task in TASKS.items():
        # In turns, so that a slow moment of the machine falls on both.
        plain, drafted = zip(
            *([run(llm, *task) for llm in engines] for _ in range(ROUNDS)), strict=True
        )
        before, after = (
            statistics.median(len(t) / s for s, t in runs) for runs in (plain, drafted)
        )
        same = "the same" if plain[0][1] == drafted[0][1] else "DIFFERENT"
        print(
            f"{name}: {before:.0f} to {after:.0f} tokens/s ({after / before:.2f}x), {same} tokens"
        )
