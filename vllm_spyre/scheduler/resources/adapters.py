"""An adapter's turn: only so many LoRA adapters run at once."""

from collections.abc import Collection

from vllm_spyre.scheduler.request import Request
from vllm_spyre.scheduler.resources.base import Resource


class AdapterTurns(Resource):
    """While a request waits for its turn, one batch at most may join the adapters that run."""

    def __init__(self, max_adapters: int, batch_size: int) -> None:
        self._max_adapters, self._batch_size = max_adapters, batch_size
        self._holders: list[Request] = []
        self._running: set[tuple[int, str] | None] = set()
        self._joined = 0  # since a turn last began

    def begin_step(self, running: list[Request]) -> None:
        self._holders = [request for request in running if request.lora_request]
        self._running = set(map(_adapter, self._holders))

    def is_needed_by(self, request: Request) -> bool:
        return request.lora_request is not None

    def has_room(self, request: Request) -> bool:
        return _adapter(request) in self._running or len(self._running) < self._max_adapters

    def has_room_without(self, request: Request, victims: Collection[Request]) -> bool:
        staying = {_adapter(holder) for holder in self._holders if holder not in victims}
        return len(staying | {_adapter(request)}) <= self._max_adapters

    def may_overtake(self, request: Request) -> bool:
        return self._joined < self._batch_size and _adapter(request) in self._running

    def take(self, request: Request) -> None:
        self._joined = self._joined + 1 if _adapter(request) in self._running else 0


def _adapter(request: Request) -> tuple[int, str] | None:
    """With its path, since an id stands for two versions while one replaces the other."""
    return (lora.lora_int_id, lora.lora_path) if (lora := request.lora_request) else None
