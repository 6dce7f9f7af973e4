"""Makes vLLM's two records of a queued sequence smaller."""

import dis
from functools import cache
from typing import Any


def build_with_slots(build: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    return build(_with_slots(cls), *args, **kwargs)


@cache
def _with_slots(cls: Any) -> type:
    """Past 30 attributes, Python gives each object a whole dict, here of 1.6 KB."""
    steps = dis.get_instructions(cls.__init__)
    names = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return type(cls.__name__, (cls,), {"__slots__": sorted(names.difference(dir(cls)))})
