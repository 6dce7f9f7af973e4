"""Reads a checkpoint's small files as vLLM will, so that `check` finds a start's faults."""

from functools import partial

from vllm.config import ModelConfig, VllmConfig
from vllm.config.multimodal import AudioDummyOptions, VideoDummyOptions
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_spyre.config.checkpoint.adapters import open_adapter, warn_of_another_base
from vllm_spyre.config.checkpoint.download import Repository
from vllm_spyre.config.checkpoint.embedder import configure_embedder
from vllm_spyre.config.checkpoint.generation_config import adopt_generation_config
from vllm_spyre.config.checkpoint.text_files import check_draft_tokenizer, check_text_files
from vllm_spyre.config.checkpoint.vision import check_processor, choose_processor
from vllm_spyre.config.drafter import draft_checkpoint
from vllm_spyre.config.flags.given import ABSENT_CARDS_KEY, GIVEN_KEY, OFFLINE_KEY
from vllm_spyre.deployment import ModelSpec
from vllm_spyre.errors import ConfigError
from vllm_spyre.models.loading.lora import check_adapter_base
from vllm_spyre.models.registry import vision_model_of


def read_checkpoint(config: VllmConfig, spec: ModelSpec, adapter: str | None) -> None:
    model, is_random = config.model_config, config.load_config.load_format == "dummy"
    if spec.takes_images:
        choose_processor(model)
        _allow_only_images(model)
    # Random weights, and plans for cards that are not here, need only config.json.
    if not is_random and ABSENT_CARDS_KEY not in config.additional_config:
        if model.runner_type == "generate":
            _adopt_sampling_defaults(model, spec)
        if not model.skip_tokenizer_init:
            _check_input_files(config, spec)
    if model.runner_type == "pooling":
        configure_embedder(model)
    elif adapter:
        check_adapter_base(is_random, spec.weight_format)
        warn_of_another_base(open_adapter(config, adapter), model.model)


def _allow_only_images(model: ModelConfig) -> None:
    """With a limit of 0, vLLM refuses a request before it fetches or decodes such a file."""
    limits = model.get_multimodal_config().limit_per_prompt
    for modality in vision_model_of(model.hf_config).refused_inputs:
        if modality in limits and limits[modality].count:
            raise ConfigError(
                f"--limit-mm-per-prompt allows {modality}, but only text and images are served. "
                f"Remove {modality} from it."
            )
        limits[modality] = {"audio": AudioDummyOptions, "video": VideoDummyOptions}[modality](0)


def _adopt_sampling_defaults(model: ModelConfig, spec: ModelSpec) -> None:
    keeps_tags = spec.takes_images and vision_model_of(model.hf_config).writes_special_tokens
    adopt_generation_config(model, {"skip_special_tokens": False} if keeps_tags else {})
    try:
        SamplingParams(**model.get_diff_sampling_param())
    except (TypeError, ValueError, VLLMValidationError) as error:
        raise ConfigError(
            f"The generation_config.json of {model.model}, with any --override-generation-config, "
            f"holds a default that no request can use: {error}. Correct it."
        ) from error


def _check_input_files(config: VllmConfig, spec: ModelSpec) -> None:
    """vLLM caches the tokenizer for the server, so loading it here costs a start nothing."""
    model, noted = config.model_config, config.additional_config
    # LLM(...) and the render server name their template later, so the renderer checks it.
    may_replace = noted.get(OFFLINE_KEY, True) or "chat_template" in noted.get(GIVEN_KEY, ())
    uses_template = model.runner_type == "generate" and not may_replace
    load = partial(cached_tokenizer_from_config, model)
    check_text_files(Repository.of_tokenizer(model), load, model.get_vocab_size(), uses_template)
    if draft := draft_checkpoint(config):
        check_draft_tokenizer(Repository.of_model(draft.model_config), load())
    if spec.takes_images and model.supports_multimodal_inputs:
        check_processor(
            model, lambda: MULTIMODAL_REGISTRY.create_processor(model).info.get_hf_processor()
        )
