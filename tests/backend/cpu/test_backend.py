"""Whole models on the `cpu` back end, against transformers."""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from harness import engines
from harness.decoders import deployment_for, last_logprobs, load_model, start_decoder
from harness.engines import SMALL, generate, greedy, make_config, make_llm
from harness.reference import (
    assert_greedy,
    random_tokens,
    reference_logprobs,
    reference_model,
)
from harness.tiny_models import save_decoder
from tests.support.kernels import needs_kernels, on_processor, threads, without_llvmlite
from vllm_spyre.backend.cpu.kernels import formats
from vllm_spyre.backend.cpu.lang import compiler, kernel, kernel_cache
from vllm_spyre.backend.cpu.processor import choose, processor
from vllm_spyre.backend.cpu.program import FusedProgram
from vllm_spyre.backend.registry import create_backend
from vllm_spyre.deployment import FP8, Deployment
from vllm_spyre.errors import DeviceError
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.execute.tensors import chunk_inputs
from vllm_spyre.settings import Settings
from vllm_spyre.shapes import chunk_layout

SEQUENCES = [random_tokens(length) for length in (190, 66, 4)]
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}


def assert_matches_transformers(decoder, folder, sequences=SEQUENCES):
    expected = torch.stack([reference_logprobs(folder, tokens)[-4:] for tokens in sequences])
    torch.testing.assert_close(last_logprobs(decoder, sequences), expected, rtol=0, atol=1e-4)


def start(folder, mode="continuous", dtype="float16", kv_dtype="float32", **fields):
    with threads(2):
        return start_decoder(folder, "cpu", mode, dtype=dtype, kv_dtype=kv_dtype, **fields)


@pytest.fixture
def own_processor():
    """Chooses this processor, with some changes. Whatever a test chooses is undone."""
    with on_processor(processor()):
        yield lambda **changes: choose(replace(processor(), **changes))


@pytest.fixture(scope="module")
def decoder(tiny_llama):
    return start(tiny_llama)


@needs_kernels
@pytest.mark.parametrize(
    ("family", "dtype", "config", "planned"),
    [
        ("llama", "float16", {}, True),
        ("llama", "float16", {"hidden_act": "gelu"}, False),
        ("granite", "bfloat16", GRANITE, True),
        ("qwen3", "float16", {"head_dim": 32}, True),
        ("mistral", "float32", {"vocab_size": 333, "intermediate_size": 100}, True),
        ("gpt_bigcode", "float16", {}, False),
    ],
)
@pytest.mark.on_every_host
def test_a_model_matches_transformers(tmp_path, family, dtype, config, planned, own_processor):
    own_processor(bf16_dots=False)  # so that inputs are not rounded
    folder = save_decoder(tmp_path, family, getattr(torch, dtype), **config)
    decoder = start(folder, dtype=dtype)
    assert isinstance(decoder._program, FusedProgram) == planned
    with mock.patch.object(kernel_cache, "read", side_effect=AssertionError("a late compile")):
        assert_matches_transformers(decoder, folder)


@needs_kernels
def test_two_programs_of_one_back_end_share_no_cache_and_no_buffer(tiny_llama):
    config = transformers.AutoConfig.from_pretrained(tiny_llama)
    backend = create_backend(deployment_for(config, "cpu"))
    first, second = (
        PagedDecoder(load_model(tiny_llama, config, backend.deployment), backend) for _ in range(2)
    )
    tokens = SEQUENCES[1]
    expected = reference_logprobs(tiny_llama, tokens[:21])
    logits = first.prefill(tokens, 0, 20, [1])
    second.prefill(SEQUENCES[0], 0, 30, [1])
    torch.testing.assert_close(logits.log_softmax(-1)[0], expected[-2], rtol=0, atol=1e-4)
    logits = first.decode([tokens[20]], [20], [[1]])
    torch.testing.assert_close(logits.log_softmax(-1)[0], expected[-1], rtol=0, atol=1e-4)


@needs_kernels
def test_static_batches_match_transformers_on_several_threads(tiny_llama):
    with threads(2):
        assert_matches_transformers(start(tiny_llama, "static"), tiny_llama, SEQUENCES[:2])


@needs_kernels
@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.on_every_host
def test_dot_products_stay_close(tmp_path, own_processor, weights):
    own_processor(bf16_dots=True)
    folder = save_decoder(tmp_path, "granite", torch.bfloat16, **GRANITE)
    decoder = start(folder, "continuous", *["bfloat16"] * 2, settings=Settings(cpu_weights=weights))
    expected = torch.stack([reference_logprobs(folder, tokens)[-4:] for tokens in SEQUENCES])
    divergence = (expected.exp() * (expected - last_logprobs(decoder, SEQUENCES))).sum(-1)
    assert 1e-7 < divergence.mean() < (1e-3 if weights else 1e-4)
    assert_same_bits_in_any_batch_or_chunk(decoder)


@needs_kernels
def test_a_dot_product_that_fails_its_self_test_is_not_used(tmp_path, own_processor, log):
    own_processor(bf16_dots=True)
    folder = save_decoder(tmp_path, "granite", torch.bfloat16, **GRANITE)
    pack = formats.Pairs.pack
    with mock.patch.object(formats.Pairs, "pack", lambda *given: pack(*given).roll(2, 1)):
        decoder = start(folder, dtype="bfloat16")
    assert log.text.count("failed its self-test") == 1
    assert "going without its special instructions" in log.text
    assert isinstance(decoder._program, FusedProgram)
    assert_matches_transformers(decoder, folder)


@needs_kernels
@pytest.mark.parametrize("weights", [None, "int8"])
def test_kernels_that_do_not_compile_leave_plain_pytorch(tiny_llama, own_processor, log, weights):
    with mock.patch.object(kernel, "compiled", side_effect=RuntimeError("no such instruction")):
        decoder = start(tiny_llama, settings=Settings(cpu_weights=weights))
        actual = last_logprobs(decoder, SEQUENCES)
    assert "no such instruction" in log.text and "using plain PyTorch" in log.text
    expected = torch.stack([reference_logprobs(tiny_llama, tokens)[-4:] for tokens in SEQUENCES])
    assert (actual - expected).abs().mean() < (0.05 if weights else 1e-5)


@needs_kernels
@pytest.mark.on_every_host
def test_logits_are_the_same_bits_in_any_batch_or_chunk(decoder):
    assert_same_bits_in_any_batch_or_chunk(decoder)


@needs_kernels
@pytest.mark.parametrize(
    ("family", "weights", "kv_dtype", "config"),
    [
        ("llama", "int8", "bfloat16", {"hidden_size": 56}),
        ("qwen3", None, FP8, {"hidden_size": 52, "head_dim": 6, "hidden_act": "gelu_new"}),
        ("gpt_bigcode", None, "float32", {"hidden_size": 36, "n_inner": 75}),
    ],
)
@pytest.mark.on_every_host
def test_sizes_that_fill_no_vector(tmp_path, family, weights, kv_dtype, config):
    folder = save_decoder(tmp_path, family, intermediate_size=75, **config)
    decoder = start(folder, kv_dtype=kv_dtype, settings=Settings(cpu_weights=weights))
    assert_same_bits_in_any_batch_or_chunk(decoder)
    if kv_dtype == "float32":
        assert_matches_transformers(decoder, folder)


def assert_same_bits_in_any_batch_or_chunk(decoder):
    tokens, blocks = SEQUENCES[0], [1, 2]
    prefilled = decoder.prefill(tokens, 0, 100, blocks, wanted=4).clone()
    decoder.prefill(tokens, 0, 64, [3])
    decoder.prefill(tokens, 64, 96, [3, 4])
    # Drafts: each row reads the keys that the rows before it store in the same call.
    drafted = decoder.decode(tokens[96:100], range(96, 100), [[3, 4]] * 4).clone()
    alone = decoder.decode(tokens[99:100], [99], [blocks])
    assert torch.equal(drafted, prefilled)
    assert torch.equal(alone, prefilled[-1:])


@needs_kernels
def test_fillers_and_cached_tokens_write_nothing(decoder):
    decoder.prefill(SEQUENCES[0], 0, 64, [1])
    before = [tensor[:2].clone().view(torch.int32) for tensor in decoder._program.cache[0]]
    assert len(decoder.prefill(SEQUENCES[1], 64, 66, [1, 2], wanted=0)) == 0
    decoder.prefill(SEQUENCES[2], 0, 4, [3])
    for tensor, bits in zip(decoder._program.cache[0], before, strict=True):
        assert torch.equal(tensor[:2].view(torch.int32), bits)


@needs_kernels
@pytest.mark.parametrize(
    ("token", "position", "blocks", "culprit"),
    [
        (1, 0, [10**6], "Blocks"),
        (1, 256, [1] * 5, "Positions"),
        (-1, 0, [1], "Tokens"),
        (320, 0, [1], "Tokens"),
    ],
)
def test_an_index_out_of_bounds_never_reaches_a_kernel(decoder, token, position, blocks, culprit):
    with pytest.raises(DeviceError, match=culprit):
        decoder.decode([token], [position], [blocks])


@needs_kernels
def test_embeddings_give_the_logits_of_their_tokens(tmp_path):
    folder = save_decoder(tmp_path, "granite", torch.bfloat16, **GRANITE)
    decoder = start(folder, dtype="bfloat16")
    inputs = chunk_inputs(chunk_layout(0, 66, [1, 2], 128), SEQUENCES[1])
    embeddings = reference_model(folder).get_input_embeddings()(inputs.tokens).detach()
    from_ids = decoder._call(inputs).clone()
    decoder.decode([1], [0], [[3]])
    assert torch.equal(decoder._call(replace(inputs, tokens=embeddings)), from_ids)


@pytest.mark.parametrize(
    ("machine", "need"),
    [
        (without_llvmlite, "the llvmlite package"),
        pytest.param(
            lambda: mock.patch("llvmlite.__version__", "0.43.0"),
            "llvmlite 0.45 or later",
            marks=needs_kernels,
        ),
        pytest.param(
            lambda: mock.patch("llvmlite.binding.check_jit_execution", side_effect=OSError),
            "permission to run generated code",
            marks=needs_kernels,
        ),
    ],
)
def test_a_host_without_kernels_falls_back_and_says_so(tiny_llama, log, machine, need):
    with machine():
        config = make_config(tiny_llama, "cpu")
    assert log.text.count(f"`eager` back end: the cpu back end needs {need}.") == 1
    deployment = Deployment.stored_in(config.additional_config)
    assert (deployment.backend.name, deployment.dtype) == ("eager", "float32")  # and is budgeted so


@needs_kernels
def test_the_fallback_serves(tiny_llama):
    with mock.patch("llvmlite.__version__", "0.43.0"):
        llm = make_llm(tiny_llama, "cpu", **SMALL)
    for prompt, output in zip(SEQUENCES, generate(llm, SEQUENCES, greedy(4)), strict=True):
        tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        assert_greedy(tiny_llama, prompt, tokens)
        expected = reference_logprobs(tiny_llama, prompt + tokens[:-1])[-4:][range(4), tokens]
        logprobs = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@needs_kernels
def test_a_missing_llvmlite_is_noticed():
    script = (
        "import sys; sys.modules['llvmlite'] = None; "
        "from vllm_spyre.backend.cpu.processor import unmet_need; print(unmet_need())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "the llvmlite package\n"


@needs_kernels
def test_kernels_come_from_disk_unless_the_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    write = mock.Mock()

    def compiles_in_a_new_process():
        before = write.call_count
        with mock.patch.object(compiler, "_addresses", {}):
            assert compiler.compiled("nothing", 0, write)
        return write.call_count > before

    assert compiles_in_a_new_process()
    assert not compiles_in_a_new_process()
    (file,) = kernel_cache.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiles_in_a_new_process()
    assert not compiles_in_a_new_process()


@needs_kernels
def test_an_unwritable_cache_costs_only_the_compile(tmp_path, monkeypatch, log):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file"))
    assert compiler.compiled("one", 0, mock.Mock()) != compiler.compiled("two", 0, mock.Mock())
    assert log.text.count("Set VLLM_CACHE_ROOT to a writable folder") == 1


@needs_kernels
def test_a_cache_folder_that_cannot_be_written_stops_nothing(
    tiny_llama, tmp_path, monkeypatch, log
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(compiler, "_addresses", {})  # as in a new process
    llm = engines.make_llm(tiny_llama, "cpu", **engines.SMALL)
    engines.assert_matches_transformers(tiny_llama, engines.generate(llm, [random_tokens(70)]))
    assert log.text.count("Set VLLM_CACHE_ROOT to a writable folder") == 1
