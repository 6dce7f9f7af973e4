"""Runs commands on a device that can be made faulty, and pays for vLLM's import only once.

For each line of JSON on stdin it forks, and prints the child's pid. The child goes on as the
console script would, in a folder that gets its `log` and then its exit `status`.
"""

import gc
import itertools
import json
import os
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

from harness import shortcuts
from harness.fork_servers import choose_fork_server
from vllm_spyre.grammars import fork_server

shortcuts.collect_seldom()
if choose_fork_server():
    fork_server.start()  # here, or it would end with the first command

import vllm.entrypoints.cli.serve
import vllm.v1.engine.async_llm  # noqa: F401
from vllm.entrypoints.cli.main import main as vllm_main
from vllm.utils import system_utils
from vllm.v1.engine.core import EngineCoreProc

import vllm_spyre.backend.emulator.backend
import vllm_spyre.worker.worker  # noqa: F401
from vllm_spyre.backend.program import Program
from vllm_spyre.tools.cli.main import main as spyre_main

WARM_UP_CALLS = 2
calls = itertools.count()
sound_call = Program.run
sound_send = EngineCoreProc._send_msg_tracking_payload


def faulty_call(*arguments):
    """The file `fault` in the command's folder says what to do."""
    while (fault := (folder / "fault").read_text()) == "hang":
        (folder / "hanging").touch()
        time.sleep(0.05)
    if fault == "raise" or (fault == "raise in serving" and next(calls) >= WARM_UP_CALLS):
        raise RuntimeError("the card fell off the bus")
    if fault == "slow":
        time.sleep(0.05)
    return sound_call(*arguments)


def late_send(*arguments):
    """The engine's thread for outputs falls behind its steps."""
    if (folder / "fault").read_text() == "late":
        time.sleep(0.5)
    return sound_send(*arguments)


def let_go_of_the_port():
    """A spawned engine never holds it, and vLLM trips over a dying process that does."""
    for thing in gc.get_objects():
        if type(thing) is socket.socket and thing.family == socket.AF_INET:
            thing.close()


def serve_forks():
    """Returns only in a command's own process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            order = json.loads(line)
            os.chdir(order["folder"])
            Path("log").touch()
            if pid := os.fork():
                record_exit_of(pid)
            return order
    sys.exit()


def record_exit_of(pid):
    try:
        Path("ending").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        Path("ending").replace("status")
    finally:
        os._exit(0)


if __name__ == "__main__":
    Program.run = faulty_call
    EngineCoreProc._send_msg_tracking_payload = staticmethod(late_send)
    # Engines must be forked too, to inherit that. An import asked for CUDA, but there is none.
    system_utils.cuda_is_in_bad_fork = lambda: False
    shortcuts.inspect_architectures_in_process()
    shortcuts.keep_heap_frozen()
    order = serve_forks()
    folder = Path(order["folder"])
    os.setsid()  # so that whatever it leaves behind can be found
    print(os.getpid(), flush=True)
    os.register_at_fork(after_in_child=let_go_of_the_port)
    log = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(order["cwd"])
    os.environ.update(order["env"])
    choose_fork_server()
    sys.path[:0] = filter(None, order["env"].get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = order["argv"]
    if sys.argv[:2] == ["python3", "-m"]:
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__")
    elif sys.argv[0] == "python3":
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        sys.exit(vllm_main() if sys.argv[0] == "vllm" else spyre_main())
