"""OpenVINO GenAI's continuous batching. Arguments: the threads, and an exported model's folder."""

import itertools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

IDS = itertools.count()


def seconds(pipeline: genai.ContinuousBatchingPipeline, requests: list, clients: int) -> float:
    started, running = time.perf_counter(), {}
    while requests or running:
        if requests and len(running) < clients:
            prompt, new_tokens = requests.pop(0)
            config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
            tokens = openvino.Tensor(np.array([prompt]))
            running[pipeline.add_request(next(IDS), tokens, config)] = new_tokens
            continue
        pipeline.step()
        for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
            if len(handle.read_all()[0].generated_ids) != running.pop(handle):
                raise RuntimeError("OpenVINO did not generate the tokens that were asked for.")
    return time.perf_counter() - started


def main(threads: str, folder: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_seqs, scheduler.max_num_batched_tokens = 1, 8, 512
    options = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)
    for line in sys.stdin:
        print(f"={seconds(pipeline, **json.loads(line))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
