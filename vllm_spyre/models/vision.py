"""What a family of vision models declares: a tower of transformers', and a decoder that we know."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from vllm_spyre.deployment import Evidence, ModelSpec
from vllm_spyre.models.alternatives import IMAGES
from vllm_spyre.models.decoder import Decoder
from vllm_spyre.models.family import Family
from vllm_spyre.models.quantization import stated_quantization

DECODER_PREFIX = "language_model."  # of the keys that are not the tower's
Agreements = dict[str, tuple[object, object]]


class VisionModel(Family):
    tower_type: ClassVar[str]
    decoders: ClassVar[tuple[type[Decoder], ...]]
    decoder_module: ClassVar[str] = "language_model"  # in transformers' model
    widens_heads: ClassVar[bool] = False  # whether IBM's plugin does so
    writes_special_tokens: ClassVar[bool] = False  # as a part of its answers
    unused_modules: ClassVar[tuple[str, ...]] = ()  # of a checkpoint, such as those for audio
    refused_inputs: ClassVar[tuple[str, ...]] = ()  # those that it takes beside text and images
    job = IMAGES

    @abstractmethod
    def encode(self, tower: Any, **image: Any) -> Any:
        """One image, as vLLM's processor left it, to a tensor of [embeddings, width].

        The width is the hidden size, or that for each of `deepstack_layers` in turn.
        """

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        """The layers before which an image is added. With none, it takes its tokens' place."""
        return ()

    @property
    def decoder_type(self) -> str:
        return str(self.config.text_config.model_type)

    def agreements(self, processor: Any) -> Agreements:
        """Each thing that the processor and the config both state, with the value of each."""
        return {"image token": (processor.image_token_id, self.config.image_token_id)}

    @cached_property
    def decoder(self) -> Decoder:
        """It gets what a checkpoint may state only at its top level."""
        outer, config = self.config, copy.copy(self.config.text_config)
        config.architectures = None
        config.dtype = outer.dtype or config.dtype
        config.tie_word_embeddings = outer.tie_word_embeddings or config.tie_word_embeddings
        if quantization := stated_quantization(outer):
            config.quantization_config = quantization
        decoder = next(d for d in self.decoders if d.model_type == self.decoder_type)(config)
        decoder.key_prefix, decoder.takes_embeddings = DECODER_PREFIX, True
        return decoder

    def build_tower(self) -> Any:
        """transformers' own model in fp32, less its language model."""
        from transformers import AutoModel

        config = copy.deepcopy(self.config)
        # The constructor insists on a language model, so it gets one with nothing in it.
        config.text_config.update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        model = AutoModel.from_config(config, dtype="float32")
        delattr(model, self.decoder_module)
        return model

    def objections(self) -> Iterator[str]:
        tower, decoder = self.config.vision_config.model_type, self.decoder_type
        known = [kind.model_type for kind in self.decoders]
        if tower != self.tower_type or decoder not in known:
            yield f"it is {tower} with {decoder}, not {self.tower_type} with {' or '.join(known)}"
        else:
            yield from self.decoder.objections()

    def spec(self) -> ModelSpec:
        import torch

        with torch.device("meta"):
            tower = self.build_tower()
        return replace(
            self.decoder.spec(),
            architecture=self.architecture,
            tower_parameters=tower.num_parameters(),
            takes_images=True,
            deepstack_layers=self.deepstack_layers,
            widens_heads=self.widens_heads,
            evidence=max(self.evidence, self.decoder.evidence, key=list(Evidence).index),
        )
