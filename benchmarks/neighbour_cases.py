"""The costliest requests that the limits allow, and some that are far past them."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from benchmarks.neighbour_grammars import GRAMMARS
from harness.encoders import save_encoder
from harness.reference import random_tokens
from harness.tiny_models import VOCAB_SIZE, save_decoder
from harness.vision import save_mistral_3
from vllm_spyre.frontend import body_limits as limits
from vllm_spyre.frontend import body_size as sizes
from vllm_spyre.frontend import request_budget as budget

CONTEXT = 32768
MODEL = "tiny"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# Each byte is a token, and the tokenizer's costliest kind.
LONGEST_TEXT = "a," * (limits.MAX_PROMPT_BYTES // 2 - 200)
ITEMS = sizes.MAX_ITEMS - 10


@dataclass(frozen=True)
class Case:
    route: str
    name: str
    body: Callable[[], Any] | None
    outcomes: tuple[str, ...] = ("200",)
    patience: float = 180  # seconds, after which its client hangs up
    clients: int = 1  # that send it at once
    sleeps: bool = False  # its client reads the stream only once the last token is made


@dataclass(frozen=True)
class Deployment:
    name: str
    save: Callable[[str], str]
    flags: list[str]
    cases: list[Case]
    streams: bool = True


refused = partial(Case, outcomes=("400",))
# Its model would take minutes, which is no stall. What counts is taking it in, and letting it go.
abandoned = partial(Case, outcomes=("hung up", "200"), patience=10)
asleep = partial(Case, sleeps=True)


def said(content: Any, count: int = 1) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] * count


def complete(prompt: Any = "Hello", **fields: Any) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": 1, **fields}


def chat(messages: Any = None, **fields: Any) -> dict[str, Any]:
    return {"model": MODEL, "messages": messages or said("Hello"), "max_tokens": 1, **fields}


def prompts(count: int, length: int) -> list[list[int]]:
    return [random_tokens(length, seed) for seed in range(count)]


def tools(count: int, arguments: int) -> list[dict[str, Any]]:
    properties = {f"a{i}": {"type": "string", "description": "x"} for i in range(arguments)}
    schema = {"type": "object", "properties": properties}
    return [
        {"type": "function", "function": {"name": f"f{i}", "parameters": schema}}
        for i in range(count)
    ]


def pictures(count: int, side: int) -> dict[str, Any]:
    """Each is of one colour, so that its file is small however many pixels it has."""
    parts = []
    for index in range(count):
        file = io.BytesIO()
        Image.new("RGB", (side, side), index).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return chat(said(parts))


def logprobs_of(entries: int, n: int) -> dict[str, Any]:
    return {"n": n, "max_tokens": entries // (21 * n), "ignore_eos": True}


def long_stream(tokens: int = 12_000, **fields: Any) -> dict[str, Any]:
    return {"stream": True, "max_tokens": tokens, "ignore_eos": True, **fields}


def most_sequences() -> dict[str, Any]:
    return complete(["Hello"] * 1024, n=16)


TOP_20 = {"logprobs": True, "top_logprobs": 20}
SLEEPING_READERS = [
    asleep(
        CHAT,
        "A sleeping reader of 4 x 12,000 tokens, `top_logprobs` 20",
        lambda: chat(**long_stream(n=4, **TOP_20)),
    ),
    asleep(
        COMPLETIONS,
        "A sleeping reader of 1,024 x 48 tokens, `logprobs` 20",
        lambda: complete(["Hello"] * 1024, **long_stream(48, logprobs=20)),
    ),
    asleep(
        "/v1/responses",
        "A sleeping reader of the most tokens, `top_logprobs` 20",
        lambda: {
            "input": "Hello",
            "include": ["message.output_text.logprobs"],
            "top_logprobs": 20,
            "max_output_tokens": 12_000,
            "ignore_eos": True,
            "stream": True,
        },
    ),
    asleep("/v1/messages", "A sleeping reader of 12,000 tokens", lambda: chat(**long_stream())),
    asleep(
        "/inference/v1/generate",
        "A sleeping reader of 4 x 12,000 tokens, `logprobs` 20",
        lambda: {
            "token_ids": [300],
            "stream": True,
            "sampling_params": {"n": 4, "max_tokens": 12_000, "ignore_eos": True, "logprobs": 20},
        },
    ),
]

CUT = {"truncate_prompt_tokens": 64}
BIASES = dict.fromkeys(range(VOCAB_SIZE), 1)
DECODER_CASES = [
    abandoned(COMPLETIONS, "1,024 prompts, `n` 16", lambda: complete(["Hello"] * 1024, n="16")),
    abandoned(
        COMPLETIONS,
        "A mass hang-up: 4 x 1,024 prompts, `n` 16",
        most_sequences,
        clients=4,
        patience=20,
    ),
    abandoned(
        COMPLETIONS,
        "A mass hang-up of streams: the same",
        lambda: most_sequences() | {"stream": True},
        clients=4,
        patience=20,
    ),
    abandoned(COMPLETIONS, "`n` 1,024 on 2,048 tokens", lambda: complete([300] * 2048, n=1024)),
    abandoned(COMPLETIONS, "A million token ids", lambda: complete([[300] * 32_000] * 32)),
    abandoned(COMPLETIONS, "7.5 MiB of text", lambda: complete([LONGEST_TEXT] * 10, **CUT)),
    Case(
        COMPLETIONS,
        "`echo` and `logprobs` 1, on 64 x 2,047 tokens",
        lambda: complete(prompts(64, 2047), echo=True, logprobs=1),
    ),
    Case(
        COMPLETIONS,
        "`prompt_logprobs` 20 and `n` 8, on 1,560 tokens",
        lambda: complete(random_tokens(1560), prompt_logprobs=20, n=8),
    ),
    Case(
        COMPLETIONS,
        "`echo` and `logprobs` 20, on 12,400 tokens",
        lambda: complete(random_tokens(12_400), echo=True, logprobs=20),
    ),
    Case(
        COMPLETIONS,
        "`n` 4 with 262,000 `allowed_token_ids`",
        lambda: complete(n=4, allowed_token_ids=[300] * 262_000),
    ),
    abandoned(
        COMPLETIONS, "`n` 1,024 with 320 biases", lambda: complete(n=1024, logit_bias=BIASES)
    ),
    Case(
        COMPLETIONS,
        "128 prompts with 128 `bad_words`",
        lambda: complete(["Hello"] * 128, bad_words=[f"word{i:04}" for i in range(128)]),
    ),
    abandoned(
        COMPLETIONS,
        "`n` 1,024 with a `stop` of 64 KB",
        lambda: complete(n=1024, stop="x" * 65_000),
    ),
    Case(
        COMPLETIONS,
        "128 beams, with 256 candidates each",
        lambda: complete(
            use_beam_search=True, n=128, max_tokens=8, allowed_token_ids=[*range(256)]
        ),
    ),
    refused(COMPLETIONS, "Ids of the wrong type", lambda: complete([None] * ITEMS)),
    refused(COMPLETIONS, "32 MB of empty objects", lambda: complete([{}] * 8_000_000)),
    refused(COMPLETIONS, "A `bad_words` of 1 MB", lambda: complete(bad_words=["hello " * 160_000])),
    Case(COMPLETIONS, "A `model` of 750 KB", lambda: complete(model=" " * 750_000), ("404",)),
    Case(
        CHAT,
        "90,000 logprobs",
        lambda: chat(logprobs=True, top_logprobs=20, **logprobs_of(budget.CHAT_LOGPROBS.most, 7)),
    ),
    Case(CHAT, "5,000 messages", lambda: chat(said("x" * 130, ITEMS), **CUT)),
    refused(CHAT, "5,000 malformed messages", lambda: chat([{}] * ITEMS)),
    Case(CHAT, "500 tools, of 40 arguments each", lambda: chat(tools=tools(500, 40))),
    abandoned(f"{CHAT}/batch", "1,024 conversations", lambda: chat([said("x" * 600, 3)] * 1024)),
    Case(
        "/v1/responses",
        "2,500 messages",
        lambda: {"input": said("", ITEMS // 2), "max_output_tokens": 1},
        ("200", "hung up"),
        10,
    ),
    Case(
        "/v1/responses",
        "90,000 logprobs",
        lambda: {
            "input": "Hello",
            "include": ["message.output_text.logprobs"],
            "top_logprobs": 20,
            "ignore_eos": True,
        },
    ),
    refused("/v1/responses", "5,000 malformed parts", lambda: {"input": said([{}] * ITEMS)}),
    refused(
        "/v1/responses",
        "1,250 malformed tools",
        lambda: {"input": "x", "tools": [{}] * (ITEMS // 4)},
    ),
    refused("/v1/responses", "Token ids for messages", lambda: {"input": [[300] * 64] * 16_000}),
    Case("/v1/messages", "4,000 messages", lambda: chat(said("", 4000)), ("200", "hung up"), 10),
    Case("/v1/messages/count_tokens", "128 KB", lambda: chat(said(LONGEST_TEXT[:130_000]))),
    refused("/invocations", "5,000 malformed messages", lambda: chat([{}] * ITEMS, prompt=[{}])),
    abandoned(
        "/generative_scoring",
        "256 KB in 1,024 items",
        lambda: {"query": "x", "items": ["a," * 127] * 1024, "label_token_ids": [*range(20)]},
    ),
    Case(
        "/inference/v1/generate",
        "`prompt_logprobs` 20, on 12,400 tokens",
        lambda: {
            "token_ids": random_tokens(12_400),
            "sampling_params": {"max_tokens": 1, "prompt_logprobs": 20},
        },
    ),
    Case(f"{COMPLETIONS}/render", "A million token ids", lambda: complete([[300] * 32_000] * 32)),
    Case(f"{COMPLETIONS}/render", "2 million tokens", lambda: complete(["a," * 1024] * 1024)),
    Case(
        f"{COMPLETIONS}/derender",
        "256,000 token ids",
        lambda: {
            "generate_responses": [
                {"choices": [{"index": 0, "token_ids": [200] * 32_000, "finish_reason": "stop"}]}
            ]
            * 8
        },
    ),
    Case("/tokenize", "128 KB", lambda: {"prompt": "a," * 65_000, "return_token_strs": True}),
    refused("/tokenize", "10 MB", lambda: {"prompt": LONGEST_TEXT * 13}),
    Case("/detokenize", "131,072 ids", lambda: {"tokens": [200] * 2**17}),
    refused("/detokenize", "A million ids", lambda: {"tokens": [200] * 10**6}),
    refused("/scale_elastic_ep", "1,000 engines", lambda: {"new_data_parallel_size": 1000}),
    Case("/openapi.json", "The first call", None),
    *SLEEPING_READERS,
    *(Case(COMPLETIONS, name, body.copy, outcomes) for name, body, outcomes in GRAMMARS),
]

VISION_CASES = [
    Case(CHAT, "A photograph of 12 megapixels", lambda: pictures(1, 3500)),
    Case(CHAT, "An image of 25 megapixels", lambda: pictures(1, 5000)),
    Case(CHAT, "25 images of a megapixel", lambda: pictures(25, 1000)),
    abandoned(CHAT, "500 small images", lambda: pictures(500, 16)),
    refused(CHAT, "An image of 170 megapixels", lambda: pictures(1, 13_000)),
]

WORDS = "7 " * (limits.MAX_PROMPT_BYTES // 2 - 200)
EMBEDDER_CASES = [
    Case("/v1/embeddings", "4,096 inputs", lambda: {"input": ["7"] * 4096}),
    abandoned("/v1/embeddings", "7.5 MiB of text", lambda: {"input": [WORDS] * 10, **CUT}),
    abandoned("/v1/embeddings", "A million token ids", lambda: {"input": [[299] * 512] * 2048}),
    abandoned("/v2/embed", "4,096 texts", lambda: {"texts": ["7 " * 120] * 4096}),
    abandoned(
        "/pooling", "4,096 padded inputs", lambda: {"input": ["7"] * 4096, "padding": "max_length"}
    ),
    abandoned(
        "/v1/rerank",
        "8 MB, cut by `max_tokens_per_doc`",
        lambda: {"query": "7", "documents": ["7 " * 4000] * 1024, "max_tokens_per_doc": 256},
    ),
]
RERANKER_CASES = [
    Case(
        "/v1/rerank",
        "A pair of 384 KB each, cut to 5 tokens",
        lambda: {
            "query": WORDS[: len(WORDS) // 2],
            "documents": WORDS[: len(WORDS) // 2],
            "truncate_prompt_tokens": 5,
        },
    ),
    abandoned(
        "/score",
        "1,024 pairs of 8 KB",
        lambda: {
            "queries": "7 " * 2000,
            "documents": ["7 " * 2000] * 1024,
            "truncate_prompt_tokens": -1,
        },
    ),
    abandoned("/classify", "4,096 inputs", lambda: {"input": ["7 " * 120] * 4096}),
]

NAMED = ["--served-model-name", MODEL]
DEPLOYMENTS = [
    Deployment(
        "decoder",
        partial(save_decoder, max_position_embeddings=CONTEXT, num_hidden_layers=1),
        [
            *NAMED,
            *("--max-model-len", str(CONTEXT), "--max-num-seqs", "8", "--enable-scale-out"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            *("--max-num-batched-tokens", "128"),  # each scored block takes a whole chunk
            *("--max-num-queued-reqs", "1000000"),  # for the mass hang-ups
        ],
        DECODER_CASES,
    ),
    Deployment(
        "vision",
        partial(save_mistral_3, max_position_embeddings=CONTEXT, num_hidden_layers=1),
        [*NAMED, "--max-model-len", str(CONTEXT), "--max-num-seqs", "8"],
        VISION_CASES,
    ),
    Deployment(
        "embedder",
        partial(save_encoder, architecture="BertModel", length=512, hidden_size=256),
        NAMED,
        EMBEDDER_CASES,
        streams=False,
    ),
    Deployment(
        "reranker",
        partial(
            save_encoder, architecture="BertForSequenceClassification", length=512, num_labels=1
        ),
        NAMED,
        RERANKER_CASES,
        streams=False,
    ),
]
