"""Reads the inner loop of each host's linear layers, since qemu says nothing of speed.

    python -m tests.support.hosts.loops [--mca llvm-mca]

It fails unless the loop uses the intended instructions, spills nothing, and by llvm-mca's model
takes those instructions at 70% or more of the rate that they reach alone. There are two figures:
one from the load on the processor's units, and one from simulating the loop, which is stricter.

- The model of Power10 holds only 44 instructions in flight. In it, a loop of nothing but loads and
  products simulates at 70%, so there only the first figure is judged.
- No host multiplies fp16 with fp32 inputs. Those weights are widened in the loop, on the same units
  as the products, so their share is printed and not judged.
"""

import argparse
import re
import subprocess
import sys
from unittest import mock

import torch

from tests.support.hosts.table import HOSTS
from tests.support.kernels import on_processor
from vllm_spyre.backend.cpu.kernels.weights import Arena, PackedWeights
from vllm_spyre.backend.cpu.lang import compiler, kernel
from vllm_spyre.models.loading.quantized import quantize_module

DEPTH = 1024
LEAST_SHARE = 0.7
STACK = {"ppc64le": r"\((1|31)\)", "s390x": r"%r1[15]\)", "aarch64": r"\[(sp|x29)\b"}


def assembly_of_a_linear(processor, weights):
    layer = torch.nn.Linear(DEPTH, 64, bias=False)
    if weights == "int8":
        quantize_module(layer)
    else:
        layer.to(getattr(torch, weights))
    texts = []

    def to_assembly(identity, arity, write):
        texts.append(processor.machine().emit_assembly(compiler.optimized("linear", arity, write)))

    with on_processor(processor), mock.patch.object(kernel, "compiled", to_assembly):
        packed = PackedWeights([layer], Arena())
        source = torch.empty(16, packed.format.input_width, dtype=packed.format.input_dtype)
        packed.step(source, torch.empty(16, 64))
    return texts[0]


def inner_loop(assembly, wanted):
    """Of the blocks that branch to themselves, the tallest tile's, which has most products."""
    loops = []
    for label, body in re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+)", assembly, re.MULTILINE):
        lines = [line.strip() for line in body.splitlines() if not line.startswith("\t.")]
        if ends := [index for index, line in enumerate(lines) if line.endswith(label)]:
            loops.append(lines[: ends[0] + 1])
    return max(loops, key=lambda lines: (len(products(lines, wanted)), len(lines)))


def products(lines, wanted):
    return [line for line in lines if line.split()[0] in wanted.split()]


def cycles(mca, host, lines):
    """Of one turn: those that its busiest unit needs, and those that the simulation takes."""
    processor = host.processor
    flags = [f"-mtriple={processor.triple}", f"-mcpu={host.mca_cpu}", "-iterations=200"]
    report = subprocess.check_output([mca, *flags], input="\n".join(lines), text=True)
    simulated = int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 200
    return float(re.search(r"Block RThroughput:\s+([\d.]+)", report)[1]), simulated


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mca", default="llvm-mca")
    parser.add_argument("--show", action="store_true", help="Print the loops that fail.")
    args, failures = parser.parse_args(), 0
    print("Host     Weights   Products  Others  Spills  By the units  Simulated")
    for name, host in HOSTS.items():
        for weights, wanted in host.instructions.items():
            loop = inner_loop(assembly_of_a_linear(host.processor, weights), wanted)
            own = products(loop, wanted)
            spills = sum(bool(re.search(STACK[host.machine], line)) for line in loop)
            alone, taken = cycles(args.mca, host, own), cycles(args.mca, host, loop)
            by_units, simulated = (best / real for best, real in zip(alone, taken, strict=True))
            print(
                f"{name:8} {weights:9} {len(own):8}  {len(loop) - len(own):6}  {spills:6}  "
                f"{by_units:12.0%}  {simulated:9.0%}"
            )
            share = by_units if host.machine == "ppc64le" else simulated
            if spills or (share < LEAST_SHARE and weights != "float16"):
                failures += 1
                print(*loop if args.show else (), sep="\n", end="")
    sys.exit(f"{failures} loop(s) fall short." if failures else None)


if __name__ == "__main__":
    main()
