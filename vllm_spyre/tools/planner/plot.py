"""Draws a replay over time. Only a plot imports matplotlib."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_spyre.errors import ConfigError
from vllm_spyre.shapes import Limits
from vllm_spyre.tools.planner.record import Record
from vllm_spyre.tools.planner.report import percentiles
from vllm_spyre.tools.planner.stretches import STRETCH, Stretch
from vllm_spyre.tools.planner.targets import Targets
from vllm_spyre.tools.planner.trace import Entry

SLICES = 120
TITLE_WIDTH = 95  # characters


def check_destination(path: Path) -> None:
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ConfigError(f"--plot {path} names no image format. End it in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path} cannot be written: there is no folder {path.parent}.")


def plot_schedule(record: Record, limits: Limits, title: str, path: Path) -> None:
    """The counts of several replicas are added up."""
    steps = record.columns()
    edges = np.linspace(0, steps["end"].max(initial=0) or 1, SLICES + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    is_prefill = steps["is_prefill"]
    is_decode = 1 - is_prefill
    cuts = np.cumsum([len(record.columns(i)["end"]) for i in range(len(record.steps))])[:-1]

    def per_slice(values: np.ndarray) -> np.ndarray:
        """Each step's value is spread over the time that it took."""
        sums = np.zeros(SLICES)
        for own, end, seconds in np.split(
            np.stack([values, steps["end"], steps["seconds"]]), cuts, 1
        ):
            times = np.column_stack([end - seconds, end]).ravel()
            totals = np.column_stack([own.cumsum() - own, own.cumsum()]).ravel()
            sums += np.diff(np.interp(edges, np.append(0, times), np.append(0, totals)))
        return sums

    def mean(column: str) -> np.ndarray:
        return per_slice(steps[column] * steps["seconds"]) / edges[1]

    def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        below = per_slice(bottom)
        return per_slice(top) / np.where(below > 1e-6, below, np.nan)

    figure = Figure(figsize=(10, 10), layout="constrained")
    occupancy, padding, queue, latency = figure.subplots(4, sharex=True)
    rows = ratio(steps["rows"] * is_decode, steps["calls"] * is_decode)
    occupancy.plot(middles, mean("running"), label="requests running")
    occupancy.plot(middles, rows, label="rows in a decode call")
    occupancy.axhline(limits.max_batch, color="grey", linestyle=":", label="largest batch")
    occupancy.set(ylabel="Occupancy", ylim=(0, None))
    wasted = steps["padded_tokens"] - steps["tokens"]
    for label, chosen in (("of prefill tokens", is_prefill), ("of KV tokens read", is_decode)):
        share = ratio(wasted * chosen, steps["padded_tokens"] * chosen)
        padding.plot(middles, 100 * share, marker=".", label=label)
    padding.set(ylabel="Padding (%)", ylim=(0, 100))
    queue.plot(middles, mean("waiting"), label="requests waiting")
    queue.set(ylabel="Queue", ylim=(0, None))
    for label, column in (("first token", "first_token_wait"), ("token gap", "token_gap")):
        longest = np.zeros(SLICES)
        np.maximum.at(longest, np.searchsorted(edges[1:-1], steps["end"]), steps[column])
        latency.plot(middles, np.where(longest, longest, np.nan), ".-", label=f"longest {label}")
    latency.set(ylabel="Latency (s)", xlabel="Modelled seconds", xlim=(0, edges[-1]))
    latency.set_yscale("log" if steps["seconds"].any() else "linear")
    _save(figure, title, path)


def plot_load(
    trace: Sequence[Entry], record: Record, targets: Targets, peak: Stretch, title: str, path: Path
) -> None:
    """Load by slices of time, and latency by the stretches in which the targets must hold."""
    prompts, outputs, arrivals = np.array([entry[:3] for entry in trace]).T
    edges = np.linspace(0, arrivals[-1] or 1, min(SLICES, len(trace) // 10 + 1) + 1)
    figure = Figure(figsize=(11, 11), layout="constrained")
    requests, tokens, first, *gap = figure.subplots(4 if targets.token_gap else 3, sharex=True)

    def draw_rate(panel: Axes, label: str, weights: np.ndarray | None = None) -> None:
        rates = np.histogram(arrivals, edges, weights=weights)[0] / edges[1]
        panel.stairs(rates, edges, baseline=None, label=label, linewidth=1.5)

    draw_rate(requests, "arriving")
    requests.axhline(len(trace) / edges[-1], color="grey", linestyle=":", label="average")
    draw_rate(tokens, "prompt", prompts)
    if gap:
        draw_rate(tokens, "output", outputs)
    requests.set(ylabel="Requests a second")
    tokens.set(ylabel="Tokens a second")

    size = STRETCH if len(trace) > 2 * STRETCH else len(trace) // 10 + 1
    starts = np.unique(np.linspace(0, len(trace) - size, 2 * SLICES).astype(int))
    begins, ends = arrivals[starts], arrivals[starts + size - 1]

    def draw_waits(panel: Axes, name: str, target: float, spreads: list[dict | None]) -> None:
        for key, style in (("max", ":"), ("p99", "-"), ("p50", "-")):
            seconds = [(spread or {}).get(key, np.nan) for spread in spreads]
            panel.plot((begins + ends) / 2, seconds, style, label=f"{key} of {size} in a row")
        panel.axhline(target, color="red", linestyle="--", label=f"target, {target:g} s")
        panel.set(ylabel=f"{name} (s)")

    spreads = [percentiles(record.first_token_waits[start : start + size]) for start in starts]
    draw_waits(first, "First token" if gap else "Answer", targets.first_token, spreads)
    if targets.token_gap:
        gaps = record.gap_columns()
        order = gaps["end"].argsort()
        places = gaps["end"][order].searchsorted(
            [begins, np.append(arrivals, np.inf)[starts + size]]
        )
        during = (order[begin:end] for begin, end in places.T)
        spreads = [percentiles(gaps["seconds"][rows], gaps["count"][rows]) for rows in during]
        draw_waits(gap[0], "Token gap", targets.token_gap, spreads)
    for panel in figure.axes:
        if len(trace) > STRETCH:
            label = f"hardest stretch: {peak}" if panel is requests else None
            span = arrivals[peak.start], arrivals[peak.stop - 1]
            panel.axvspan(*span, color="orange", alpha=0.25, label=label)
        panel.set(xlim=(0, edges[-1]), ylim=(0, 1.05 * panel.get_ylim()[1]))
    figure.axes[-1].set_xlabel("Seconds from the first request")
    _save(figure, title, path)


def _save(figure: Figure, title: str, path: Path) -> None:
    for panel in figure.axes:
        panel.grid(alpha=0.3)
        panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
    lines = (textwrap.fill(line, TITLE_WIDTH) for line in title.splitlines())
    figure.suptitle("\n".join(lines), parse_math=False)
    figure.savefig(path, bbox_inches="tight")
