"""A client that hangs up on a batch of prompts."""

import asyncio
import gc
import weakref
from contextlib import aclosing

from vllm.outputs import CompletionOutput

PAIRS = 20  # of a prompt that ends, and one that goes on


def outputs_held_after_a_hang_up(merge, is_writing=False):
    """The route is cancelled while it writes an event, or else while it waits for an output. Its
    task lives on, and no garbage collection runs."""
    made = []

    async def prompt(ends):
        if not ends:
            output = CompletionOutput(0, "", [], None, None)
            made.append(weakref.ref(output))
            yield output
            await asyncio.Event().wait()

    async def route():
        prompts = [prompt(ends) for ends in [True, False] * PAIRS]
        async with aclosing(merge(*prompts)) as merged:
            for _ in range(PAIRS):
                await anext(merged)
            await (asyncio.Event().wait() if is_writing else anext(merged))

    async def settle():
        for _ in range(50):
            await asyncio.sleep(0)

    async def hang_up():
        client = asyncio.create_task(route())
        await settle()
        client.cancel()
        await settle()
        assert len(made) == PAIRS
        return sum(output() is not None for output in made)

    gc.disable()
    try:
        return asyncio.run(hang_up())
    finally:
        gc.enable()
