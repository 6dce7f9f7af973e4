"""Image chats through whole engines, against transformers."""

import itertools
import shutil
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from vllm.exceptions import VLLMValidationError

from harness.engines import SMALL, greedy, make_llm, scheduler_of, worker_of
from harness.vision import (
    MINISTRAL_3,
    assert_greedy,
    chat,
    picture,
    reference_logprobs,
    save_mistral_3,
)
from vllm_spyre.runner import multimodal as image_module
from vllm_spyre.scheduler.progress import FEWEST_IDLE_STEPS
from vllm_spyre.scheduler.resources.images import ImageRoom

DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
# Each family on both back ends. One takes the whole prompt in one chunk, and two draft.
ENGINES = [
    ("granite_vision", "emulator", {}),
    ("granite_vision", "cpu", {"max_num_batched_tokens": 512}),
    ("granite_vision_4", "emulator", {}),
    ("granite_vision_4", "cpu", {"speculative_config": DRAFTS}),
    pytest.param(("granite_vision_4", "eager", {}), marks=pytest.mark.large),
    ("mistral_3", "emulator", {"speculative_config": DRAFTS}),
    ("mistral_3", "cpu", {}),
    ("docling", "emulator", {}),
    ("docling", "cpu", {}),
]


def image_room(llm):
    return next(r for r in scheduler_of(llm).admission.resources if isinstance(r, ImageRoom))


class Engine:
    def __init__(self, model, backend, **flags):
        self.model = model
        self.llm = make_llm(model, backend, **{**SMALL, **flags})
        self.runner = worker_of(self.llm).runner
        self.real_encode = self.runner._queue.tower.encode
        self.encode = self.runner._queue.tower.encode = mock.Mock(wraps=self.real_encode)

    def chat(self, *chats, params=None):
        messages = [chat(*parts) for parts in chats]
        return self.llm.chat(messages, params or greedy(4), use_tqdm=False)

    def add(self, name, *parts, tokens=4):
        (prompt,) = self.llm._preprocess_chat([chat(*parts)])
        self.llm.llm_engine.add_request(name, prompt, greedy(tokens))

    def step_until(self, name):
        """Returns its output, and the others that finished first."""
        finished = {}
        while name not in finished:
            finished |= {o.request_id: o for o in self.llm.llm_engine.step() if o.finished}
        return finished.pop(name), finished

    @contextmanager
    def tower_held(self):
        """The tower starts on an image only when the block ends."""
        begun, released = threading.Event(), threading.Event()

        def held(*arguments):
            begun.set()
            released.wait()
            return self.real_encode(*arguments)

        self.encode.side_effect = held
        try:
            yield begun
        finally:
            released.set()

    def assert_nothing_leaked(self):
        self.check(["Only text."])  # a step, to carry any news
        scheduler, runner = scheduler_of(self.llm), self.runner
        cache = scheduler.encoder_cache_manager
        assert cache.num_freeable_slots == cache.cache_size and not cache.request_cached_ids
        assert not (
            image_room(self.llm)._in_tower
            or runner._queue._jobs
            or worker_of(self.llm).reader.requests.keys() - scheduler.finished_req_ids
        )
        assert {*runner._encoded, *runner._unsent} == image_room(self.llm)._encoded
        assert image_room(self.llm)._encoded <= cache.cached.keys()

    def assert_right(self, parts, output):
        (reply,) = output.outputs
        tokens = list(reply.token_ids)
        logprobs = [step[t].logprob for step, t in zip(reply.logprobs, tokens, strict=True)]
        assert_greedy(self.model, parts, output.prompt_token_ids, tokens, logprobs)

    def check(self, *chats, params=None):
        outputs = self.chat(*chats, params=params)
        for parts, output in zip(chats, outputs, strict=True):
            self.assert_right(parts, output)
        return outputs


@pytest.fixture(scope="module", params=ENGINES, ids=lambda each: f"{each[0]}-{each[1]}")
def shared_engine(request):
    model, backend, flags = request.param
    return Engine(request.getfixturevalue(model), backend, **flags)


@pytest.fixture
def engine(shared_engine):
    shared_engine.llm.reset_prefix_cache()
    shared_engine.llm.llm_engine.reset_encoder_cache()
    shared_engine.encode.reset_mock(side_effect=True)
    return shared_engine


def large(seed=0):
    """Longer than a chunk of 128 in each family."""
    return picture(150, 100, seed)


def test_a_mixed_batch_matches_transformers(engine):
    engine.check(
        ["x" * 94, large(), "What is this?"],  # from position 100, across several chunks
        ["No image here."],
        [picture(20, 40, 1), " or ", picture(44, 20, 2), "?"],
    )
    assert getattr(worker_of(engine.llm).backend, "graphs", 2) == 2


def test_an_image_on_each_side_of_each_chunk_boundary(engine):
    """Chunks of 128 cut a prompt of 300 tokens at 64 and 192, and one of 250 at 128."""
    image = picture(20, 40)
    size = len(reference_logprobs(engine.model, [image])[0]) - len("user: assistant: ")
    chats = []
    for length, boundary in ((300, 64), (300, 192), (250, 128)):
        for before in (0, 1, size - 1, size):  # the image's tokens that precede the boundary
            head = chr(ord("a") + len(chats)) * max(boundary - before - len("user: "), 0)
            chats.append([head, image, "y" * (length - size - len(f"user: {head}assistant: "))])
    engine.check(*chats, params=greedy(2))


def test_an_image_is_encoded_once(engine):
    image = picture(20, 40)
    engine.check([image, " and ", image], ["Other words first, and then ", image])
    assert engine.encode.call_count == 1


def test_prefix_caching_tells_images_apart(engine):
    tail = "y" * 200
    engine.check([large(1), tail])
    other, past, inside = (
        engine.check(parts)[0]
        for parts in ([large(2), tail], [large(1), tail + "z"], [large(1), "z"])
    )
    assert other.num_cached_tokens == 0
    if engine.runner.limits.chunk_size == 128:
        image_end = len(inside.prompt_token_ids) - len("zassistant: ")
        assert past.num_cached_tokens >= image_end > inside.num_cached_tokens > 0


def test_a_hit_inside_an_image_that_is_no_longer_held(engine):
    engine.check([large(), "a"])
    engine.llm.llm_engine.reset_encoder_cache()
    engine.check([large(), "b"])
    assert engine.encode.call_count == 2


def test_images_leave_the_cache_when_it_is_full(engine):
    for seed in range(5):
        engine.check([large(seed)])
    engine.assert_nothing_leaked()
    assert len(engine.runner._encoded) < 5


def test_many_images_in_one_chunk_do_not_shorten_it(engine):
    engine.check([picture(20, 30, seed) for seed in range(3)])


def test_a_preempted_request_resumes(engine):
    """After one chunk, with the image half read, and again once it is decoding."""
    llm_engine, scheduler = engine.llm.llm_engine, scheduler_of(engine.llm)
    step, steps = llm_engine.step, itertools.count(1)

    def step_and_preempt():
        outputs = step()
        if scheduler.running and next(steps) in (1, 6):
            assert llm_engine.reset_prefix_cache(reset_running_requests=True)
        return outputs

    with mock.patch.object(llm_engine, "step", step_and_preempt):
        engine.check([large(), "?"], params=greedy(24))
    assert next(steps) > 6 and engine.encode.call_count == 1


def test_prompt_logprobs(engine):
    parts = ["x" * 30, large(), "What is this?"]
    (output,) = engine.check(parts, params=greedy(1, prompt_logprobs=0))
    prompt, expected = reference_logprobs(engine.model, parts)
    scores = [output.prompt_logprobs[i][prompt[i]].logprob for i in range(1, len(prompt))]
    expected = expected[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "fault",
    [lambda rows: rows[10**6], lambda rows: rows[1:], lambda rows: rows * torch.inf],
    ids=["raises", "wrong length", "not finite"],
)
@pytest.mark.parametrize("image", [large(), picture(20, 20)], ids=["chunks", "one chunk"])
def test_a_tower_failure_ends_one_request(engine, fault, image):
    engine.encode.side_effect = lambda *arguments: fault(engine.real_encode(*arguments))
    text, failed = engine.chat(["Only text."], [image])
    assert failed.outputs[0].finish_reason == "error"
    assert not failed.outputs[0].token_ids
    engine.assert_right(["Only text."], text)

    engine.assert_nothing_leaked()
    engine.encode.side_effect = None
    engine.check([image])


def test_text_goes_on_while_an_image_is_encoded(engine):
    with engine.tower_held() as begun:
        engine.add("image", large(), "?")
        engine.add("text", "Only text.", tokens=20)
        text, others = engine.step_until("text")
        assert begun.wait(10) and not others
    engine.assert_right(["Only text."], text)
    engine.assert_right([large(), "?"], engine.step_until("image")[0])


def test_an_abort_stops_only_an_image_that_nobody_else_needs(engine):
    with engine.tower_held() as begun:
        for name, seed in (("gone", 1), ("also gone", 2), ("kept", 2)):
            engine.add(name, large(seed) if seed == 1 else picture(20, 40))
        engine.llm.llm_engine.step()
        assert begun.wait(10)
        engine.llm.llm_engine.abort_request(["gone", "also gone"])
        engine.llm.llm_engine.step()
    engine.assert_right([picture(20, 40)], engine.step_until("kept")[0])
    with pytest.raises(CancelledError):
        engine.real_encode(*engine.encode.call_args_list[0].args)
    assert engine.encode.call_count == 2
    engine.assert_nothing_leaked()


def test_images_wait_for_room_and_text_does_not(engine):
    with engine.tower_held():
        for seed in range(6):
            engine.add(str(seed), large(seed))
        engine.add("text", "Only text.")
        engine.step_until("text")
        assert 0 < len(image_room(engine.llm)._in_tower) < 6
    last, others = engine.step_until("5")
    while engine.llm.llm_engine.has_unfinished_requests():
        others |= {o.request_id: o for o in engine.llm.llm_engine.step() if o.finished}
    for name, output in {**others, "5": last}.items():
        engine.assert_right([large(int(name))], output)
    assert engine.encode.call_count == 6
    engine.assert_nothing_leaked()


def test_a_uuid_never_stands_for_another_image(engine):
    def ask(image):
        (message,) = chat(image or large())
        message["content"][0] |= {"uuid": "same"} if image else {"uuid": "same", "image_url": None}
        return engine.llm.chat([message], greedy(4), use_tqdm=False)[0]

    engine.assert_right([large()], ask(large()))
    engine.assert_right([large()], ask(None))
    for other in (large(1), picture(20, 60)):
        engine.assert_right([other], ask(other))
    with pytest.raises(VLLMValidationError, match="no image, or several"):
        ask(None)
    engine.assert_nothing_leaked()


def test_each_salt_has_its_own_encoding(engine):
    image = picture(30, 30, 77)
    text = str(transformers.AutoProcessor.from_pretrained(engine.model).image_token)

    def encodes(salt):
        before = engine.encode.call_count
        prompt = {"prompt": text, "multi_modal_data": {"image": image}, "cache_salt": salt}
        engine.llm.generate(prompt, greedy(1), use_tqdm=False)
        return engine.encode.call_count - before

    assert [encodes(salt) for salt in ("a", "b", "a", None)] == [1, 1, 0, 1]
    with pytest.raises(VLLMValidationError, match="non-empty string"):
        encodes("")


def test_the_cache_may_be_reset_amid_an_image(engine):
    engine.add("image", "x" * 150, large())
    while not scheduler_of(engine.llm).running and engine.runner.limits.chunk_size == 128:
        engine.llm.llm_engine.step()
    engine.llm.llm_engine.reset_encoder_cache()
    engine.assert_right(["x" * 150, large()], engine.step_until("image")[0])


def test_a_long_encoding_is_progress_and_a_stuck_tower_is_not(engine, monkeypatch):
    monkeypatch.setattr(image_module, "IDLE_SECONDS", 0.002)
    monkeypatch.setattr(scheduler_of(engine.llm)._progress, "_stall_seconds", 0)
    with engine.tower_held() as begun:
        engine.add("image", large())
        for _ in range(FEWEST_IDLE_STEPS + 10):
            assert not engine.llm.llm_engine.step()
        with mock.patch.object(engine.runner._queue, "_layer_seconds", 0.1):
            assert begun.is_set() and not engine.runner._queue.is_working()
    engine.assert_right([large()], engine.step_until("image")[0])


def test_a_tiny_image(engine):
    """Mistral 3 makes one token of it, which transformers can only do beside another image."""
    engine.check([picture(5, 5), picture(20, 20)])


def test_the_probe_disturbs_nothing(engine):
    engine.check([large(), "a"])
    assert worker_of(engine.llm).probe_forward() is None
    engine.check([large(), "b"])


@pytest.mark.parametrize("family", ["granite_vision", "mistral_3"])
def test_a_checkpoint_saved_under_the_modules_names(request, family, tmp_path):
    shutil.copytree(request.getfixturevalue(family), tmp_path, dirs_exist_ok=True)
    network = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    network.save_pretrained(tmp_path, save_original_format=False)
    assert b'"model.language_model.' in (tmp_path / "model.safetensors").read_bytes()
    Engine(str(tmp_path), "eager").check([picture(20, 40), "What is this?"])


def test_a_token_that_only_the_tokenizer_knows_is_refused(mistral_3, tmp_path):
    shutil.copytree(mistral_3, tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<beyond>"])
    tokenizer.save_pretrained(tmp_path)
    engine = Engine(str(tmp_path), "eager")
    with pytest.raises(VLLMValidationError, match="out of vocabulary"):
        engine.chat(["<beyond>"])
    engine.check([picture(20, 40), "What is this?"])


def test_ministral_3_is_served_where_it_scales_attention(tmp_path):
    engine = Engine(save_mistral_3(tmp_path, **MINISTRAL_3), "cpu", max_model_len=None)
    assert engine.runner.limits.max_model_len == 1024
    (output,) = engine.check([picture(96, 96), "x" * 400])
    assert len(output.prompt_token_ids) > 2 * 256
