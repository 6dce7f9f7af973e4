"""Finds the vLLM object on whose behalf a platform hook runs."""

import inspect
from typing import Any


def calling(kind: type) -> Any:
    """The nearest instance of `kind` with a method on the stack."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    if frame is None:
        raise RuntimeError(f"This release of vLLM no longer calls the hook from {kind.__name__}.")
    return frame.f_locals["self"]
