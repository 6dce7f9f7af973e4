"""Score a multiple-choice task through a running server, and again with transformers.

    python examples/evaluate_with_lm_eval.py [URL]

lm-evaluation-harness ranks the choices by their prompt logprobs.
"""

import sys

import requests
from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate

# Each question, its choices, and the index of the right one.
QUIZ = [
    ("The capital of France is", ["Berlin", "Paris", "Madrid"], 1),
    ("Water freezes into", ["ice", "steam", "sand"], 0),
    ("A week has seven", ["months", "hours", "days"], 2),
    ("Bees make", ["milk", "honey", "wool"], 1),
    ("The largest planet is", ["Mars", "Mercury", "Jupiter"], 2),
    ("Seventeen times three is", ["forty-one", "fifty-one", "sixty-one"], 1),
]


def load_quiz(**_):
    rows = [dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUIZ]
    return DatasetDict(test=Dataset.from_list(rows))


def evaluate(backend, **arguments):
    """Return the accuracy, and the log-likelihood of every choice."""
    task = {
        "task": "quiz",
        "custom_dataset": load_quiz,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    report = simple_evaluate(backend, arguments, tasks=[task], device="cpu", bootstrap_iters=0)
    scores = [
        score for sample in report["samples"]["quiz"] for score, _ in sample["filtered_resps"]
    ]
    return report["results"]["quiz"]["acc,none"], scores


if __name__ == "__main__":
    url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
    model = requests.get(f"{url}/v1/models", timeout=30).json()["data"][0]["id"]
    served, ours = evaluate("local-completions", model=model, base_url=f"{url}/v1/completions")
    local, theirs = evaluate("hf", pretrained=model, dtype="float32")
    print(f"accuracy through the server: {served:.3f}")
    print(f"accuracy with transformers: {local:.3f}")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"largest gap in log-likelihood: {gap:.5f}")
