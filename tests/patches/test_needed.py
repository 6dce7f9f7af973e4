"""Each test runs vLLM's own code, and fails once the patch of its name is no longer needed."""

import asyncio
import gc
import json
import multiprocessing
import signal
import threading
import time
from argparse import Namespace
from inspect import iscoroutinefunction, unwrap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import torch
import xgrammar
import zmq
from vllm import SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.openai.completion import api_router
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.pooling.embed.io_processor import EmbedIOProcessor
from vllm.entrypoints.pooling.scoring.serving import ServingScores
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message
from vllm.exceptions import QueueOverflowError
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser import response_template_grammar
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.utils import network_utils
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1 import utils
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.engine import core
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import DPLBAsyncMPClient, MPClient
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import RequestOutputCollector, RequestState
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager, backend_xgrammar

from harness.adapters import save_adapter
from harness.engines import SMALL, make_config
from tests.support.balancers import engine_request, idle_balancer, make_idle
from tests.support.callers import as_tenant
from tests.support.hang_ups import outputs_held_after_a_hang_up
from vllm_spyre.config.tenants import Tenant
from vllm_spyre.patches.table import PATCHES

pytestmark = pytest.mark.quick


class Reached(Exception):
    """Ends a call at the point of interest."""


@pytest.fixture(scope="module")
def front_end(tiny_llama):
    return InputProcessor(make_config(tiny_llama, **SMALL, enable_lora=True))


@pytest.fixture
def native_regex(monkeypatch):
    monkeypatch.setattr(xgrammar.Grammar, "from_regex", parse := Mock(side_effect=Reached))
    return parse


def with_regex():
    return SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))


def test_each_patch_has_its_test():
    assert [patch.name for patch in PATCHES if f"test_{patch.name}" not in globals()] == []


def test_flags(monkeypatch):
    monkeypatch.setattr(type(current_platform), "pre_register_and_update", hook := Mock())
    hook.side_effect = Reached
    parsed = Namespace(model="m", lora_modules=["a"])
    args = unwrap(EngineArgs.from_cli_args.__func__)(EngineArgs, parsed)
    assert ["a"] not in vars(args).values()
    with pytest.raises(Reached):
        unwrap(EngineArgs.create_engine_config)(args)
    hook.assert_called_once_with()


def test_request_context(front_end, monkeypatch):
    monkeypatch.setattr(type(current_platform), "validate_request", hook := Mock())
    prompt, params = {"type": "token", "prompt_token_ids": [1]}, SamplingParams()
    unwrap(InputProcessor.process_inputs)(
        front_end, "id", prompt, params, ("generate",), lora_request=LoRARequest("a", 1, "path")
    )
    hook.assert_called_once_with(prompt, params)


def test_a_tenants_request_gets_its_salt_and_at_most_its_priority(front_end):
    prompt = {"type": "token", "prompt_token_ids": [1], "cache_salt": "s"}
    args = ("id", prompt, SamplingParams(), ("generate",))
    with as_tenant(Tenant("batch", highest_priority=10)):
        served = [InputProcessor.process_inputs(front_end, *args, priority=p) for p in (0, 9, 11)]
    assert [request.priority for request in served] == [10, 10, 11]
    assert {request.cache_salt for request in served} == {"tenant:batch:s"}


def test_adapter_digests(tiny_llama, tmp_path):
    def keys_after_saving(seed):
        adapter = LoRARequest("a", 1, str(save_adapter(tiny_llama, tmp_path, seed=seed)))
        request = Request("id", [1] * 64, SamplingParams(), None, lora_request=adapter)
        return generate_block_hash_extra_keys(request, 0, 64, 0)

    assert keys_after_saving(1) == keys_after_saving(2)


def test_shared_blocks():
    adapter = LoRARequest("a", 1, "path@digest,7")  # its invocation is token 7
    request = Request("id", [1] * 64 + [7], SamplingParams(), None, lora_request=adapter)
    assert unwrap(generate_block_hash_extra_keys)(request, 0, 64, 0) != (None, 0)


def test_cohere_prompts():
    without_prompts = SimpleNamespace(task_instructions=None)
    with pytest.raises(ValueError, match="search_query"):
        EmbedIOProcessor._validate_input_type(without_prompts, "search_query")


def test_grammar_validation(front_end, monkeypatch):
    monkeypatch.setattr(backend_xgrammar, "validate_xgrammar_grammar", Mock(side_effect=Reached))
    with pytest.raises(Reached):
        unwrap(SamplingParams._validate_structured_outputs)(
            with_regex(),
            front_end.model_config,
            front_end.structured_outputs_config,
            front_end.tokenizer,
        )


def test_grammar_compilation(front_end):
    manager, backend, params = StructuredOutputManager(front_end.vllm_config), Mock(), with_regex()
    manager._get_backend = lambda name: backend
    params.structured_outputs._backend = "xgrammar"
    unwrap(StructuredOutputManager.grammar_init)(manager, Request("id", [1], params, None))
    manager.executor.shutdown()
    assert backend.compile_grammar.called  # so it was in this process


def test_beam_grammars(front_end, monkeypatch):
    monkeypatch.setattr(backend_xgrammar, "XgrammarBackend", Mock(side_effect=Reached))
    llm = SimpleNamespace(llm_engine=front_end, model_config=front_end.model_config)
    constraint = StructuredOutputsParams(regex="a+")
    constraint._backend = "xgrammar"
    with pytest.raises(Reached):
        unwrap(BeamSearchOfflineMixin._init_beam_search_structured_output)(llm, constraint, None)


def test_sequence_records():
    assert len(vars(Request("id", [1], SamplingParams(max_tokens=1), None))) > 30
    assert not hasattr(RequestState, "__slots__")


def test_parser_grammars(native_regex):
    with pytest.raises(Reached):
        unwrap(response_template_grammar._regex_compiles)("a+")


def test_turns():
    """tests/patches/test_streams.py shows the same of aborts and of outputs."""
    events = []

    async def prompt():
        events.append("prompt")
        asyncio.get_running_loop().call_soon(events.append, "another client")
        yield

    async def batch():
        return [item async for item in merge_async_iterators(prompt(), prompt())]

    asyncio.run(batch())
    assert events[:2] == ["prompt", "prompt"]


def test_prefix_routing():
    balance, client = unwrap(DPLBAsyncMPClient.get_core_engine_for_request), idle_balancer()
    engines = set()
    for _ in range(2):
        engines.add(balance(client, engine_request(range(500))))
        make_idle(client)
    assert len(engines) == 2


def test_quotas():
    """vLLM is not told who asks, and refuses a single prompt beside any full queue."""
    client = Mock(admission_stats=None, get_num_unfinished_requests=lambda: 8)
    client.vllm_config.parallel_config.enable_fault_tolerance = False
    client.scheduler_config.max_num_queued_reqs = 8
    with pytest.raises(QueueOverflowError):
        unwrap(AsyncLLM.check_admission)(client)


def test_stream_backlog():
    collector = RequestOutputCollector(RequestOutputKind.DELTA, "id")
    for token in range(5000):
        choice = CompletionOutput(0, "x", [token], None, None)
        collector.put(RequestOutput("id", "", [], None, [choice], finished=False))
    assert len(collector.get_nowait().outputs[0].token_ids) == 5000


def test_abandoned_outputs():
    assert outputs_held_after_a_hang_up(unwrap(merge_async_iterators)) > 1


def test_prompt_logprobs(front_end):
    request = SimpleNamespace(sampling_params=SamplingParams(prompt_logprobs=0))
    processor = LogprobsProcessor.from_new_request(front_end.tokenizer, request)
    (token,) = front_end.tokenizer.encode("a", add_special_tokens=False)
    tensors = LogprobsTensors(torch.tensor([[token]]), torch.zeros(1, 1), torch.ones(1).int())
    unwrap(LogprobsProcessor._update_prompt_logprobs)(processor, tensors)
    assert processor.prompt_logprobs[-1][token].decoded_token == "a"


def test_logprob_replies(monkeypatch):
    build = unwrap(OpenAIServingCompletion.request_output_to_completion_response)
    assert not iscoroutinefunction(build)
    monkeypatch.setattr(json, "dumps", Mock(side_effect=Reached))
    with pytest.raises(Reached):
        unwrap(api_router.JSONResponse.render)(None, {})


def test_scoring_pairs():
    threads = []

    def prepare(context):
        threads.append(threading.current_thread())
        return ["pair"]

    processor = SimpleNamespace(get_request_factory_online=prepare, render_async=AsyncMock())
    asyncio.run(unwrap(ServingScores._preprocessing)(Mock(), processor, Mock()))
    assert threads == [threading.current_thread()]


def test_long_errors():
    assert len(unwrap(sanitize_message)("x" * 10_000)) == 10_000


def test_drain():
    connection = Mock()
    client = Mock(output_handler=None)
    client.output_processor.has_unfinished_requests.return_value = True
    client.engine_core.shutdown = lambda timeout: MPClient.shutdown(connection, timeout)
    unwrap(AsyncLLM.shutdown)(client, timeout=60)
    connection.resources.assert_called_once_with()  # which closes its sockets
    assert not client.output_processor.mock_calls


def test_last_outputs(monkeypatch):
    monkeypatch.setattr(core, "cleanup_dist_env_and_memory", Mock())
    monkeypatch.setattr(gc, "unfreeze", Mock())
    engine = Mock()
    unwrap(core.EngineCoreProc.shutdown)(engine)
    assert engine.scheduler.shutdown.called and not engine.output_thread.join.called


def test_time_to_exit():
    context = multiprocessing.get_context("fork")
    has_begun = context.Event()

    def exit_slowly():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        has_begun.set()
        time.sleep(2)

    process = context.Process(target=exit_slowly)
    process.start()
    has_begun.wait()
    unwrap(utils.shutdown)([process], timeout=0)
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_socket_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # its whole path is too long for a socket's name
    with zmq.Context() as context:
        network_utils.make_zmq_socket(context, "ipc://socket", zmq.PULL, bind=True).close()
    assert Path("socket").is_socket()


def test_accelerator_clean_up(monkeypatch):
    for name in ("unfreeze", "collect"):
        monkeypatch.setattr(gc, name, Mock())
    monkeypatch.setattr(torch.accelerator, "empty_cache", Mock(side_effect=Reached))
    with pytest.raises(Reached):
        cleanup_dist_env_and_memory()
