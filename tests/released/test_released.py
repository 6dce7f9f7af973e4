"""What users stored with an earlier release still opens, and what it printed keeps its keys."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from harness.engines import make_config
from harness.tiny_models import save_tokenizer
from tests.support import DOUBLES
from vllm_spyre.backend.sendnn.manifest import Manifest, manifest_of
from vllm_spyre.config.limits.costs import read_costs
from vllm_spyre.deployment import Deployment
from vllm_spyre.tools.cli.main import main
from vllm_spyre.tools.planner.times import Clock
from vllm_spyre.tools.planner.trace import read_trace

pytestmark = pytest.mark.quick

RELEASE, RELEASE_2, RELEASE_3 = map(Path(__file__).with_name, ("0.1.0", "0.2.0", "0.3.0"))
LATER = pytest.mark.parametrize("release", [RELEASE_2, RELEASE_3], ids=lambda path: path.name)
PROFILES = {"VLLM_SPYRE_MODEL_CONFIG_FILE": str(RELEASE / "profiles.yaml")}
TENANTS = {"VLLM_SPYRE_TENANTS_FILE": str(RELEASE_3 / "tenants.yaml")}
DRAFTS = (
    *("--spec-method", "draft_model", "--spec-model", "small", "--spec-tokens", 4),
    *("--draft-acceptance", 0.7, "--draft-tokens-per-second", 250),
)
GRANITE_8B = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "dtype": "bfloat16",
    "num_hidden_layers": 40,
    "hidden_size": 4096,
    "intermediate_size": 12800,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49159,
    "max_position_embeddings": 131072,
    "rope_theta": 1e7,
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 0.0078125,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 16.0,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite_8b")
    (folder / "config.json").write_text(json.dumps(GRANITE_8B))
    save_tokenizer(folder)
    return str(folder)


def printed(capsys, monkeypatch, *argv, cards=2, env=PROFILES):
    monkeypatch.setenv("VLLM_CONFIGURE_LOGGING", "0")  # or vLLM keeps this test's closed stream
    for name, value in {**env, "VLLM_SPYRE_DYNAMO_BACKEND": "emulator"}.items():
        monkeypatch.setenv(name, value)
    assert main([*map(str, argv), "--tensor-parallel-size", str(cards), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def key_paths(data, path=()):
    """Every key at any depth. The items of a list share their keys."""
    if isinstance(data, list):
        return {found for item in data for found in key_paths(item, path)}
    if isinstance(data, dict):
        return {path}.union(*(key_paths(value, (*path, key)) for key, value in data.items()))
    return {path}


@pytest.mark.parametrize("release", [RELEASE, RELEASE_2, RELEASE_3], ids=lambda path: path.name)
def test_a_profile_gives_what_check_found(granite, capsys, monkeypatch, release):
    then = json.loads((release / "check.json").read_text())
    now = printed(capsys, monkeypatch, "check", granite, "--load-format", "dummy")
    assert now["packages"].keys() == then.pop("packages").keys()
    assert {key: now[key] for key in then} == then


def test_costs_open_and_plan_keeps_its_keys(granite, capsys, monkeypatch, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("prompt_len,output_len\n100,3\n")
    then = json.loads((RELEASE / "plan.json").read_text())
    costs = ("--costs", RELEASE / "costs.json")
    now = printed(capsys, monkeypatch, "plan", granite, "--trace", trace, *costs)
    assert (now["version"], now["costs"]) == (
        then["version"],
        then["costs"] | {"prefill_kv_token_seconds": 0},
    )
    # One chunk, and two decode calls that read two blocks each.
    assert now["modelled_seconds"] == pytest.approx(0.05 + 2 * (0.03 + 128 * 3e-7))
    assert key_paths(now) >= key_paths(then)


def test_costs_of_version_2_open_whole():
    stored = json.loads((path := RELEASE_2 / "costs.json").read_text())
    read = read_costs(str(path))
    opened = {"version": 2, **vars(read.costs), "measured_on": msgspec.to_builtins(read.setup)}
    assert opened == stored


@LATER
def test_a_manifest_opens_whole(release):
    (path,) = (release / "cache").iterdir()
    assert msgspec.to_builtins(Manifest.load(path)).items() >= json.loads(path.read_text()).items()


@LATER
def test_a_servers_trace_opens_whole(release):
    rows = [*map(json.loads, (path := release / "trace.jsonl").read_text().splitlines())]
    for row, entry in zip(rows, read_trace(path, clock=Clock()), strict=True):
        arrival = pytest.approx(row["timestamp"] - rows[0]["timestamp"])
        assert entry[:3] == (row["prompt_tokens"], row["output_tokens"], arrival)
        assert len(entry.shared) == len(row["hash_ids"] + row["output_hash_ids"])
        sender = (row.get("tenant"), row.get("weight", 1), row.get("priority", 0))
        assert (entry.sender.tenant, entry.sender.weight, entry.sender.priority) == sender


@pytest.mark.parametrize(
    ("release", "flags", "env"),
    [(RELEASE_2, (), {}), (RELEASE_3, DRAFTS, TENANTS)],
    ids=["0.2.0", "0.3.0"],
)
def test_plan_prints_what_it_did_for_a_servers_trace(
    granite, capsys, monkeypatch, release, flags, env
):
    then = json.loads((release / "plan.json").read_text())
    files = ("--trace", release / "trace.jsonl", "--costs", RELEASE_2 / "costs.json")
    now = printed(capsys, monkeypatch, "plan", granite, *files, *flags, env=PROFILES | env)
    assert key_paths(now) >= key_paths(then)
    for key in ("version", "requests", "generated_tokens", "cached_prompt_tokens", "costs"):
        assert now[key] == then[key]


@LATER
def test_size_keeps_its_keys_and_its_answer(granite, capsys, monkeypatch, release):
    then = json.loads((release / "size.json").read_text())
    flags = ["--trace", release / "trace.jsonl", "--request-rate", 1]
    flags += ["--first-token-seconds", 2, "--token-gap-seconds", 0.5]
    now = printed(capsys, monkeypatch, "size", granite, *flags, cards=4, env={})
    assert key_paths(now) >= key_paths(then)
    for key in ("version", "targets", "cards", "flags", "variables", "cards_by_costs"):
        assert now[key] == then[key]


@LATER
def test_a_manifest_still_matches(granite, monkeypatch, log, release):
    monkeypatch.syspath_prepend(DOUBLES)
    env = {
        **PROFILES,
        "TORCH_SENDNN_CACHE_ENABLE": "1",
        "TORCH_SENDNN_CACHE_DIR": str(release / "cache"),
        "VLLM_SPYRE_REQUIRE_PRECOMPILED_DECODERS": "1",
    }
    make_config(granite, "sendnn", env, tensor_parallel_size=2)
    assert "The graph cache" in log.text and "was not precompiled" not in log.text


def test_a_manifest_opens_and_is_known_for_one_of_earlier_graphs(
    granite, tmp_path, monkeypatch, log
):
    monkeypatch.syspath_prepend(DOUBLES)
    cache = shutil.copytree(RELEASE / "cache", tmp_path / "cache")
    (path,) = cache.iterdir()
    stored, earlier = path.read_bytes(), Manifest.load(path)
    assert (earlier.programs, earlier.graph_revision) == (json.loads(stored)["programs"], 1)

    env = {**PROFILES, "TORCH_SENDNN_CACHE_ENABLE": "1", "TORCH_SENDNN_CACHE_DIR": str(cache)}
    forbidden = {**env, "VLLM_SPYRE_REQUIRE_PRECOMPILED_DECODERS": "1"}
    advice = "describes earlier graphs.*`vllm-spyre precompile` must be run again"
    with pytest.raises(ValueError, match=advice):
        make_config(granite, "sendnn", forbidden, tensor_parallel_size=2)
    config = make_config(granite, "sendnn", env, tensor_parallel_size=2)
    assert "describes earlier graphs" in log.text

    deployment = Deployment.stored_in(config.additional_config)
    fresh = manifest_of(deployment, config.model_config.hf_config.to_dict(), {})
    assert fresh.programs.items() >= earlier.programs.items()
    fresh.save(cache)
    make_config(granite, "sendnn", forbidden, tensor_parallel_size=2)
    assert "was precompiled for this deployment" in log.text
    assert path.read_bytes() == stored
