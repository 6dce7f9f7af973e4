"""Every kernel compiles for every host. `.ci/hosts` also runs them."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.hosts.loops import assembly_of_a_linear, inner_loop, products
from tests.support.hosts.table import HOSTS, TRIPLES
from tests.support.kernels import needs_kernels, on_processor
from vllm_spyre.backend.cpu import self_test
from vllm_spyre.backend.cpu.kernels import kv_cache
from vllm_spyre.backend.cpu.kernels.linear import Activation
from vllm_spyre.backend.cpu.lang import compiler, kernel
from vllm_spyre.backend.cpu.lang.launch import Launch
from vllm_spyre.backend.cpu.processors import detect
from vllm_spyre.backend.cpu.processors.generic import Capabilities, Processor
from vllm_spyre.models.loading.quantized import quantize_module

pytestmark = needs_kernels

RISC_V = Processor("riscv64-unknown-linux-gnu", features=("+m", "+a", "+f", "+d"))
PROCESSORS = {name: HOSTS[name].processor for name in ("power10", "z15", "arm-v2")}


@contextmanager
def only_compiling(name):
    """Yields the names of the kernels that compile for this processor. None of them runs."""
    processor, compiled = PROCESSORS.get(name, RISC_V), set()

    def only_compile(identity, arity, write):
        if identity[0] not in compiled:  # its other forms differ in sizes, or in a dtype
            module = compiler.optimized("kernel", arity, write)
            assert "llvm.x86" not in str(module)
            assert processor.machine().emit_object(module)
            compiled.add(identity[0])
        return 1

    with (
        on_processor(processor),
        mock.patch.object(kernel, "compiled", only_compile),
        mock.patch.multiple(Launch, __init__=lambda *_, **__: None, run=mock.Mock()),
        torch.no_grad(),
    ):
        yield compiled


@pytest.mark.parametrize("name", [*PROCESSORS, "generic"])
def test_the_nvfp4_cache_compiles(name):
    with only_compiling(name) as compiled:
        list(self_test._attention(kv_cache.NVFP4_BYTES))
    assert compiled == {"store", "attend"}


@pytest.mark.parametrize("name", [*PROCESSORS, "generic"])
def test_every_kernel_compiles(name):
    layer = torch.nn.Linear(64, 40, bias=False)
    quantize_module(layer)
    with only_compiling(name) as compiled:
        list(self_test._linear(layer, Activation.SWIGLU))
        list(self_test._adapters(torch.float32))
        list(self_test._experts(torch.int8))
        list(self_test._rowwise())
        list(self_test._attention(torch.float16))
        list(self_test._both_ways(torch.bfloat16))
    sources = "".join(map(Path.read_text, Path(kernel.__file__).parents[1].rglob("*.py")))
    assert compiled == set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE))


@pytest.mark.parametrize("name", PROCESSORS)
def test_bf16_products_use_the_hosts_own_instructions(name):
    wanted = HOSTS[name].instructions["bfloat16"]
    loop = inner_loop(assembly_of_a_linear(PROCESSORS[name], "bfloat16"), wanted)
    assert len(products(loop, wanted)) >= 24


@pytest.mark.parametrize("machine", ["ppc64le", "s390x"])
def test_an_older_processor_gets_the_generic_form(machine):
    assert detect(machine, TRIPLES[machine], Capabilities(0, 0)) == Processor(TRIPLES[machine])


def test_two_processors_share_no_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    with mock.patch.object(compiler, "load"), mock.patch.object(compiler, "_addresses", {}):
        for name in ("arm-v2", "arm-n1", "arm-v2"):
            with on_processor(HOSTS[name].processor):
                compiler.compiled("nothing", 0, lambda: None)
    assert len(list(tmp_path.glob("*/kernel_*"))) == 2
