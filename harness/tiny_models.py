"""Tiny seeded checkpoints, made on the spot, each with a byte-level tokenizer."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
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


GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.125,
    "logits_scaling": 2.0,
}
DENSE_GRANITE_4 = {
    **GRANITE,
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
# One of each family, as `save_decoder` takes it, with the features of its real checkpoints.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE},
    "granite": {
        **GRANITE,
        "model_type": "granite",
        "rope_parameters": YARN_ROPE,
        "tie_word_embeddings": True,
    },
    "granite_4": {**DENSE_GRANITE_4, "tie_word_embeddings": True},
    "granite_swa": {
        **GRANITE,
        "model_type": "granite_swa",
        "sliding_window": 20,  # in the second layer
        "tie_word_embeddings": True,
    },
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 32,
        "sliding_window": None,
        # Queries are scaled from position 64 on.
        "rope_parameters": {
            **YARN_ROPE,
            "factor": 16.0,
            "original_max_position_embeddings": 64,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "phi3": {"model_type": "phi3"},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "gpt_bigcode": {"model_type": "gpt_bigcode"},
}
SOME_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96}
# The same for the families with experts.
EXPERT_FAMILIES = {
    "granite_moe": {
        **GRANITE,
        **SOME_EXPERTS,
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
    },
    "granite_moe_shared": {
        **GRANITE,
        **SOME_EXPERTS,
        "model_type": "granitemoeshared",
        "shared_intermediate_size": 48,
    },
    "granite_4_with_experts": {**DENSE_GRANITE_4, **SOME_EXPERTS},
    "mixtral": {**SOME_EXPERTS, "model_type": "mixtral"},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
}


def fp8_config(weights="channel", activations="token"):
    """As llm-compressor writes it. Activations scaled by tensor have static scales."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    inputs = activations and {**fp8, "strategy": activations, "dynamic": activations == "token"}
    group = {"targets": ["Linear"], "weights": {**fp8, "strategy": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {**group, "input_activations": inputs, "output_activations": None}
        },
        "ignore": ["lm_head"],
    }


def save_fp8(
    source, folder, weights="channel", activations="token", ignore=(), scales=torch.float32
):
    """Quantise a checkpoint. Returns its folder, and one with the same values in fp32."""
    tensors = load_file(Path(source, "model.safetensors"))
    restored = dict(tensors)
    config = json.loads(Path(source, "config.json").read_text())
    quantization = fp8_config(weights, activations)
    quantization["ignore"] += ignore
    for key, weight in list(tensors.items()):
        module = key.removesuffix(".weight")
        if weight.ndim != 2 or not any(map(str.isdigit, key)) or module in ignore:
            continue
        largest = weight.float().abs().amax(1, keepdim=True)
        scale = (largest if weights == "channel" else largest.amax(0)) / 448
        scale = scale.to(scales).float()
        tensors[key] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"] = scale.to(scales)
        if activations == "tensor":
            tensors[f"{module}.input_scale"] = torch.tensor([0.05], dtype=scales)
        restored[key] = tensors[key].float() * scale

    fp8, plain = Path(folder, "fp8"), Path(folder, "restored")
    for copy, contents in ((fp8, tensors), (plain, restored)):
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(contents, copy / "model.safetensors", {"format": "pt"})
    (fp8 / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))
    return str(fp8), str(plain)
