"""BERT, which RoBERTa, MPNet and DistilBERT vary."""

from collections.abc import Iterator
from typing import Any, ClassVar

from vllm_spyre.deployment import Evidence
from vllm_spyre.models.encoder import Encoder, architectures_of


class Bert(Encoder):
    model_type = "bert"
    architectures = architectures_of("Bert")
    vllm_stand_ins: ClassVar[dict[str, str]] = {"BertForMaskedLM": "BertModel"}
    backbone_options: ClassVar[dict[str, Any]] = {"add_pooling_layer": False}
    evidence = Evidence.IBM_OPERATORS

    @property
    def takes_token_types(self) -> bool:
        return self.is_classifier and self.token_types > 1

    @property
    def token_types(self) -> int:
        return int(self.config.type_vocab_size)

    @property
    def backbone_parameters(self) -> int:
        config = self.config
        hidden, inner = config.hidden_size, self.intermediate_size
        norm = 2 * hidden
        tables = config.vocab_size + config.max_position_embeddings + self.token_types
        attention = 4 * hidden * (hidden + 1) + norm
        mlp = 2 * hidden * inner + inner + hidden + norm
        return int(tables * hidden + norm + config.num_hidden_layers * (attention + mlp))

    def classifier_layers(self, model: Any) -> list[Any]:
        if self.classifies_tokens:
            return [model.classifier]
        return [model.bert.pooler.dense, model.bert.pooler.activation, model.classifier]

    def objections(self) -> Iterator[str]:
        config = self.config
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            yield f"its position_embedding_type is {kind!r}, not 'absolute'"
        for field in ("is_decoder", "is_causal", "add_cross_attention"):
            if getattr(config, field, False):
                yield f"it is set up as a decoder ({field})"
        yield from super().objections()
