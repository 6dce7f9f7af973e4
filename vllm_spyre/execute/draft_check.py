"""Finds out whether the device can verify drafts as extra decode rows."""

import torch

from vllm_spyre.backend.base import Backend
from vllm_spyre.errors import ConfigError
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.execute.warmup import random_prompt

PROMPT_LEN = 4  # short, so that the drafts' keys weigh heavily in attention
MOST_ROWS = 8
TOLERANCE = 0.1  # as a share of the logits' spread


def check_drafts_are_exact(decoder: PagedDecoder, backend: Backend) -> None:
    """A draft's row reads keys that the same call stores. A card may not order the two."""
    if not backend.deployment.backend.runs_programs:
        return  # it has no device to ask
    limits = backend.deployment.limits
    rows = min(1 + limits.max_drafts, MOST_ROWS, limits.max_model_len - PROMPT_LEN)
    tokens = random_prompt(backend, PROMPT_LEN + 2 * rows)
    drafted, decoys = tokens[PROMPT_LEN:-rows], tokens[-rows:]
    positions, blocks = range(PROMPT_LEN, PROMPT_LEN + rows), decoder.scratch_blocks(1)

    def one_by_one(new_tokens: list[int]) -> torch.Tensor:
        steps = zip(new_tokens, positions, strict=True)
        return torch.cat([decoder.decode([t], [at], [blocks]).clone() for t, at in steps])

    decoder.prefill(tokens, 0, PROMPT_LEN, blocks)
    expected = one_by_one(drafted)
    one_by_one(decoys)  # so that a read which comes too early finds the wrong keys
    difference = (decoder.decode(drafted, positions, [blocks] * rows) - expected).abs().max()
    if not difference <= TOLERANCE * expected.std():
        raise ConfigError(
            "Speculative decoding would give wrong tokens on this device: drafted and undrafted "
            f"logits differ by {difference:.2f}. Remove --speculative-config."
        )
