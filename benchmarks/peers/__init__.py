"""Libraries to measure against. Each script runs in a Python of its own, and imports none of ours.

A script reads a question from each line of its input, and answers on a line that starts with `=`.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from vllm_spyre import host


class Peer(subprocess.Popen):
    def __init__(self, python: str, script: str, *arguments: str) -> None:
        command = [python, Path(__file__).with_name(f"{script}.py"), str(host.cpu_count())]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__([*command, *arguments], text=True, **pipes)

    def ask(self, **question: Any) -> Any:
        print(json.dumps(question), file=self.stdin, flush=True)
        for line in self.stdout:
            if line.startswith("="):
                return json.loads(line[1:])
        raise RuntimeError(f"{self.args[1]} ended without an answer.")
