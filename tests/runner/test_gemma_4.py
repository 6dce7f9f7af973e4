"""Gemma 4's images through whole engines, against transformers."""

import itertools
from unittest import mock

import numpy as np
import pytest
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest

from harness.adapters import activated
from harness.engines import (
    NGRAM,
    assert_matches_transformers,
    generate,
    greedy,
    make_config,
    make_llm,
    scheduler_of,
    worker_of,
)
from harness.gemma import LARGE_KIND, MARKS, SMALL_KIND, WITH_EXPERTS, save_gemma
from harness.server import serve
from harness.vision import IMAGE, IMAGE_ID, assert_greedy, chat, picture, save_decoder_adapter
from tests.support.freed_blocks import spoil_freed_blocks

LIMITS = {"max_model_len": 768, "max_num_seqs": 4, "max_num_batched_tokens": 192}
HEAD = len("user: ")
ADAPTER_IDS = itertools.count(1)


def image(seed=0):
    """70 tokens, between two marks."""
    return picture(100, 70, seed)


def at(position):
    """The text that puts what follows it at this position."""
    return "".join(chr(ord("a") + index * index % 26) for index in range(position - HEAD))


@pytest.fixture(scope="module")
def two_way(tmp_path_factory):
    """Its window is shorter than an image."""
    return save_gemma(tmp_path_factory.mktemp("gemma"), **LARGE_KIND, sliding_window=50)


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("gemma"), **SMALL_KIND)


@pytest.fixture(scope="module", params=["cpu", pytest.param("eager", marks=pytest.mark.large)])
def shared_llm(request, two_way):
    options = {"speculative_config": NGRAM, "enable_lora": True, "num_gpu_blocks_override": 9}
    llm = make_llm(two_way, request.param, dtype="float32", **LIMITS, **options)
    return spoil_freed_blocks(llm)


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm


def assert_right(llm, parts, output, adapter=None):
    (reply,) = output.outputs
    tokens = list(reply.token_ids)
    logprobs = [step[t].logprob for step, t in zip(reply.logprobs, tokens, strict=True)]
    model = llm.model_config.model
    assert_greedy(model, parts, output.prompt_token_ids, tokens, logprobs, 0.01, adapter)


def answer(tokens=4, **params):
    """transformers cannot score a reply that holds an image's token."""
    return greedy(tokens, logit_bias={IMAGE_ID: -100}, **params)


def chunks_of(llm, *chats, tokens=4, adapter=None):
    """Checks the replies, and returns the prefill calls that they took."""
    decoder = worker_of(llm).runner._decoder
    lora = adapter and LoRARequest(adapter, next(ADAPTER_IDS), adapter)
    with mock.patch.object(decoder, "prefill", wraps=decoder.prefill) as prefill:
        messages = [chat(*parts) for parts in chats]
        outputs = llm.chat(messages, answer(tokens), lora_request=lora, use_tqdm=False)
    for parts, output in zip(chats, outputs, strict=True):
        assert_right(llm, parts, output, adapter)
    return [call.args[1:3] for call in prefill.call_args_list]


@pytest.mark.parametrize(
    ("before", "after", "chunks"),
    [
        (HEAD, 0, [(0, 89)]),
        (120, 150, [(0, 192), (192, 353)]),  # it ends on the chunk's edge
        (121, 150, [(0, 121), (121, 193), (193, 354)]),  # one token more does not fit
        (191, 80, [(0, 191), (191, 263), (263, 354)]),
        (192, 80, [(0, 192), (192, 355)]),  # it begins on the edge
        (30, 130, [(0, 102), (102, 243)]),  # the short first chunk grows to hold it
        (400, 90, [(0, 192), (192, 384), (384, 573)]),
    ],
)
def test_no_chunk_ends_inside_an_image(llm, before, after, chunks):
    assert chunks_of(llm, [at(before), image(), "x" * after]) == chunks


def test_images_with_no_block_edge_between_them(llm):
    chunks = chunks_of(llm, [*map(image, range(5)), "Which is best?"], ["Only text."])
    ends = {end for start, end in chunks if end < HEAD + 5 * 72}
    assert len(ends) > 1 and all((end - HEAD) % 72 == 0 for end in ends - {27})


def test_a_prefix_hit_may_end_inside_an_image(llm):
    chunks_of(llm, [at(100), image(), "One?"])
    assert chunks_of(llm, [at(100), image(), "Two?"]) == [(128, 187)]
    # The same tokens, but those before the edge would have seen another image.
    assert chunks_of(llm, [at(100), image(1), "Two?"]) == [(64, 187)]


def test_a_request_that_is_preempted_after_each_chunk(llm):
    parts, scheduler = [at(121), image(), image(1), "x" * 80], scheduler_of(llm)
    (prompt,) = llm._preprocess_chat([chat(*parts)])
    llm.llm_engine.add_request("preempted", prompt, answer(8))
    stops, outputs = set(), []
    while not any(output.finished for output in outputs):
        for request in scheduler.running[:]:
            if request.num_computed_tokens not in stops:
                stops.add(request.num_computed_tokens)
                scheduler._evict(request)
        outputs = llm.llm_engine.step()
    assert {121, 193} < stops  # so it went on from 64, and from 192, inside the first image
    assert_right(llm, parts, outputs[0])


def test_requests_that_compete_for_blocks(llm):
    chats = [[at(90 + seed), image(seed), image(9), "?"] for seed in range(3)]
    with mock.patch.object(
        scheduler_of(llm), "_preempt_request", wraps=scheduler_of(llm)._preempt_request
    ) as preempt:
        chunks_of(llm, *chats, tokens=100)
    assert preempt.called


def test_an_adapter(llm, two_way, tmp_path):
    chunks_of(llm, [at(121), image(), "?"], adapter=save_decoder_adapter(two_way, tmp_path))


@pytest.mark.parametrize(("mark", "shared"), [("boi", 64), ("eoi", 128)])
def test_an_activated_lora_on_either_side_of_an_image(llm, two_way, tmp_path, mark, shared):
    guard = save_decoder_adapter(two_way, tmp_path, **activated([MARKS[mark]]))
    parts = [at(100), image(), "x" * 30]
    assert chunks_of(llm, parts, adapter=guard)[0][0] == 0
    assert chunks_of(llm, parts)[0][0] == shared


def test_an_invocation_inside_an_image_is_refused(llm, two_way, tmp_path):
    guard = save_decoder_adapter(two_way, tmp_path, **activated([IMAGE_ID, MARKS["eoi"]]))
    with pytest.raises(VLLMValidationError, match="may be invoked inside an image"):
        chunks_of(llm, [image()], adapter=guard)


def test_a_request_may_ask_for_more_tokens_of_an_image(llm):
    outputs = [
        llm.chat(chat(image()), answer(), mm_processor_kwargs={"max_soft_tokens": most})[0]
        for most in (70, 140)
    ]
    assert [output.prompt_token_ids.count(IMAGE_ID) for output in outputs] == [70, 126]
    assert [output.num_cached_tokens for output in outputs] == [0, 0]


def test_what_cannot_be_served_is_refused(llm):
    with pytest.raises(VLLMValidationError, match=r"129 fit.*--max-num-batched-tokens 384"):
        llm.chat(chat(image()), mm_processor_kwargs={"max_soft_tokens": 280})
    with pytest.raises(VLLMValidationError, match="Leave out prompt logprobs"):
        llm.chat(chat(image()), greedy(prompt_logprobs=1))
    frames = np.zeros((2, 24, 24, 3), "u1")
    with pytest.raises(VLLMValidationError, match="Leave out the video"):
        llm.generate({"prompt": "<|video|>", "multi_modal_data": {"video": frames}})


def test_start_up_refuses_a_limit_for_audio(causal):
    with pytest.raises(ValueError, match="allows audio"):
        make_config(causal, limit_mm_per_prompt={"audio": 1})


@pytest.mark.parametrize("backend", ["emulator", pytest.param("cpu", marks=pytest.mark.large)])
def test_causal_images_are_cut_anywhere(causal, backend):
    llm = make_llm(causal, backend, **LIMITS)
    assert chunks_of(llm, [at(150), image(), "x" * 100]) == [(0, 192), (192, 333)]
    assert_matches_transformers(causal, generate(llm, [[5, 303, 6, 7]], answer()))  # a stray mark
    sound = {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}}
    with pytest.raises(VLLMValidationError, match="At most 0 audio"):
        llm.chat([{"role": "user", "content": [sound]}])


@pytest.mark.large
def test_the_cards_path_serves_only_text_beside_two_way_images(two_way, log):
    llm = make_llm(two_way, "emulator", **LIMITS)
    assert "Only text is served" in log.text
    chunks_of(llm, [at(250)])
    with pytest.raises(VLLMValidationError, match="the card's attention cannot"):
        llm.generate({"prompt": IMAGE, "multi_modal_data": {"image": image()}})


@pytest.mark.large
@pytest.mark.parametrize(("model", "backend"), [("two_way", "cpu"), ("causal", "emulator")])
def test_a_server_with_two_ranks(request, tmp_path, model, backend):
    model, parts = request.getfixturevalue(model), [at(121), image(), "?"]
    layers = r".*language_model.*(_proj|_projection|_gate)"
    invocation = [MARKS["eoi"]]
    guard = save_decoder_adapter(model, tmp_path, target_modules=layers, **activated(invocation))
    flags = ["-tp", 2, "--max-model-len", 768, "--max-num-batched-tokens", 192]
    flags += ["--enable-lora", "--lora-modules", f"guard={guard}"]
    with serve(model, *flags, backend=backend) as server:
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "return_token_ids": True}
        options["logit_bias"] = answer().logit_bias
        bodies = [
            server.post("/v1/chat/completions", model=name, messages=chat(*parts), **options).json()
            for name in ("guard", model)
        ]
        clip = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        refusal = server.post(
            "/v1/chat/completions", messages=[{"role": "user", "content": [clip]}]
        )
    for body, adapter in zip(bodies, (guard, None), strict=True):
        (choice,), prompt = body["choices"], body["prompt_token_ids"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert_greedy(model, parts, prompt, choice["token_ids"], logprobs, 0.02, adapter)
    assert refusal.status_code == 400 and "video" in refusal.text


@pytest.mark.large
def test_an_image_through_experts(tmp_path):
    llm = make_llm(save_gemma(tmp_path, **WITH_EXPERTS), "cpu", dtype="float32", **LIMITS)
    assert len(chunks_of(llm, [at(121), image(), "?"])) > 1
