"""DistilBERT: BERT with no token types, other names, and a ReLU in its classifier."""

from collections.abc import Iterator
from typing import Any, ClassVar

from vllm_spyre.models.encoder import architectures_of
from vllm_spyre.models.families.bert import Bert


class DistilBert(Bert):
    model_type = "distilbert"
    architectures = architectures_of("DistilBert")
    vllm_stand_ins: ClassVar[dict[str, str]] = {
        "DistilBertModel": "BertModel",
        "DistilBertForMaskedLM": "BertModel",
        "DistilBertForSequenceClassification": "BertForSequenceClassification",
        "DistilBertForTokenClassification": "BertForTokenClassification",
    }
    backbone_options: ClassVar[dict[str, Any]] = {}
    token_types = 0

    @property
    def intermediate_size(self) -> int:
        return int(self.config.hidden_dim)

    def classifier_layers(self, model: Any) -> list[Any]:
        from torch import nn

        if self.classifies_tokens:
            return [model.classifier]
        return [model.pre_classifier, nn.ReLU(), model.classifier]

    def objections(self) -> Iterator[str]:
        from transformers.activations import ACT2FN

        config = self.config
        yield from super().objections()
        if config.activation not in ACT2FN:
            yield f"its activation {config.activation!r} is not one of transformers'"
        if config.dim % config.n_heads:
            yield f"its n_heads of {config.n_heads} does not divide its dim of {config.dim}"
