"""Runs the device's engine and then the reference's, so that one model is in memory at a time."""

import argparse
from contextlib import AbstractContextManager
from math import inf

from vllm_spyre import settings
from vllm_spyre.deployment import FP8, NVFP4, Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.acceptance.answers import TOP, error
from vllm_spyre.tools.acceptance.cases import cases_for
from vllm_spyre.tools.acceptance.verdict import Result, Verdict
from vllm_spyre.tools.cli.engine_args import ONE_ENGINE, engine_config
from vllm_spyre.tools.cli.engines import ask
from vllm_spyre.tools.cli.main import explain
from vllm_spyre.tools.cli.variables import variables

LOGPROB_TOLERANCE = 0.1
COARSE_LOGPROB_TOLERANCE = 0.5  # for bfloat16 and FP8
NVFP4_LOGPROB_TOLERANCE = 3.0  # SmolLM2's worst of 1,024 steps is 2.5
POOLING_TOLERANCE = 0.05
BOTH_ENGINES = {
    **ONE_ENGINE,
    "max_logprobs": TOP,
    "logprobs_mode": "raw_logprobs",  # taken before the answer is forced
}
# The reference resets the flags that change the device's work but not the model's answers.
REFERENCE_FLAGS = {
    "tensor_parallel_size": 1,
    "distributed_executor_backend": None,
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "num_gpu_blocks_override": None,
    "kv_cache_memory_bytes": None,
    "speculative_config": None,
    "spec_method": None,
    "spec_model": None,
    "spec_tokens": None,
}


def run_acceptance_test(args: argparse.Namespace, deployment: Deployment) -> Verdict:
    if not deployment.backend.runs_programs:
        raise ConfigError("sendnn_compile_only runs no programs, so --run needs another back end.")
    cases = cases_for(deployment)
    try:  # before the long part
        with _as_reference(deployment):
            engine_config(args, **_reference_flags(deployment))
    except ValueError as refusal:
        raise ConfigError(
            "The reference, which runs this model on the host in float32, cannot start: "
            + explain(refusal)
        ) from refusal
    with variables({}):
        answered = ask(engine_config(args, **BOTH_ENGINES), cases)
    with _as_reference(deployment):
        reference = engine_config(args, **_reference_flags(deployment))
        expected = ask(reference, cases[: len(answered)]) if answered else []

    results = []
    for case, (answers, calls), (right, _) in zip(cases, answered, expected, strict=False):
        worst = max(map(error, answers, right))
        fault = "a request failed; the log says why" if worst == inf else None
        results.append(Result(case.name, worst, calls, fault))
    dead = "the engine" if len(expected) == len(answered) else "the reference"
    for case in cases[len(results) :]:
        results.append(Result(case.name, inf, [], f"{dead} died; its log says why"))
    return Verdict(args.tolerance or _default_tolerance(deployment), results)


def _as_reference(deployment: Deployment) -> AbstractContextManager[None]:
    """Every decoder's reference batches continuously, which is the least work for a host."""
    changes = {"DYNAMO_BACKEND": "eager", **dict.fromkeys(("ATTENTION", "EMULATOR_COSTS"))}
    if deployment.mode.generates:
        shapes = ("WARMUP_PROMPT_LENS", "WARMUP_NEW_TOKENS", "WARMUP_BATCH_SIZES")
        changes |= dict.fromkeys(("USE_CB", *shapes))
    ours = {settings.PREFIX + name: value for name, value in changes.items()}
    return variables(ours | dict.fromkeys(settings.COMPILER_LIMITS))


def _reference_flags(deployment: Deployment) -> dict[str, object]:
    flags: dict[str, object] = {**BOTH_ENGINES, **REFERENCE_FLAGS}
    if deployment.mode.generates:
        flags |= {
            "max_model_len": deployment.limits.max_model_len,
            "max_num_batched_tokens": None,
            "enable_chunked_prefill": None,
            "enable_prefix_caching": None,
        }
    return flags


def _default_tolerance(deployment: Deployment) -> float:
    if not deployment.mode.generates:
        return POOLING_TOLERANCE
    if deployment.kv_dtype == NVFP4:
        return NVFP4_LOGPROB_TOLERANCE
    coarse = {deployment.dtype, deployment.kv_dtype} & {"bfloat16", FP8}
    is_quantized = deployment.stays_quantized or deployment.settings.cpu_weights
    return COARSE_LOGPROB_TOLERANCE if coarse or is_quantized else LOGPROB_TOLERANCE
