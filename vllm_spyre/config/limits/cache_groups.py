"""Sorts a model's layers into groups, so that windowed ones can give their older blocks back."""

from collections import defaultdict
from dataclasses import replace

from vllm_spyre.deployment import Placement
from vllm_spyre.shapes import CacheGroups, PagedLimits

ALLOWED_WASTE = 0.1  # of memory. Less takes more groups, and each costs time in a step

Kind = tuple[int | None, int]  # a layer's window, and the bytes of its block


def group_layers(base: Placement, limits: PagedLimits) -> CacheGroups:
    """One group of whole contexts, unless windows make the longest request take less memory."""
    whole, windows = CacheGroups(), base.model.cache_windows
    if base.backend.compiles or not any(windows):  # IBM's graphs take one block table
        return whole
    kinds = defaultdict(list)
    for number, (window, layer) in enumerate(zip(windows, base.caches, strict=True)):
        kinds[window, base.layer_block_bytes(layer)].append(number)
    sizes = {size * count for (_, size), own in kinds.items() for count in range(1, len(own) + 1)}
    largest = max(size for _, size in kinds)
    options = [_fill(kinds, size) for size in sorted(sizes) if size >= largest]

    def request_bytes(groups: CacheGroups) -> float:
        blocks = replace(limits, groups=groups).blocks_of_a_request
        return blocks * (base.block_bytes + groups.padding) / len(groups)

    least = min(map(request_bytes, options))

    def waste(groups: CacheGroups) -> float:
        """The worse of a short request's and the longest one's."""
        return max(groups.padding / base.block_bytes, request_bytes(groups) / least - 1)

    best = min(options, key=lambda each: (max(waste(each), ALLOWED_WASTE), len(each), waste(each)))
    return min(whole, best, key=request_bytes)


def _fill(kinds: dict[Kind, list[int]], block_bytes: int) -> CacheGroups:
    """Each group takes as many layers of one kind as a block of this size holds."""
    windows: list[int | None] = []
    of_layers, used = {}, 0
    for (window, size), layers in kinds.items():
        for place, layer in enumerate(layers):
            if place % (block_bytes // size) == 0:
                windows.append(window)
            of_layers[layer], used = len(windows) - 1, used + size
    groups = tuple(group for _, group in sorted(of_layers.items()))
    return CacheGroups(tuple(windows), groups, padding=len(windows) * block_bytes - used)
