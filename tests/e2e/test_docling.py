"""granite-docling's published weights, against transformers."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers

from harness.engines import greedy, make_llm

pytestmark = pytest.mark.large

EXAMPLE = str(Path(__file__).parents[2] / "examples/page_to_text.py")


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_logprobs_match(backend):
    example, small = runpy.run_path(EXAMPLE), {"size": {"longest_edge": 1024}}  # three tiles
    model, page = example["MODEL"], example["draw_page"]()
    processor = transformers.AutoProcessor.from_pretrained(model)
    content = [{"type": "image"}, {"type": "text", "text": example["INSTRUCTION"]}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    flags = {"dtype": "float32"} if backend == "cpu" else {}
    llm = make_llm(model, backend, max_model_len=1024, mm_processor_kwargs=small, **flags)
    (output,) = llm.generate({"prompt": prompt, "multi_modal_data": {"image": page}}, greedy(16))
    tokens = list(output.outputs[0].token_ids)

    inputs = processor(text=prompt, images=[page], return_tensors="pt", **small)
    assert inputs.pop("input_ids")[0].tolist() == output.prompt_token_ids
    del inputs["attention_mask"]
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = network(torch.tensor([output.prompt_token_ids + tokens[:-1]]), **inputs).logits
    expected = logits[0, -len(tokens) :].log_softmax(-1).max(-1)
    assert tokens == expected.indices.tolist()
    actual = [step[t].logprob for step, t in zip(output.outputs[0].logprobs, tokens, strict=True)]
    torch.testing.assert_close(torch.tensor(actual), expected.values, atol=0.02, rtol=0)
