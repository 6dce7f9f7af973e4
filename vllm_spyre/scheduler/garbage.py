"""Keeps Python's garbage collector from stopping a process that many clients share."""

import asyncio
import gc

LONG_QUEUE = 4096  # sequences
# How many younger collections come before a full one.
_USUAL = gc.get_threshold()[2]
_RARE = 1000


def pace_collections(queued: int) -> None:
    """A full collection visits every queued sequence and frees none. At the queue's default
    bound, it stops all streams for most of a second."""
    young, middle, full = gc.get_threshold()
    if (is_long := queued >= LONG_QUEUE) != (full == _RARE):
        gc.set_threshold(young, middle, _RARE if is_long else _USUAL)


def pause_collections(seconds: float) -> None:
    """A pause is never extended, so that steady traffic cannot keep the collector off."""
    if gc.isenabled():
        gc.disable()
        asyncio.get_running_loop().call_later(seconds, gc.enable)
