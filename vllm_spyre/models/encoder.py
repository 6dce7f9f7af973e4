"""What a family of pooling models declares. transformers runs these, as in IBM's plugin."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from vllm_spyre.deployment import ModelSpec
from vllm_spyre.models.alternatives import job_of
from vllm_spyre.models.family import Family
from vllm_spyre.models.quantization import stated_quantization

# In a pooling request's extra_kwargs: where the tokens of type 1 start and stop.
TOKEN_TYPES = "compressed_token_type_ids"
# There, and in one of vLLM's text prompts: which of an embedder's prompts the text is given.
PROMPT_NAME = "prompt_name"
KINDS = ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")


def architectures_of(stem: str) -> tuple[str, ...]:
    """BertModel, BertForMaskedLM and so on, for the stem "Bert"."""
    return tuple(stem + kind for kind in KINDS)


class Encoder(Family):
    # Architectures that vLLM lacks or serves otherwise, each with one of its own that it is like.
    vllm_stand_ins: ClassVar[dict[str, str]] = {}
    backbone_options: ClassVar[dict[str, Any]] = {}  # for transformers' AutoModel
    packs_inputs: ClassVar[bool] = True  # which needs transformers' attention interface

    @property
    def first_position(self) -> int:
        """If it is not 0, pad tokens are not counted."""
        return 0

    @property
    def intermediate_size(self) -> int:
        return int(self.config.intermediate_size)

    @property
    @abstractmethod
    def backbone_parameters(self) -> int: ...

    @abstractmethod
    def classifier_layers(self, model: Any) -> list[Any]:
        """Those of transformers' model that turn one vector, pooled or a token's, into logits."""

    @property
    def classifier_pooling(self) -> str:
        """As vLLM names it."""
        return "CLS"

    @property
    def skipped_token(self) -> int | None:
        """A classifier that reads the last token takes the last that is not this."""
        return None

    @property
    def job(self) -> str | None:  # type: ignore[override]
        return job_of(self.config.to_dict() | {"architectures": [self.architecture]}, pools=True)

    @property
    def is_classifier(self) -> bool:
        return self.architecture.endswith("ForSequenceClassification")

    @property
    def classifies_tokens(self) -> bool:
        return self.architecture.endswith("ForTokenClassification")

    @property
    def model_class(self) -> Any:
        """The one of transformers' that holds all that is served."""
        import transformers

        if self.classifies_tokens:
            return transformers.AutoModelForTokenClassification
        if self.is_classifier:
            return transformers.AutoModelForSequenceClassification
        return transformers.AutoModel

    @property
    def takes_token_types(self) -> bool:
        """Whether the model tells the two texts of a pair apart by their token types."""
        return False

    def objections(self) -> Iterator[str]:
        if stated_quantization(self.config):
            yield "it is quantised, and a pooling model's weights must not be"

    def spec(self) -> ModelSpec:
        config = self.config
        return ModelSpec(
            architecture=self.architecture,
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=self.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_size=config.hidden_size // config.num_attention_heads,
            vocab_size=config.vocab_size,
            parameters=self.backbone_parameters,
            checkpoint_dtype=self.checkpoint_dtype,
            pad_id=config.pad_token_id or 0,
            longest_input=config.max_position_embeddings - self.first_position,
            is_classifier=self.is_classifier,
            packs_inputs=self.packs_inputs,
            evidence=self.evidence,
        )
