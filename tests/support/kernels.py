"""For the tests that run the cpu back end's kernels."""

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
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
