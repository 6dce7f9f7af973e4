"""Granite Vision: LLaVA-NeXT, with a SigLIP tower and a Granite decoder."""

from typing import Any, ClassVar

from vllm_spyre.deployment import Evidence
from vllm_spyre.models.families.granite import Granite
from vllm_spyre.models.vision import Agreements, VisionModel


class GraniteVision(VisionModel):
    model_type = "llava_next"
    architectures: ClassVar[tuple[str, ...]] = ("LlavaNextForConditionalGeneration",)
    evidence = Evidence.IBM_GRAPHS
    tower_type = "siglip_vision_model"
    decoders = (Granite,)
    widens_heads = True

    def encode(self, tower: Any, **image: Any) -> Any:
        tiles, size = image["pixel_values"].float()[None], image["image_sizes"][None]
        return tower.get_image_features(pixel_values=tiles, image_sizes=size).pooler_output[0]

    def agreements(self, processor: Any) -> Agreements:
        crop, side = processor.image_processor.crop_size, self.config.vision_config.image_size
        tiles = (crop["height"], crop["width"]), (side, side)
        return super().agreements(processor) | {"size of a tile": tiles}
