"""Searches for the settings that serve a trace in the least card time.

Continuous batching tries chunk sizes, and then counts of sequences. Of those within 2% of the least
card time, the shortest p99 token gap wins. Static batching starts from one shape that holds every
request, and adds up to two smaller ones while each saves 2%. A queue fills batches, so under timed
arrivals only settings compete whose p99 first token is within 25% of the soonest.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from vllm_spyre.config.limits.paged import DEFAULT_ENTRY
from vllm_spyre.errors import ConfigError
from vllm_spyre.shapes import BLOCK_SIZE, PagedLimits, StaticShape, round_up
from vllm_spyre.tools.planner.choice import Choice
from vllm_spyre.tools.planner.report import Report, duration
from vllm_spyre.tools.planner.trace import Entry

CHUNK_SIZES = (512, 1024, 2048, 4096)  # the range that IBM advises
BATCHES_IN_FLIGHT = (0.5, 1, 2, 3, 4)
MOST_SHAPES = 3
TABLE_ROWS = 10
MIN_SAVING = 1.02  # a smaller saving is not worth longer gaps, or another shape to compile
FIRST_TOKEN_SLACK = 1.25  # a trial's p99 first token may be this many times the best one's


class Trial(NamedTuple):
    label: str
    choice: Choice
    report: Report

    @property
    def seconds(self) -> float:
        """A card that waits for drafts can serve nobody else, so that time counts too."""
        drafts = self.report.drafts
        return self.report.modelled_seconds + (drafts.modelled_wait_seconds if drafts else 0)


class Suggester:
    """`evaluate` replays the trace under a choice, or returns None if start-up refuses that."""

    def __init__(self, evaluate: Callable[[Choice], Report | None], timed: bool) -> None:
        self._evaluate, self._timed = evaluate, timed
        self._tried: dict[str, Trial | None] = {}

    def continuous(self, limits: PagedLimits) -> Trial:
        """First the chunk size, then the sequence count. The present settings compete too."""

        def attempt(chunk_size: int, seqs: int) -> Trial | None:
            flags = {
                "max_model_len": limits.max_model_len,
                "max_num_batched_tokens": chunk_size,
                "max_num_seqs": seqs,
            }
            return self._try(f"chunks of {chunk_size}, {seqs} sequences", Choice(flags))

        sizes = [limits.chunk_size, *(s for s in CHUNK_SIZES if s <= limits.max_model_len)]
        best = self._smoothest(attempt(size, limits.max_num_seqs) for size in sizes)
        for batches in BATCHES_IN_FLIGHT:
            seqs = max(int(batches * limits.max_batch), 1)
            attempt(best.choice.flags["max_num_batched_tokens"], seqs)
        return self._smoothest(self._tried.values())

    def static(self, trace: Sequence[Entry], context: int) -> Trial:
        """One shape holds every request. Smaller ones are added for as long as they pay."""
        lengths = [(round_up(p, BLOCK_SIZE), max(o, 2)) for p, o, *_ in trace if p and o]
        lengths = [pair for pair in lengths if sum(pair) <= context]
        if not lengths:
            raise ConfigError(f"No request of the trace fits in {context} tokens.")
        prompts, outputs = np.percentile(lengths, [100, 90, 50], axis=0, method="higher").T.tolist()
        options = _batch_sizes(prompts[0], min(outputs[0], context - prompts[0]))
        smaller = [s for pair in product(prompts[1:], outputs[::2]) for s in _batch_sizes(*pair)]

        shapes: list[StaticShape] = []
        best = None
        while len(shapes) < MOST_SHAPES:
            trials = {s: t for s in options if s not in shapes and (t := self._shapes(*shapes, s))}
            responsive = self._responsive([best, *trials.values()])
            rivals = [shape for shape in trials if trials[shape] in responsive]
            shape = min(rivals, key=lambda shape: trials[shape].seconds, default=None)
            if shape is None:
                break
            if best and best in responsive and trials[shape].seconds * MIN_SAVING > best.seconds:
                break
            shapes.append(shape)
            best, options = trials[shape], smaller
        if best is None:
            raise ConfigError("No shape that fits on the card holds the trace's longest request.")
        return best

    def table(self, best: Trial) -> str:
        trials = sorted(filter(None, self._tried.values()), key=lambda trial: trial.seconds)
        trials = trials[: max(TABLE_ROWS, trials.index(best) + 1)]
        width = max(len(trial.label) for trial in trials)
        lines = [f"  {'Modelled':{width}}  {'card time':>10}  p99 first token  p99 token gap"]
        lines += [
            f"{'*' if trial is best else ' '} {trial.label:{width}}  {duration(trial.seconds):>10}"
            f"  {duration(trial.report.first_token_p99):>15}"
            f"  {duration(trial.report.token_gap_p99):>13}"
            for trial in trials
        ]
        lines.append(f"* is the choice. A saving of under {MIN_SAVING - 1:.0%} does not count.")
        return "\n".join(lines)

    def _responsive(self, trials: Iterable[Trial | None]) -> list[Trial]:
        """Under timed arrivals, making requests queue fills batches and so saves card time. That
        is no gain, so only those compete whose first tokens come about as soon as any."""
        served = [trial for trial in trials if trial]
        soonest = min((trial.report.first_token_p99 for trial in served), default=0)
        latest = soonest * FIRST_TOKEN_SLACK if self._timed else np.inf
        return [trial for trial in served if trial.report.first_token_p99 <= latest]

    def _smoothest(self, trials: Iterable[Trial | None]) -> Trial:
        """Of those that are about the cheapest, the one with the shortest gaps between tokens."""
        if not (rivals := self._responsive(trials)):
            raise ConfigError("Start-up refuses every setting that --suggest would try.")
        cheapest = min(trial.seconds for trial in rivals)
        close = (trial for trial in rivals if trial.seconds <= cheapest * MIN_SAVING)
        return min(close, key=lambda trial: trial.report.token_gap_p99)

    def _shapes(self, *shapes: StaticShape) -> Trial | None:
        label = ", ".join(f"{s.batch_size} x ({s.prompt_len} + {s.new_tokens})" for s in shapes)
        return self._try(label, Choice.of_shapes(*shapes))

    def _try(self, label: str, choice: Choice) -> Trial | None:
        if label not in self._tried:
            report = self._evaluate(choice)
            self._tried[label] = Trial(label, choice, report) if report else None
        return self._tried[label]


def _batch_sizes(prompt_len: int, new_tokens: int) -> list[StaticShape]:
    """The largest power of two within what cards are known to hold, and two smaller ones."""
    assert DEFAULT_ENTRY.max_volume
    most = min(DEFAULT_ENTRY.max_batch, DEFAULT_ENTRY.max_volume // (prompt_len + new_tokens))
    sizes = [2**power for power in range(most.bit_length())]
    return [StaticShape(prompt_len, new_tokens, size) for size in sizes[:-4:-1]]
