"""What each kind of processor offers the kernels. To add one, add its file, and a row here."""

import ctypes
import platform

from llvmlite import binding

from vllm_spyre.backend.cpu.processors.arm import Arm
from vllm_spyre.backend.cpu.processors.generic import Capabilities, Processor
from vllm_spyre.backend.cpu.processors.power import Power10
from vllm_spyre.backend.cpu.processors.x86 import X86
from vllm_spyre.backend.cpu.processors.z import Z15

BY_MACHINE: dict[str, type[Processor]] = {
    "x86_64": X86,
    "ppc64le": Power10,
    "s390x": Z15,
    "aarch64": Arm,
}
AT_HWCAP, AT_HWCAP2 = 16, 26


def detect(machine: str, triple: str, capabilities: Capabilities) -> Processor:
    return BY_MACHINE.get(machine, Processor).detect(triple, capabilities) or Processor(triple)


def this_host() -> Processor:
    """Linux says what a program may use. LLVM's own detection has failed on Power."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    capabilities = Capabilities(getauxval(AT_HWCAP), getauxval(AT_HWCAP2))
    return detect(platform.machine(), binding.get_process_triple(), capabilities)
