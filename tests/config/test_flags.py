"""How vLLM's flags reach the plugin, and what it writes back."""

import pickle
import re
from dataclasses import fields

import pytest
from pydantic import ValidationError
from vllm.config import AuxOutputConfig, ModelShareConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from harness.engines import NGRAM, deployment_of, make_config, served, variables
from harness.tiny_models import save_decoder
from vllm_spyre.config.flags import engine_flags
from vllm_spyre.config.flags.given import GIVEN_KEY
from vllm_spyre.errors import ConfigError

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def test_the_server_and_llm_resolve_alike(parser, tiny_llama):
    with variables("emulator"):
        offline = EngineArgs(model=tiny_llama).create_engine_config(UsageContext.LLM_CLASS)
    online = served(parser, tiny_llama, "--device", "spyre")
    assert deployment_of(online) == deployment_of(offline)
    assert online.additional_config[GIVEN_KEY] == ["model"]


def test_a_flag_that_equals_vllms_default_is_still_honoured(parser, tiny_llama):
    flags = ["--max-num-batched-tokens", "2048", "--max-num-seqs", "256"]
    limits = deployment_of(served(parser, tiny_llama, *flags)).limits
    assert (limits.chunk_size, limits.max_num_seqs) == (2048, 256)


def test_the_same_arguments_resolve_alike_twice(tiny_llama):
    args = EngineArgs(model=tiny_llama)
    with variables("emulator"):
        assert deployment_of(args.create_engine_config()) == deployment_of(
            args.create_engine_config()
        )


def test_an_engine_process_keeps_the_front_ends_limits(tiny_llama):
    config = make_config(tiny_llama, "emulator", max_num_batched_tokens=128)
    copy = pickle.loads(pickle.dumps(config))
    copy.__post_init__()
    assert deployment_of(copy) == deployment_of(config)
    assert copy.scheduler_config == config.scheduler_config


def test_every_flag_of_vllm_has_one_decision():
    decided = [*engine_flags.SERVED, *engine_flags.REFUSED, *engine_flags.WITHOUT_EFFECT]
    assert sorted(decided) == sorted(flag.name for flag in fields(AsyncEngineArgs))


def test_a_flag_without_effect_is_reported(tiny_llama, log):
    make_config(tiny_llama, enforce_eager=True, seed=3)
    assert re.findall(r"(--\S+) has no effect: it tunes vLLM's GPU", log.text) == [
        "--enforce-eager"
    ]
    assert log.text.count("has no effect") == 1


def test_a_sliding_window_can_be_disabled(tmp_path, log):
    model = save_decoder(tmp_path, "mistral", sliding_window=128)
    deployment = deployment_of(make_config(model, disable_sliding_window=True))
    assert (deployment.model.sliding_window, deployment.limits.max_model_len) == (None, 128)
    assert "has no effect" not in log.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pipeline_parallel_size": 2}, "Pipeline parallel"),
        ({"kv_transfer_config": {"kv_connector": "NixlPullConnector"}}, "A KV connector"),
        ({"kv_offloading_size": 4}, "KV offloading"),
        ({"enable_sleep_mode": True}, "Sleep mode"),
        ({"enable_prefill_hold": True}, "Holding prefills"),
        ({"aux_output_config": AuxOutputConfig(object_key_prefix="a")}, "routed experts"),
        ({"model_share_config": ModelShareConfig()}, "weights from a peer"),
        ({"kv_cache_dtype": "nvfp4_swa_fp8"}, "--kv-cache-dtype"),
        ({"async_scheduling": True}, "Asynchronous scheduling"),
        ({"enable_prompt_embeds": True}, "Prompt embeddings"),
        ({"long_prefill_token_threshold": 64}, "--long-prefill-token-threshold"),
        ({"load_format": "tensorizer"}, "--load-format tensorizer"),
        ({"quantization": "fp8"}, "quantization"),
        ({"speculative_config": {**NGRAM, "method": "ngram_gpu"}}, "by ngram_gpu"),
    ],
)
def test_unsupported_features_are_refused_by_name(tiny_llama, flags, message):
    with pytest.raises(ValueError, match=message) as refusal:
        make_config(tiny_llama, **flags)
    error = refusal.value  # pydantic wraps what is raised while it builds a config
    cause = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error
    assert isinstance(cause, ConfigError)
