"""Real engines in this process, and the means to check what they generate."""

import os
from contextlib import contextmanager
from unittest import mock

from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.usage.usage_lib import UsageContext

from harness.reference import assert_greedy
from vllm_spyre.deployment import Deployment

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMALL = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def static_shapes(*shapes):
    """The variables for shapes given as (prompt length, new tokens, batch size)."""
    names = ("PROMPT_LENS", "NEW_TOKENS", "BATCH_SIZES")
    return {
        f"VLLM_SPYRE_WARMUP_{name}": ",".join(map(str, column))
        for name, column in zip(names, zip(*shapes, strict=True), strict=True)
    }


@contextmanager
def variables(backend=None, env=None):
    chosen = {"VLLM_SPYRE_DYNAMO_BACKEND": backend} if backend else {}
    with mock.patch.dict(os.environ, {**chosen, **(env or {})}):
        yield


def make_config(model, backend="eager", env=None, **flags):
    with variables(backend, env):
        return EngineArgs(model=model, **flags).create_engine_config()


def served(parser, model, *flags):
    with variables("emulator"):
        args = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", model, *flags]))
        return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def deployment_of(config):
    return Deployment.stored_in(config.additional_config)


def make_llm(model, backend="eager", env=None, **flags):
    with variables(backend, env):
        return LLM(model, **flags)


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def scheduler_of(llm):
    return core_of(llm).scheduler


def worker_of(llm):
    return core_of(llm).model_executor.driver_worker.worker


def greedy(max_tokens=8, **params):
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, "logprobs": 0, "max_tokens": max_tokens, **params}
    )


def generate(llm, prompts, params=None, lora=None):
    """`prompts` are lists of token ids."""
    inputs = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
    return llm.generate(inputs, params or greedy(), lora_request=lora, use_tqdm=False)


def assert_matches_transformers(model, outputs, **tolerances):
    for output in outputs:
        (completion,) = output.outputs
        assert completion.finish_reason in ("stop", "length")
        tokens = list(completion.token_ids)
        logprobs = [step[t].logprob for step, t in zip(completion.logprobs, tokens, strict=True)]
        assert_greedy(model, output.prompt_token_ids, tokens, logprobs, **tolerances)
