"""The engines that these tests share, and the model that they serve."""

from functools import cache
from pathlib import Path

from safetensors.torch import load_file, save_file
from vllm.sampling_params import StructuredOutputsParams

from harness.adapters import save_unlike_adapters
from harness.drafts import drafted_by, fix_costs
from harness.engines import NGRAM, SMALL, greedy, make_llm, static_shapes
from harness.tiny_models import save_decoder

POISON = 319  # a token that turns the model's activations into NaN
FAULTY = {"logits_processors": ["tests.support.processors:Faulty"]}
PRIORITY = {"scheduling_policy": "priority"}
# Seven usable blocks, and a volume that two long rows exceed.
TIGHT_CARD = {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "512", "VLLM_DT_MAX_BATCH_SIZE": "4"}
TIGHT = {**SMALL, "max_model_len": 448, "num_gpu_blocks_override": 8}
DRAFTING = {**TIGHT, "speculative_config": NGRAM}
KINDS = {
    "roomy": ({"VLLM_DT_MAX_BATCH_TKV_LIMIT": "1024"}, {**SMALL, "disable_log_stats": False}),
    "tight": (TIGHT_CARD, {**TIGHT, **PRIORITY}),
    "drafting": (TIGHT_CARD, DRAFTING),
    "drafting by priority": (TIGHT_CARD, {**DRAFTING, **PRIORITY}),
    "wide": (
        {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "2048"},
        {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 256},
    ),
    "adapters": (TIGHT_CARD, {**DRAFTING, "enable_lora": True, "max_loras": 2}),
    "draft model": (TIGHT_CARD, {**TIGHT, **PRIORITY, "enable_lora": True, "max_loras": 2}),
    "short": ({}, {**SMALL, "max_model_len": 128}),
    "static": (static_shapes((64, 24, 4), (192, 12, 2)), PRIORITY),
    # Nothing here can be batched, cached, chunked, drafted or preempted.
    "solo": (
        {},
        {
            "dtype": "float32",
            "max_num_seqs": 1,
            "max_num_batched_tokens": 512,
            "enable_prefix_caching": False,
            "enable_lora": True,
        },
    ),
}


def save_poisonable_decoder(folder, **config):
    """POISON's embedding is zero, so its norm divides zero by zero. Its logit is zero too, so
    no greedy request meets it unasked."""
    model = save_decoder(folder, rms_norm_eps=0.0, pad_token_id=None, **config)
    path = Path(model, "model.safetensors")
    weights = load_file(path)
    weights["model.embed_tokens.weight"][POISON] = 0
    weights["lm_head.weight"][POISON] = 0
    save_file(weights, path, {"format": "pt"})
    return model


@cache
def adapters_of(model):
    return save_unlike_adapters(model, Path(model, "adapters"))


def start_engine(model, kind, backend="emulator"):
    env, flags = KINDS[kind]
    if kind in ("adapters", "draft model"):
        flags = {**flags, "additional_config": {"lora_modules": adapters_of(model)}}
    if kind == "draft model":  # the model itself, but in int8, with a shorter context
        flags["speculative_config"] = drafted_by(model, 3, max_model_len=256)
    llm = make_llm(model, backend, env, **flags, **FAULTY)
    if kind == "draft model":
        fix_costs(llm)
    return llm


def obeying(max_tokens=20, **constraint):
    structured = StructuredOutputsParams(**constraint)
    return greedy(max_tokens, ignore_eos=False, structured_outputs=structured)
