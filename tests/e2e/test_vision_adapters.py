"""Images, adapters and grammars in one engine, against PEFT."""

import pytest
import transformers
from vllm.sampling_params import StructuredOutputsParams

from harness.adapters import activated, lora_requests, rewrite_adapter
from harness.engines import SMALL, greedy, make_config, make_llm
from harness.vision import assert_greedy, chat, picture, save_decoder_adapter

WORDS = {"target_modules": ["embed_tokens", "lm_head", "down_proj"], "lora_alpha": 1}


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("granite_vision", "emulator"),
        ("docling", "cpu"),
        pytest.param("granite_vision_4", "cpu", marks=pytest.mark.large),
        pytest.param("granite_vision_4", "emulator", marks=pytest.mark.large),
    ],
)
def test_each_chat_gets_its_own_image_and_adapter(request, tmp_path, family, backend):
    model = request.getfixturevalue(family)
    invocation = transformers.AutoTokenizer.from_pretrained(model).encode("assistant")
    paths = {
        "a": save_decoder_adapter(model, tmp_path / "a"),
        "b": save_decoder_adapter(model, tmp_path / "b", 1, **WORDS),
        "guard": save_decoder_adapter(model, tmp_path / "guard", 2, **activated(invocation)),
    }
    named = {"lora_modules": paths}
    llm = make_llm(model, backend, **SMALL, enable_lora=True, max_loras=1, additional_config=named)
    # Each image meets each adapter, so a prefix that was cached under another would show.
    adapters = [None, *lora_requests(paths)] * 3
    chats = [["Read this.", picture(150, 100, seed // 4)] for seed in range(8)] + [["Text."]] * 4
    bound = greedy(8, structured_outputs=StructuredOutputsParams(regex="[a-c]{30}"))
    outputs = llm.chat(
        [chat(*parts) for parts in chats * 2],
        [greedy(4)] * len(chats) + [bound] * len(chats),
        lora_request=adapters * 2,
        use_tqdm=False,
    )
    for parts, adapter, output in zip(chats, adapters, outputs, strict=False):
        (reply,) = output.outputs
        tokens = list(reply.token_ids)
        logprobs = [step[t].logprob for step, t in zip(reply.logprobs, tokens, strict=True)]
        path = adapter and adapter.lora_path
        assert_greedy(model, parts, output.prompt_token_ids, tokens, logprobs, 0.01, path)
    for output in outputs[len(chats) :]:
        assert set(output.outputs[0].text) <= set("abc") and len(output.outputs[0].token_ids) == 8


def test_an_adapter_under_the_old_names_is_merged(granite_vision, tmp_path):
    def old_names(tensors):
        layers = ("model.model.language_model.", "model.language_model.model.")
        head = ("model.lm_head.", "model.language_model.lm_head.")
        return {key.replace(*layers).replace(*head): each for key, each in tensors.items()}

    present, old = (save_decoder_adapter(granite_vision, tmp_path / n, **WORDS) for n in "ab")
    targets = r"language_model\.(lm_head|model\..*(embed_tokens|down_proj))"
    env = {"VLLM_SPYRE_LORA_ADAPTER": rewrite_adapter(old, old_names, target_modules=targets)}
    parts = ["Read this.", picture(150, 100, 0)]
    llm = make_llm(granite_vision, "eager", env, **SMALL)
    (output,) = llm.chat(chat(*parts), greedy(4), use_tqdm=False)
    tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    logprobs = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
    assert_greedy(granite_vision, parts, output.prompt_token_ids, tokens, logprobs, 0.01, present)


def test_an_adapter_on_the_tower_is_refused_unless_it_is_untrained_there(docling, tmp_path):
    def untrained(tensors):
        return {k: each * ("vision" not in k or "lora_A" in k) for k, each in tensors.items()}

    path = save_decoder_adapter(docling, tmp_path, target_modules=["q_proj"])
    with pytest.raises(ValueError, match="changes how images are encoded"):
        make_config(docling, env={"VLLM_SPYRE_LORA_ADAPTER": path})
    make_config(docling, env={"VLLM_SPYRE_LORA_ADAPTER": rewrite_adapter(path, untrained)})
