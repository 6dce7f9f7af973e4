"""Tiny seeded encoders, and what transformers makes of their inputs."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCAB_SIZE = 300
DEFAULTS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,  # wide enough that a wrong position or type changes the result
    "position_embedding_type": "absolute",
    "pad_token_id": 1,
}
# Its second layer has the window.
MODERN = {"num_hidden_layers": 2, "local_attention": 16}
MODERN |= dict.fromkeys(("bos_token_id", "cls_token_id"), 0)
MODERN |= dict.fromkeys(("eos_token_id", "sep_token_id"), 2)


def encoder_config(architecture, length=100, **config):
    kind = getattr(transformers, architecture).config_class
    is_bert = architecture.startswith("Bert")
    family = {
        "max_position_embeddings": length if is_bert else length + 2,
        "type_vocab_size": 2 if is_bert else 1,
    }
    if architecture.startswith("ModernBert"):
        family = {**MODERN, "max_position_embeddings": length}
    if architecture.startswith("DistilBert"):
        family = {"hidden_dim": 48, "max_position_embeddings": length}
    return kind(**{**DEFAULTS, **family, "architectures": [architecture], **config})


def save_encoder(folder, architecture, length=100, **config):
    """Stored in fp16, so that every back end holds the very same weights."""
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(encoder_config(architecture, length, **config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which hides mistakes
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.half().save_pretrained(folder)
    _save_tokenizer(folder, types=architecture.startswith(("Bert", "DistilBert")))
    return str(folder)


def _save_tokenizer(folder, types):
    """Each number is one token, with that id."""
    words = ["<s>", "<pad>", "</s>", "<unknown word>", *map(str, range(4, VOCAB_SIZE))]
    tokenizer = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown word>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"] + ["token_type_ids"] * types,
    ).save_pretrained(folder)


def text(words, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + words)
    return " ".join(map(str, torch.randint(10, VOCAB_SIZE, (words,), generator=generator).tolist()))


@cache
def _reference(kind, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer, kind.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def hidden_states(model, words, **options):
    tokenizer, encoder = _reference(transformers.AutoModel, model)
    return encoder(**tokenizer(words, return_tensors="pt", **options)).last_hidden_state[0]


def embedding(model, words, **options):
    """sentence-transformers' default, which test_library_defaults.py holds to the library."""
    return hidden_states(model, words, **options).mean(0)


@torch.no_grad()
def logits(model, *texts, **options):
    tokenizer, classifier = _reference(transformers.AutoModelForSequenceClassification, model)
    return classifier(**tokenizer(*texts, return_tensors="pt", **options)).logits[0]


@torch.no_grad()
def token_logits(model, words):
    tokenizer, classifier = _reference(transformers.AutoModelForTokenClassification, model)
    return classifier(**tokenizer(words, return_tensors="pt")).logits[0]


def assert_close(actual, expected, atol=0.003):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=atol, rtol=0)
