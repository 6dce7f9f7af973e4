import gc

import pytest

from vllm_spyre.garbage import LONG_QUEUE, pace_collections

pytestmark = pytest.mark.quick


def full_collections_while_queueing():
    gc.collect()
    before = gc.get_stats()[2]["collections"]
    queue = [[] for _ in range(300_000)]
    assert queue
    return gc.get_stats()[2]["collections"] - before


def test_full_collections_wait_only_while_the_queue_is_long():
    gc.freeze()  # as a server does, or their pace would depend on what other tests have imported
    try:
        pace_collections(LONG_QUEUE)
        assert full_collections_while_queueing() == 0
        pace_collections(LONG_QUEUE - 1)
        assert full_collections_while_queueing() > 0
    finally:
        pace_collections(0)
        gc.unfreeze()
