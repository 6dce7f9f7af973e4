"""Drives a decoder through every program that serving will need."""

import random
import time
from collections.abc import Callable

from vllm_spyre.backend.base import Backend
from vllm_spyre.execute.paged import PagedDecoder
from vllm_spyre.execute.static import StaticDecoder
from vllm_spyre.log import get_logger
from vllm_spyre.shapes import StaticShape

logger = get_logger(__name__)

PAGED_PROMPT_LEN = 42


def warm_up_programs(backend: Backend, label: str, run: Callable[[], object]) -> None:
    """Trace and compile what `run` calls, then run it again to load the programs onto the card."""
    started = time.perf_counter()
    if backend.deployment.backend.compiles:
        logger.info("Warm-up of %s: compiling.", label)
        with backend.compiling():
            run()
        logger.info("Warm-up of %s: compiled in %.1f s.", label, time.perf_counter() - started)
    if not backend.deployment.backend.runs_programs:
        return  # there is no card to load them onto
    run()
    logger.info("Warm-up of %s: ready in %.1f s.", label, time.perf_counter() - started)


def random_prompt(backend: Backend, length: int) -> list[int]:
    """No zeros, which have been seen to hang the card. Seeded, so that all ranks agree."""
    return random.Random(length).choices(range(1, backend.deployment.model.vocab_size), k=length)


def warm_up_paged(decoder: PagedDecoder, backend: Backend) -> None:
    limits = backend.deployment.limits
    length = min(PAGED_PROMPT_LEN, limits.max_model_len - 1)
    tokens = random_prompt(backend, length + 1)
    tables = [decoder.scratch_blocks(1, first=row) for row in range(limits.min_batch)]

    def run() -> None:
        for blocks in tables:
            decoder.prefill(tokens, 0, length, blocks)
        decoder.decode([tokens[-1]] * len(tables), [length] * len(tables), tables)

    warm_up_programs(backend, "prefill and decode", run)


def warm_up_static(decoder: StaticDecoder, backend: Backend) -> None:
    shapes = backend.deployment.limits.static_shapes
    for number, shape in enumerate(shapes, start=1):
        # A back end that compiles nothing has no use for a whole batch.
        sample = shape if backend.deployment.backend.compiles else StaticShape(64, 2, 1)

        def run(shape: StaticShape = sample) -> None:
            prompt = random_prompt(backend, shape.prompt_len)
            decoder.prefill(shape, [prompt] * shape.batch_size)
            for _ in range(shape.new_tokens - 1):
                decoder.decode(prompt[:1] * shape.batch_size)

        warm_up_programs(backend, f"shape {number} of {len(shapes)} {shape}", run)
