"""Each family against transformers, packed on the CPU and padded on the emulator."""

import pytest
import torch
import transformers

from harness.encoders import assert_close, embedding, logits, save_encoder, text, token_logits
from harness.engines import make_llm, worker_of

# The models take 100 tokens, which is no multiple of 64. Two go to the start and end marks.
TEXTS = [text(words) for words in (1, 98, 61, 62, 63, 30, 5)] + ["11 <pad> 12"]
ONE_SHAPE = {"VLLM_SPYRE_WARMUP_PROMPT_LENS": "128", "VLLM_SPYRE_WARMUP_BATCH_SIZES": "3"}


def backbone_parameters(model):
    parameters = transformers.AutoModel.from_pretrained(model).named_parameters()
    return sum(each.numel() for name, each in parameters if not name.startswith("pooler."))


def start(model, backend):
    return make_llm(model, backend, ONE_SHAPE if backend == "emulator" else None)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("BertModel", "eager"),
        ("RobertaModel", "emulator"),
        ("RobertaForMaskedLM", "eager"),
        ("XLMRobertaModel", "cpu"),
        ("XLMRobertaForMaskedLM", "eager"),
        ("BertForMaskedLM", "cpu"),
        ("BertForMaskedLM", "emulator"),
        ("DistilBertForMaskedLM", "cpu"),
        ("DistilBertModel", "emulator"),
        ("MPNetForMaskedLM", "cpu"),
        ("MPNetModel", "emulator"),
        ("ModernBertForMaskedLM", "cpu"),
        ("ModernBertModel", "emulator"),
    ],
)
def test_embeddings(tmp_path, architecture, backend):
    model = save_encoder(tmp_path, architecture)
    llm = start(model, backend)
    expected = torch.stack([embedding(model, words) for words in TEXTS])
    assert_close([out.outputs.embedding for out in llm.embed(TEXTS, use_tqdm=False)], expected)
    assert_close(llm.embed(TEXTS[0], use_tqdm=False)[0].outputs.embedding, expected[0])
    assert llm.model_config.max_model_len == 100
    assert worker_of(llm).probe_forward() is None
    assert worker_of(llm).deployment.model.parameters == backbone_parameters(model)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("BertForSequenceClassification", "emulator"),
        ("BertForSequenceClassification", "eager"),
        ("XLMRobertaForSequenceClassification", "emulator"),
        ("DistilBertForSequenceClassification", "eager"),
        ("MPNetForSequenceClassification", "cpu"),
        ("ModernBertForSequenceClassification", "emulator"),
    ],
)
def test_scores(tmp_path, architecture, backend):
    model = save_encoder(tmp_path, architecture, num_labels=1)
    query, passages = text(7), [text(words) for words in (1, 90, 53, 54, 55)]
    outputs = start(model, backend).score(query, passages, use_tqdm=False)
    expected = torch.cat([logits(model, query, passage) for passage in passages]).sigmoid()
    assert expected.std() > 0.01
    assert_close([output.outputs.score for output in outputs], expected)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("RobertaForSequenceClassification", {}),
        (
            "DistilBertForSequenceClassification",
            {"activation": "relu", "sinusoidal_pos_embds": True, "pad_token_id": None},
        ),
        ("ModernBertForSequenceClassification", {"classifier_pooling": "mean"}),
    ],
)
def test_classes(tmp_path, architecture, config):
    model = save_encoder(tmp_path, architecture, num_labels=3, **config)
    outputs = start(model, "cpu").classify(TEXTS, use_tqdm=False)
    expected = torch.stack([logits(model, words) for words in TEXTS]).softmax(-1)
    assert_close([output.outputs.probs for output in outputs], expected)


def test_a_chunked_feed_forward_takes_any_length(tmp_path):
    model = save_encoder(tmp_path, "DistilBertModel")
    llm = make_llm(model, "eager", hf_overrides={"chunk_size_feed_forward": 16})
    (output,) = llm.embed(text(5), use_tqdm=False)
    assert_close(output.outputs.embedding, embedding(model, text(5)))


def test_a_reranker_of_8192_positions_starts_and_scores(tmp_path):
    model = save_encoder(tmp_path, "XLMRobertaForSequenceClassification", 8192, num_labels=1)
    query, passages = text(7), [text(8182), text(3)]
    outputs = make_llm(model, "cpu").score(query, passages, use_tqdm=False)
    assert len(outputs[0].prompt_token_ids) == 8192
    expected = torch.cat([logits(model, query, passage) for passage in passages]).sigmoid()
    assert_close([output.outputs.score for output in outputs], expected)


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("BertForTokenClassification", "cpu"),
        ("BertForTokenClassification", "emulator"),
        ("XLMRobertaForTokenClassification", "eager"),
        ("DistilBertForTokenClassification", "cpu"),
        ("MPNetForTokenClassification", "eager"),
        ("ModernBertForTokenClassification", "cpu"),
    ],
)
def test_token_classes(tmp_path, architecture, backend):
    model = save_encoder(tmp_path, architecture, num_labels=5)
    outputs = start(model, backend).encode(TEXTS, pooling_task="token_classify", use_tqdm=False)
    for words, output in zip(TEXTS, outputs, strict=True):
        assert_close(output.outputs.data, token_logits(model, words).softmax(-1))


def test_modernbert_takes_8192_tokens(tmp_path):
    model = save_encoder(tmp_path, "ModernBertForTokenClassification", 8192, num_labels=5)
    texts = [text(8190), text(300)]
    outputs = make_llm(model, "cpu").encode(texts, pooling_task="token_classify", use_tqdm=False)
    for words, output in zip(texts, outputs, strict=True):
        assert_close(output.outputs.data, token_logits(model, words).softmax(-1))
