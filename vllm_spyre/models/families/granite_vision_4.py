"""Granite Vision 4.1: Q-Formers read SigLIP at several depths, each for one layer of a Granite."""

import re
from collections.abc import Iterator
from typing import Any

from vllm_spyre.deployment import Evidence
from vllm_spyre.models.families.granite import Granite
from vllm_spyre.models.families.granite_vision import GraniteVision
from vllm_spyre.models.vision import Agreements

CORNERS = 4  # of each square of 2 x 2 patches. A spatial projector starts from one of them


class GraniteVision4(GraniteVision):
    model_type = "granite4_vision"
    architectures = ("Granite4VisionForConditionalGeneration",)
    evidence = Evidence.IBM_OPERATORS
    widens_heads = False

    @property
    def decoder_type(self) -> str:
        """transformers saves this model's Granite under a name of its own."""
        stated = super().decoder_type
        return Granite.model_type if stated == "granite4_vision_text" else stated

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        pairs = self.config.deepstack_layer_map
        return (*(layer for _, layer in pairs), *self.config.spatial_target_layers)

    def encode(self, tower: Any, **image: Any) -> Any:
        import torch

        tiles, size = image["pixel_values"].float()[None], image["image_sizes"][None]
        levels = tower.get_image_features(pixel_values=tiles, image_sizes=size).deepstack_features
        return torch.cat([features for _, (features,) in levels], dim=-1)

    def agreements(self, processor: Any) -> Agreements:
        ours, theirs = (
            sorted(map(tuple, each.image_grid_pinpoints))
            for each in (self.config, processor.image_processor)
        )
        return super().agreements(processor) | {"image_grid_pinpoints": (theirs, ours)}

    def objections(self) -> Iterator[str]:
        if not type(self.config).__module__.startswith("transformers."):
            yield "its config was read by the repository's own code (remove --trust-remote-code)"
        elif faults := list(super().objections()):
            yield from faults
        elif not self.config.deepstack_layer_map:
            yield "it has no deepstack_layer_map"
        else:
            yield from self._layer_objections()
            yield from self._projector_objections()

    def _layer_objections(self) -> Iterator[str]:
        config, targets = self.config, self.deepstack_layers
        layers = config.text_config.num_hidden_layers
        if len(set(targets) & set(range(layers))) < len(targets):
            yield (
                f"its deepstack_layer_map and spatial_target_layers lead to layers {list(targets)}"
                f", which must all differ and lie between 0 and {layers - 1}"
            )
        if len(config.spatial_target_layers) > CORNERS:
            yield f"it has more than {CORNERS} spatial_target_layers"
        states = config.vision_config.num_hidden_layers + 1  # the first is the patches' embeddings
        for source in (*(s for s, _ in config.deepstack_layer_map), config.spatial_vision_layer):
            if not -states <= source < states:
                yield f"it reads layer {source} of a tower that has {states - 1}"

    def _projector_objections(self) -> Iterator[str]:
        config, rate = self.config, self.config.downsample_rate
        if config.vision_feature_select_strategy != "full":
            yield "its vision_feature_select_strategy drops a class token, and SigLIP has none"
        side = config.vision_config.image_size // config.vision_config.patch_size
        sides = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", rate or "")
        if not sides or side % int(sides[2]):
            yield f"its downsample_rate {rate!r} is not N/M, for an M that divides {side} patches"
        elif config.spatial_target_layers and 2 * int(sides[1]) != int(sides[2]):
            yield f"its downsample_rate {rate!r} is not a half, as spatial_target_layers need"
