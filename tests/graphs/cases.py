"""One tiny checkpoint for each kind of graph, and what the installed plugin compiles for it."""

import hashlib
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from vllm import LLM

from harness.encoders import save_encoder
from harness.tiny_models import DENSE_GRANITE_4, GRANITE, save_decoder, save_fp8
from harness.vision import (
    MINISTRAL_3,
    rewrite_weights,
    save_docling,
    save_granite_vision,
    save_granite_vision_4,
    save_mistral_3,
)

DIGESTS = Path(__file__).with_name("digests.json")
RECORDER = Path(__file__).with_name("recorder")
DECODER = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128}
# Both plugins read this spelling.
SENDNN = {"SENDNN_INFERENCE_DYNAMO_BACKEND": "sendnn", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
SHAPE = {"SENDNN_INFERENCE_WARMUP_PROMPT_LENS": "64", "SENDNN_INFERENCE_WARMUP_BATCH_SIZES": "4"}

ONE_LAYER = {"num_hidden_layers": 1, "intermediate_size": 256}
decoder = partial(save_decoder, dtype=torch.bfloat16, **ONE_LAYER)
granite = partial(decoder, model_type="granite", tie_word_embeddings=True, **GRANITE)


def granite_fp8(folder):
    return save_fp8(granite(folder / "source"), folder, scales=torch.bfloat16)[0]


def granite_swa(folder):
    """Made from a Granite, since the transformers of IBM's plugin has no such model."""
    granite(folder, num_hidden_layers=2)
    sinks = {f"model.layers.{layer}.self_attn.sinks": torch.ones(4) for layer in range(2)}
    rewrite_weights(folder, lambda weights: weights | sinks)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "granite_swa", "architectures": ["GraniteSWAForCausalLM"]}
    config |= {"sliding_window": 128, "layer_types": ["full_attention", "sliding_attention"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def reranker(folder):
    save_encoder(folder, "XLMRobertaForSequenceClassification", num_labels=1)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("float16", "float32"))
    return str(folder)


def encoder(architecture):
    return partial(save_encoder, architecture=architecture)


ENCODERS = {
    "roberta": encoder("RobertaModel"),
    "reranker": reranker,
    "bert": encoder("BertModel"),
    "distilbert": encoder("DistilBertModel"),
    "mpnet": encoder("MPNetModel"),
    "modernbert": encoder("ModernBertModel"),
    "qwen3_embedder": partial(decoder, model_type="qwen3"),
}
CASES = {
    "granite": granite,
    "granite_heads_of_64": partial(granite, hidden_size=256),
    "granite_widened": partial(granite, hidden_size=256),
    "granite_4": partial(
        decoder,
        **{**DENSE_GRANITE_4, "layer_types": ["attention"], "shared_intermediate_size": 256},
        vocab_size=100352,
        tie_word_embeddings=True,
    ),
    "granite_fp8": granite_fp8,
    "granite_moe": partial(decoder, model_type="granitemoe", **GRANITE),
    "granite_swa": granite_swa,
    "granite_with_adapters": granite,
    "llama": decoder,
    "mistral": partial(decoder, model_type="mistral", sliding_window=None),
    "mistral_beyond_its_window": partial(decoder, model_type="mistral", sliding_window=128),
    "qwen2": partial(decoder, model_type="qwen2"),
    "qwen3": partial(decoder, model_type="qwen3"),
    "phi3": partial(decoder, model_type="phi3"),
    "gpt_bigcode": partial(decoder, model_type="gpt_bigcode"),
    "docling": partial(save_docling, **ONE_LAYER),
    "granite_vision": save_granite_vision,
    "granite_vision_4": save_granite_vision_4,
    "mistral_3": partial(save_mistral_3, **ONE_LAYER),
    "ministral_3": partial(save_mistral_3, **ONE_LAYER, **MINISTRAL_3),
    **ENCODERS,
}


def flags_of(case, model):
    if case == "granite_with_adapters":
        from harness.adapters import save_unlike_adapters  # IBM's plugin has no peft

        named = save_unlike_adapters(model, Path(model, "adapters"))
        return {**DECODER, "enable_lora": True, "additional_config": {"lora_modules": named}}
    return {"runner": "pooling"} if case in ENCODERS else DECODER


def variables_of(case):
    if case == "granite_heads_of_64":  # as IBM's plugin leaves them
        return {"VLLM_SPYRE_WIDEN_HEADS": "0"}
    if case == "granite_moe":
        return {"VLLM_SPYRE_MASKED_EXPERTS": "1"}
    return SHAPE if case in ENCODERS else {}


def trace(case, model, **flags):
    """The compiler's variables, and each graph's inputs and operators, as lines of text."""
    with (
        mock.patch.dict(os.environ, SENDNN | variables_of(case)),
        mock.patch.object(sys, "path", [str(RECORDER), *sys.path]),
    ):
        try:
            LLM(model, **flags_of(case, model), **flags)
        except BaseException as error:
            if type(error).__name__ != "Traced":
                raise
            return error.args[0]
        finally:
            sys.modules.pop("torch_sendnn", None)
    raise AssertionError("the engine started without a warm-up")


def digest(listing):
    return hashlib.sha256("\n".join(listing).encode()).hexdigest()[:16]
