"""The limits that a model, flags and variables resolve to. No vLLM and no weights."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_spyre.config.flags.given import Flags
from vllm_spyre.config.limits.machine import Machine
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.config.limits.unlisted import evidence_for
from vllm_spyre.config.resolve import resolve
from vllm_spyre.config.summary import summarise
from vllm_spyre.deployment import FP8, Costs, Deployment, Evidence, ModelSpec, WeightFormat
from vllm_spyre.errors import ConfigError
from vllm_spyre.shapes import StaticShape

pytestmark = pytest.mark.quick

GIB = 2**30
GRANITE_8B = ModelSpec(
    "GraniteForCausalLM", 40, 4096, 12800, 32, 8, 128, 49159, 8_170_864_640, "bfloat16"
)
SMALL = ModelSpec("LlamaForCausalLM", 30, 576, 1536, 9, 3, 64, 49152, 134_515_008, "bfloat16")
STATIC = {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "64,128", "VLLM_SPYRE_WARMUP_BATCH_SIZES": "1,4"}


def deploy(model=SMALL, backend="emulator", env=None, memory=64 * GIB, sendnn=None, **flags):
    environ = {"VLLM_SPYRE_DYNAMO_BACKEND": backend or "", **(env or {})}
    flags.setdefault("longest_context", flags.get("max_model_len", 131072))
    return resolve(model, Flags(**flags), Machine(memory, sendnn, environ))


def test_the_back_end_follows_the_machine(log):
    assert deploy(backend=None, sendnn="1.2.0").backend.name == "sendnn"
    assert "NO SPYRE CARD" not in log.text
    assert deploy(backend=None).backend.name == "cpu"
    assert "NO SPYRE CARD" in log.text


@pytest.mark.parametrize(("name", "meaning"), [("sendnn_decoder", "sendnn"), ("inductor", "cpu")])
def test_old_back_end_names(name, meaning, log):
    assert deploy(backend=name, sendnn="1.2.0").backend.name == meaning
    assert f"{name} is deprecated" in log.text


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        ({}, "continuous"),
        ({"VLLM_SPYRE_USE_CB": "1", "VLLM_SPYRE_USE_CHUNKED_PREFILL": "0"}, "continuous"),
        ({"VLLM_SPYRE_USE_CB": "0"}, "static"),
        ({"VLLM_SPYRE_WARMUP_NEW_TOKENS": "5"}, "static"),
    ],
)
def test_the_batching_mode(env, mode):
    assert deploy(env=env).mode == mode


def test_continuous_batching_never_depends_on_warm_up_shapes():
    assert deploy(env={"VLLM_SPYRE_USE_CB": "1", **STATIC}).limits == deploy().limits


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (3072, 16, 49152, 784)),
        ({"max_model_len": 8192}, (8192, 4, 32768, 516)),
        ({"tensor_parallel_size": 2}, (8192, 4, 32768, 516)),
        ({"tensor_parallel_size": 4}, (32768, 32, 131072, 8192)),
        ({"tensor_parallel_size": 4, "max_num_seqs": 96}, (32768, 32, 131072, 8192)),
    ],
)
def test_granite_gets_its_published_limits(flags, expected):
    deployment = deploy(GRANITE_8B, **flags)
    limits = deployment.limits
    assert (
        limits.max_model_len,
        limits.max_batch,
        limits.max_volume,
        limits.num_blocks,
    ) == expected
    assert deployment.profile == "granite-3.3-8b"


@pytest.mark.parametrize(
    ("version", "blocks"), [("1.0.2+7", 2080), ("1.0.3", 8192), ("0.0.0", 8192)]
)
def test_an_old_torch_sendnn_holds_fewer_blocks(version, blocks):
    deployment = deploy(GRANITE_8B, "sendnn", sendnn=version, tensor_parallel_size=4)
    assert deployment.limits.num_blocks == blocks
    assert deployment.card_variables["FLEX_HDMA_P2PSIZE"] == "268435456"


def test_more_sequences_do_not_grow_the_cache_past_what_is_known():
    assert deploy(GRANITE_8B, max_model_len=8192, max_num_seqs=32).limits.num_blocks == 516
    assert deploy(SMALL).limits.num_blocks == 8192


def test_limits_beyond_the_profile_are_not_known():
    env = {"VLLM_SPYRE_REQUIRE_KNOWN_CONFIG": "1"}
    assert deploy(GRANITE_8B, env=env, max_num_seqs=96, tensor_parallel_size=4)
    with pytest.raises(ConfigError, match="max_batch over 16"):
        deploy(GRANITE_8B, env={**env, "VLLM_DT_MAX_BATCH_SIZE": "64"})


def test_static_granite_on_four_cards_gets_the_larger_buffers():
    deployment = deploy(GRANITE_8B, env=STATIC, tensor_parallel_size=4)
    assert deployment.card_variables["FLEX_HDMA_P2PSIZE"] == "268435456"


def test_a_compiler_variable_that_sets_nothing_is_reported(log):
    deploy(env={"VLLM_DT_CHUNK_LENGTH": "128"})
    assert "VLLM_DT_CHUNK_LENGTH sets no limit" in log.text


def test_an_unlisted_model_gets_cautious_limits_and_a_warning(log):
    limits = deploy().limits
    assert (limits.max_model_len, limits.max_batch, limits.max_volume) == (32768, 32, 131072)
    assert "No profile lists this model" in log.text


def test_a_users_profile_goes_first(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "version: 1\nprofiles:\n- name: mine\n  match: {layers: 40}\n"
        "  continuous: [{cards: 1, max_model_len: 1024, max_batch: 2}]\n"
    )
    deployment = deploy(GRANITE_8B, env={"VLLM_SPYRE_MODEL_CONFIG_FILE": str(path)})
    assert (deployment.profile, deployment.limits.max_model_len) == ("mine", 1024)


def test_a_users_file_that_matches_nothing_is_not_passed_over_in_silence(tmp_path, log):
    path = tmp_path / "mine.yaml"
    path.write_text("version: 1\nprofiles: [{name: mine, match: {layers: 41}}]")
    deployment = deploy(GRANITE_8B, env={"VLLM_SPYRE_MODEL_CONFIG_FILE": str(path)})
    assert deployment.profile == "granite-3.3-8b"
    assert f"No profile in {path} matches this model, which has {{'layers': 40}}" in log.text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file"),
        ("version: [", "while parsing"),
        ("version: 2\nprofiles: []", "version"),
        ("version: 1\nprofiles: [{name: a, match: {depth: 1}}]", "cannot match on"),
        ("version: 1\nprofiles: [{name: a, match: {layers: '40'}}]", "`layers: '40'` can match no"),
        (
            "version: 1\nprofiles: [{name: a, match: {layers: 1}, paged: []}]",
            "unknown field `paged`",
        ),
    ],
)
def test_a_bad_profile_file_is_named_with_its_fault(tmp_path, text, complaint):
    path = tmp_path / "bad.yaml"
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=rf"bad\.yaml.*{complaint}"):
        deploy(env={"VLLM_SPYRE_MODEL_CONFIG_FILE": str(path)})


def test_heads_of_64_are_widened_on_the_cards_path_unless_that_is_turned_off(log):
    asked, off = {"VLLM_SPYRE_WIDEN_HEADS": "1"}, {"VLLM_SPYRE_WIDEN_HEADS": "0"}
    widenable = replace(SMALL, can_widen_heads=True)
    vision = replace(widenable, widens_heads=True)
    assert (deploy(vision).head_size, deploy(vision, env=off).head_size) == (128, 128)
    assert (deploy(vision, "cpu").head_size, deploy(widenable, "cpu").head_size) == (64, 64)
    assert "heads" not in log.text
    assert (deploy(widenable).head_size, deploy(widenable, env=asked).head_size) == (128, 128)
    assert "only for Granite Vision 3, so for this model it is unproven" in log.text
    assert deploy(widenable, env=off).head_size == 64
    assert "If it does here: unset VLLM_SPYRE_WIDEN_HEADS" in log.text
    assert deploy(SMALL).head_size == 64
    assert "If it does here: choose another model" in log.text
    assert deploy(widenable, "cpu", env=asked).head_size == 64
    assert "VLLM_SPYRE_WIDEN_HEADS has no effect" in log.text
    with pytest.raises(ConfigError, match="cannot be widened"):
        deploy(SMALL, env=asked)


def test_fp8_needs_two_rows_on_the_card_only():
    fp8 = replace(GRANITE_8B, weight_format=WeightFormat.FP8)
    card = deploy(fp8, max_num_seqs=1)
    assert (card.kv_dtype, card.limits.min_batch, card.limits.max_batch) == (FP8, 2, 2)
    assert deploy(fp8, max_num_seqs=1, max_model_len=64).limits.num_blocks > 2
    assert deploy(fp8, "cpu", max_num_seqs=1).limits.min_batch == 1


def test_a_hosts_cache_counts_its_scales_and_its_padding():
    model = replace(GRANITE_8B, head_size=120)
    heads = 2 * 40 * 8 * 64  # in a block
    assert deploy(model, "cpu", kv_cache_dtype="fp8").block_bytes == heads * (128 + 1)
    assert deploy(model, "cpu", kv_cache_dtype="float16").block_bytes == heads * 128 * 2
    assert deploy(model, "cpu", kv_cache_dtype="nvfp4").block_bytes == heads * (64 + 8 + 1)
    assert deploy(model, "eager", kv_cache_dtype="fp8").block_bytes == heads * (120 + 1)


@pytest.mark.parametrize(("backend", "kv_dtype"), [("emulator", "float16"), ("cpu", "float32")])
def test_a_static_cache_holds_what_the_layers_compute(backend, kv_dtype):
    deployment = deploy(backend=backend, env=STATIC)
    assert (deployment.attention, deployment.kv_dtype) == ("sdpa", kv_dtype)
    with pytest.raises(ConfigError, match="--kv-cache-dtype bfloat16"):
        deploy(backend=backend, env=STATIC, kv_cache_dtype="bfloat16")


def test_static_shapes_take_defaults_for_unset_lists():
    assert deploy(env=STATIC).limits.static_shapes == (
        StaticShape(64, 20, 1),
        StaticShape(128, 20, 4),
    )


def test_only_on_the_cards_path_does_a_window_cap_the_default_length():
    windowed = replace(SMALL, sliding_window=4096, evidence=Evidence.IBM_GRAPHS)
    within, beyond = deploy(windowed), deploy(windowed, max_model_len=4160)
    assert (within.limits.max_model_len, evidence_for(within)) == (4096, Evidence.IBM_GRAPHS)
    assert evidence_for(beyond) is Evidence.IBM_OPERATORS
    assert any("over 4096" in finding for finding in beyond.unlisted)
    for other in (deploy(windowed, backend="eager"), deploy(replace(windowed, has_sinks=True))):
        assert other.limits.max_model_len >= 32768


def test_granite_swa_20b_gets_its_listed_limits():
    sizes = {"layers": 44, "hidden_size": 4096, "heads": 32, "kv_heads": 8, "head_size": 128}
    model = replace(
        SMALL, **sizes, architecture="GraniteSWAForCausalLM", sliding_window=128, has_sinks=True
    )
    deployment = deploy(model, tensor_parallel_size=4, longest_context=131072)
    assert (deployment.limits.max_model_len, deployment.limits.max_batch) == (32768, 32)
    assert deployment.profile == "granite-swa-20b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "sendnn"}, "needs torch_sendnn, which is not installed"),
        ({"backend": "cuda"}, "VLLM_SPYRE_DYNAMO_BACKEND='cuda' is not valid: use one of"),
        ({"dtype": "bfloat16"}, "--dtype bfloat16"),
        ({"kv_cache_dtype": "nvfp4_4over6"}, "--kv-cache-dtype nvfp4_4over6"),
        ({"kv_cache_dtype": "nvfp4"}, "nvfp4 KV cache .only the cpu back end"),
        ({"kv_cache_dtype": "nvfp4", "backend": "eager"}, "nvfp4 KV cache .only the cpu back end"),
        ({"kv_cache_dtype": "nvfp4", "backend": "cpu", "env": STATIC}, "nvfp4 .* static batching"),
        ({"block_size": 16}, "block size 16"),
        ({"max_num_batched_tokens": 100}, "multiple of 64. Use 128"),
        ({"max_num_batched_tokens": 128, "env": {"VLLM_DT_CHUNK_LEN": "256"}}, "disagree"),
        ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
        ({"max_model_len": 40000}, "Use 32768 or less"),
        ({"tensor_parallel_size": 2}, r"9 heads.*Use 1, 3\."),
        ({"max_model_len": 512, "num_gpu_blocks_override": 4, "max_num_seqs": 2}, "-len 192,"),
        ({"max_model_len": 2048, "env": {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "1024"}}, "-len 1024,"),
        ({"env": {"VLLM_SPYRE_REQUIRE_KNOWN_CONFIG": "1"}}, "No profile lists"),
        (
            {
                "model": replace(SMALL, sliding_window=64),
                "max_model_len": 65,
                "kv_cache_dtype": "fp8",
            },
            "within 64",
        ),
        ({"model": replace(SMALL, has_sinks=True), "kv_cache_dtype": "fp8"}, "attention sinks"),
        ({"env": {**STATIC, "VLLM_SPYRE_WARMUP_NEW_TOKENS": "5"}}, "NEW_TOKENS has 1"),
        ({"env": {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "100"}}, "Use 128"),
        ({"env": {"VLLM_SPYRE_WARMUP_NEW_TOKENS": "1"}}, "at least 2"),
        ({"env": STATIC, "max_model_len": 128}, "longer than the 128 tokens"),
        ({"env": {**STATIC, "VLLM_DT_MAX_BATCH_TKV_LIMIT": "256"}}, "volume of 592"),
        ({"env": STATIC, "enable_prefix_caching": True}, "--enable-prefix-caching"),
        ({"env": STATIC, "num_speculative_tokens": 2}, "--speculative-config"),
        ({"env": STATIC, "max_num_batched_tokens": 256}, "less than the 512"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(arguments, message):
    with pytest.raises(ConfigError, match=message):
        deploy(**arguments)


def test_without_a_length_flag_a_small_card_gets_a_length_that_fits(log):
    deployment = deploy(env={"VLLM_SPYRE_CARD_MEMORY_GB": "1"})
    assert 512 <= deployment.limits.max_model_len < 32768
    assert memory_budget(deployment, deployment.limits).total <= 10**9
    assert "not 32768" in log.text


def test_a_length_that_cannot_fit_is_refused_with_one_that_does():
    with pytest.raises(ConfigError) as error:
        deploy(backend="cpu", memory=2 * GIB, max_model_len=65536)
    longest = int(re.search(r"--max-model-len (\d+), which fits", str(error.value))[1])
    assert deploy(backend="cpu", memory=2 * GIB, max_model_len=longest)
    with pytest.raises(ConfigError):
        deploy(backend="cpu", memory=2 * GIB, max_model_len=longest + 512)


def test_a_static_shape_that_cannot_fit_is_refused_with_one_that_does():
    env = {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "2048", "VLLM_SPYRE_WARMUP_BATCH_SIZES": "64"}
    with pytest.raises(ConfigError) as error:
        deploy(backend="cpu", memory=4 * GIB, env=env)
    rows = re.search(r"batch (\d+)\) would fit", str(error.value))[1]
    assert deploy(backend="cpu", memory=4 * GIB, env={**env, "VLLM_SPYRE_WARMUP_BATCH_SIZES": rows})


def test_weights_that_cannot_fit_are_refused():
    with pytest.raises(ConfigError, match=r"weights 15\.\d+ GiB.*No shorter"):
        deploy(GRANITE_8B, "cpu", memory=8 * GIB)
    with pytest.raises(ConfigError, match=r"free memory, which 6 ranks share\. Add memory\. No"):
        deploy(
            GRANITE_8B, "cpu", tensor_parallel_size=2, data_parallel_size_local=3, memory=8 * GIB
        )


@given(
    backend=st.sampled_from(["cpu", "emulator"]),
    memory=st.integers(1, 16),
    length=st.none() | st.integers(2, 32768),
    seqs=st.none() | st.integers(1, 200),
    chunk=st.none() | st.integers(1, 32).map(lambda blocks: 64 * blocks),
    blocks=st.none() | st.integers(1, 2000),
    volume=st.none() | st.integers(64, 200000),
)
def test_whatever_resolves_honours_the_flags_and_holds_one_whole_request(
    backend, memory, length, seqs, chunk, blocks, volume
):
    env = {
        "VLLM_SPYRE_CARD_MEMORY_GB": str(memory),
        "VLLM_DT_MAX_BATCH_TKV_LIMIT": str(volume or ""),
    }
    flags = {"max_model_len": length, "max_num_seqs": seqs, "max_num_batched_tokens": chunk}
    try:
        deployment = deploy(
            SMALL,
            backend,
            env,
            memory * GIB,
            longest_context=length or 8192,
            num_gpu_blocks_override=blocks,
            **flags,
        )
    except ConfigError:
        return
    limits = deployment.limits
    resolved = (limits.max_model_len, limits.max_num_seqs, limits.chunk_size, limits.max_volume)
    for asked, got in zip((length, seqs, chunk, volume), resolved, strict=True):
        assert asked in (None, got)
    assert (limits.num_blocks - 1) * 64 >= limits.max_model_len <= limits.max_volume
    assert memory_budget(deployment, deployment.limits).total <= memory * GIB
    if backend == "emulator":
        assert limits.num_blocks % max(limits.max_batch, 2) == 0


@pytest.mark.parametrize(("cards", "seconds"), [(1, 0.128), (4, 0.032)])
def test_the_timed_emulator_takes_a_preset(cards, seconds):
    env = {"VLLM_SPYRE_EMULATOR_COSTS": "kernel-timings"}
    deployment = deploy(GRANITE_8B, env=env, tensor_parallel_size=cards)
    assert deployment.emulator_costs.decode_call_seconds == pytest.approx(seconds, rel=0.01)
    # The scheduler does not hear of them.
    assert deployment.costs is None
    assert deployment.limits == deploy(GRANITE_8B, tensor_parallel_size=cards).limits


def test_the_timed_emulator_takes_a_file(tmp_path):
    env = {"VLLM_SPYRE_EMULATOR_COSTS": str(file := tmp_path / "costs.json")}
    with pytest.raises(ConfigError, match=r"EMULATOR_COSTS: .* cannot be read.*kernel-timings"):
        deploy(env=env)
    costs = '"prefill_call_seconds": 2, "decode_call_seconds": 0.5, "kv_token_seconds": 0'
    file.write_text(f'{{"version": 1, {costs}}}')
    deploy(env=env).store_in(stored := {})
    assert Deployment.stored_in(stored).emulator_costs == Costs(2, 0.5, 0)
    assert "timed calls: 2000.0 ms to prefill and 500.0 ms to decode" in summarise(deploy(env=env))
    assert "timed" not in summarise(deploy())


@pytest.mark.parametrize("backend", ["sendnn", "sendnn_compile_only", "cpu", "eager"])
def test_only_the_emulator_is_timed(backend):
    with pytest.raises(ConfigError, match=r"VLLM_SPYRE_EMULATOR_COSTS is for the emulator.*Unset"):
        deploy(backend=backend, sendnn="1.2.0", env={"VLLM_SPYRE_EMULATOR_COSTS": "roofline"})
