"""An adapter's config, as PEFT reads it. Import this only when there is an adapter."""

import math
import re
from copy import copy
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.constants import (
    EMBEDDING_LAYER_NAMES,
    INCLUDE_LINEAR_LAYERS_SHORTHAND,
    TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING,
)
from peft.utils.other import get_pattern_key

from vllm_spyre.errors import ConfigError
from vllm_spyre.models.loading.small_files import JsonObject, read_json

MERGE = "Merge it with PEFT's merge_and_unload(), and serve the result."
CONVERT = "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
# Options with which PEFT computes more than W + scale x B x A. Each has its advice, if any.
REFUSED_OPTIONS = {
    "arrow_config": "It chooses among adapters for each token, so it cannot be merged either.",
    "lora_bias": "PEFT's merge_and_unload() can merge it only into layers that have a bias.",
    **dict.fromkeys(("use_dora", "use_bdlora", "kasa_config", "layer_replication"), MERGE),
    **dict.fromkeys(("trainable_token_indices", "target_parameters"), MERGE),
}
# These change the base weights whenever PEFT loads the adapter.
REFUSED_INITS = {"pissa": MERGE, "olora": MERGE, "loftq": MERGE, "corda": CONVERT, "astra": CONVERT}
MERGEABLE_METHODS = ("ADALORA", "BOFT", "IA3", "LOHA", "LOKR", "OFT", "VERA")
CLASSIFIERS = ("SEQ_CLS", "TOKEN_CLS")
EVERY_LINEAR = r"(?!(.*\.)?(embed_tokens|wte|wpe|lm_head)$).*"


class _Types(msgspec.Struct):
    """PEFT checks none of these until it uses them."""

    r: float = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, float] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    base_model_name_or_path: str | None = None
    alora_invocation_tokens: list[int] | None = None


class AdapterConfig:
    """Refuses all but plain or activated LoRA. Modules are named as transformers names them."""

    def __init__(self, folder: Path, model_type: str | None) -> None:
        stored = read_json(file := folder / "adapter_config.json", JsonObject)
        self._folder = folder
        self._refuse_other_methods(stored)
        # PEFT drops the keys that it does not know, such as a trainer's own.
        known = {field.name for field in fields(LoraConfig)} - {"runtime_config"}
        try:
            msgspec.convert(stored, _Types)
            self._peft = peft = LoraConfig(**{key: stored[key] for key in known & stored.keys()})
            for pattern in (*(peft.rank_pattern or ()), *(peft.alpha_pattern or ())):
                re.compile(f"({pattern})")
            self._matched = matched = copy(peft)
            if peft.target_modules is None:
                usual: dict[Any, Any] = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
                matched.target_modules = usual.get(model_type, EVERY_LINEAR)
            elif str(peft.target_modules).lower() == INCLUDE_LINEAR_LAYERS_SHORTHAND:
                matched.target_modules = EVERY_LINEAR
        except (ValueError, TypeError, re.error) as error:
            raise ConfigError(
                f"{file} is damaged ({error}). Correct it, or copy it again."
            ) from None
        self.base: str | None = peft.base_model_name_or_path
        self.invocation = self._read_invocation(stored)

    def targets(self, module: str) -> bool:
        try:
            return bool(check_target_module_exists(self._matched, module))
        except re.error as error:
            raise ConfigError(
                f"A pattern in the config in {self._folder} is damaged ({error}). Correct it."
            ) from None

    def copies(self, module: str) -> bool:
        """Whether PEFT gives the adapter its own copy of the module."""
        return module.endswith(tuple(self._peft.modules_to_save or ()))

    @property
    def ties_copies(self) -> bool:
        """Whether a tied head shares the adapter's copy of the embedding."""
        return self._peft.ensure_weight_tying and _name_embeddings(self._peft.modules_to_save)

    @property
    def ties_factors(self) -> bool:
        """Whether a tied head shares the embedding's factors, whichever of them is targeted."""
        asked = self._peft.ensure_weight_tying and not self.ties_copies
        return asked and _name_embeddings(self._peft.target_modules)

    def rank(self, module: str) -> int:
        return int(_setting(self._peft.rank_pattern, module, self._peft.r))

    def scale(self, module: str) -> float:
        alpha = _setting(self._peft.alpha_pattern, module, self._peft.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._peft.use_rslora else rank)

    def refusal(self, reason: str, advice: str = MERGE) -> ConfigError:
        message = f"The adapter in {self._folder} cannot be served: {reason}. {advice}"
        return ConfigError(message.strip())

    def _read_invocation(self, stored: JsonObject) -> tuple[int, ...]:
        if (tokens := self._peft.alora_invocation_tokens) is None:
            # IBM's first library wrote this. PEFT drops it, and would adapt every token.
            if stored.get("invocation_string"):
                raise self.refusal(
                    "it is an activated LoRA in the old form, with an invocation_string",
                    "Add alora_invocation_tokens to its adapter_config.json, with what the base "
                    "model's tokenizer gives for encode(string, add_special_tokens=False).",
                )
            return ()
        if not tokens:
            raise self.refusal(
                "its alora_invocation_tokens are empty",
                "Give the token ids of its invocation, or null for an ordinary adapter.",
            )
        if self._peft.task_type != "CAUSAL_LM":
            raise self.refusal(
                "it has alora_invocation_tokens, which PEFT follows only for a causal model",
                'Set "task_type": "CAUSAL_LM" in its config.',
            )
        return tuple(tokens)

    def _refuse_other_methods(self, stored: JsonObject) -> None:
        if (method := stored.get("peft_type", "LORA")) != "LORA":
            advice = MERGE if method in MERGEABLE_METHODS else ""
            raise self.refusal(f"its peft_type is {method}, and only LORA is served", advice)
        for option, advice in REFUSED_OPTIONS.items():
            if stored.get(option):
                raise self.refusal(f"it uses {option}", advice)
        init = str(stored.get("init_lora_weights"))
        if advice := REFUSED_INITS.get(init.lower().partition("_")[0], ""):
            raise self.refusal(f"init_lora_weights={init} changes the base weights too", advice)
        if (task := stored.get("task_type")) in CLASSIFIERS:
            raise self.refusal(f"its task_type {task} makes the model a classifier")


def _name_embeddings(modules: set[str] | list[str] | str | None) -> bool:
    if isinstance(modules, str):
        return any(re.fullmatch(modules, name) for name in EMBEDDING_LAYER_NAMES)
    return any(name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES for name in modules or ())


def _setting(patterns: dict[str, float] | None, module: str, default: float) -> float:
    patterns = patterns or {}
    return patterns.get(get_pattern_key(list(patterns), module), default)
