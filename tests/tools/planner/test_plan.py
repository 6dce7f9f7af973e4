"""`vllm-spyre plan`, on traces that are small enough to work out by hand."""

import json
import random
import subprocess
import sys

import pytest
import transformers

from harness.engines import static_shapes
from vllm_spyre.tools.planner.replica import Replica

ROUND_COSTS = "--prefill-call-seconds 1 --decode-call-seconds 0.5 --kv-token-seconds 0.001"


def counts(report):
    return report["prefill_calls"], report["decode_calls"], report["padded_kv_tokens"]


def chats(count):
    rng = random.Random(0)
    return [(rng.choice([200, 400, 1100, 4200]), rng.randint(5, 40)) for _ in range(count)]


def test_the_roofline_of_granite_on_four_cards(granite_8b, plan):
    costs = plan(granite_8b, [(10, 2)], "-tp 4 --device spyre")["costs"]
    assert round(costs["prefill_call_seconds"], 5) == 0.02128
    assert round(costs["decode_call_seconds"], 5) == 0.01990
    assert costs["kv_token_seconds"] == pytest.approx(0.2e-6)


@pytest.mark.parametrize("max_tokens", ["exact", "open"])
def test_two_requests_by_hand(granite_8b, plan, max_tokens):
    # Three chunks, each with a decode after it. Only the last decode holds both requests.
    report = plan(granite_8b, [(100, 4), (600, 2)], f"{ROUND_COSTS} --max-tokens {max_tokens}")
    assert counts(report) == (3, 3, 128 + 128 + 2 * 640)
    assert report["modelled_seconds"] == pytest.approx(3 + 1.5 + 1.536)
    assert report["prefill_padding_share"] == pytest.approx(1 - 700 / 1536)
    assert report["kv_padding_share"] == pytest.approx(1 - (101 + 102 + 103 + 601) / 1536)
    assert report["generated_tokens"] == 6


def test_waits_are_measured_from_each_arrival(granite_8b, plan):
    flags = f"{ROUND_COSTS} --arrivals trace --time-unit seconds"
    report = plan(granite_8b, [(10, 2, 7), (600, 1, 107)], flags)
    assert report["modelled_seconds"] == pytest.approx(3.564)
    assert report["modelled_elapsed_seconds"] == pytest.approx(102)
    assert report["modelled_first_token_seconds"] == {"p50": 1, "p90": 2, "p99": 2, "max": 2}
    assert report["modelled_token_gap_seconds"]["max"] == pytest.approx(0.564)


def test_static_batches_by_hand(granite_8b, plan):
    rows = [(10, 3), (60, 2), (20, 2), (65, 2), (10, 9)]
    report = plan(granite_8b, rows, ROUND_COSTS, static_shapes((64, 8, 2)))
    assert counts(report) == (2, 3, 2 * (65 + 66) + 2 * 65)
    assert report["refused_requests"] == 2


@pytest.mark.parametrize(("max_tokens", "refused", "cut"), [("exact", 3, 0), ("open", 2, 1)])
def test_requests_that_the_server_would_refuse_or_cut(granite_8b, plan, max_tokens, refused, cut):
    rows = [(500, 12), (500, 13), (512, 1), (0, 5), (5, 0)]
    report = plan(granite_8b, rows, f"--max-model-len 512 --max-tokens {max_tokens}")
    assert (report["refused_requests"], report["cut_short_requests"]) == (refused, cut)


def test_it_plans_for_the_card_whatever_the_back_end(granite_8b, plan):
    expected = plan(granite_8b, chats(12), "-tp 4")
    for variable in ("VLLM_SPYRE_DYNAMO_BACKEND", "SENDNN_INFERENCE_DYNAMO_BACKEND"):
        assert plan(granite_8b, chats(12), "-tp 4", {variable: "sendnn"}) == expected


def test_a_vision_model_is_planned_without_its_processor(plan, tmp_path):
    config = transformers.Mistral3Config(architectures=["Mistral3ForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    assert counts(plan(str(tmp_path), [(600, 2)], "-tp 4")) == (2, 1, 640)


def test_a_queue_deeper_than_the_scheduler_sees_is_replayed_whole(granite_8b, plan):
    report = plan(granite_8b, [(10, 1)] * 700, f"{ROUND_COSTS} --limit 600")
    assert counts(report) == (600, 0, 0)
    assert report["modelled_first_token_seconds"]["max"] == 600


def test_flags_replace_the_costs_of_a_file(granite_8b, plan, tmp_path):
    costs = {"prefill_call_seconds": 2, "decode_call_seconds": 1, "kv_token_seconds": 0}
    (path := tmp_path / "costs.json").write_text(json.dumps({"version": 1, **costs}))
    report = plan(granite_8b, [(10, 3)], f"--costs {path} --decode-call-seconds 4")
    assert report["modelled_seconds"] == 10


def test_a_chunk_pays_for_the_context_that_it_attends_to(granite_8b, plan):
    report = plan(granite_8b, [(1100, 1)], f"{ROUND_COSTS} --prefill-kv-token-seconds 0.001")
    assert report["modelled_seconds"] == pytest.approx(3 + 0.512 + 1.024 + 1.536)


def test_a_rate_gives_random_arrivals_or_stretches_the_traces(granite_8b, plan):
    rows = [(10, 1, time) for time in (0, 0, 0, 0, 1)]
    own = plan(granite_8b, rows, f"{ROUND_COSTS} --request-rate 0.01 --arrivals trace")
    drawn = plan(granite_8b, rows, f"{ROUND_COSTS} --request-rate 0.01")
    for report in (own, drawn):
        assert (report["request_rate"], report["arrival_span_seconds"]) == (0.01, 400)
    assert [r["modelled_first_token_seconds"]["max"] for r in (own, drawn)] == [4, 1]


def test_a_request_goes_to_the_replica_with_the_fewest_in_flight(granite_8b, plan):
    # The first is still decoding when the others come, so all of them go to the second replica.
    rows = [(10, 100, 0), (10, 1, 2), (10, 1, 4), (10, 1, 6)]
    report = plan(granite_8b, rows, f"{ROUND_COSTS} --arrivals trace -dp 2")
    assert report["modelled_token_gap_seconds"]["max"] == pytest.approx(0.628)
    assert report["modelled_seconds"] == pytest.approx(report["modelled_elapsed_seconds"] + 3)


def blocks(*ids, **more):
    return {"input_length": 512 * len(ids), "output_length": 1, "hash_ids": ids, **more}


@pytest.mark.parametrize(("cache", "hits"), [(64, 1024), (32, 448)])
def test_shared_blocks_hit_the_cache_until_they_are_evicted(granite_8b, plan, cache, hits):
    # Of 31 blocks the second prompt takes 24, and so leaves the first one's first 7.
    rows = [blocks(1, 2, timestamp=0), blocks(3, 4, 5, timestamp=9), blocks(1, 2, 6, timestamp=18)]
    flags = "--arrivals trace --time-unit seconds --max-model-len 1920"
    flags += f" --num-gpu-blocks-override {cache}"
    assert plan(granite_8b, rows, flags)["cached_prompt_tokens"] == hits


def test_cached_tokens_are_hits(granite_8b, plan):
    rows = [{"prompt_tokens": 1536, "output_tokens": 1, "cached_tokens": n} for n in (0, 1024, 512)]
    report = plan(granite_8b, rows)
    assert (report["cached_prompt_tokens"], report["prefill_calls"]) == (1536, 3 + 1 + 2)
    assert plan(granite_8b, rows, "--no-enable-prefix-caching")["prefill_calls"] == 9
    typical = "--prompt-tokens 1536 --output-tokens 1 --cached-tokens 1024 --limit 3"
    assert plan(granite_8b, None, typical)["prefill_calls"] == 3 + 1 + 1


def test_an_encoder_is_planned_in_the_shape_that_a_card_would_get(embedder, plan):
    report = plan(embedder, [{"prompt_tokens": n} for n in [512] * 65 + [513]], ROUND_COSTS)
    assert (report["prefill_calls"], report["refused_requests"]) == (2, 1)
    assert report["modelled_first_token_seconds"] == {"p50": 1, "p90": 1, "p99": 2, "max": 2}


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("-tp 4 -dp 2 --request-rate 2 --max-num-seqs 6", {"VLLM_DT_MAX_BATCH_SIZE": "4"}),
        ("-tp 4 --request-rate 3", {"VLLM_SPYRE_TOKEN_GAP_SECONDS": "0.12"}),
        ("-tp 4 --max-model-len 2048 --num-gpu-blocks-override 64 --max-tokens open", {}),
        ("-tp 4 -dp 3 --request-rate 4 --max-model-len 2048 --num-gpu-blocks-override 64", {}),
        ("-tp 4 --max-num-seqs 9 --scheduling-policy priority", {"VLLM_DT_MAX_BATCH_SIZE": "4"}),
        ("-tp 4 --request-rate 1", static_shapes((2048, 256, 4))),
    ],
)
@pytest.mark.parametrize("shares", [True, False])
def test_the_short_cuts_give_what_a_replay_step_by_step_does(
    granite_8b, plan, monkeypatch, flags, env, shares
):
    rng = random.Random(0)
    rows = [
        blocks(*rng.choices([1, 2], k=rng.randint(1, 3)), output_length=rng.randint(1, 200))
        for _ in range(20)
    ]
    rows = [row | {"input_length": row["input_length"] - rng.randrange(300)} for row in rows]
    rows = [row if shares else row | {"hash_ids": []} for row in rows]
    quick = plan(granite_8b, rows, flags, env)
    monkeypatch.setattr(Replica, "takes_short_cuts", False)
    slow = plan(granite_8b, rows, flags, env)
    assert quick == slow | {"modelled_seconds": pytest.approx(slow["modelled_seconds"], rel=1e-12)}


def test_a_target_holds_every_gap_at_the_plans_costs(granite_8b, plan):
    flags = "-tp 4 --costs field-logs"
    held = plan(granite_8b, chats(40), flags, {"VLLM_SPYRE_TOKEN_GAP_SECONDS": "0.22"})
    assert held["modelled_token_gap_seconds"]["max"] <= 0.22
    assert plan(granite_8b, chats(40), flags)["modelled_token_gap_seconds"]["p99"] > 0.5


def test_a_plan_neither_minds_the_hosts_memory_nor_writes_a_trace(
    granite_8b, plan, log, monkeypatch, tmp_path
):
    monkeypatch.setattr("vllm_spyre.host.available_memory", lambda: 2**30)
    plan(granite_8b, [(10, 2)], "-tp 4", {"VLLM_SPYRE_TRACE_FILE": str(tmp_path / "none" / "t")})
    assert "memory" not in log.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 65536", "beyond the card's compiler"),
        ("--max-model-len 999999", "max_position_embeddings"),
        ("--kv-token-seconds -1", "0 or more"),
        ("--costs missing.json", "missing.json"),
        ("--arrivals trace", "line 1: the arrival time is missing"),
        ("--plot schedule.doc", "names no image format"),
        ("--plot nowhere/schedule.png", "no folder nowhere"),
        ("--costs kernel", "or a preset: roofline, kernel-timings, field-logs"),
        ("--data-parallel-size 0", "1 or more"),
        ("--request-rate 1 --arrivals at-once", "disagree"),
        ("--time-unit ms", "Add --arrivals trace"),
        ("--column sent=arrival", "Add --arrivals trace"),
        ("--prompt-tokens 5", "in place of --trace"),
        ("--max-model-len 8", "Every request is over 8 tokens"),
        ("--spec-method ngram --spec-tokens 2", "which drafts hit"),
    ],
)
def test_a_mistake_is_one_message(granite_8b, command, flags, cause):
    status, out, err = command(granite_8b, [(10, 2)], flags)
    assert (status, out) == (1, "")
    assert cause in err.partition("vllm-spyre plan: error: ")[2]
    assert "Traceback" not in err and "input_value" not in err


def test_a_long_run_is_also_given_in_hours(granite_8b, command):
    flags = "--prefill-call-seconds 1800 --decode-call-seconds 3600 --kv-token-seconds 0"
    assert "in 9,000.0 s (2.5 hours) from" in command(granite_8b, [(10, 3)], flags)[1]


def test_the_text_labels_what_is_modelled_and_the_plot_has_four_panels(
    granite_8b, command, tmp_path
):
    flags = f"-tp 4 -dp 2 --request-rate 2 --plot {tmp_path}/schedule.svg"
    status, out, _ = command(granite_8b, chats(5), flags)
    assert status == 0
    assert out.index("Decode calls") < out.index("Modelled at 21.28 ms") < out.index("Card time")
    assert "a best case" in out and "over 2.0 s, 2 a second" in out
    drawing = (tmp_path / "schedule.svg").read_text()
    assert all(label in drawing for label in ("Occupancy", "Padding (%)", "Queue", "Latency (s)"))


def test_a_plot_without_matplotlib_names_the_extra(granite_8b, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in command(granite_8b, [(10, 2)], "--plot schedule.png")[2]


@pytest.mark.parametrize(
    ("flags", "env"), [("--max-num-seqs 2", {}), ("", static_shapes((4224, 64, 1)))]
)
def test_a_suggestion_is_cheaper_when_it_is_followed(granite_8b, plan, flags, env):
    before = plan(granite_8b, chats(12), f"-tp 4 --suggest {flags}", env)
    advice = before["suggestion"]
    advised_flags = advice["command"].partition(granite_8b)[2]
    after = plan(granite_8b, chats(12), advised_flags, advice["variables"])
    assert after["refused_requests"] == 0
    assert after["modelled_seconds"] == pytest.approx(advice["report"]["modelled_seconds"])
    assert after["modelled_seconds"] < 0.95 * before["modelled_seconds"]


def test_a_suggestion_does_not_save_card_time_by_making_requests_queue(granite_8b, plan):
    before = plan(granite_8b, [(200, 200)] * 40, "-tp 4 --request-rate 5 --suggest")
    waits = [r["modelled_first_token_seconds"] for r in (before, before["suggestion"]["report"])]
    assert waits[1]["p99"] <= 1.25 * waits[0]["p99"] < 0.2


def test_a_trial_that_start_up_refuses_is_skipped(granite_8b, plan):
    report = plan(granite_8b, chats(4), "-tp 4 --suggest", {"VLLM_DT_CHUNK_LEN": "512"})
    assert report["suggestion"]["flags"]["max_num_batched_tokens"] == 512


def test_a_missing_folder_is_not_taken_for_a_hub_name(command):
    assert "There is no folder ./granite" in command("./granite", [(10, 2)])[2]


def test_help_needs_no_vllm():
    program = (
        "import atexit, sys; from vllm_spyre.tools.cli.main import main;"
        "atexit.register(lambda: print('vllm' in sys.modules, 'torch' in sys.modules));"
        "main(['--help'])"
    )
    out = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(verb in out for verb in ("size", "plan", "check", "precompile"))
    assert out.endswith("False False\n")
