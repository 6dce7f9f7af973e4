"""What the worker asks of any model runner."""

from abc import ABC, abstractmethod

import numpy as np

from vllm_spyre.runner.adapters import AdapterTable
from vllm_spyre.runner.step import Step, StepResult
from vllm_spyre.shapes import ShapeLimits, StaticShape, pick_shape
from vllm_spyre.speculation.proposer import NoDrafts, Proposer


class ModelRunner(ABC):
    tasks: tuple[str, ...]
    adapters: AdapterTable | None = None
    proposer: Proposer = NoDrafts()

    @abstractmethod
    def warm_up(self) -> None:
        """Run every program that serving will need."""

    @abstractmethod
    def probe(self) -> None:
        """Make one device call that disturbs nothing. The engine is idle."""

    @abstractmethod
    def execute(self, step: Step) -> StepResult | None:
        """Run one step. None means that `sample` will give its result."""

    def sample(self, bitmasks: dict[str, np.ndarray]) -> StepResult:
        raise NotImplementedError(f"{type(self).__name__} generates no tokens")

    def take_drafts(self) -> dict[str, list[int]]:
        return {}

    def drop_images(self) -> None:  # noqa: B027
        """Stop the vision tower's work, and forget its outputs."""


def shape_for(limits: ShapeLimits, prompt_len: int, new_tokens: int, rows: int) -> StaticShape:
    shape = pick_shape(limits.static_shapes, prompt_len, new_tokens, rows)
    assert shape, "the scheduler admits only batches that fit a shape"
    return shape
