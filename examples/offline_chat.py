"""Chat with a model in this process: python examples/offline_chat.py [MODEL]

LLM(...) takes no device argument. Installing vllm-spyre is what selects the platform.
"""

import sys

from vllm import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Name three primary colours."]

if __name__ == "__main__":  # vLLM may start its engine by importing this file again
    llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=40))
    for question, output in zip(QUESTIONS, outputs, strict=True):
        print(f"Q: {question}\nA: {output.outputs[0].text}\n")
    llm.llm_engine.engine_core.shutdown()
