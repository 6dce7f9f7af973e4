"""Room for a request's images, which the tower encodes while the request waits.

The vision tower runs in the background. Each step carries new images to it, and reports those that
it has finished. vLLM's encoder cache tracks the free room, and which requests need each image.
"""

from collections.abc import Callable
from dataclasses import replace

from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_spyre.scheduler.messages import CLIENT_ERROR, Fault, ImageJob, StepReport, TowerWork
from vllm_spyre.scheduler.resources.base import Fail, Resource

REUSED_UUID = "An image's uuid is that of another image, of another size. Give each its own."

Images = dict[int, MultiModalFeatureSpec]  # by index in the request's mm_features


def image_spans(request: Request) -> list[range]:
    places = (image.mm_position for image in request.mm_features)
    return [range(place.offset, place.offset + place.length) for place in places]


class ImageRoom(Resource):
    """A request holds room for all the images that it has yet to read, or for none."""

    needs_preparing = True

    def __init__(
        self, cache: EncoderCacheManager, next_token: Callable[[Request], int], fail: Fail
    ) -> None:
        """`next_token` gives the position from which a request's prefill would go on."""
        self._cache, self._next_token, self._fail = cache, next_token, fail
        self._in_tower: set[str] = set()  # images, by hash
        self._encoded: set[str] = set()
        self._work = TowerWork()
        self._is_encoding = False
        self._unread: dict[Request, Images] = {}  # in this step

    @property
    def is_working(self) -> bool:
        return self._is_encoding

    def begin_step(self, running: list[Request]) -> None:
        self._work = TowerWork()
        self._unread.clear()
        if not self._cache.cached:  # vLLM may have reset it
            self._in_tower.clear()
            self._encoded.clear()

    def is_needed_by(self, request: Request) -> bool:
        return bool(request.has_encoder_inputs)

    def has_room(self, request: Request) -> bool:
        unheld = {
            image.identifier: image.mm_position.get_num_embeds()
            for image in self._unread_by(request).values()
            if not self._cache.cached.get(image.identifier)
        }
        return bool(sum(unheld.values()) <= self._cache.num_freeable_slots)

    def take(self, request: Request) -> None:
        cache, images = self._cache, self._unread_by(request)
        # Those in the cache go first, so that making room for the others cannot evict them.
        for index in sorted(images, key=lambda index: images[index].identifier not in cache.cached):
            image, name = images[index], images[index].identifier
            length = image.mm_position.get_num_embeds()
            if cache.get_cached_num_encoder_embeds(request, index) not in (None, length):
                self._fail(request.request_id, CLIENT_ERROR, REUSED_UUID)
                return
            if not cache.check_and_update_cache(request, index):
                cache.can_allocate(request, index, cache.cache_size, 0)  # this is what evicts
                cache.allocate(request, index)
                for known in (self._encoded, self._in_tower):  # this step may have evicted it
                    known.discard(name)
            if name not in self._encoded and name not in self._in_tower:
                self._in_tower.add(name)
                pixels = image.data.get_data() if image.data else {}
                self._work.begin.append(ImageJob(name, pixels, length))

    def is_ready(self, request: Request) -> bool:
        held = self._cache.get_cached_input_ids(request)
        return all(
            index in held and image.identifier in self._encoded
            for index, image in self._unread_by(request).items()
        )

    def give_back(self, request: Request) -> None:
        self._cache.free(request)

    def attach_work(self, output: SchedulerOutput) -> None:
        self._work.cancel = {name for name in self._in_tower if not self._cache.cached.get(name)}
        self._in_tower -= self._work.cancel
        self._work.evicted = output.free_encoder_mm_hashes
        self._encoded.difference_update(self._work.evicted)
        output.ec_connector_metadata = self._work  # a field that is free with no EC connector
        # An earlier step has sent the pixels, so vLLM need not.
        output.encoder_input_updates = {}
        for new in output.scheduled_new_reqs:
            new.mm_features = [replace(image, data=None) for image in new.mm_features]

    def note_result(self, request_ids: list[str], report: StepReport) -> None:
        self._is_encoding = report.is_encoding
        for name, is_encoded in report.images.items():
            self._in_tower.discard(name)
            if is_encoded:
                self._encoded.add(name)
                continue
            for request_id in self._cache.cached.get(name, ()):
                self._fail(request_id, *Fault.NO_IMAGE.value)

    def _unread_by(self, request: Request) -> Images:
        if request not in self._unread:
            start = self._next_token(request)
            self._unread[request] = {
                index: image
                for index, image in enumerate(request.mm_features)
                if image.mm_position.offset + image.mm_position.length > start
            }
        return self._unread[request]
