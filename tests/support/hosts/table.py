"""The hosts that the kernels are proven for, and how qemu and llvm-mca stand in for each."""

from dataclasses import dataclass, field

from vllm_spyre.backend.cpu.processors import arm, detect, power, z
from vllm_spyre.backend.cpu.processors.generic import Capabilities

TRIPLES = {
    "ppc64le": "powerpc64le-unknown-linux-gnu",
    "s390x": "s390x-unknown-linux-gnu",
    "aarch64": "aarch64-unknown-linux-gnu",
}


@dataclass(frozen=True)
class Host:
    machine: str  # as uname and qemu name it
    qemu_cpu: str
    capabilities: Capabilities
    mca_cpu: str = ""
    # For weights of each kind, the instructions that should do a linear layer's products.
    instructions: dict[str, str] = field(default_factory=dict)

    @property
    def processor(self):
        return detect(self.machine, TRIPLES[self.machine], self.capabilities)


def _products(floats, bfloat16, int8):
    return {"float32": floats, "float16": floats, "bfloat16": bfloat16, "int8": int8}


HOSTS = {
    "power10": Host(
        "ppc64le",
        "power10",
        Capabilities(0, power.MMA),
        "pwr10",
        _products("xvf32gerpp", "xvbf16ger2pp", "xvi8ger4pp"),
    ),
    "z15": Host(
        "s390x",
        "max",
        Capabilities(z.VXRS_EXT2, 0),
        "z15",
        _products("vfmasb", "vfmasb", "vmeb vmaob vmaeh vmaoh"),
    ),
    "arm-v2": Host(
        "aarch64",
        "max,sve=off",
        Capabilities(arm.ASIMDDP, arm.I8MM | arm.BF16),
        "neoverse-v2",
        _products("fmla", "bfmmla", "usmmla"),
    ),
    "arm-n1": Host(
        "aarch64",
        "neoverse-n1",
        Capabilities(arm.ASIMDDP, 0),
        "neoverse-n1",
        _products("fmla", "fmla", "sdot"),
    ),
    # The generic form, in both byte orders.
    "power9": Host("ppc64le", "power9", Capabilities(0, 0)),
    "z13": Host("s390x", "qemu", Capabilities(0, 0)),
}
