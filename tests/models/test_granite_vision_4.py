"""What is Granite Vision 4.1's own. tests/runner/test_multimodal.py has what all images have."""

import json
import shutil

import pytest
import torch
import transformers

from harness.adapters import lora_requests
from harness.decoders import deployment_for
from harness.drafts import drafted_by
from harness.engines import SMALL, deployment_of, greedy, make_config, make_llm, worker_of
from harness.server import serve
from harness.vision import assert_greedy, chat, picture, rewrite_weights, save_decoder_adapter
from tests.support.folders import changed_copy, edit, refusal_of
from vllm_spyre.backend.cpu.program import FusedProgram
from vllm_spyre.backend.sendnn.manifest import manifest_of
from vllm_spyre.config.limits.memory_budget import memory_budget
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.registry import describe_model

PARTS = ["x" * 94, picture(150, 100), " or ", picture(20, 40, 1), "?"]
OWN_CODE = """
import transformers

class OwnConfig(transformers.Granite4VisionConfig):
    pass
"""


def config_of(model, **changes):
    stated = transformers.AutoConfig.from_pretrained(model).to_dict()
    return transformers.Granite4VisionConfig(**stated | changes)


def assert_answers_right(llm, model, adapter=None):
    (output,) = llm.chat(chat(*PARTS), greedy(4), lora_request=adapter, use_tqdm=False)
    tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    logprobs = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
    path = adapter and adapter.lora_path
    assert_greedy(model, PARTS, output.prompt_token_ids, tokens, logprobs, adapter=path)


def test_all_four_corners_under_ibms_names(granite_vision_4, tmp_path):
    """IBM's repository also has code of its own, which is not needed."""
    config = config_of(granite_vision_4, spatial_target_layers=[6, 2, 5, 4])
    config.text_config.num_hidden_layers = 7
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config)
    network.config.auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    shutil.copytree(granite_vision_4, tmp_path, dirs_exist_ok=True)
    network.half().save_pretrained(tmp_path)
    old = ("model.vision_tower.", "model.vision_tower.vision_model.")
    rewrite_weights(tmp_path, lambda weights: {k.replace(*old): v for k, v in weights.items()})
    assert_answers_right(make_llm(str(tmp_path), "eager", **SMALL), str(tmp_path))


def test_the_cpu_runs_it_as_one_list_of_kernels_with_an_adapter(granite_vision_4, tmp_path):
    paths = {"a": save_decoder_adapter(granite_vision_4, tmp_path)}
    flags = {**SMALL, "enable_lora": True, "additional_config": {"lora_modules": paths}}
    llm = make_llm(granite_vision_4, "cpu", **flags)
    assert isinstance(worker_of(llm).runner._decoder._program, FusedProgram)
    for adapter in (None, *lora_requests(paths)):
        assert_answers_right(llm, granite_vision_4, adapter)


@pytest.mark.large
@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_two_ranks_with_a_draft_model(granite_vision_4, tiny_llama, tmp_path, backend):
    draft = shutil.copytree(tiny_llama, tmp_path / "draft")
    transformers.AutoTokenizer.from_pretrained(granite_vision_4).save_pretrained(draft)
    flags = ("--max-model-len", 512, "--max-num-batched-tokens", 128, "-tp", 2)
    flags += ("--speculative-config", json.dumps(drafted_by(draft)))
    options = {"max_tokens": 6, "temperature": 0, "logprobs": True, "return_token_ids": True}
    with serve(granite_vision_4, *flags, backend=backend) as server:
        reply = server.post("/v1/chat/completions", messages=chat(*PARTS), **options).json()
    (choice,) = reply["choices"]
    logprobs = [step["logprob"] for step in choice["logprobs"]["content"]]
    assert_greedy(granite_vision_4, PARTS, reply["prompt_token_ids"], choice["token_ids"], logprobs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deepstack_layer_map": None}, "no deepstack_layer_map"),
        ({"deepstack_layer_map": [[-1, 4]]}, r"layers \[4, 3\], which .* between 0 and 3"),
        ({"deepstack_layer_map": [[-1, -1]]}, "between 0 and 3"),
        ({"spatial_target_layers": [1]}, r"layers \[1, 0, 1\], which must all differ"),
        ({"spatial_target_layers": [2, 3, 4, 5, 6]}, "more than 4 spatial_target_layers"),
        ({"deepstack_layer_map": [[-5, 0]]}, "layer -5 of a tower that has 3"),
        ({"spatial_vision_layer": 4}, "layer 4 of a tower that has 3"),
        ({"vision_feature_select_strategy": "default"}, "SigLIP has none"),
        ({"downsample_rate": None}, "downsample_rate None is not N/M"),
        ({"downsample_rate": "3/6"}, "an M that divides 8 patches"),
        ({"downsample_rate": "1/4"}, "'1/4' is not a half"),
        ({"text_config": {"model_type": "granitemoehybrid"}}, "with granitemoehybrid, not"),
        ({"text_config": {"hidden_act": "relu2"}}, "its activation 'relu2'"),
    ],
)
def test_a_config_that_transformers_ignores_or_fails_on_is_refused(
    granite_vision_4, changes, message
):
    with pytest.raises(ConfigError, match=message):
        describe_model(config_of(granite_vision_4, **changes))


def test_the_repositorys_own_config_class_is_refused(granite_vision_4, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    own = edit(auto_map={"AutoConfig": "own.OwnConfig"})
    model = changed_copy(granite_vision_4, tmp_path, "config.json", own)
    (tmp_path / "copy/own.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="remove --trust-remote-code"):
        make_config(model, trust_remote_code=True, **SMALL)


def test_a_processor_with_other_grids_is_refused(granite_vision_4, tmp_path):
    change = edit(image_grid_pinpoints=[[32, 64]])
    refusal = refusal_of(granite_vision_4, tmp_path, "config.json", change, **SMALL)
    assert "image_grid_pinpoints [(32, 32), " in refusal


def test_an_adapter_on_a_projector_is_refused(granite_vision_4, tmp_path):
    path = save_decoder_adapter(granite_vision_4, tmp_path, target_modules=["out_linear"])
    with pytest.raises(ValueError, match="changes how images are encoded"):
        make_config(granite_vision_4, env={"VLLM_SPYRE_LORA_ADAPTER": path})


def test_the_budget_counts_every_level_of_a_cached_image(granite_vision_4):
    def workspace(**flags):
        deployment = deployment_of(make_config(granite_vision_4, **SMALL, **flags))
        return memory_budget(deployment, deployment.limits).workspace

    levels, hidden, fp32 = 3, 64, 4
    assert workspace(encoder_cache_size=1512) - workspace() == 1000 * levels * hidden * fp32
    with pytest.raises(ValueError, match="lower --encoder-cache-size"):
        workspace(encoder_cache_size=10**12)


def test_a_graph_cache_is_only_for_the_same_layers(granite_vision_4):
    configs = (config_of(granite_vision_4, spatial_target_layers=[layer]) for layer in (2, 3))
    first, second = (manifest_of(deployment_for(each, "emulator"), {}, {}) for each in configs)
    assert first.programs != second.programs
