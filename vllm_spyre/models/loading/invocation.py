"""Where an activated LoRA begins to act."""

from collections.abc import Sequence

import numpy as np

from vllm_spyre.models.loading.lora import Stamp


def first_adapted(stamp: str, prompt: Sequence[int]) -> int:
    """The position of the first token that the adapter changes. For an ordinary one, 0.

    As in PEFT, that is the start of the prompt's last invocation, and what is generated never
    moves it. A prompt that has no invocation gives its own length.
    """
    if not (invocation := Stamp.parse(stamp).invocation):
        return 0
    tokens = np.asarray(prompt)
    starts = np.arange(len(tokens) - len(invocation) + 1)
    for offset, token in enumerate(invocation):
        starts = starts[tokens[starts + offset] == token]
    return int(starts[-1]) if len(starts) else len(tokens)
