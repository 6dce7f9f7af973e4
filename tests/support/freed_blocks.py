"""Makes an engine fail if it reads a block that a window has given back."""

import torch

from harness.engines import scheduler_of, worker_of
from vllm_spyre.shapes import PAD_BLOCK


def spoil(cache, blocks):
    """These bytes are NaN in every format."""
    for layer in cache:
        for tensor in layer:
            tensor.view(torch.uint8)[blocks] = 255


def spoil_freed_blocks(llm):
    """A freed block may still be cached, and so be right by luck. So the runner is sent to the pad
    block in its place, and that is spoiled, with all that nobody holds or can find."""
    runner, manager = worker_of(llm).runner, scheduler_of(llm).kv_cache_manager
    forward = runner.forward
    assert any(runner.limits.groups.windows)

    def forward_among_spoiled_blocks(rows):
        for request, *_ in rows:
            tables = manager.get_block_ids(request.id)
            held = [block for blocks in zip(*tables, strict=True) for block in blocks]
            assert all(a in (b, PAD_BLOCK) for a, b in zip(held, request.blocks, strict=True))
            request.blocks = held
        unused = (b.block_id for b in manager.block_pool.blocks if not (b.ref_cnt or b.block_hash))
        spoil(runner._decoder._program.cache, [PAD_BLOCK, *unused])
        logits = forward(rows)
        assert not logits.isnan().any()  # the engine would only end that request early
        return logits

    runner.forward = forward_among_spoiled_blocks
    return llm
