"""Runs in the foreign Python, under qemu: loads kernels with its llvmlite, and runs their jobs.

Each line of its input is a command, and each gets a line in reply.
"""

import ctypes
import mmap
import sys
import threading

from llvmlite import binding as llvm

llvm.initialize()
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def load(name, code):
    loader.add_object_file(llvm.ObjectFileRef.from_data(bytes.fromhex(code)))
    loader.finalize_object()
    return loader.get_function_address(name)


def run(walk, job, count):
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(int(walk))
    threads = [threading.Thread(target=function, args=[int(job)]) for _ in range(int(count))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return 0


def auxiliary(entry):
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
    return getauxval(int(entry))


with open(sys.argv[1], "r+b") as file:
    memory = mmap.mmap(file.fileno(), 0)
print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), flush=True)
for line in sys.stdin:
    command, *arguments = line.split()
    print({"load": load, "run": run, "auxiliary": auxiliary}[command](*arguments), flush=True)
