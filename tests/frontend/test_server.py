"""What clients can do to a real server."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import requests

from harness.encoders import save_encoder
from harness.reference import TOLERANCE, random_tokens, reference_logprobs
from harness.server import serve
from harness.tiny_models import VOCAB_SIZE
from tests.support import edges
from tests.support.fuzzing import (
    AUTHORIZED,
    DECODER_ROUTES,
    POOLING_ROUTES,
    fuzz,
    post,
    serve_decoder,
)
from tests.support.stressed_engines import POISON
from tests.support.web import web_server

COMPLETIONS = DECODER_ROUTES[0]


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    """It offers code of its own, which leaves a file behind if it is ever run."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("remote_code") / "model")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    for name, classes in {
        "config.json": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]},
    }.items():
        config = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps({**config, "auto_map": classes}))
    return folder


@pytest.fixture(scope="module")
def server(checkpoint):
    with serve_decoder(str(checkpoint)) as server:
        yield server


def complete(server, **fields):
    body = {**COMPLETIONS.sound, **fields}
    return post(server, COMPLETIONS.path, body, stream=fields.get("stream"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def assert_idle_and_sound(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(server.metric(f"vllm:{name}") for name in gauges))
    assert COMPLETIONS.judge(server, {}) == "served"


def assert_survives_fuzzing(server, route):
    verdicts, faults = fuzz(server, route, singles=150, mixtures=15, pairs=4)
    assert not faults
    assert min(verdicts["served"], verdicts["refused"]) > 10


@pytest.mark.parametrize("route", DECODER_ROUTES, ids=lambda route: route.path)
def test_fuzzing_generation(server, route):
    assert_survives_fuzzing(server, route)


def test_a_prompt_that_fills_the_context_is_blamed(server):
    assert COMPLETIONS.judge(server, {"prompt": [1] * 511}) == "served"
    assert COMPLETIONS.judge(server, {"prompt": [1] * 512}) == "refused"


def test_fuzzing_pooling(tmp_path):
    with serve(save_encoder(tmp_path, "BertModel"), backend="emulator") as server:
        for route in POOLING_ROUTES:
            assert_survives_fuzzing(server, route)
        for route, field in zip(POOLING_ROUTES, ["input", "documents"], strict=True):
            assert route.judge(server, {field: ["11"] * 16385}) == "refused"
        assert_long_documents_are_cut(server)


def assert_long_documents_are_cut(server):
    document = "11 " * 5000 + "12 " * 5000

    def rank(text, **fields):
        return server.post("/v1/rerank", query="13 14", documents=[text], **fields)

    for fields, kept in [
        ({"truncate_prompt_tokens": -1}, "11 " * 98),
        ({"truncate_prompt_tokens": "10"}, "11 " * 8),
        ({"max_tokens_per_doc": 5}, "11 " * 5),
        ({"truncate_prompt_tokens": 10, "truncation_side": "left"}, "12 " * 10),
    ]:
        (result,) = rank(document, **fields).json()["results"]
        (expected,) = rank(kept, **fields).json()["results"]
        assert result["relevance_score"] == pytest.approx(expected["relevance_score"], abs=1e-3)
        assert result["document"]["text"] == document
    assert "truncate_prompt_tokens" in rank(document).json()["error"]["message"]


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE])
@pytest.mark.parametrize(
    "field", ["prompt", "allowed_token_ids", "stop_token_ids", "logprob_token_ids", "logit_bias"]
)
def test_an_id_outside_the_vocabulary_is_refused(server, field, token):
    value = {token: 1} if field == "logit_bias" else [token]
    reply = complete(server, **{field: value})
    assert reply.status_code == 400
    assert field in reply.text
    assert field == "prompt" or "`prompt`" not in reply.text
    assert COMPLETIONS.judge(server, {}) == "served"


@pytest.mark.parametrize(
    ("field", "item", "limit"),
    [
        ("stop", "stop {}".format, 4),
        ("stop_token_ids", int, 128),
        ("logprob_token_ids", int, 256),
        ("bad_words", lambda number: chr(33 + number % 90) + chr(33 + number // 90), 128),
        ("allowed_token_ids", lambda number: number % 256, 2**18),
    ],
)
def test_a_list_is_served_up_to_its_limit(server, field, item, limit):
    def verdict(length):
        return COMPLETIONS.judge(server, {field: [item(number) for number in range(length)]})

    assert verdict(limit) == "served"
    assert verdict(limit + 1) == verdict(max(edges.MANY, limit + 2)) == "refused"
    assert COMPLETIONS.judge(server, {}) == "served"


@pytest.mark.parametrize("change", [{"n": 1025, "temperature": 1}, {"prompt": ["x"] * 1025}])
def test_too_many_completions_are_refused(server, change):
    reply = complete(server, **change)
    assert reply.status_code == 400
    assert "1024" in reply.text


@pytest.mark.parametrize(
    "change",
    [
        {"structured_outputs": "x"},
        {"request_id": edges.BROKEN_TEXT},
        {"session_id": edges.BROKEN_TEXT},
        {"prompt": ["x", edges.BROKEN_TEXT]},
        {"messages": 1},
        {"n": 129, "prompt": ["x"] * 128, "temperature": 1},
        {"n": "1024", "prompt": ["x"] * 17, "temperature": 1},
        {"n": 128, "allowed_token_ids": [1] * 2**18, "temperature": 1},
    ],
)
def test_what_vllms_routes_let_through_is_refused(server, change):
    reply = complete(server, **change)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].split()[0].strip("'") in change


@pytest.mark.parametrize("field", ["structured_outputs", "response_format"])
def test_a_bad_grammar_is_traced_to_the_field_that_held_it(server, field):
    schema = {"enum": []}
    holders = {
        "structured_outputs": {"json": schema},
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
    }
    reply = complete(server, **{field: holders[field]})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].endswith(f"(Check `{field}` or `prompt`.)")


def test_a_body_over_the_limit_is_refused(server):
    assert complete(server, user="x" * 2**25).status_code == 413
    assert COMPLETIONS.judge(server, {}) == "served"


ECHO = "hello world " * 5000


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": "x", "bad_words": [ECHO]}, "bad_words"),
        ("/v1/completions", {"prompt": "x", "bad_words": [ECHO[:3000]]}, "bad word"),
        ("/v1/completions", {"prompt": "x", "model": ECHO}, "model"),
        ("/v1/completions", {"prompt": "x", "temperature": ECHO}, "temperature"),
        ("/v1/completions", {"prompt": "x", "allowed_token_ids": [999] * 5000}, "allowed_token"),
        ("/v1/completions", {"prompt": [[1] * 500] * 30, "prompt_logprobs": 20}, "262144 logprobs"),
        ("/v1/chat/completions", {"messages": [ECHO]}, "messages"),
        (
            "/v1/chat/completions",
            {"messages": [], "tools": edges.tool(), "tool_choice": ECHO},
            "tool",
        ),
        ("/v1/responses", {"input": "x", "truncation": ECHO}, "truncation"),
        (
            "/v1/messages",
            {"messages": edges.said("x", ECHO), "model": "x", "max_tokens": 1},
            "role",
        ),
        ("/invocations", {"prompt": ["x"] * 17, "n": 1024.0}, "n times"),
        ("/tokenize", {"prompt": ECHO * 20}, "too much text"),
        ("/detokenize", {"tokens": [1] * 10**6}, "too many token ids"),
        ("/scale_elastic_ep", {"new_data_parallel_size": 1000}, "--data-parallel-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_short_and_starts_nothing(server, path, body, words):
    series = server.get("/metrics").text.count('engine="')
    reply = post(server, path, body)
    assert reply.status_code in (400, 404)
    assert words in reply.text
    assert len(reply.text) < 1000
    assert "hello world" not in reply.text
    assert "999, 999" not in reply.text
    assert_idle_and_sound(server)
    assert server.get("/metrics").text.count('engine="') < series + 100


def test_each_of_n_gets_the_prompts_logprobs(server):
    prompt = random_tokens(100)
    expected = reference_logprobs(server.model, prompt)[range(99), prompt[1:]].tolist()
    choices = complete(server, prompt=prompt, prompt_logprobs=20, n=3, temperature=1).json()[
        "choices"
    ]
    assert len(choices) == 3
    for choice in choices:
        first, *rows = choice["prompt_logprobs"]
        scores = [row[str(token)]["logprob"] for row, token in zip(rows, prompt[1:], strict=True)]
        assert first is None
        assert scores == pytest.approx(expected, abs=TOLERANCE)


def test_a_stream_echoes_the_prompts_logprobs(server):
    prompt = random_tokens(70)
    expected = reference_logprobs(server.model, prompt)[range(69), prompt[1:]].tolist()
    echo = {"echo": True, "logprobs": 1, "return_token_ids": False}
    with complete(server, prompt=prompt, stream=True, **echo) as reply:
        (choice,) = json.loads(next(reply.iter_lines()).removeprefix(b"data: "))["choices"]
    assert choice["logprobs"]["token_logprobs"][1:70] == pytest.approx(expected, abs=TOLERANCE)


def test_a_long_prompt_is_scored_twice_alike(server):
    change = {"prompt": random_tokens(300), "echo": True, "logprobs": 1, "max_tokens": 0}
    change["return_token_ids"] = False
    expected = reference_logprobs(server.model, change["prompt"])[range(299), change["prompt"][1:]]
    for _ in range(2):
        scores = complete(server, **change).json()["choices"][0]["logprobs"]["token_logprobs"]
        assert scores[1:300] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_nan_is_an_error_for_its_own_client_only(server):
    with ThreadPoolExecutor() as pool:
        sound = pool.submit(COMPLETIONS.judge, server, {"max_tokens": 60})
        poisoned = complete(server, prompt=[1, POISON])
    assert poisoned.status_code == 500
    assert "No token could be sampled" in poisoned.text
    assert sound.result() == "served"
    assert server.get("/health").ok


@pytest.mark.parametrize(
    "change",
    [
        {"structured_outputs": {"regex": "a"}, "allowed_token_ids": [1]},
        {"structured_outputs": {"grammar": "root ::= root"}},
        {"structured_outputs": {"json": {"$ref": "#"}}},
        {"structured_outputs": {"regex": "a"}, "allowed_token_ids": [1], "stream": True},
        {"vllm_xargs": {"kv_transfer_params": 1}},
        {"ec_transfer_params": {"x": 1}},
    ],
)
def test_what_only_the_engine_would_trip_over_is_the_clients_error(server, change):
    assert COMPLETIONS.judge(server, change).startswith("refused")
    assert COMPLETIONS.judge(server, {}) == "served"


def test_a_client_that_hangs_up_mid_stream(server):
    before = server.metric("vllm:generation_tokens_total")
    with complete(server, stream=True, max_tokens=500, ignore_eos=True) as reply:
        assert next(reply.iter_lines(None)).startswith(b"data: ")
    assert_idle_and_sound(server)
    assert server.metric("vllm:generation_tokens_total") - before < 500


def test_a_client_that_hangs_up_mid_prefill(server):
    """Scored prompts take a call for each block, so the engine is nearly always inside one."""
    prompts = [random_tokens(500, seed) for seed in range(60)]
    before = server.metric("vllm:prompt_tokens_total")
    with complete(server, prompt=prompts, stream=True, echo=True, max_tokens=1):
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc"))
    assert_idle_and_sound(server)
    assert server.metric("vllm:prompt_tokens_total") - before < 60 * 500


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer another"}])
@pytest.mark.parametrize(
    "route",
    [*DECODER_ROUTES, replace(COMPLETIONS, path="/invocations")],
    ids=lambda route: route.path,
)
def test_the_api_key_is_needed(server, route, headers):
    reply = requests.post(server.url + route.path, json=route.sound, headers=headers, timeout=60)
    assert reply.status_code == 401
    assert post(server, route.path, route.sound).ok


def test_the_tokenizer_needs_no_key(server):
    assert requests.post(server.url + "/tokenize", json={"prompt": "x"}, timeout=60).ok


def test_the_tokenizer_needs_the_key_for_media(server):
    def tokenize(*parts, padding="", **options):
        body = {"messages": [{"role": "user", "content": [padding, *parts]}]}
        return requests.post(server.url + "/tokenize", json=body, timeout=60, **options).status_code

    with web_server(lambda _: (404, {}, b"")) as web:
        for part in (
            {"type": "image_url", "image_url": {"url": web.url}},
            {"type": "input_image", "image_url": web.url, "detail": "auto"},
            {"type": "text", "text": "x", "uuid": "u", "image_url": web.url},
            {"type": "image_url", "image_url": None, "uuid": "u"},
            {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
            {"image_url": web.url},
            {"audio_url": web.url},
            {"video_url": web.url},
            {"image_embeds": ""},
        ):
            assert tokenize(part) == tokenize(part, padding="x" * 20_000) == 401, part
        assert tokenize({"image_url": web.url}, headers=AUTHORIZED) == 400  # a model of text
        assert web.seen == []
    assert tokenize({"type": "text", "text": "image_url"}) == 200


def test_a_checkpoints_own_code_is_never_run(server, checkpoint):
    assert COMPLETIONS.judge(server, {}) == "served"
    assert not (checkpoint / "ran").exists()


def test_prompts_stay_out_of_logs_and_metrics(server):
    secret = "Rumpelstiltskin"
    ids = complete(server, prompt=secret).json()["choices"][0]["prompt_token_ids"]
    assert complete(server, prompt=secret, max_tokens=600).status_code == 400
    assert complete(server, prompt=secret, temperature="x").status_code == 400
    assert complete(server, prompt=[*ids, POISON]).status_code == 500
    wait_until(lambda: "has no next token" in server.log)
    for record in (server.log, server.get("/metrics").text):
        assert secret not in record
        assert str(ids)[1:-1] not in record
