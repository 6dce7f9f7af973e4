"""Seeded LoRA adapters, and PEFT's own answers with them."""

import json
import warnings
from functools import cache
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from harness.reference import reference_logprobs

# They differ in rank and in the layers that they change.
UNLIKE = {
    "legal": {"r": 4},
    "sales": {"r": 16, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "support": {
        "r": 3,
        "lora_alpha": 6,
        "target_modules": ["up_proj", "down_proj"],
        "layers_to_transform": [0],
    },
}
VOCABULARY = {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "lora_alpha": 1}
INVOCATION = [300, 301, 302]  # random prompts have none of these tokens


def activated(invocation=INVOCATION):
    """The options of an activated LoRA."""
    return {"alora_invocation_tokens": invocation, "task_type": "CAUSAL_LM"}


def invoking(prompt, *starts):
    """`prompt`, with the invocation written over it at each of `starts`."""
    prompt = list(prompt)
    for start in starts:
        prompt[start : start + len(INVOCATION)] = INVOCATION
    return prompt


def _load(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def save_adapter(base, folder, seed=0, safe_serialization=True, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(_load(base), peft.LoraConfig(**options))
        model.half().float()  # so that every back end holds the very same weights
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    _adapted.cache_clear()
    return str(folder)


def save_unlike_adapters(base, folder):
    """Each one's path, by its name."""
    return {
        name: save_adapter(base, folder / name, seed, **options)
        for seed, (name, options) in enumerate(UNLIKE.items())
    }


def rewrite_adapter(folder, change=dict, **config):
    """`change` takes its tensors, and returns those to store."""
    file = Path(folder, "adapter_model.safetensors")
    save_file({key: each.clone() for key, each in change(load_file(file)).items()}, file)
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), **config}))
    _adapted.cache_clear()
    return str(folder)


def retrained(tensors):
    """As if the weights that an adapter saves whole had been trained too."""
    torch.manual_seed(0)
    return {
        key: each if "lora_" in key else each + 0.1 * torch.randn_like(each)
        for key, each in tensors.items()
    }


def lora_requests(paths):
    return [LoRARequest(name, number, paths[name]) for number, name in enumerate(paths, 1)]


@cache
def _adapted(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_load(base), adapter).eval()


@torch.no_grad()
def peft_logprobs(base, adapter, tokens):
    """Row i is the distribution of the token after tokens[i]. With no adapter, the base's."""
    if adapter is None:
        return reference_logprobs(base, tokens)
    return _adapted(base, str(adapter))(torch.tensor([list(tokens)])).logits[0].log_softmax(-1)


@torch.no_grad()
def peft_generated_logprobs(base, adapter, prompt, tokens):
    """Of `tokens`, when PEFT's generate() is made to choose them. It looks for an invocation in
    the prompt alone, while one pass over the whole text would also find a generated one."""
    output = _adapted(base, str(adapter)).generate(
        input_ids=torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=len(tokens),
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, text: [tokens[len(text) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), list(tokens)]


def assert_scores_match_peft(base, adapter, prompt, tokens, logprobs, tolerance=0.01):
    rows = peft_logprobs(base, adapter, [*prompt, *tokens])[len(prompt) - 1 :]
    expected = rows[range(len(tokens)), list(tokens)]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=tolerance, rtol=0)
