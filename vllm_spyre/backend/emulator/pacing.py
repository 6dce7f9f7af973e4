"""The timed emulator: each call lasts as long as a card's costs say."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from vllm_spyre.backend.inputs import Inputs
from vllm_spyre.deployment import Costs
from vllm_spyre.log import get_logger

logger = get_logger(__name__)


@dataclass
class Pacer:
    costs: Costs
    max_prefill_tokens: int
    clock: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], object] = time.sleep  # it releases the GIL, as a card's call does
    warns: bool = False
    _overrun: set[str] = field(default_factory=set)  # the phases that have had their warning

    @contextmanager
    def call(self, inputs: Inputs) -> Iterator[None]:
        """Sleep for whatever part of the call's cost is left when it has been computed."""
        started = self.clock()
        yield
        cost, spent = self._cost(inputs), self.clock() - started
        if spent <= cost:
            self.sleep(cost - spent)
        elif self.warns and inputs.phase not in self._overrun:
            self._overrun.add(inputs.phase)
            logger.warning(
                "The emulator took %.1f ms for a call (%s, %d x %d tokens, context %d) that should "
                "last %.1f ms by VLLM_SPYRE_EMULATOR_COSTS, so timings are slower than those "
                "costs. Use a smaller model, more cores or higher costs. This is logged once for "
                "each phase.",
                spent * 1e3,
                inputs.phase,
                *inputs.size,
                cost * 1e3,
            )

    def _cost(self, inputs: Inputs) -> float:
        rows, width, context = inputs.size
        if inputs.phase == "decode":
            return self.costs.decode_seconds([rows * context])
        return self.costs.prefill_seconds(context, rows * width / self.max_prefill_tokens)
