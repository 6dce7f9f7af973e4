"""Prepares vLLM to read a checkpoint, since its errors name no file and its guesses suit GPUs."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.models import ModelRegistry
from vllm.transformers_utils.repo_utils import resolve_revision
from vllm.transformers_utils.utils import is_cloud_storage, maybe_model_redirect

from vllm_spyre.config.checkpoint.download import Repository
from vllm_spyre.config.checkpoint.hub_cache import folder_in_an_outage
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.sentence_spec import read_pipeline
from vllm_spyre.models.loading.small_files import JsonObject, read_json
from vllm_spyre.models.registry import check_architecture, is_encoder, vllm_stand_ins

logger = get_logger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
MISTRAL_TOKENIZER = "tekken.json"
# vLLM's name for Mistral 3 when Mistral's own tokenizer lays out its images.
MISTRAL_VISION = "PixtralForConditionalGeneration"
QUANTIZATION = "spyre"
NGRAM = ("ngram", "[ngram]")  # which vLLM also takes as the name of a draft model
DRAFT_FIELDS = (
    "method",
    "model",
    "num_speculative_tokens",
    "revision",
    "max_model_len",
    "draft_load_config",
)


@register_quantization_config(QUANTIZATION)
class SpyreQuantizationConfig(QuantizationConfig):
    """Claims every quantised checkpoint. vLLM would refuse any that its GPU kernels lack."""

    @classmethod
    def override_quantization_method(cls, *_: Any, **__: Any) -> str:
        return QUANTIZATION

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SpyreQuantizationConfig":
        return cls()

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_name(self) -> str:
        return QUANTIZATION

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        """vLLM builds no layers here."""


def screen_checkpoint(args: EngineArgs) -> None:
    # vLLM writes the checkpoint's pooling into it. The user's own object may be used again.
    args.pooler_config = copy.copy(args.pooler_config)
    _register_stand_ins()
    _use_the_cache_in_an_outage(args)
    files, config_files = _open(args, args.model), _open(args, args.hf_config_path or args.model)
    if not files or not config_files or args.config_format not in ("auto", "hf", "mistral"):
        return
    if not (file := config_files.find("config.json")):
        raise _no_config(config_files)
    config = read_json(file, JsonObject)
    if isinstance(args.hf_overrides, dict):
        config |= args.hf_overrides
        pools = args.runner == "pooling" or args.convert == "embed" or files.has("modules.json")
        check_architecture(config, pools)
    if "vision_config" in config:
        for processor in filter(None, map(files.find, PROCESSOR_FILES)):
            read_json(processor, JsonObject)
    elif is_encoder(config.get("model_type")):
        read_pipeline(files)
    _use_transformers_files(args)
    tokenizer_files = files if args.tokenizer in (None, args.model) else _open(args, args.tokenizer)
    if tokenizer_files:
        _choose_tokenizer(args, config, files, tokenizer_files)


def screen_draft_model(args: EngineArgs) -> None:
    given = {
        "method": args.spec_method,
        "model": args.spec_model,
        **(args.speculative_config or {}),
    }
    asked = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    name = asked.get("model")
    if not name or name in NGRAM or asked.get("method", "draft_model") != "draft_model":
        return
    if asked.get("draft_tensor_parallel_size") == 1:
        del asked["draft_tensor_parallel_size"]
    if unserved := sorted(asked.keys() - DRAFT_FIELDS):
        raise ConfigError(
            f"A draft model on the host does not take {', '.join(unserved)}. Remove that from "
            f"--speculative-config, which takes {', '.join(DRAFT_FIELDS)}."
        )
    draft = copy.copy(args)
    draft.model, draft.revision = name, asked.get("revision")
    if folder := folder_in_an_outage(name, draft.revision, args.hf_token):
        draft.model, args.spec_model = folder, None
        args.speculative_config = {**(args.speculative_config or {}), "model": folder}
    if files := _open(draft, draft.model):
        try:
            if not (file := files.find("config.json")):
                raise ConfigError(
                    "no config.json was found. Give the folder of a whole model, or a name that is "
                    "in the cache or on a hub that can be reached."
                )
            check_architecture(read_json(file, JsonObject), False)
        except ConfigError as error:
            raise ConfigError(f"The draft model {name}: {error}") from None


@cache
def _register_stand_ins() -> None:
    """vLLM never runs these classes. It only reads their tasks and their default pooling."""
    for name, like in vllm_stand_ins().items():
        known = ModelRegistry.models[like]
        ModelRegistry.register_model(name, f"{known.module_name}:{known.class_name}")


def _use_the_cache_in_an_outage(args: EngineArgs) -> None:
    if envs.VLLM_USE_MODELSCOPE:
        return

    @cache
    def cached(name: str | None, revision: str | None) -> str | None:
        if name is None or maybe_model_redirect(name) != name:
            return None
        return folder_in_an_outage(name, revision, args.hf_token)

    tokenizer_revision = args.tokenizer_revision or args.revision
    args.tokenizer = cached(args.tokenizer, tokenizer_revision) or args.tokenizer
    args.hf_config_path = cached(args.hf_config_path, args.revision) or args.hf_config_path
    if folder := cached(args.model, args.revision):
        if args.download_dir:  # a cache of the weights alone, which vLLM's downloader falls back on
            args.model_weights = args.model_weights or args.model
        args.served_model_name = args.served_model_name or args.model
        args.model = folder


def _open(args: EngineArgs, name: str) -> Repository | None:
    """None for what vLLM has yet to fetch, or will say that it cannot find."""
    name = maybe_model_redirect(name)
    if is_cloud_storage(name) or Path(name).is_file():
        return None
    revision = args.revision if name != args.tokenizer else args.tokenizer_revision or args.revision
    files = Repository(name, resolve_revision(name, revision, args.hf_token), args.hf_token)
    try:
        files.has("config.json")
    except (OSError, HFValidationError):
        return None
    return files


def _no_config(files: Repository) -> ConfigError:
    if files.has("params.json"):
        return ConfigError(
            f"{files} is only in Mistral's own format (params.json), which is not supported. Use a "
            "repository that also has config.json and transformers' weights, or convert this one."
        )
    if adapter := files.find("adapter_config.json"):
        stated = read_json(adapter, JsonObject)
        base = stated.get("base_model_name_or_path") or "its model"
        if stated.get("task_type") in (None, "CAUSAL_LM") and not files.has("modules.json"):
            return ConfigError(
                f"{files} is an adapter. Serve {base}, with VLLM_SPYRE_LORA_ADAPTER."
            )
        return ConfigError(
            f"{files} is an adapter, and only a model that generates text takes one. Merge it into "
            f"{base} with PEFT's merge_and_unload(), and serve the result."
        )
    read_pipeline(files)  # whose refusal says more, if there are modules
    return ConfigError(f"{files} has no config.json. Give the folder or repository that has it.")


def _use_transformers_files(args: EngineArgs) -> None:
    """Mistral publishes each model in both formats, and vLLM would take Mistral's own."""
    if "mistral" in (args.config_format, args.load_format):
        logger.info("Reading config.json and transformers' weights, in place of Mistral's copy.")
    args.config_format = "hf"
    if args.load_format == "mistral":
        args.load_format = "auto"


def _choose_tokenizer(
    args: EngineArgs, config: JsonObject, files: Repository, tokenizer_files: Repository
) -> None:
    """Some of Mistral's repositories have no tokenizer or processor of transformers'."""
    sees = config.get("model_type") == "mistral3"
    if args.tokenizer_mode == "auto" and tokenizer_files.has(MISTRAL_TOKENIZER):
        has_both = tokenizer_files.has(*TOKENIZER_FILES)
        if not has_both or (sees and not files.has(*PROCESSOR_FILES)):
            args.tokenizer_mode = "mistral"
    if sees and args.tokenizer_mode == "mistral" and not args.skip_tokenizer_init:
        if not isinstance(args.hf_overrides, dict):
            raise ConfigError("With Mistral's tokenizer and images, hf_overrides must be a dict.")
        args.hf_overrides = {**args.hf_overrides, "architectures": [MISTRAL_VISION]}
