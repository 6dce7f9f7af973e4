"""A checkpoint with experts, read as one matrix for each expert however they are stored."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm_spyre.models.experts import WithExperts
from vllm_spyre.models.loading.checkpoint import Checkpoint

# As transformers holds them: [experts, rows, columns]. A suffix names a quantised one's scales.
STACK = re.compile(r"(?P<home>.*\.experts)\.(?P<matrix>gate_up_proj|down_proj)(?P<suffix>_\w+)?")


class UnstackedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, decoder: WithExperts) -> None:
        super().__init__(folder, decoder.key_prefix)
        stored, self.shapes = self.shapes, {}
        self._parts: dict[str, tuple[str, Any]] = {}  # each one's stored key, and its index there
        for key, shape in stored.items():
            for name, index, own_shape in _parts(decoder, decoder.usual_key(key), shape):
                self.shapes[name], self._parts[name] = own_shape, (key, index)

    def read(self, key: str) -> torch.Tensor:
        key, index = self._parts[key]
        return super().read(key)[index]


def _parts(
    decoder: WithExperts, key: str, shape: tuple[int, ...]
) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
    match, (gate, up, down) = STACK.fullmatch(key), decoder.expert_matrices
    matrices = (down,) if match and match["matrix"] == "down_proj" else (gate, up)
    if not match or len(shape) != 3 or shape[1] % len(matrices):
        yield key, ..., shape
        return
    rows = shape[1] // len(matrices)
    for expert in range(shape[0]):
        for place, matrix in enumerate(matrices):
            name = f"{match['home']}.{expert}.{matrix}.weight{match['suffix'] or ''}"
            yield name, (expert, slice(place * rows, (place + 1) * rows)), (rows, shape[2])
