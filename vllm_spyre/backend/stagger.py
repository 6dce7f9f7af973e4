"""Lets ranks take turns at work that needs much host memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist


@contextmanager
def in_turns(at_once: int) -> Iterator[None]:
    """Admit `at_once` ranks at a time, or all if it is 0. The body must run no collective."""
    if not dist.is_initialized() or not 0 < at_once < dist.get_world_size():
        yield
        return
    turns = -(-dist.get_world_size() // at_once)
    own_turn = dist.get_rank() // at_once
    for _ in range(own_turn):
        dist.barrier()
    yield
    # Not in a `finally`: a rank that fails must report at once, not after the others' turns.
    for _ in range(turns - own_turn):
        dist.barrier()
