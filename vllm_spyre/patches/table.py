"""The table of patches. It imports nothing of vLLM, so it can be read beside any release.

A patch wraps one or more of vLLM's functions. Each wrapper lives in this folder, and takes the
function that it wraps as its first argument. tests/patches shows that each is still needed.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Stage(Enum):
    """When a patch is applied, and so in which processes."""

    PROCESS = auto()  # in every process, as vLLM loads its plugins
    FRONT_END = auto()  # once there is a config, for the server and for LLM(...)
    SERVER = auto()  # in an API server, before it takes requests


@dataclass(frozen=True)
class Patch:
    name: str
    stage: Stage
    reason: str
    targets: dict[str, str]  # each with its wrapper in this package
    upstream: str | None = None  # vLLM's issue or pull request


_VLLM = "https://github.com/vllm-project/vllm"
_ENGINE = "vllm.v1.engine"
_ROUTES = "vllm.entrypoints"
_ASYNC_LLM = f"{_ENGINE}.async_llm:AsyncLLM"
_OUTPUTS = f"{_ENGINE}.output_processor:OutputProcessor"
_COMPLETIONS = f"{_ROUTES}.openai.completion.serving:OpenAIServingCompletion"
_TEMPLATES = "vllm.parser.response_template_grammar"

PATCHES = (
    Patch(
        "flags",
        Stage.PROCESS,
        "No hook sees the flags before vLLM fills in its defaults, or sees the server's own.",
        {
            "vllm.engine.arg_utils:EngineArgs.from_cli_args": "flags:read_command_line",
            "vllm.engine.arg_utils:EngineArgs.create_engine_config": "flags:screen_flags",
        },
    ),
    Patch(
        "request_context",
        Stage.FRONT_END,
        "No hook is told a request's engine, adapter or sender, or can add to its span.",
        {
            f"{_ENGINE}.input_processor:InputProcessor.process_inputs": "inputs:process_inputs",
            f"{_ROUTES}.openai.models.serving:OpenAIServingModels.resolve_lora": (
                "inputs:resolve_lora"
            ),
            f"{_OUTPUTS}.do_tracing": "spans:note_tenant",
            f"{_ENGINE}.output_processor:instrument_manual": "spans:add_tenant",
        },
    ),
    Patch(
        "adapter_digests",
        Stage.FRONT_END,
        "Prefixes are cached under an adapter's path, so new weights there would hit old blocks.",
        {
            f"{_ENGINE}.llm_engine:LLMEngine.add_lora": "inputs:add_lora",
            f"{_ASYNC_LLM}.add_lora": "inputs:add_lora_async",
        },
        upstream=f"{_VLLM}/issues/42125",
    ),
    Patch(
        "shared_blocks",
        Stage.PROCESS,
        "Every block of a request is cached under its adapter, even one before its invocation.",
        {
            "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys": "shared_blocks:key_block",
            "vllm.v1.core.block_pool:BlockPool._build_block_stored_event": (
                "shared_blocks:split_event"
            ),
        },
    ),
    Patch(
        "cohere_prompts",
        Stage.FRONT_END,
        "/v2/embed applies any chat template that it finds, and refuses an empty prompt's name.",
        {
            f"{_ROUTES}.pooling.embed.io_processor:EmbedIOProcessor.get_request_factory_online": (
                "inputs:name_cohere_prompt"
            )
        },
    ),
    Patch(
        "grammar_validation",
        Stage.FRONT_END,
        "A request's grammar is parsed by native code, on the server's event loop.",
        {"vllm.sampling_params:SamplingParams._validate_structured_outputs": "grammars:check_size"},
    ),
    Patch(
        "grammar_compilation",
        Stage.PROCESS,
        "The engine compiles grammars in its own process, which a crash would end.",
        {"vllm.v1.structured_output:StructuredOutputManager.grammar_init": "engine:skip_compiling"},
        upstream=f"{_VLLM}/issues/43920",
    ),
    Patch(
        "beam_grammars",
        Stage.FRONT_END,
        "LLM.beam_search compiles its grammar in the user's process.",
        {
            f"{_ROUTES}.generate.beam_search.offline:"
            "BeamSearchOfflineMixin._init_beam_search_structured_output": (
                "grammars:compile_for_beams"
            )
        },
    ),
    Patch(
        "sequence_records",
        Stage.PROCESS,
        "The dicts of Request and RequestState take a third of a long queue's memory.",
        {
            "vllm.v1.request:Request.from_engine_core_request": "slots:build_with_slots",
            f"{_ENGINE}.output_processor:RequestState.from_new_request": "slots:build_with_slots",
        },
    ),
    Patch(
        "parser_grammars",
        Stage.SERVER,
        "Request and tool parsers have xgrammar read parts of a request, on the event loop.",
        {
            "vllm.v1.structured_output.backend_xgrammar:validate_xgrammar_grammar": (
                "grammars:ask_about_grammar"
            ),
            f"{_TEMPLATES}:_regex_compiles": "grammars:ask_about_regex",
            f"{_TEMPLATES}:_json_compiles": "grammars:ask_about_schema",
        },
    ),
    Patch(
        "turns",
        Stage.SERVER,
        "A batch's prompts start, catch up and abort with no pause for other clients.",
        {
            f"{_ASYNC_LLM}.add_request": "event_loop:add_in_turn",
            f"{_ASYNC_LLM}.abort": "streams:abort_in_turn",
            f"{_ENGINE}.core_client:AsyncMPClient.get_output_async": "streams:get_output_in_turn",
        },
    ),
    Patch(
        "prefix_routing",
        Stage.SERVER,
        "The data-parallel balancer sees only load, so a conversation misses its cached prefix.",
        {
            f"{_ENGINE}.core_client:DPLBAsyncMPClient.get_core_engine_for_request": (
                "balancer:route_by_prefix"
            )
        },
    ),
    Patch(
        "quotas",  # after "turns", so that it sees all of a batch's prompts before they take turns
        Stage.SERVER,
        "The queue's caps refuse whoever comes next, and no hook tells whose tokens were computed.",
        {
            f"{_ASYNC_LLM}.check_admission": "quotas:look_ahead",
            f"{_ASYNC_LLM}.add_request": "quotas:add_with_ticket",
            f"{_OUTPUTS}.add_request": "quotas:meter.begin",
            f"{_OUTPUTS}.process_outputs": "quotas:meter.count",
            f"{_OUTPUTS}.abort_requests": "quotas:meter.abort",
        },
    ),
    Patch(
        "stream_backlog",
        Stage.SERVER,
        "All that a slow reader has missed becomes one event, which can take seconds to build.",
        {f"{_ENGINE}.async_llm:RequestOutputCollector": "streams:PiecewiseCollector"},
    ),
    Patch(
        "abandoned_outputs",
        Stage.SERVER,
        "A batch whose client hung up stays in memory until a full garbage collection.",
        {"vllm.utils.async_utils:merge_async_iterators": "streams:merge_and_release"},
    ),
    Patch(
        "prompt_logprobs",
        Stage.SERVER,
        "A prompt's logprobs are decoded on the event loop, once for each of its n completions.",
        {
            f"{_ENGINE}.logprobs:LogprobsProcessor._update_prompt_logprobs": (
                "event_loop:defer_decoding"
            ),
            f"{_ASYNC_LLM}.generate": "event_loop:decode_in_thread",
        },
    ),
    Patch(
        "logprob_replies",
        Stage.SERVER,
        "A reply with logprobs is built on the event loop, and written by a slow JSON encoder.",
        {
            f"{_COMPLETIONS}.request_output_to_completion_response": "event_loop:defer_reply",
            f"{_COMPLETIONS}.create_completion": "event_loop:reply_in_thread",
            f"{_ROUTES}.openai.chat_completion.serving:"
            "OpenAIServingChat.chat_completion_full_generator": "event_loop:chat_reply_in_thread",
            f"{_ROUTES}.openai.responses.serving:OpenAIServingResponses.responses_full_generator": (
                "event_loop:rest_after_reply"
            ),
            "starlette.responses:JSONResponse.render": "event_loop:render_json",
        },
    ),
    Patch(
        "scoring_pairs",
        Stage.SERVER,
        "To cut documents to max_tokens_per_doc, vLLM tokenizes them all on the event loop.",
        {
            f"{_ROUTES}.pooling.scoring.serving:ServingScores._preprocessing": (
                "event_loop:prepare_pairs_in_thread"
            )
        },
    ),
    Patch(
        "long_errors",
        Stage.SERVER,
        "An error may quote megabytes of a request, and is then searched on the event loop.",
        {f"{_ROUTES}.serve.exception_handling.utils:sanitize_message": "event_loop:shorten_error"},
    ),
    Patch(
        "drain",
        Stage.SERVER,
        "A server that stops hangs up on its engines before it has delivered their last tokens.",
        {f"{_ASYNC_LLM}.shutdown": "streams:drain_first"},
    ),
    Patch(
        "last_outputs",
        Stage.PROCESS,
        "An engine exits without waiting for its outputs to leave, and at once on a second signal.",
        {f"{_ENGINE}.core:EngineCoreProc.shutdown": "engine:send_last_outputs"},
        upstream=f"{_VLLM}/pull/50529",
    ),
    Patch(
        "time_to_exit",
        Stage.PROCESS,
        "Processes are killed as the requests' timeout ends, before they can release a card.",
        {"vllm.v1.utils:shutdown": "engine:give_time_to_exit"},
        upstream=f"{_VLLM}/issues/31252",
    ),
    Patch(
        "socket_files",
        Stage.PROCESS,
        "Each start leaves the files of its sockets in the temporary folder.",
        {"vllm.utils.network_utils:get_open_zmq_ipc_path": "engine:remove_socket_at_exit"},
    ),
    Patch(
        "accelerator_clean_up",
        Stage.PROCESS,
        "A stop empties an accelerator's caches, which raises on torch 2.11 and beside torch_nnpa.",
        {f"{_ENGINE}.core:cleanup_dist_env_and_memory": "engine:clean_up"},
    ),
)
