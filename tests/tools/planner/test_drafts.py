"""`plan` and `size` with drafts, on traces that are small enough to work out by hand."""

import json
import random
import shlex

import pytest

from harness.engines import static_shapes
from vllm_spyre.config.limits.costs import Setup, save_costs
from vllm_spyre.deployment import Costs
from vllm_spyre.tools.planner.replica import Replica

COSTS = "--prefill-call-seconds 1 --decode-call-seconds 0.5 --kv-token-seconds 0"
ASKED = {"method": "draft_model", "model": "/no/such/folder", "num_speculative_tokens": 4}
FIGURES = "--draft-acceptance 1 --draft-tokens-per-second 10"


def config(**changes):
    return f"--speculative-config {json.dumps(ASKED | changes, separators=(',', ':'))}"


def drafts(acceptance=1, speed=10, **changes):
    """At this speed a draft takes 0.1 s, and the drafter reads 100 tokens of a prompt a second."""
    return f"{config(**changes)} --draft-acceptance {acceptance} --draft-tokens-per-second {speed}"


def sent(report):
    return report["decode_calls"], report["drafts"]["draft_tokens"]


@pytest.mark.parametrize("max_tokens", ["exact", "open"])
def test_one_client_whose_drafts_all_hit(granite_8b, plan, max_tokens):
    # A chunk gives one token. Then twice: 0.4 s for four drafts, and 0.5 s for five tokens.
    report = plan(granite_8b, [(10, 11)], f"{COSTS} {drafts()} --max-tokens {max_tokens}")
    assert (report["decode_calls"], report["generated_tokens"]) == (2, 11)
    assert report["padded_kv_tokens"] == 2 * 5 * 64
    assert report["modelled_seconds"] == 2
    assert report["modelled_elapsed_seconds"] == pytest.approx(2.8)
    assert report["modelled_first_token_seconds"]["max"] == 1
    assert set(report["modelled_token_gap_seconds"].values()) == {0.9}
    assert report["drafts"] == {
        "acceptance": 1,
        "tokens_per_second": 10,
        "prompt_tokens_per_second": 100,
        "draft_tokens": 8,
        "accepted_tokens": 8,
        "accepted_share": 1,
        "tokens_per_step": 5,
        "modelled_wait_seconds": 0.8,
    }


@pytest.mark.parametrize("flags", [drafts(acceptance=0), drafts(speed=2)])
def test_drafts_that_cannot_pay_change_nothing(granite_8b, plan, flags):
    report = plan(granite_8b, [(10, 11)], f"{COSTS} {flags}")
    assert report.pop("drafts")["tokens_per_step"] == 1
    assert report == plan(granite_8b, [(10, 11)], COSTS)


def test_a_prompt_is_drafted_for_once_the_drafter_has_read_it(granite_8b, plan):
    # It reads 100 tokens beside the chunk, and 50 beside each of two plain decodes. Four drafts
    # follow, and then the two that the answer has room for.
    report = plan(granite_8b, [(200, 11)], f"{COSTS} {drafts()}")
    assert sent(report) == (4, 6)
    assert report["modelled_first_token_seconds"]["max"] == 1
    assert report["modelled_elapsed_seconds"] == pytest.approx(1 + 4 * 0.5 + 6 * 0.1)
    faster = f"{COSTS} {drafts()} --draft-prompt-tokens-per-second 200"
    assert sent(plan(granite_8b, [(200, 11)], faster)) == (2, 8)


def test_drafts_stop_at_the_end_of_the_drafters_context(granite_8b, plan):
    assert sent(plan(granite_8b, [(10, 11)], f"{COSTS} {drafts(max_model_len=15)}")) == (6, 4)


def test_a_full_batch_gets_no_drafts(granite_8b, plan):
    rows, flags = [(30, 11)] * 4, f"{COSTS} {drafts()} --draft-prompt-tokens-per-second 15"

    def with_rows(count):
        env = {"VLLM_DT_MAX_BATCH_SIZE": count, "VLLM_SPYRE_CP_INTERLEAVE_STEPS": "0"}
        return plan(granite_8b, rows, flags, env)

    assert sent(with_rows("4")) == (10, 0)
    assert with_rows("20")["decode_calls"] < 10


def test_the_volume_limit_bounds_the_depth(granite_8b, plan):
    # A call holds three rows of this length, so each has two drafts.
    flags = f"{COSTS} --max-model-len 1024 --spec-method ngram --spec-tokens 4 --draft-acceptance 1"
    report = plan(granite_8b, [(1000, 10)], flags, {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "3072"})
    assert sent(report) == (3, 6)
    assert report["modelled_elapsed_seconds"] == report["modelled_seconds"]


def test_acceptance_is_seeded_and_compounds(granite_8b, plan):
    flags = f"{COSTS} {drafts(0.7, speed=1000)}"
    report = plan(granite_8b, [(10, 2000)], flags)
    hits = 0.7 + 0.7**2 + 0.7**3 + 0.7**4
    assert report["drafts"]["tokens_per_step"] == pytest.approx(1 + hits, rel=0.06)
    assert report["drafts"]["accepted_share"] == pytest.approx(hits / 4, rel=0.09)
    assert report == plan(granite_8b, [(10, 2000)], flags)


def test_tenants_pay_for_their_drafts_rows(granite_8b, plan):
    # a's chunk ends at 1 and b's at 2.4, after a's four drafts. b has room for one. The call of
    # seven rows ends at 3, and a's second at 3.9.
    rows = [
        {"prompt_tokens": 10, "output_tokens": n, "tenant": t} for t, n in (("a", 11), ("b", 3))
    ]
    a, b = plan(granite_8b, rows, f"{COSTS} {drafts()}")["tenants"]
    assert (a["generated_tokens"], b["generated_tokens"]) == (11, 3)
    assert a["modelled_seconds"] == pytest.approx(1 + 0.5 * 5 / 7 + 0.5)
    assert b["modelled_seconds"] == pytest.approx(1 + 0.5 * 2 / 7)
    assert a["modelled_token_gap_seconds"] == {"p50": 0.9, "p90": 2, "p99": 2, "max": 2}
    assert b["modelled_token_gap_seconds"]["max"] == 0.6


@pytest.mark.parametrize("flags", ["-dp 2", "--num-gpu-blocks-override 32 --max-tokens open"])
def test_the_short_cuts_change_nothing(granite_8b, plan, monkeypatch, flags):
    rng = random.Random(0)
    rows = [
        {"prompt_tokens": rng.randint(1, 300), "output_tokens": rng.randint(1, 300), "tenant": name}
        for name in "aab" * 4
    ]
    flags += f" --max-model-len 1024 --request-rate 2 {drafts(0.6, speed=30)}"
    quick = plan(granite_8b, rows, flags)
    assert quick["generated_tokens"] == sum(row["output_tokens"] for row in rows)
    assert quick["drafts"]["draft_tokens"] and (quick["preemptions"] or quick["replicas"] == 2)
    monkeypatch.setattr(Replica, "takes_short_cuts", False)
    assert quick == plan(granite_8b, rows, flags)


def served_config(command):
    words = shlex.split(command)
    return json.loads(words[words.index("--speculative-config") + 1])


def test_a_suggestion_keeps_the_drafts(granite_8b, plan):
    flags = f"--spec-model /no/such/folder --spec-tokens 4 --spec-method draft_model {FIGURES}"
    best = plan(granite_8b, [(10, 11)], f"{flags} --decode-call-seconds 1 --suggest")["suggestion"]
    assert served_config(best["command"]) == best["flags"]["speculative_config"] == ASKED
    assert best["report"]["drafts"]["draft_tokens"]


def test_size_keeps_the_drafts_and_judges_the_pause_between_steps(
    granite_8b, plan, command, tmp_path
):
    save_costs(Costs(1, 0.5, 0), Setup(4, 512), costs := tmp_path / "costs.json")
    rows = [(10, 11, 100 * n) for n in range(3)]
    flags = f"-tp 4 --costs {costs} --arrivals trace --time-unit seconds {drafts()}"
    flags += " --first-token-seconds 2 --token-gap-seconds"
    answer = plan(granite_8b, rows, f"{flags} 0.95", verb="size")
    assert (answer["cards"], served_config(answer["command"])) == (4, ASKED)
    assert answer["report"]["drafts"]["tokens_per_step"] == 5
    # A token comes every 0.18 s on average, but the stream pauses for 0.9 s.
    status, _, err = command(granite_8b, rows, f"{flags} 0.85", verb="size")
    assert status == 1 and "The best p99 is 900 ms" in err and "try fewer drafts" in err


def test_the_text_gives_the_drafts(granite_8b, command):
    _, out, _ = command(granite_8b, [(10, 11)], f"{COSTS} {drafts()}")
    assert "8 (100% accepted), for 5.00 tokens a step" in out and "waits 0.8 s" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--draft-acceptance 0", "--draft-acceptance needs --speculative-config"),
        ("--draft-tokens-per-second 9", "--draft-tokens-per-second needs --speculative-config"),
        ("--draft-prompt-tokens-per-second 9", "needs --speculative-config"),
        (config(), "Give --draft-acceptance too, such as 0.7, and --draft-tokens-per-second"),
        (f"{config()} --draft-acceptance 0.5", "Give --draft-tokens-per-second too"),
        (f"--spec-method ngram --spec-tokens 2 {FIGURES}", "n-gram drafts take no time"),
        (drafts(method="eagle"), "Use draft_model or ngram"),
        (drafts(model=None), "lacks model"),
        (drafts(num_speculative_tokens=0), "num_speculative_tokens in --speculative-config must"),
        (drafts(quantization="fp8"), "Remove quantization"),
        (f"{drafts()} --spec-tokens 2", "both set num_speculative_tokens"),
    ],
)
def test_a_mistake_is_one_message(granite_8b, command, flags, cause):
    status, out, err = command(granite_8b, [(10, 2)], flags)
    assert (status, out) == (1, "")
    assert cause in err.partition("vllm-spyre plan: error: ")[2]


@pytest.mark.parametrize("rate", ["70", "70%", "nan"])
def test_an_acceptance_is_a_chance(granite_8b, cli, capsys, rate):
    with pytest.raises(SystemExit, match="2"):
        cli("plan", granite_8b, "--draft-acceptance", rate)
    assert "a number from 0 to 1" in capsys.readouterr().err


def test_static_batching_takes_no_drafts(granite_8b, command):
    status, _, err = command(granite_8b, [(10, 2)], drafts(), static_shapes((64, 8, 2)))
    assert status == 1 and "--speculative-config" in err
