"""The blocks of the draft model's own KV cache, which is far smaller than a card's."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class DraftCache:
    """A full block has a key, by which later texts find it until it is needed for another."""

    def __init__(self, num_blocks: int) -> None:
        self._free = OrderedDict.fromkeys(range(1, num_blocks))  # the next to reuse comes first
        self._users: Counter[int] = Counter()
        self._by_key: dict[int, int] = {}
        self._keys: dict[int, int] = {}

    @property
    def room(self) -> int:
        return len(self._free)

    def count_known(self, keys: Iterable[int]) -> int:
        return sum(1 for _ in takewhile(self._by_key.__contains__, keys))

    def share(self, keys: Iterable[int]) -> list[int]:
        """The blocks of a text's first keys, as far as they are known."""
        blocks = [self._by_key[key] for key in takewhile(self._by_key.__contains__, keys)]
        for block in blocks:
            self._free.pop(block, None)
        self._users.update(blocks)
        return blocks

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, key: int, block: int) -> None:
        if key not in self._by_key and block not in self._keys:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: list[int]) -> None:
        """A text's last blocks are reused first, so that its start stays known for longest."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._keys)
