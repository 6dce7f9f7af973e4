"""What the card's calls cost: from its roofline, or from a file of measurements."""

from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path

import msgspec

from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.memory import weight_bytes
from vllm_spyre.shapes import BLOCK_SIZE

FILE_VERSION = 1
CARD_BYTES_PER_SECOND = 204.8e9
CARD_FLOPS = 98.3e12  # dense, at 16 bits


@dataclass(frozen=True)
class Costs:
    prefill_call_seconds: float
    decode_call_seconds: float
    kv_token_seconds: float  # for each padded token that a decode call reads

    def __post_init__(self) -> None:
        for name, seconds in asdict(self).items():
            if not (isfinite(seconds) and seconds >= 0):
                raise ConfigError(f"{name} is {seconds}, but must be 0 or more seconds.")

    @classmethod
    def roofline(cls, deployment: Deployment, prefill_tokens: int) -> "Costs":
        """A call reads the weights once. A prefill may need longer than that for its arithmetic."""
        read = weight_bytes(deployment) / CARD_BYTES_PER_SECOND
        flops = 2 * deployment.model.parameters * prefill_tokens / deployment.tensor_parallel
        token_bytes = deployment.block_bytes / BLOCK_SIZE
        return cls(max(read, flops / CARD_FLOPS), read, token_bytes / CARD_BYTES_PER_SECOND)

    def save(self, path: str | Path) -> None:
        contents = msgspec.json.encode({"version": FILE_VERSION, **asdict(self)})
        Path(path).write_bytes(msgspec.json.format(contents) + b"\n")

    @classmethod
    def load(cls, path: str | Path) -> "Costs":
        try:
            contents = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=dict)
            if (version := contents.pop("version", None)) != FILE_VERSION:
                raise ValueError(f'its "version" is {version}, and only {FILE_VERSION} is known')
            if unknown := contents.keys() - cls.__annotations__:
                raise ValueError(f"{', '.join(sorted(unknown))} is not one of the costs")
            return msgspec.convert(contents, cls)
        except (ValueError, msgspec.DecodeError) as error:
            raise ConfigError(f"{path} is not a costs file: {error}") from None
