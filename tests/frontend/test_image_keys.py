import asyncio

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer
from vllm.renderers.registry import renderer_from_config

from harness.engines import SMALL, make_config
from harness.vision import deep_copy, picture
from tests.support.callers import as_tenant
from vllm_spyre.config.tenants import Tenant


def test_vllm_still_gives_one_key_to_the_images_of_two_clients(mistral_3):
    renderer = renderer_from_config(make_config(mistral_3, **SMALL))
    tokens = [renderer.model_config.hf_config.image_token_id]

    def count_keys(process, *sent):
        prompts = [
            {
                "prompt_token_ids": tokens,
                "cache_salt": salt,
                "multi_modal_data": {"image": [picture(30, 30, seed)]},
                "multi_modal_uuids": {"image": [uuid]},
            }
            for salt, seed, uuid in sent
        ]
        return len({process(renderer, prompt, 0)["mm_hashes"]["image"][0] for prompt in prompts})

    vllms, ours = BaseRenderer.process_for_engine, type(renderer).process_for_engine
    for pair in ([("a", 1, None), ("b", 1, None)], [("a", 1, "u"), ("a", 2, "u")]):
        assert (count_keys(vllms, *pair), count_keys(ours, *pair)) == (1, 2)


def test_each_tenant_has_its_own_images(mistral_3):
    renderer = renderer_from_config(make_config(mistral_3, **SMALL))

    def key(name, image):
        prompt = {
            "prompt_token_ids": [renderer.model_config.hf_config.image_token_id],
            "cache_salt": "the same",
            "multi_modal_data": {"image": [image]},
            "multi_modal_uuids": {"image": ["u"]},
        }
        with as_tenant(Tenant(name)):
            return asyncio.run(renderer.process_for_engine_async(prompt, 0))["mm_hashes"]["image"]

    first = key("a", picture(30, 30, 1))
    with pytest.raises(VLLMValidationError, match="names no image"):
        key("b", None)
    assert key("a", None) == first != key("b", picture(30, 30, 1))


def test_a_callers_deep_image_is_processed_as_its_8_bit_copy(mistral_3):
    renderer = renderer_from_config(make_config(mistral_3, **SMALL))
    tokens, page = [renderer.model_config.hf_config.image_token_id], picture(30, 30).convert("L")
    prompts = [
        {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}
        for image in (page, deep_copy(page))
    ]
    plain, deep = (renderer.process_for_engine(p, 0, skip_mm_cache=True) for p in prompts)
    assert plain["mm_kwargs"] == deep["mm_kwargs"]
