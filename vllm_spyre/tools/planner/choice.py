"""Settings to try, and the command that serves with them."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from vllm_spyre.settings import PREFIX
from vllm_spyre.shapes import StaticShape


@dataclass(frozen=True)
class Choice:
    flags: dict[str, Any] = field(default_factory=dict)  # named as in EngineArgs
    variables: dict[str, str] = field(default_factory=dict)

    def __or__(self, other: "Choice") -> "Choice":
        return Choice(self.flags | other.flags, self.variables | other.variables)

    @classmethod
    def of_shapes(cls, *shapes: StaticShape) -> "Choice":
        lists = {
            "PROMPT_LENS": "prompt_len",
            "NEW_TOKENS": "new_tokens",
            "BATCH_SIZES": "batch_size",
        }
        return cls(
            variables={
                f"{PREFIX}WARMUP_{name}": ",".join(str(getattr(shape, size)) for shape in shapes)
                for name, size in lists.items()
                if getattr(shapes[0], size)  # pooling has no new tokens
            }
        )

    def command(self, model: str, tensor_parallel: int, replicas: int) -> str:
        flags = {"tensor_parallel_size": tensor_parallel}
        if replicas > 1:
            flags["data_parallel_size"] = replicas
        words = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        words += ["vllm serve", shlex.quote(model)]
        for name, value in (flags | self.flags).items():
            words += [f"--{name.replace('_', '-')}", shlex.quote(json.dumps(value))]
        return " ".join(words)
