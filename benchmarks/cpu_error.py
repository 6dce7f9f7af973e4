"""How far each precision of the `cpu` back end moves predictions from transformers' in fp32.

Run it from the repository's root: python -m benchmarks.cpu_error [MODEL]
"""

import sys
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.fp8_error import LENGTH, MODEL, logprobs_of
from harness.decoders import start_decoder
from vllm_spyre.deployment import FP8, NVFP4
from vllm_spyre.settings import Settings

BF16 = {"dtype": "bfloat16", "kv_dtype": "bfloat16"}
CASES = {
    "--dtype float32": {},
    "bf16": BF16,
    "int8": {**BF16, "settings": Settings(cpu_weights="int8")},
    "bf16, FP8 cache": {**BF16, "kv_dtype": FP8},
    "bf16, NVFP4 cache": {**BF16, "kv_dtype": NVFP4},
}


def as_q8_0(tensor):
    """llama.cpp's rounding of weights, and of their inputs: groups of 32, with fp16 scales."""
    groups = tensor.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales.half()).flatten(-2)


def simulate_q8_0(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(as_q8_0(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: as_q8_0(inputs[0]))
    return model


@torch.no_grad()
def main(name=MODEL):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    prose = " ".join(topics["execmodel"].split())  # a chapter of Python's language reference
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(prose)[:LENGTH]

    def in_transformers(model):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    def report(case, actual):
        same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        print(f"{case}: same top token {same:.1%}, KL {divergence:.5f}", flush=True)

    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = in_transformers(model := load(folder, dtype=torch.float32))
    report("Q8_0, simulated", in_transformers(simulate_q8_0(model)))
    report("transformers in bf16", in_transformers(model := load(folder, dtype=torch.bfloat16)))
    for case, fields in CASES.items():
        decoder = start_decoder(folder, "cpu", max_model_len=LENGTH, **fields)
        report(case, logprobs_of(decoder, tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
