"""For the tests that run the cpu back end's kernels."""

import sys
from contextlib import contextmanager

import pytest
import torch

from vllm_spyre.backend.cpu.processor import choose, processor, unmet_need

needs_kernels = pytest.mark.skipif(unmet_need() is not None, reason="the kernels cannot run here")


@contextmanager
def on_processor(chosen):
    before = processor()
    try:
        yield choose(chosen)
    finally:
        choose(before)


@contextmanager
def without_llvmlite():
    """`mock.patch.dict` would also forget every module that is first imported meanwhile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "llvmlite", None)
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
