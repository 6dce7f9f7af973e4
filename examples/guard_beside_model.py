"""A guard checks an answer from the model's own cache.

    python examples/guard_beside_model.py [MODEL ADAPTER]

ADAPTER is an activated LoRA for MODEL. With no arguments, an untrained one stands in for it: its
verdict means nothing, but it costs what a real one would.
"""

import sys
from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = " ".join(f"Room {number} is on floor {number // 10}." for number in range(10, 70))


def save_stand_in(model: str, folder: str) -> str:
    invocation = AutoTokenizer.from_pretrained(model).encode("\n<|im_start|>guard\n")
    config = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return folder


if __name__ == "__main__":  # vLLM may start its engine by importing this file again
    with TemporaryDirectory() as folder:
        model, adapter = sys.argv[1:] or (SMALL_MODEL, save_stand_in(SMALL_MODEL, folder))
        config = LoraConfig.from_pretrained(adapter)
        llm = LLM(
            model,
            max_model_len=2048,
            enable_lora=True,
            max_lora_rank=32,
            additional_config={"lora_modules": {"guard": adapter}},
        )
        chat = [{"role": "user", "content": f"{DOCUMENT}\nWhich floor is room 42 on?"}]
        (answer,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=30))

        # The conversation's own tokens, and then the invocation.
        tokens = [*answer.prompt_token_ids, *answer.outputs[0].token_ids]
        tokens += config.alora_invocation_tokens
        (verdict,) = llm.generate(
            {"prompt_token_ids": tokens},
            SamplingParams(temperature=0, max_tokens=8),
            lora_request=LoRARequest("guard", 1, adapter),
        )
        print(f"Answer: {answer.outputs[0].text}\nGuard: {verdict.outputs[0].text}")
        print(f"The guard took {verdict.num_cached_tokens} of {len(tokens)} tokens from the cache.")
        llm.llm_engine.engine_core.shutdown()
