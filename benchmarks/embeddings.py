"""Texts a second from an embedder or a reranker, offline, beside ONNX Runtime and OpenVINO.

    python -m benchmarks.embeddings --model MODEL [--rerank] [--peer-python PYTHON]

PYTHON needs torch, transformers, onnx, onnxruntime and openvino. All get the same texts and
cores, and take turns. Tokenizing is timed, and loading is not.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from sentence_transformers import SentenceTransformer
from vllm import LLM

from benchmarks.peers import Peer

WORDS = "the river city model seven paper light under before garden number quickly music".split()  # noqa: SIM905
LONGEST = 240  # words, which every model here takes
QUERY = "which river runs under the city"
PEERS = {"float32": ("ONNX Runtime", "OpenVINO"), "bfloat16": ("OpenVINO",)}


def mixed_texts(count: int) -> list[str]:
    """From queries to passages: log-normal lengths around 50 words, each of one token."""
    draw = random.Random(0)
    lengths = (min(round(draw.lognormvariate(3.9, 0.9)) + 1, LONGEST) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def our_seconds(llm: LLM, reranks: bool, texts: list[str]) -> float:
    started = time.perf_counter()
    llm.score(QUERY, texts, use_tqdm=False) if reranks else llm.embed(texts, use_tqdm=False)
    return time.perf_counter() - started


def peer_seconds(peer: Peer, runtime: str, reranks: bool, texts: list[str]) -> float:
    return peer.ask(runtime=runtime, texts=[(QUERY, text) for text in texts] if reranks else texts)


def least_cosine(llm: LLM, exact: torch.Tensor, texts: list[str]) -> float:
    ours = torch.tensor([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)])
    return torch.cosine_similarity(ours, exact).min().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rerank", action="store_true", help="the model scores pairs of texts")
    parser.add_argument("--peer-python")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    os.environ.setdefault("VLLM_SPYRE_DYNAMO_BACKEND", "cpu")
    texts = mixed_texts(args.texts)
    sample = texts[: len(texts) // 4]
    engines = {dtype: LLM(args.model, dtype=dtype) for dtype in PEERS}
    contestants: dict[tuple[str, str], Callable[[list[str]], float]] = {
        ("vllm-spyre", dtype): partial(our_seconds, llm, args.rerank)
        for dtype, llm in engines.items()
    }
    with ExitStack() as running:
        if args.peer_python:
            task = "rerank" if args.rerank else "embed"
            peer = running.enter_context(Peer(args.peer_python, "encoders", args.model, task))
            contestants |= {
                (name, dtype): partial(peer_seconds, peer, f"{name}, {dtype}", args.rerank)
                for dtype, names in PEERS.items()
                for name in names
            }
        for seconds in contestants.values():
            seconds(sample)  # on which a peer chooses its settings
            seconds(texts)
        rounds = [
            {key: len(texts) / seconds(texts) for key, seconds in contestants.items()}
            for _ in range(args.rounds)
        ]
    for key in contestants:
        rates = sorted(each[key] for each in rounds)
        print(f"{', '.join(key)}: {statistics.median(rates):.1f} texts/s", end=" ")
        print(f"({rates[0]:.1f} to {rates[-1]:.1f})")
    for dtype, names in PEERS.items() if args.peer_python else ():
        ratios = (r["vllm-spyre", dtype] / max(r[name, dtype] for name in names) for r in rounds)
        print(f"Ours over the fastest peer in {dtype}: {statistics.median(ratios):.2f}")
    if not args.rerank:
        library = SentenceTransformer(args.model, device="cpu", model_kwargs={"dtype": "float32"})
        exact = library.encode(sample, convert_to_tensor=True)
        for dtype, llm in engines.items():
            cosine = least_cosine(llm, exact, sample)
            print(f"Least cosine of ours in {dtype} with sentence-transformers: {cosine:.6f}")


if __name__ == "__main__":
    main()
