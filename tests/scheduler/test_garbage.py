import subprocess
import sys

import pytest

pytestmark = pytest.mark.quick

# In a Python of its own, since the tests' set-up slows the collector down.
PROGRAM = """
import gc
from vllm_spyre.scheduler.garbage import LONG_QUEUE, pace_collections

for queued in (LONG_QUEUE, LONG_QUEUE - 1):
    pace_collections(queued)
    gc.collect()
    before = gc.get_stats()[2]["collections"]
    queue = [[] for _ in range(300_000)]
    print(gc.get_stats()[2]["collections"] > before)
    del queue
"""


def test_full_collections_wait_only_while_the_queue_is_long():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.split() == ["False", "True"]
