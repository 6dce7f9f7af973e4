"""A client that hangs up on a batch of prompts."""

import asyncio
import gc
import weakref

from vllm.outputs import CompletionOutput


def outputs_held_after_a_hang_up(merge):
    """One of three prompts has ended by then. The client's cancelled task lives on, and no
    garbage collection runs."""
    made = []

    async def prompt(ends):
        output = CompletionOutput(0, "", [], None, None)
        made.append(weakref.ref(output))
        yield
        if not ends:
            await asyncio.Event().wait()

    async def read():
        async for _ in merge(prompt(ends=True), prompt(ends=False), prompt(ends=False)):
            pass

    async def settle():
        for _ in range(50):
            await asyncio.sleep(0)

    async def hang_up():
        client = asyncio.create_task(read())
        await settle()
        client.cancel()
        await settle()
        assert len(made) == 3
        return sum(output() is not None for output in made)

    gc.disable()
    try:
        return asyncio.run(hang_up())
    finally:
        gc.enable()
