"""What admission asks of each resource."""

from collections.abc import Callable, Collection
from typing import ClassVar

from vllm_spyre.scheduler.messages import StepReport
from vllm_spyre.scheduler.request import Request

# Ends a request, given by its id, with an error's code and message.
Fail = Callable[[str, str, str], None]


class Resource:
    """Something that a request needs in order to run. It never looks at the queue."""

    # Whether taking it starts work in the background, which must end before the request starts.
    needs_preparing: ClassVar[bool] = False
    # Whether nobody can start while a request waits for it.
    is_needed_by_all: ClassVar[bool] = False

    @property
    def is_working(self) -> bool:
        """Whether its work in the background is going on."""
        return False

    def is_needed_by(self, request: Request) -> bool:
        return True

    def has_room(self, request: Request) -> bool:
        """Whether the request has it, or could take it now. It takes nothing."""
        raise NotImplementedError

    def has_room_without(self, request: Request, victims: Collection[Request]) -> bool:
        """Whether it could take it if these running requests were preempted."""
        return self.has_room(request)

    def may_overtake(self, request: Request) -> bool:
        """Whether it may go ahead of an earlier request that waits for this resource."""
        return False

    def take(self, request: Request) -> None:
        """Follows a `has_room` that said yes. The request may hold it already."""

    def is_ready(self, request: Request) -> bool:
        """Whether the work that `take` started has ended."""
        return True

    def give_back(self, request: Request) -> None:
        """The request has to wait after all, so it must not keep what another may need."""

    def remove(self, request: Request) -> None:
        """The request has ended, whether or not it took anything."""

    def begin_step(self, running: list[Request]) -> None:
        """Comes before any question about this step."""

    def note_refusal(self, request_id: str) -> None:
        """The plan had this request start, but vLLM left it in the queue."""

    def note_result(self, request_ids: list[str], report: StepReport) -> None:
        """The step has come back."""
