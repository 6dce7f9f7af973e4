"""Find passages with an embedder, then put the best few in order with a reranker."""

import torch
from vllm import LLM

QUESTION = "What causes the tides?"
PASSAGES = [
    "Tide tables list the times of high and low water for each harbour.",
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "The Moon's gravity pulls on the oceans, which causes two tides a day.",
    "Most waves at sea are raised by the wind.",
    "A compiler turns source code into machine instructions.",
]


def main() -> None:
    embedder = LLM("sentence-transformers/all-MiniLM-L6-v2")
    outputs = embedder.embed([QUESTION, *PASSAGES])
    vectors = torch.tensor([output.outputs.embedding for output in outputs])
    nearest = [PASSAGES[index] for index in (vectors[1:] @ vectors[0]).topk(3).indices]

    reranker = LLM("cross-encoder/ms-marco-MiniLM-L6-v2")
    scores = [output.outputs.score for output in reranker.score(QUESTION, nearest)]
    ranked = sorted(zip(scores, nearest, strict=True), reverse=True)
    print(QUESTION)
    for rank, (score, passage) in enumerate(ranked, start=1):
        print(f"{rank}. {passage} ({score:.2f})")


if __name__ == "__main__":
    main()
