"""The processor that kernels are written for. Safe to import where they cannot run."""

import sys
from typing import TYPE_CHECKING

from packaging.version import Version

if TYPE_CHECKING:
    from vllm_spyre.backend.cpu.processors.generic import Processor

OLDEST_LLVMLITE = "0.45"  # the first with LLVM 20
_chosen: "Processor | None" = None


def processor() -> "Processor":
    """This host's, unless another has been chosen."""
    if _chosen is None:
        from vllm_spyre.backend.cpu.processors import this_host

        return choose(this_host())
    return _chosen


def choose(chosen: "Processor") -> "Processor":
    """For the kernels and the weights that are made from now on."""
    global _chosen
    _chosen = chosen
    return chosen


def unmet_need() -> str | None:
    """What the kernels need that this machine lacks."""
    if sys.platform != "linux":
        return "Linux"
    try:
        import llvmlite.binding
    except (ImportError, OSError):
        return "the llvmlite package"
    if Version(llvmlite.__version__).release < Version(OLDEST_LLVMLITE).release:
        return f"llvmlite {OLDEST_LLVMLITE} or later"
    try:
        llvmlite.binding.check_jit_execution()
    except OSError:
        return "permission to run generated code"
    return None
