"""Known-good limits for each model and card count. Models are matched by size, never by name."""

from pathlib import Path
from typing import Annotated, Literal, get_type_hints

import msgspec
import yaml

from vllm_spyre.deployment import ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.shapes import StaticShape

logger = get_logger(__name__)

BUILT_IN = Path(__file__).with_name("profiles.yaml")

Positive = Annotated[int, msgspec.Meta(gt=0)]


class _Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ContinuousEntry(_Record, frozen=True):
    cards: Positive
    max_model_len: Positive
    max_batch: Positive
    max_volume: Positive | None = None
    num_blocks: Positive | None = None
    variables: dict[str, str | int] = {}


class StaticEntry(_Record, frozen=True):
    cards: Positive
    prompt_len: Positive
    batch_size: Positive
    new_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    variables: dict[str, str | int] = {}

    @property
    def shape(self) -> StaticShape:
        return StaticShape(self.prompt_len, self.new_tokens, self.batch_size)


class Profile(_Record, frozen=True):
    name: str
    match: Annotated[dict[str, str | int | bool], msgspec.Meta(min_length=1)]
    continuous: tuple[ContinuousEntry, ...] = ()
    static: tuple[StaticEntry, ...] = ()

    def __post_init__(self) -> None:
        types = get_type_hints(ModelSpec)
        if unknown := self.match.keys() - types:
            raise ValueError(f"cannot match on {sorted(unknown)}; use {', '.join(types)}")
        for name, value in self.match.items():
            try:
                msgspec.convert(value, types[name])
            except msgspec.ValidationError as error:
                raise ValueError(f"`{name}: {value!r}` can match no model: {error}") from None

    def matches(self, model: ModelSpec) -> bool:
        return all(getattr(model, name) == value for name, value in self.match.items())


class _ProfileFile(_Record, frozen=True):
    version: Literal[1]
    profiles: tuple[Profile, ...]


def read_profiles(path: Path) -> tuple[Profile, ...]:
    try:
        return msgspec.convert(yaml.safe_load(path.read_bytes()), _ProfileFile).profiles
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise ConfigError(
            f"The profile file {path} (VLLM_SPYRE_MODEL_CONFIG_FILE) cannot be used: {error}. "
            f"It needs `version: 1` and a list of `profiles`, as in {BUILT_IN}."
        ) from None


def find_profile(model: ModelSpec, user_file: str | None = None) -> Profile | None:
    users = read_profiles(Path(user_file).expanduser()) if user_file else ()
    if users and not any(profile.matches(model) for profile in users):
        actual = {name: getattr(model, name) for profile in users for name in profile.match}
        logger.warning("No profile in %s matches this model, which has %s.", user_file, actual)
    return next((p for p in (*users, *read_profiles(BUILT_IN)) if p.matches(model)), None)
