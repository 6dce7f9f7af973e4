import json
import shutil
from math import inf, log
from types import SimpleNamespace

import pytest
import torch

from harness.adapters import save_adapter
from harness.commands import SMALL_FLAGS
from harness.encoders import save_encoder
from harness.engines import static_shapes
from harness.tiny_models import save_decoder
from harness.vision import rewrite_weights, save_granite_vision
from vllm_spyre.backend.emulator.backend import EmulatorBackend
from vllm_spyre.backend.emulator.device import Device
from vllm_spyre.backend.meter import DeviceCall
from vllm_spyre.backend.program import Program
from vllm_spyre.config.limits.costs import read_costs
from vllm_spyre.tools.acceptance.answers import error
from vllm_spyre.tools.acceptance.verdict import fit_costs

VOLUME = {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "1024"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


def verdicts(out):
    return {case["name"]: case["passed"] for case in json.loads(out)["run"]["cases"]}


def test_findings(cli, model):
    env = {**VOLUME, "AIU_WORLD_RANK_0": "0000:1a:00.0"}
    status, out, _ = cli("check", model, *SMALL_FLAGS, "--json", env=env)
    found = json.loads(out)
    assert (status, found["run"], found["cards"]) == (0, None, ["0000:1a:00.0"])
    assert found["packages"]["torch"] == torch.__version__.partition("+")[0]
    assert found["choices"]["max_volume"] == {"value": 1024, "source": next(iter(VOLUME))}
    assert found["compiler_variables"]["VLLM_DT_CHUNK_LEN"] == "128"
    assert found["memory"]["kv_cache"] == 36 * 64 * 2 * 2 * 16 * 2  # K and V, heads, size, bytes

    _, out, _ = cli("check", model, env=static_shapes((64, 4, 2)))
    assert "prefill and decode (prompt 64, 4 new tokens, batch 2)" in out
    assert "backend: emulator (VLLM_SPYRE_DYNAMO_BACKEND)" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-num-batched-tokens", 100), "Use 128."),
        (("--tolerance", 1), "need --run"),
        (("--run", "--for-card"), "--run needs the cards"),
        (("--run", "--tolerance", "nan"), "must be a number above 0"),
        (("--run", "--save-costs", "no/such/folder.json"), "a folder that can be written"),
    ],
)
def test_a_refusal_has_the_fix(cli, model, flags, message):
    status, out, err = cli("check", model, *flags)
    assert (status, out) == (1, "")
    assert message in err


def test_the_tenants_file(cli, model, tmp_path):
    env = {"VLLM_SPYRE_TENANTS_FILE": str(path := tmp_path / "tenants.yaml")}
    path.write_text("version: 1\ntenants:\n  search:\n    keys: [secret-0123456789]\n")
    status, out, _ = cli("check", model, *SMALL_FLAGS, env=env)
    assert (status, "Tenants:\n  search\n" in out, "secret" in out) == (0, True, False)
    path.write_text(path.read_text() + "    weight: 0\n")
    status, _, err = cli("check", model, "--for-card", env=env)
    assert (status, "line 5: weight must be" in err) == (1, True)


def test_a_checkpoint_that_is_cut_short(cli, model, tmp_path):
    weights = shutil.copytree(model, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    status, _, err = cli("check", weights.parent)
    assert status == 1 and "cut short" in err


@pytest.mark.parametrize(
    ("save", "key"),
    [
        (lambda folder: save_encoder(folder, "BertModel"), "encoder.layer.0.output.dense.bias"),
        (save_granite_vision, "image_newline"),
        (save_granite_vision, "language_model.model.norm.weight"),
    ],
    ids=["encoder", "tower", "decoder beside a tower"],
)
def test_a_tensor_that_is_missing(cli, tmp_path, save, key):
    rewrite_weights(save(tmp_path), lambda weights: {k: weights[k] for k in weights.keys() - {key}})
    status, _, err = cli("check", tmp_path, backend="eager")
    assert status == 1 and key.removeprefix("language_model.") in err


def test_too_little_shared_memory(cli, model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200 * 2**20))
    assert cli("check", model, *SMALL_FLAGS)[0] == 0
    status, _, err = cli("check", model, *SMALL_FLAGS, "-tp", 2)
    assert status == 1 and "/dev/shm" in err and "240 MiB required" in err


def test_too_few_cards(cli, model, sendnn_installed):
    status, _, err = cli("check", model, "-tp", 2, backend="sendnn", env={"AIU_WORLD_SIZE": "1"})
    assert status == 1 and "needs 2 cards, but the environment names 1" in err


def test_the_emulator_is_accepted(cli, model, tmp_path):
    costs = tmp_path / "costs.json"
    flags = ("--run", "--json", "--tolerance", 0.001, "--save-costs", costs)
    status, out, _ = cli("check", model, *SMALL_FLAGS, *flags, env=VOLUME)
    assert status == 0 and list(verdicts(out).values()) == [True] * 6
    timings = {case["name"]: case["timings"] for case in json.loads(out)["run"]["cases"]}
    assert timings["volume limit"]["decode"]["largest"] == {"rows": 4, "context": 256}
    assert timings["longest context"]["decode"]["largest"]["context"] == 512
    assert timings["cache hits"]["prefill"]["calls"] == 5  # 7 with no hit
    assert read_costs(str(costs)).costs.prefill_call_seconds > 0


class FailsAtFullVolume(Device):
    """Loses each row's first block, but only in the largest call that it claims to hold."""

    def attend(self, query, key_cache, value_cache, scale, tkv, left_pad, table):
        if table.numel() * 64 == 1024:
            left_pad = left_pad + 64
        return super().attend(query, key_cache, value_cache, scale, tkv, left_pad, table)


def test_a_faulty_device_fails_the_case_that_reaches_its_fault(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(EmulatorBackend, "device_class", FailsAtFullVolume)
    costs = tmp_path / "costs.json"
    status, out, _ = cli("check", model, *SMALL_FLAGS, "--run", "--save-costs", costs, env=VOLUME)
    assert status == 1 and not costs.exists()
    assert "FAIL  volume limit" in out and "FAILED: 1 of 6 cases." in out


def test_an_engine_that_dies_fails(launch, model):
    command = launch("vllm-spyre", "check", model, *SMALL_FLAGS, "--run", fault="raise in serving")
    command.assert_leaves_nothing()
    assert command.status == 1
    assert "FAIL  block edges: the engine died" in command.log


def test_static_shapes_are_accepted(cli, model):
    status, out, _ = cli("check", model, "--run", "--json", env=static_shapes((64, 3, 2)))
    assert status == 0 and verdicts(out) == {"shape (prompt 64, 3 new tokens, batch 2)": True}
    (case,) = json.loads(out)["run"]["cases"]
    assert case["timings"]["decode"]["largest"] == {"rows": 2, "context": 66}


@pytest.mark.parametrize(
    ("architecture", "fault", "passes"),
    [
        ("RobertaModel", None, True),
        ("BertForSequenceClassification", lambda hidden: hidden.roll(1, 0), False),
        ("BertModel", lambda hidden: hidden * torch.nan, False),
    ],
)
def test_pooling(cli, tmp_path, monkeypatch, architecture, fault, passes):
    if fault:
        sound = Program.__call__
        monkeypatch.setattr(Program, "__call__", lambda *call: fault(sound(*call)))
    env = {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "128", "VLLM_SPYRE_WARMUP_BATCH_SIZES": "3"}
    model = save_encoder(tmp_path, architecture, num_hidden_layers=1)
    status, out, _ = cli("check", model, "--run", "--json", env=env)
    assert (status, verdicts(out)) == (int(not passes), {"shape (prompt 128, batch 3)": passes})


def test_the_error_of_a_step():
    reference = [{1: log(0.75), 2: log(0.25)}]
    assert error([{1: log(0.75), 2: log(0.25) - 2}], reference) == pytest.approx(0.25 * 2)
    assert error([{2: log(0.25), 3: log(0.75) - 4}], reference) == pytest.approx(0.75 * 4)
    assert error([{1: float("nan")}], reference) == error(None, reference) == inf


def test_costs_ignore_a_slow_call():
    prefills = [DeviceCall("prefill", 1, 128, 128, seconds) for seconds in (0.328, 0.328, 9)]
    prefills.append(DeviceCall("prefill", 1, 128, 256, 0.456))
    decodes = [DeviceCall("decode", rows, 1, 100, 0.08 + rows * 0.01) for rows in (1, 2, 2, 4)]
    costs = fit_costs([*prefills, *decodes, DeviceCall("decode", 2, 1, 100, 9)])
    assert list(vars(costs).values()) == pytest.approx([0.2, 0.08, 0.0001, 0.001])


SECRET = "sk-0123456789"


def test_the_servers_flags_and_config_file(cli, model, tmp_path, log):
    (file := tmp_path / "serve.yaml").write_text(
        f"model: {model}\nport: 9000\napi-key: {SECRET}\nmax-num-seqs: 2\nmax-model-len: 256\n"
        "enable-auto-tool-choice: true\ntool-call-parser: hermes\n"
    )
    flags = ("--config", file, "--max-num-seqs", 4, "--hf-token", SECRET, "--device", "spyre")
    status, out, err = cli("check", *flags, "--json")
    choices = json.loads(out)["choices"]
    assert (status, choices["max_model_len"]["value"], choices["max_num_seqs"]["value"]) == (
        0,
        256,
        4,
    )
    assert "only the HTTP server uses: --port, --api-key." in log.text
    assert SECRET not in out + err + log.text


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (f"api-key: {SECRET}: [", (), "not YAML in UTF-8, near line 1"),
        (f"- {SECRET}", (), "must hold lines such as"),
        ("", (), "must hold lines such as"),
        (f"api-keys: {SECRET}", (), "unrecognized arguments: --api-keys"),
        ("port: 1", (f"--api={SECRET}",), "--api could match"),
        ("enable-auto-tool-choice: true", (), "requires --tool-call-parser"),
        ("tool-call-parser: nobodys", ("--enable-auto-tool-choice",), "invalid tool call parser"),
        (f"api-key: {SECRET}\nchat-template: {SECRET}", (), "(***)"),
        ("port: 1", ("--api-key", "a", f"-Z{SECRET}"), "a value with no flag"),
        (f"hf-token: |\n  {SECRET}\n", (), "holds a space or a line break"),
        ("port: 1", ("--config=other.yaml",), "write --config FILE"),
    ],
)
def test_bad_server_flags_show_no_secret(cli, model, tmp_path, capsys, text, flags, message):
    (file := tmp_path / "serve.yaml").write_text(text)
    try:
        status, _, err = cli("check", model, "--config", file, *flags)
    except SystemExit as usage:
        status, err = usage.code, capsys.readouterr().err
    assert status and message in err and SECRET not in err


def test_with_no_card_it_says_that_it_judges_the_cpu(cli, model):
    status, out, _ = cli("check", model, backend=None)
    assert status == 0 and out.startswith("Judging this host's CPU") and "--for-card" in out


@pytest.mark.parametrize(
    ("fixture", "flags", "program"),
    [
        (
            "granite_8b",
            ("-tp", 4, "--reasoning-parser", "granite"),
            "decode (1 to 32 rows, rows x context up to 131072)",
        ),
        ("embedder", (), "encode (prompt 512, batch 64)"),
    ],
    ids=["decoder", "embedder"],
)
def test_cards_that_have_not_arrived(cli, request, log, fixture, flags, program):
    folder = request.getfixturevalue(fixture)
    status, out, err = cli("check", folder, *flags, "--for-card", "--json", backend=None)
    assert status == 0, err
    found = json.loads(out)
    assert (found["backend"], found["programs"][-1], found["unlisted"]) == ("sendnn", program, [])
    ours = [record for record in log.records if "vllm_spyre" in record.name]
    assert [record.message for record in ours if record.levelname != "INFO"] == []


@pytest.mark.parametrize(("flags", "count"), [((), 2), (("--max-loras", 1), 1)])
def test_the_adapters_in_one_batch(cli, model, tmp_path, flags, count):
    path = save_adapter(model, tmp_path)
    _, out, _ = cli(
        "check", model, "--enable-lora", "--lora-modules", f"a={path}", f"b={path}", *flags
    )
    assert f"{count} in a batch" in out


def test_each_adapter_is_tested(cli, model, tmp_path):
    named = [f"{name}={save_adapter(model, tmp_path / name, len(name))}" for name in ("a", "bb")]
    flags = ("--enable-lora", "--lora-modules", *named, "--run", "--json")
    status, out, _ = cli("check", model, *SMALL_FLAGS, *flags)
    assert (status, json.loads(out)["adapters"]) == (0, ["a", "bb"])
    assert verdicts(out).keys() >= {"adapter a", "adapter bb", "adapters in one batch"}


@pytest.mark.parametrize(
    ("widen", "evidence", "outlook"),
    [("", "only operators that IBM compiles", "OK"), ("0", "graphs equal to IBM's", "In doubt")],
)
def test_heads_of_64_for_a_card(cli, tmp_path, widen, evidence, outlook):
    model = save_decoder(tmp_path, hidden_size=256, num_hidden_layers=1)
    env = {"VLLM_SPYRE_WIDEN_HEADS": widen}
    status, out, _ = cli("check", "--for-card", model, *SMALL_FLAGS, env=env)
    assert status == 0 and f"Evidence on the card's path: {evidence}" in out
    assert out.splitlines()[-1].startswith(outlook)


@pytest.mark.parametrize("compute", ["SENTIENT", "SENULATOR"])
def test_what_a_host_with_cards_needs_is_spelt_out(cli, model, compute):
    flags = ("--for-card", model, *SMALL_FLAGS, "-tp", 2, "-dp", 3)
    status, out, _ = cli("check", *flags, env={"FLEX_COMPUTE": compute})
    assert status == 0 and "3 engines need 6 cards in one host." in out
    assert ("Set FLEX_COMPUTE=SENTIENT" in out) == (compute == "SENULATOR")
