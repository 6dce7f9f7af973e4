"""Series that one process writes and another reads."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from math import inf
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.utils import floatToGoString

PREFIX = "vllm:spyre_"
FILE_BYTES = 2**18  # several times what the series take, so that no file ever grows


class Total:
    def __init__(self, file: MmapedDict | None, key: str) -> None:
        self._file, self._key = file, key
        self._value = file.read_value(key)[0] if file else 0  # a read makes the series appear

    def add(self, amount: float) -> None:
        self.set(self._value + amount)

    def set(self, value: float) -> None:
        self._value = value
        if self._file:
            self._file.write_value(self._key, value, 0)


class Histogram:
    def __init__(self, bounds: Sequence[float], buckets: list[Total], total: Total) -> None:
        self._bounds, self._buckets, self._total = bounds, buckets, total

    def observe(self, value: float) -> None:
        self._buckets[bisect_left(self._bounds, value)].add(1)
        self._total.add(value)


class SeriesFiles:
    """prometheus_client's own classes write files only if a variable was set before its import."""

    def __init__(
        self, folder: Path | None, writer: str = "", size: int = FILE_BYTES, /, **labels: str
    ) -> None:
        """Without a folder, nothing is kept. `writer` keeps the names apart from vLLM's own."""
        if folder:
            folder.mkdir(mode=0o700, exist_ok=True)
        self._labels = labels
        self._counters, self._histograms, self._gauges = (
            _mapped(folder / f"{kind}_{writer}{os.getpid()}.db", room) if folder else None
            for kind, room in {"counter": size, "histogram": size, "gauge_max": FILE_BYTES}.items()
        )

    def counter(self, name: str, about: str, **labels: str) -> Total:
        return Total(self._counters, self._key(name, "_total", about, **labels))

    def histogram(self, name: str, about: str, bounds: Sequence[float], **labels: str) -> Histogram:
        buckets = [
            self._key(name, "_bucket", about, **labels, le=floatToGoString(bound))
            for bound in (*bounds, inf)
        ]
        total = Total(self._histograms, self._key(name, "_sum", about, **labels))
        return Histogram(bounds, [Total(self._histograms, key) for key in buckets], total)

    def constant(self, name: str, about: str, value: float, **labels: str) -> None:
        Total(self._gauges, self._key(name, "", about, **labels)).set(value)

    def _key(self, name: str, suffix: str, about: str, **labels: str) -> str:
        labels = {**self._labels, **labels}
        family = PREFIX + name
        return mmap_key(family, family + suffix, list(labels), list(labels.values()), about)


def _mapped(path: Path, size: int) -> MmapedDict:
    """Takes the room first: on a full disk, a write to a sparse mapped file ends the process."""
    draft = path.with_suffix(".draft")  # the server reads each .db, and fails on an empty one
    try:
        draft.write_bytes(bytes(size))
        file = MmapedDict(str(draft))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return file
