"""Keys each image by its content, its tenant and its request's cache_salt.

vLLM keys an image by the client's uuid, or else by its content, and never by the salt. That one
key finds its processed pixels, its encoding and the prefixes that hold it.
"""

from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.parse import parse_mm_uuids
from vllm.renderers import BaseRenderer
from vllm.utils.cache import LRUCache

from vllm_spyre.frontend.caller import within_tenant
from vllm_spyre.frontend.media import as_shown
from vllm_spyre.frontend.request_budget import current_budget, current_salt

MAX_UUIDS = 2**16
_AMBIGUOUS = ""  # in place of the key of a uuid that was given to several images
# For each renderer, the key of the image that each salted uuid was sent with.
_uuids: WeakKeyDictionary[BaseRenderer, LRUCache[str, str]] = WeakKeyDictionary()


def key_sent_tensors(prompt: Any, model: ModelConfig) -> None:
    """/inference/v1/generate takes processed images, under keys that the client chooses."""
    for modality, items in prompt.get("mm_kwargs", {}).items():
        for index, item in enumerate(items):
            if item and any(field.skip_mm_cache for field in item.values()):
                key = _digest(model, prompt.get("cache_salt"), tensors=item.get_data())
                prompt["mm_hashes"][modality][index] = key


def with_salt(prompt: Any) -> Any:
    """Some of vLLM's routes drop the salt, and LLM(...) drops an empty one."""
    salt = prompt.get("cache_salt")
    if salt is None:
        return {**prompt, "cache_salt": current_salt()} if current_salt() else prompt
    if not (salt and isinstance(salt, str)):
        raise VLLMValidationError("cache_salt must be a non-empty string.", parameter="cache_salt")
    return prompt


def with_image_keys(renderer: BaseRenderer, prompt: Any) -> Any:
    """vLLM takes a uuid as the key, so each image gets its key as its uuid."""
    salt, keys = prompt.get("cache_salt"), {}
    if others := sorted(prompt["multi_modal_data"].keys() & {"audio", "video"}):
        raise VLLMValidationError(f"Only text and images are served. Leave out the {others[0]}.")
    data = {modality: as_shown(items) for modality, items in prompt["multi_modal_data"].items()}
    media = renderer.get_mm_processor().info.parse_mm_data(data)
    given = parse_mm_uuids(prompt.get("multi_modal_uuids"))
    for modality, items in media.items():
        images = items.get_all_items_for_hash()
        uuids = given.get(modality) or [None] * len(images)
        if len(uuids) != len(images):
            raise VLLMValidationError(f"multi_modal_uuids must have one entry for each {modality}.")
        if current_budget.get() and not salt and any(image is None for image in images):
            raise VLLMValidationError(
                "With no cache_salt, a uuid alone could name another client's image. Send the "
                "image, or use one cache_salt for this request and the one that sends it."
            )
        keys[modality] = [_key(renderer, salt, *pair) for pair in zip(images, uuids, strict=True)]
    return {**prompt, "multi_modal_data": data, "multi_modal_uuids": given | keys}


def _key(renderer: BaseRenderer, salt: str | None, image: Any, uuid: str | None) -> str:
    known = _uuids.setdefault(renderer, LRUCache(MAX_UUIDS))
    name = _digest(renderer.model_config, salt, uuid=uuid)
    if image is not None:
        key = _digest(renderer.model_config, salt, image=image)
        if uuid is not None:
            known[name] = key if known.get(name, key) == key else _AMBIGUOUS
        return key
    if known.get(name, _AMBIGUOUS) == _AMBIGUOUS:
        raise VLLMValidationError(
            "An image was left out, and under this cache_salt its uuid names no image, or several. "
            "Send the image."
        )
    return str(known[name])


def _digest(model: ModelConfig, salt: str | None, **content: Any) -> str:
    algorithm = model.get_multimodal_config().mm_hasher_algorithm
    return str(MultiModalHasher.hash_kwargs(algorithm, salt=within_tenant(salt), **content))
