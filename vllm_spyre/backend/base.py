"""What every back end offers."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch

from vllm_spyre.backend.attention import Variant
from vllm_spyre.backend.kv_pool import allocate_cache
from vllm_spyre.backend.meter import CallMeter
from vllm_spyre.backend.program import Program, Resources
from vllm_spyre.backend.workspace import Workspace
from vllm_spyre.deployment import Deployment


class Backend(ABC):
    def __init__(self, deployment: Deployment, attention: Variant) -> None:
        self.deployment = deployment
        self.attention = attention
        self.meter = CallMeter()
        self._workspaces: list[Workspace] = []
        attention.load()

    @property
    def activation_dtype(self) -> torch.dtype:
        deployment = self.deployment
        dtype: torch.dtype = getattr(torch, deployment.backend.activation_dtype or deployment.dtype)
        return dtype

    @abstractmethod
    def build(self, model: torch.nn.Module) -> Program:
        """Make a loaded model ready to run here. It may be changed in place."""

    def new_resources(self) -> Resources:
        """A KV cache and a workspace, for one program."""
        self._workspaces.append(workspace := Workspace())
        cache = None
        if self.attention.paged:
            cache = allocate_cache(self.deployment, self.attention.load().allocate_layer)
        return Resources(cache, workspace, self.attention.fms_name, self.meter)

    def compiling(self) -> AbstractContextManager[object]:
        """Calls inside it are traced, and are compiled when it ends."""
        return nullcontext()

    def seal(self) -> None:
        """Warm-up is over: from now on nothing may compile or grow."""
        for workspace in self._workspaces:
            workspace.lock()
