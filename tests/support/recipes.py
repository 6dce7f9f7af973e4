"""Runs the commands under a page's "Try it", as a reader who pastes them into one shell would.

Bash runs each block. There, `vllm`, `vllm-spyre` and `python` only write down their arguments and
variables, and are then forked by the harness, which spares their imports. So such a command must
come last in its block, and its output cannot be piped.
"""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from harness.commands import ROOT, launch
from harness.server import Server, free_port

SCRIPT = """
set -aeo pipefail
note() {{ local id=$BASHPID; printf '%s\\0' "$@" > $id.argv; env -0 > $id.env; }}
vllm() {{ note vllm "$@"; }}
vllm-spyre() {{ note vllm-spyre "$@"; }}
python() {{ note python3 "$@"; }}
{block}
wait
env -0 > shell.env
"""


def steps_of(page):
    """Each block of commands, with the text that the page says it prints."""
    text = (ROOT / "docs" / page).read_text().partition("\n## Try it\n")[2].partition("\n## ")[0]
    steps = []
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if kind == "text":
            steps[-1][1] = block
        else:
            steps.append([block, ""])
    return steps


def _take(path):
    words = path.read_text().split("\0")[:-1]
    path.unlink()
    return words


def _variables(path):
    pairs = dict(word.split("=", 1) for word in _take(path))
    return {
        name: value
        for name, value in pairs.items()
        if os.environ.get(name) != value and not re.match("BASH_|(_|id|SHLVL|PWD|OLDPWD)$", name)
    }


class Shell(ExitStack):
    """Its servers run until it is closed. Each gets a free port in place of the page's."""

    def __init__(self, folder: Path):
        super().__init__()
        (folder / "examples").symlink_to(ROOT / "examples")
        self.folder, self.variables, self.servers = folder, {}, {}
        self.ports = {str(port): str(free_port()) for port in (8000, 8001, 8002)}

    def paste(self, block):
        """What the commands print. It returns once the servers that they start are ready."""
        block = re.sub(r"(?:(?<=--port )|(?<=\.1:))\d{4}\b", lambda m: self.ports[m[0]], block)
        done = subprocess.run(
            ["bash", "-c", SCRIPT.format(block=block)],
            cwd=self.folder,
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        self.variables, printed = _variables(self.folder / "shell.env"), done.stdout
        for path in sorted(self.folder.glob("*.argv")):
            printed += self._start(tuple(_take(path)), _variables(path.with_suffix(".env")))
        for server in self.servers.values():
            server.wait_until_ready()
        return printed

    def _start(self, argv, env):
        if argv in self.servers:  # two pages may start the same one
            return ""
        command = self.enter_context(launch(*argv, env=env, cwd=self.folder))
        if argv[:2] != ("vllm", "serve"):
            assert command.wait(timeout=500) == 0, command.log
            return command.log
        port = int(argv[argv.index("--port") + 1])
        self.servers[argv] = Server(argv[2], port, command, command.folder / "log")
        return ""
