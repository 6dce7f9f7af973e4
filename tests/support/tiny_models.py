"""Tiny seeded checkpoints, made on the spot, each with a byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 320
EOS = 256
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
DECODER_DEFAULTS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Wide enough that a wrong position or a stale block changes the logits.
    "initializer_range": 0.15,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}


def save_tokenizer(folder):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    symbols += [f"<{number}>" for number in range(len(symbols), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_decoder(folder, model_type="llama", dtype=torch.float16, seed=0, **config):
    """Stored in fp16 by default, so that every back end holds the very same weights."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**DECODER_DEFAULTS, **config})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which hides mistakes
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)
