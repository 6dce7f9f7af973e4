"""Turns kernels into machine code for the chosen processor."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm
from llvmlite.ir import Module

from vllm_spyre.backend.cpu.lang import ir, kernel_cache
from vllm_spyre.backend.cpu.processor import processor
from vllm_spyre.shapes import BLOCK_SIZE

# Read at import: files that change later are not the code that this process would compile.
_SOURCES = hashlib.sha256(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()
_addresses: dict[tuple[object, ...], int] = {}


def compiled(identity: object, arity: int, write: Callable[..., None]) -> int:
    """The address of the function that `write` writes. `identity` tells it from all others."""
    key = processor(), identity
    if key not in _addresses:
        target = (processor(), llvmlite.__version__, BLOCK_SIZE)
        name = "kernel_" + hashlib.sha256(repr((_SOURCES, target, identity)).encode()).hexdigest()
        if not (code := kernel_cache.read(name)):
            code = processor().machine().emit_object(optimized(name, arity, write))
            kernel_cache.save(name, code)
        _addresses[key] = load(name, code)
    return _addresses[key]


def load(name: str, code: bytes) -> int:
    _loader().add_object_file(llvm.ObjectFileRef.from_data(code))
    _loader().finalize_object()
    return int(_loader().get_function_address(name))


def optimized(name: str, arity: int, write: Callable[..., None]) -> llvm.ModuleRef:
    source = Module()
    with ir.function(source, name, arity) as arguments:
        write(*arguments)
    machine = processor().machine()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # Kernels come vectorised and unrolled, so they need little more than register allocation.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _loader() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor().machine())
