"""Draft models for tiny targets, and fixed costs for them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness.engines import worker_of
from vllm_spyre.speculation.drafter import Drafter


def drafted_by(model, count=4, **fields):
    return {"method": "draft_model", "model": str(model), "num_speculative_tokens": count, **fields}


def save_similar(model, folder, noise=0.1, sharpness=1):
    """A copy with noise in its weights, so that it often agrees with `model`, but not always."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    generator, path = torch.Generator().manual_seed(0), Path(folder, "model.safetensors")
    weights = {
        name: value * (1 + noise * torch.randn(value.shape, generator=generator)).to(value.dtype)
        for name, value in load_file(path).items()
    }
    weights["lm_head.weight"] *= sharpness
    save_file(weights, path, {"format": "pt"})
    return str(folder)


def drafter_of(llm):
    return worker_of(llm).runner.proposer._drafter


def fix_costs(llm, call=1.0, row=0.0, draft=0.01, draft_prefill_token=0.0):
    """In place of the clock's, so that the choice of drafts is the same on any machine."""
    drafter = drafter_of(llm)
    for times, base, each in ((drafter.target, call, row), (drafter.model.times, draft, 0)):
        times.by_rows = [base + each * rows for rows in range(len(times.by_rows))]
        times.scale, times.kv_token_seconds = 1.0, 0.0
        times.note_decode = lambda positions, seconds: None
    drafter.model.times.prefill_token_seconds = draft_prefill_token
    drafter._trial_seconds = 0.0
    drafter.note_step = lambda positions, _: Drafter.note_step(drafter, positions, call)
