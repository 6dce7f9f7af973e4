"""What start-up makes of --enable-lora."""

from argparse import Namespace

import pytest

from harness.adapters import (
    INVOCATION,
    VOCABULARY,
    activated,
    retrained,
    rewrite_adapter,
    save_adapter,
    save_unlike_adapters,
)
from harness.encoders import save_encoder
from harness.engines import SMALL, deployment_of, make_config, static_shapes
from harness.tiny_models import VOCAB_SIZE, save_fp8
from vllm_spyre.backend.sendnn.manifest import manifest_of
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.tools.acceptance.cases import cases_for


@pytest.fixture(scope="module")
def paths(tiny_llama, tmp_path_factory):
    return save_unlike_adapters(tiny_llama, tmp_path_factory.mktemp("adapters"))


def deploy(model, paths, backend="emulator", **flags):
    flags = {"enable_lora": True, "additional_config": {"lora_modules": paths}, **flags}
    return deployment_of(make_config(model, backend, **flags))


def test_all_that_are_named_share_a_batch_unless_the_flag_says_otherwise(tiny_llama, paths):
    assert deploy(tiny_llama, paths).adapters.per_batch == 3
    limits = deploy(tiny_llama, paths, max_loras=2).adapters
    assert (limits.per_batch, limits.slots, limits.rank) == (2, 3, 16)


def test_adapters_count_in_the_memory_budget(tiny_llama, paths, tmp_path):
    plain = deployment_of(make_config(tiny_llama, "emulator", **SMALL))
    adapted = deploy(tiny_llama, paths, **SMALL)
    before, after = (memory_budget(each, each.limits).weights for each in (plain, adapted))
    # Three slots of rank 16 are padded to 64. Inputs plus outputs of q, k, v, o, gate, up and down:
    widths = 128 + 96 + 96 + 128 + 3 * 192
    assert after - before == 2 * 64 * widths * 2  # layers, and bytes
    words = deploy(tiny_llama, {"a": save_adapter(tiny_llama, tmp_path, **VOCABULARY)}, **SMALL)
    assert memory_budget(words, words.limits).weights - after == 2 * 64 * (VOCAB_SIZE + 64) * 2


def test_saved_base_layers_may_be_rounded_and_the_base_quantised(tiny_llama, tmp_path):
    path = save_adapter(tiny_llama, tmp_path / "adapter", **VOCABULARY)
    rewrite_adapter(path, lambda tensors: {key: each.bfloat16() for key, each in tensors.items()})
    assert deploy(save_fp8(tiny_llama, tmp_path)[0], {"a": path}, "eager").adapters.named


def test_a_scripts_own_variables_are_not_flags(tiny_llama, paths):
    lora_modules, max_loras = ["q_proj"], 1
    args = Namespace(lora_modules=lora_modules, max_loras=max_loras)
    kwargs = vars(args)  # noqa: F841
    limits = deploy(tiny_llama, paths).adapters
    assert (list(limits.named), limits.per_batch) == (list(paths), 3)


def test_the_manifest_follows_the_weights_and_not_their_folder(tiny_llama, tmp_path):
    def manifest(folder, seed):
        named = {"only": save_adapter(tiny_llama, tmp_path / folder, seed)}
        return manifest_of(deploy(tiny_llama, named), {}, {})

    assert manifest("a", 1) == manifest("b", 1) != manifest("a", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env": static_shapes((64, 4, 2))}, "not supported with static batching"),
        ({"max_lora_rank": 8}, "has rank 16, over --max-lora-rank 8"),
        ({"enable_lora": False}, "needs --enable-lora"),
        ({"additional_config": {}}, "Name them with --lora-modules"),
        ({"additional_config": {"lora_modules": ["a"]}}, "must map each name to a path"),
    ],
)
def test_refusals(tiny_llama, paths, flags, message):
    with pytest.raises(ValueError, match=message):
        deploy(tiny_llama, paths, **flags)


def test_bases_that_are_left_out(tiny_llama, paths, tmp_path):
    with pytest.raises(ValueError, match="an FP8 base on the card's path"):
        deploy(save_fp8(tiny_llama, tmp_path)[0], paths)
    with pytest.raises(ValueError, match="pooling models"):
        deploy(save_encoder(tmp_path / "encoder", "BertModel"), {}, "eager")


@pytest.mark.parametrize(
    ("trained", "config", "message"),
    [
        ({}, activated("<guard>"), r"is damaged.*\.alora_invocation_tokens"),
        ({}, activated([1, True]), r"is damaged.*\.alora_invocation_tokens\[1\]"),
        ({}, activated([]), "alora_invocation_tokens are empty"),
        ({}, activated([1, VOCAB_SIZE]), f"{VOCAB_SIZE} in its alora_invocation_tokens is not"),
        ({}, activated([-1]), "-1 in its alora_invocation_tokens is not"),
        ({}, activated() | {"task_type": None}, 'Set "task_type": "CAUSAL_LM"'),
        ({}, {"invocation_string": "<guard>"}, "in the old form"),
        (VOCABULARY, activated(), "activated LoRA on model.embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, activated(), "so it needs the base's weights"),
    ],
)
@pytest.mark.filterwarnings("ignore:aLoRA is currently")
def test_a_bad_activated_lora(tiny_llama, tmp_path, trained, config, message):
    path = rewrite_adapter(save_adapter(tiny_llama, tmp_path, **trained), retrained, **config)
    with pytest.raises(ValueError, match=message):
        deploy(tiny_llama, {"guard": path})


def test_an_activated_lora_is_not_merged_but_is_invoked_by_check(tiny_llama, tmp_path):
    path = save_adapter(tiny_llama, tmp_path, **activated())
    with pytest.raises(ValueError, match="VLLM_SPYRE_LORA_ADAPTER cannot merge it"):
        make_config(tiny_llama, env={"VLLM_SPYRE_LORA_ADAPTER": path})
    cases = {case.name: case for case in cases_for(deploy(tiny_llama, {"guard": path}, **SMALL))}
    ((request,),) = cases["adapter guard"].waves
    assert [token for token in request.prompt if token in INVOCATION] == INVOCATION
