"""vLLM's other ways to start, which reach the patches in another order than `vllm serve`."""

import json
import pickle
import subprocess
import sys

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from harness.adapters import save_adapter
from harness.commands import SMALL_FLAGS, launch, run
from harness.engines import make_config, served
from harness.environment import FOR_COMMANDS
from harness.server import Server, free_port
from harness.tiny_models import CHAT_TEMPLATE
from tests.support.folders import changed_copy, write
from vllm_spyre.errors import ConfigError

HELLO = [{"role": "user", "content": "Hello"}]
# What an API server does first, when vLLM has spawned it and sent it the parsed flags.
SPAWNED_SERVER = """
import pickle, sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm_spyre.deployment import Deployment

args = pickle.load(sys.stdin.buffer)
config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
adapters = Deployment.stored_in(config.additional_config).adapters
assert (list(adapters.named), adapters.per_batch) == (["a", "b"], 1), adapters
"""


def test_a_spawned_api_server_sees_the_servers_flags(tiny_llama, tmp_path):
    damaged = changed_copy(tiny_llama, tmp_path, "chat_template.jinja", write(CHAT_TEMPLATE[:50]))
    modules = [f"{name}={save_adapter(tiny_llama, tmp_path / name, ord(name))}" for name in "ab"]
    flags = ["--model", damaged, "--chat-template", CHAT_TEMPLATE, "--enable-lora"]
    flags += ["--max-loras", "1", "--lora-modules", *modules]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    env = FOR_COMMANDS | {"VLLM_SPYRE_DYNAMO_BACKEND": "emulator"}
    command = [sys.executable, "-c", SPAWNED_SERVER]
    subprocess.run(command, input=pickle.dumps(args), env=env, check=True)


@pytest.mark.parametrize("names", [("a", "a"), ("a", "served")])
def test_each_adapter_needs_a_name_of_its_own(tiny_llama, names):
    flags = ["--served-model-name", "served", "--lora-modules", *(f"{n}=path" for n in names)]
    with pytest.raises(ConfigError, match=f"repeats the name {names[1]}"):
        served(make_arg_parser(FlexibleArgumentParser()), tiny_llama, *flags)


def test_an_llm_is_built_from_parsed_flags(tiny_llama, tmp_path):
    sizes = ("--random-input-len", 4, "--random-output-len", 2, "--num-prompts", 1)
    result = ("--output-json", tmp_path / "result.json")
    run("vllm", "bench", "throughput", "--model", tiny_llama, *SMALL_FLAGS, *sizes, *result)
    assert json.loads(result[1].read_text())["num_requests"] == 1


def test_a_server_that_only_renders(tiny_llama):
    port = free_port()
    flags = ("--max-model-len", 512, "--host", "127.0.0.1", "--port", port)
    with launch("vllm", "launch", "render", tiny_llama, *flags) as process:
        server = Server(tiny_llama, port, process, process.folder / "log")
        server.wait_until_ready()
        assert server.get("/ready").ok
        assert server.post("/v1/chat/completions/render", messages=HELLO).json()["token_ids"]
        process.terminate()
        assert process.wait() == 0


def test_the_rust_front_end_is_refused(tiny_llama):
    env = {"VLLM_USE_RUST_FRONTEND": "auto"}
    with pytest.raises(ConfigError, match="VLLM_USE_RUST_FRONTEND"):
        make_config(tiny_llama, env=env)
    with launch("vllm-spyre", "check", tiny_llama, env=env) as check:
        assert check.wait() != 0
        assert "VLLM_USE_RUST_FRONTEND is not" in check.log and "Traceback" not in check.log
