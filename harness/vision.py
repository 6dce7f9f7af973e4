"""Tiny seeded vision checkpoints with real processors, and transformers' answers for them."""

import base64
import io
import json
from functools import cache
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from harness.tiny_models import DECODER_DEFAULTS, GRANITE, VOCAB_SIZE, save_tokenizer

# The tiny tokenizer names its spare tokens by their ids.
IMAGE_ID, IMAGE, BREAK, END = 300, "<300>", "<301>", "<302>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}" + IMAGE + "{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "patch_size": 4,
}
MINISTRAL_3 = {
    "model_type": "ministral3",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def save_granite_vision(folder):
    """As granite-vision-3.2-2b: SigLIP, features from several layers, tied, with 64-wide heads."""
    grids = [[24, 48], [48, 24], [48, 48], [72, 72]]
    text = {**DECODER_DEFAULTS, **GRANITE, "model_type": "granite", "tie_word_embeddings": True}
    text |= {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.LlavaNextConfig(
        text_config=text,
        vision_config={**TOWER, "model_type": "siglip_vision_model", "image_size": 24},
        image_token_index=IMAGE_ID,
        image_grid_pinpoints=grids,
        vision_feature_layer=[-3, -1],
        vision_feature_select_strategy="full",
        tie_word_embeddings=True,
    )
    tile = {"height": 24, "width": 24}
    images = transformers.LlavaNextImageProcessor(
        size=tile, crop_size=tile, image_grid_pinpoints=grids
    )
    transformers.LlavaNextProcessor(
        images, _tokenizer(folder), 4, "full", CHAT_TEMPLATE, IMAGE
    ).save_pretrained(folder)
    _save_model(folder, config)
    # The published checkpoints have SigLIP's keys as transformers 4 named them.
    old = ("vision_tower.", "vision_tower.vision_model.")
    rewrite_weights(folder, lambda weights: {k.replace(*old): v for k, v in weights.items()})
    return str(folder)


def save_granite_vision_4(folder):
    """As granite-vision-4.1-4b: features for the first layer, the last and others, out of order."""
    grids = [[32, 32], [32, 64], [64, 32], [96, 160]]
    text = {**DECODER_DEFAULTS, **GRANITE, "num_hidden_layers": 4, "tie_word_embeddings": True}
    tower = {**TOWER, "model_type": "siglip_vision_model", "hidden_size": 64, "image_size": 32}
    qformer = {"num_hidden_layers": 1, "intermediate_size": 48, "cross_attention_frequency": 1}
    qformer |= {"hidden_size": 64, "encoder_hidden_size": 64, "num_attention_heads": 1}
    config = transformers.Granite4VisionConfig(
        text_config=text,
        vision_config=tower,
        qformer_config=qformer,
        image_token_index=IMAGE_ID,
        image_grid_pinpoints=grids,
        vision_feature_select_strategy="full",
        downsample_rate="2/4",
        deepstack_layer_map=[[-3, 1], [-1, 0]],
        spatial_target_layers=[3],
        tie_word_embeddings=True,
    )
    tile = {"height": 32, "width": 32}
    images = transformers.LlavaNextImageProcessor(
        size=tile, crop_size=tile, image_grid_pinpoints=grids
    )
    transformers.Granite4VisionProcessor(
        images, _tokenizer(folder), 4, "full", CHAT_TEMPLATE, IMAGE, downsample_rate="2/4"
    ).save_pretrained(folder)
    _save_model(folder, config)
    # IBM's checkpoint calls its decoder a Granite.
    stated = json.loads((file := Path(folder, "config.json")).read_text())
    stated["text_config"]["model_type"] = "granite"
    file.write_text(json.dumps(stated))
    return str(folder)


def save_mistral_3(folder, **text):
    """As Mistral-Small-3.1: Pixtral, merged patches, and a head that only the weights untie."""
    text = {**DECODER_DEFAULTS, "model_type": "mistral", "head_dim": 32, **text}
    config = transformers.Mistral3Config(
        text_config={**text, "sliding_window": None},
        vision_config={**TOWER, "model_type": "pixtral", "image_size": 160, "head_dim": 16},
        image_token_index=IMAGE_ID,
        tie_word_embeddings=False,
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 160}, patch_size=4)
    transformers.PixtralProcessor(
        images, _tokenizer(folder), 4, 2, CHAT_TEMPLATE, IMAGE, BREAK, END
    ).save_pretrained(folder)
    _save_model(folder, config)
    config.tie_word_embeddings = True
    config.save_pretrained(folder)
    return str(folder)


def save_docling(folder, **text):
    """As granite-docling-258M: tiles and a whole view of each image, and a tied Llama."""
    text = {**DECODER_DEFAULTS, "model_type": "llama", "tie_word_embeddings": True, **text}
    tokenizer = _tokenizer(folder)
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *rows]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer, 16, chat_template=CHAT_TEMPLATE.replace(IMAGE, "<image>")
    )
    processor.save_pretrained(folder)
    config = transformers.Idefics3Config(
        text_config={**text, "vocab_size": len(tokenizer)},
        vision_config={**TOWER, "image_size": 32},
        image_token_id=processor.image_token_id,
        pad_token_id=text["pad_token_id"],
        scale_factor=2,
        tie_word_embeddings=True,
    )
    _save_model(folder, config)
    return str(folder)


def _tokenizer(folder):
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [IMAGE, BREAK, END], "pad_token": "<eos>"}
    )
    assert len(tokenizer) == VOCAB_SIZE
    return tokenizer


def _save_model(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_decoder = "language_model" in name or "text_model" in name
            if parameter.ndim == 1 or not is_decoder:  # images must weigh in
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.half().save_pretrained(folder)


def save_decoder_adapter(model, folder, seed=0, **options):
    torch.manual_seed(seed)
    layers = r".*(language|text)_model.*\.(q|v|down)_proj"
    options = {"r": 4, "target_modules": layers, "init_lora_weights": False, **options}
    config = peft.LoraConfig(**options)
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    peft.get_peft_model(network, config).half().float().save_pretrained(folder)
    return str(folder)


def rewrite_weights(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change(load_file(file)), file, {"format": "pt"})


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def deep_copy(grey):
    return Image.fromarray(np.asarray(grey).astype("u2") * 257)


def data_url(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64," + base64.b64encode(file.getvalue()).decode()


def chat(*parts):
    """One user message, of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


@cache
def _reference(model, adapter):
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    if adapter:
        network = peft.PeftModel.from_pretrained(network, adapter)
    return transformers.AutoProcessor.from_pretrained(model), network.eval()


@torch.no_grad()
def reference_logprobs(model, parts, reply=(), adapter=None):
    """The prompt's ids, and the distribution after each token of the prompt and the reply."""
    processor, network = _reference(model, adapter)
    text = "".join(part if isinstance(part, str) else str(processor.image_token) for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    inputs = processor(text=f"user: {text}assistant: ", images=images or None, return_tensors="pt")
    prompt = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        kinds = inputs["mm_token_type_ids"]
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(reply)))
    logits = network(input_ids=torch.tensor([[*prompt, *reply]]), **inputs).logits
    # transformers' LLaVA-NeXT has a head of its own, which leaves out Granite's last step.
    if network.config.model_type == "llava_next":
        logits /= network.config.text_config.logits_scaling
    return prompt, logits[0].log_softmax(-1)


def assert_greedy(model, parts, prompt, tokens, logprobs, tolerance=0.003, adapter=None):
    expected_prompt, expected = reference_logprobs(model, parts, tokens[:-1], adapter)
    assert prompt == expected_prompt
    expected = expected[len(prompt) - 1 :]
    chosen = expected[range(len(tokens)), list(tokens)]
    torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=tolerance, rtol=0)
    assert (expected.max(-1).values - chosen).max() <= tolerance
