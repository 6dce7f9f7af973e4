"""Tiny seeded Gemma 4 checkpoints, with the features of the published ones."""

import torch
import transformers

from harness.tiny_models import DECODER_DEFAULTS, save_tokenizer
from harness.vision import CHAT_TEMPLATE, IMAGE, IMAGE_ID, TOWER

WINDOWED, GLOBAL = "sliding_attention", "full_attention"
TEXT = {
    **DECODER_DEFAULTS,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 100,
    "final_logit_softcapping": 4.0,
}
# As E2B and E4B: embeddings for each layer, and last layers that read the others' caches.
SMALL_KIND = {
    "num_hidden_layers": 5,
    "layer_types": [WINDOWED, WINDOWED, GLOBAL, WINDOWED, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 384,
}
# As 31B: global layers with fewer KV heads and no values of their own, and two-way images.
LARGE_KIND = {
    "num_hidden_layers": 3,
    "layer_types": [WINDOWED, WINDOWED, GLOBAL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
# As 26B-A4B.
WITH_EXPERTS = {
    **LARGE_KIND,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
MARKS = {"boi": 301, "eoi": 302, "audio": 303, "boa": 304, "eoa": 305}


def save_gemma_text(folder, **text):
    config = transformers.Gemma4TextConfig(**{**TEXT, **text})
    _save(folder, transformers.AutoModelForCausalLM, config)
    save_tokenizer(folder)
    return str(folder)


def save_gemma(folder, **text):
    """An image takes up to 70 tokens. As in the published ones, the small kind also has audio."""
    save_tokenizer(folder)
    named = {f"{name}_token": f"<{token}>" for name, token in MARKS.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens={"image_token": IMAGE, **named}, pad_token="<eos>"
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(patch_size=4),
        CHAT_TEMPLATE,
    )
    processor.save_pretrained(folder)
    is_small = bool(text["hidden_size_per_layer_input"])
    tower = {**TOWER, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16}
    tower |= {"position_embedding_size": 256, "default_output_length": 70}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16}
    config = transformers.Gemma4Config(
        text_config={**TEXT, "vocab_size": len(tokenizer), **text},
        vision_config={**tower, "use_clipped_linears": is_small, "standardize": not is_small},
        audio_config=audio if is_small else None,
        image_token_id=IMAGE_ID,
        video_token_id=processor.video_token_id,
        **{f"{name}_token_id": MARKS[name] for name in ("boi", "eoi", "audio", "boa")},
    )
    _save(folder, transformers.AutoModelForImageTextToText, config)
    return str(folder)


@torch.no_grad()
def _save(folder, kind, config):
    """Norms, scalars and bounds start at values that would hide a mistake, so all are moved."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(1.5 if name.endswith("_max") else -1.5)
        elif tensor.ndim == 1 or "vision" in name:
            tensor.add_(torch.randn_like(tensor) * 0.1)
        if name.endswith("q_norm.weight"):  # scores are not scaled, so real ones are small too
            tensor.mul_(1.6 / len(tensor) ** 0.5)
    model.half().save_pretrained(folder)
