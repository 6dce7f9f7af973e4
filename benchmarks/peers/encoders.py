"""ONNX Runtime and OpenVINO on an encoder. Arguments: the threads, the model, and its task.

Texts are sorted by length, so that batches hold little padding. Each runtime is tried with all the
threads on one batch and with a batch on each, at several batch sizes, and keeps its fastest way.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime.transformers.optimizer import optimize_model

BATCHES = (1, 4, 16)
NAMES = ["input_ids", "attention_mask"]
Run = Callable[[dict[str, np.ndarray]], np.ndarray]


class Encoder(torch.nn.Module):
    def __init__(self, name: str, task: str, attention: str) -> None:
        super().__init__()
        scores = transformers.AutoModelForSequenceClassification
        kind = scores if task == "rerank" else transformers.AutoModel
        self.model = kind.from_pretrained(name, attn_implementation=attention).float()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def example() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.full((2, 8), 100), torch.ones(2, 8).long().tril(6)


def onnx_runs(name: str, task: str, threads: int) -> Iterator[tuple[str, int, Run]]:
    axes = {each: {0: "batch", 1: "tokens"} for each in NAMES}
    with tempfile.TemporaryDirectory() as folder:
        plain, fused = f"{folder}/plain.onnx", f"{folder}/fused.onnx"
        encoder = Encoder(name, task, "eager").eval()
        torch.onnx.export(
            encoder, example(), plain, input_names=NAMES, dynamic_axes=axes, dynamo=False
        )
        sizes = encoder.model.config.num_attention_heads, encoder.model.config.hidden_size
        optimize_model(plain, "bert", *sizes).save_model_to_file(fused)
        for label, file in {"plain": plain, "fused": fused}.items():
            for streams in {1, threads}:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = threads // streams
                options.add_session_config_entry("session.force_spinning_stop", "1")
                session = onnxruntime.InferenceSession(file, options)
                yield label, streams, partial(session.run, None)


def openvino_runs(name: str, task: str, threads: int, kind: str) -> Iterator[tuple[str, int, Run]]:
    model = openvino.convert_model(Encoder(name, task, "sdpa").eval(), example_input=example())
    for streams in {1, threads}:
        options = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
        compiled = openvino.compile_model(
            model, "CPU", options | {"INFERENCE_PRECISION_HINT": kind}
        )
        spare = [compiled.create_infer_request() for _ in range(streams)]

        def run(inputs: dict[str, np.ndarray], spare: list = spare) -> np.ndarray:
            result = (request := spare.pop()).infer([*inputs.values()])
            spare.append(request)
            return result

        yield kind, streams, run


def seconds(tokenizer: Callable, run: Run, streams: int, batch: int, texts: list[str]) -> float:
    started = time.perf_counter()
    tokens = sorted(tokenizer(texts)["input_ids"], key=len, reverse=True)

    def inputs(first: int) -> dict[str, np.ndarray]:
        rows = tokens[first : first + batch]
        mask = np.arange(len(rows[0])) < np.array([*map(len, rows)])[:, None]
        ids = np.full(mask.shape, tokenizer.pad_token_id)
        ids[mask] = np.concatenate(rows)
        return dict(zip(NAMES, (ids, mask.astype(np.int64)), strict=True))

    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(run, map(inputs, range(0, len(tokens), batch))))
    return time.perf_counter() - started


def main(threads: str, name: str, task: str) -> None:
    tokenizer, chosen = transformers.AutoTokenizer.from_pretrained(name), {}
    runtimes = {
        "ONNX Runtime, float32": onnx_runs,
        "OpenVINO, float32": partial(openvino_runs, kind="f32"),
        "OpenVINO, bfloat16": partial(openvino_runs, kind="bf16"),
    }
    for line in sys.stdin:
        runtime, texts = json.loads(line).values()
        if runtime not in chosen:
            ways = {
                (label, streams, batch): partial(seconds, tokenizer, run, streams, batch)
                for label, streams, run in runtimes[runtime](name, task, int(threads))
                for batch in BATCHES
            }
            # Twice, since a runtime may compile for each new shape.
            times = {key: min(way(texts), way(texts)) for key, way in ways.items()}
            chosen[runtime] = ways[best := min(times, key=times.get)]
            print(f"{runtime} is fastest as (graph, streams, batch) = {best}", file=sys.stderr)
        print(f"={chosen[runtime](texts)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
