"""Turns an image into the decoder's embeddings, on the host."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext
from pathlib import Path
from threading import Event

import torch
from transformers.initialization import no_init_weights

from vllm_spyre.models.loading.checkpoint import Checkpoint
from vllm_spyre.models.loading.compressed import check_is_plain, check_tensors, find_compressed
from vllm_spyre.models.loading.small_files import check_finite
from vllm_spyre.models.quantization import Scheme
from vllm_spyre.models.vision import DECODER_PREFIX, VisionModel

TOWER = "vision_tower."
NESTED_TOWER = "vision_tower.vision_model."  # as transformers 4 saved it


class VisionTower:
    """The image encoder and its projector. With no folder, the weights are random."""

    def __init__(
        self,
        family: VisionModel,
        folder: Path | None,
        speed_up: Callable[[torch.nn.Module], None] = lambda model: None,
    ) -> None:
        self._family = family
        with no_init_weights() if folder else nullcontext():
            self._model = family.build_tower().eval().requires_grad_(False)
        if folder:
            _StoredTower(self._model, family, folder).load()
        speed_up(self._model)
        self._cancelled = Event()
        self.last_active = time.monotonic()
        for module in self._model.modules():
            if not list(module.children()):
                module.register_forward_pre_hook(self._before_a_layer)

    def encode(self, image: dict[str, torch.Tensor], cancelled: Event) -> torch.Tensor:
        """One image at a time, as its processor left it. Returns [embeddings, hidden]."""
        self._cancelled, self.last_active = cancelled, time.monotonic()
        embeddings: torch.Tensor = self._family.encode(self._model, **image)
        return embeddings

    def _before_a_layer(self, *_: object) -> None:
        self.last_active = time.monotonic()
        if self._cancelled.is_set():
            raise CancelledError


def check_tower(family: VisionModel, folder: Path) -> None:
    """Checks the tower's tensors against the config, from the files' headers alone."""
    with torch.device("meta"):
        _StoredTower(family.build_tower(), family, folder)


class _StoredTower:
    """Raises ConfigError unless the checkpoint's tensors are the model's."""

    def __init__(self, model: torch.nn.Module, family: VisionModel, folder: Path) -> None:
        self._model, self._checkpoint = model, Checkpoint(folder)
        self._quantization = family.decoder.quantization
        others = (DECODER_PREFIX, *family.unused_modules)
        keys = {key for key in self._checkpoint.shapes if not key.startswith(others)}
        is_nested = any(key.startswith(NESTED_TOWER) for key in keys)
        self._tower = NESTED_TOWER if is_nested else TOWER
        linears = {
            self._key(name): tuple(module.weight.shape)
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear)
        }
        self._compressed = find_compressed(
            self._checkpoint, self._quantization, linears, self._scheme_of
        )
        stored = model.state_dict()  # the parameters, and the buffers that were trained
        keys -= {self._key(name) for name, _ in model.named_buffers() if name not in stored}
        shapes = {self._key(name): tuple(each.shape) for name, each in stored.items()}
        check_tensors(self._checkpoint, keys, shapes, self._compressed, self._quantization)

    def load(self) -> None:
        for name, parameter in self._model.state_dict().items():
            matrix = self._compressed.get((key := self._key(name)).removesuffix(".weight"))
            tensor = matrix.restore() if matrix else self._checkpoint.read(key)
            check_is_plain(self._checkpoint, key, tensor)
            parameter.copy_(tensor)
        check_finite(self._model, self._checkpoint.folder)

    def _key(self, name: str) -> str:
        return name.replace(TOWER, self._tower, 1)

    def _scheme_of(self, module: str) -> Scheme | None:
        assert self._quantization
        names = module, module.replace(NESTED_TOWER, TOWER)
        return self._quantization.scheme_of([*names, *(f"model.{name}" for name in names)])
