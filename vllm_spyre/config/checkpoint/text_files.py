"""Checks the files around a model's weights: its tokenizer and its chat template."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from vllm_spyre.config.checkpoint.download import Repository
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.checkpoint import first_line, reading
from vllm_spyre.models.loading.small_files import JsonObject, read_json

logger = get_logger(__name__)

TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
JSON_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json")
OTHER_VOCABULARIES = ("vocab.txt", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model")
LEAST_COVERAGE = 0.9  # of the model's vocabulary, which is often padded


def check_text_files(
    files: Repository, load: Callable[[], Any], vocab_size: int, uses_template: bool
) -> None:
    """`load` returns the tokenizer, which is transformers' or Mistral's."""
    tokenizer = _load_tokenizer(files, load)
    _check_vocabulary(tokenizer, files, vocab_size)
    if uses_template:
        check_chat_template(tokenizer, files)


def check_draft_tokenizer(files: Repository, targets: Any) -> None:
    """Only ids pass between the two models, so each id must be the same token in both."""
    if not files.has(*JSON_VOCABULARIES, *OTHER_VOCABULARIES):
        logger.warning("The draft model %s has no tokenizer to compare with the target's.", files)
        return
    load = partial(
        AutoTokenizer.from_pretrained, files.name, revision=files.revision, token=files.token
    )
    own, other = (
        {number: token for token, number in tokenizer.get_vocab().items()}
        for tokenizer in (_load_tokenizer(files, load), targets)
    )
    if different := sorted(n for n in own.keys() | other.keys() if own.get(n) != other.get(n)):
        examples = "; ".join(
            f"{number} is {own.get(number)!a} in it, and {other.get(number)!a} in the target's"
            for number in different[:3]
        )
        raise ConfigError(
            f"The tokenizer of the draft model {files} differs from the target's in "
            f"{len(different)} id(s): {examples}. Choose a draft model of the target's own family."
        )


def _load_tokenizer(files: Repository, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # of any type, and seldom with the file's name
        for file in filter(None, map(files.find, (*TOKENIZER_SETTINGS, *JSON_VOCABULARIES))):
            read_json(file, JsonObject)
        if template := files.find("chat_template.jinja"):
            with reading(template):
                template.read_text(encoding="utf-8")
        raise _bad_tokenizer(files, f"cannot be loaded ({first_line(error)})") from error


def _check_vocabulary(tokenizer: Any, files: Repository, vocab_size: int) -> None:
    """With no vocabulary, transformers makes a tokenizer that knows only its special tokens."""
    known = len(tokenizer)
    added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    fault = f"knows {known} tokens, and the model {vocab_size}"
    is_short = known < LEAST_COVERAGE * vocab_size
    is_plain_text = files.has("vocab.txt") and not files.has(*JSON_VOCABULARIES)  # may end anywhere
    if is_short and (known <= len(added) + 1 or is_plain_text):
        raise _bad_tokenizer(files, fault)
    if is_short or known - len(added) > vocab_size:
        logger.warning("The tokenizer in %s %s. It may be another model's.", files, fault)


def _bad_tokenizer(files: Repository, fault: str) -> ConfigError:
    found = [name for name in (*JSON_VOCABULARIES, *OTHER_VOCABULARIES) if files.has(name)]
    suspects = f"{' or '.join(found)} may be damaged" if found else "tokenizer.json is missing"
    return ConfigError(
        f"The tokenizer in {files} {fault}: {suspects}. Download or copy its files again, or name "
        "another with --tokenizer."
    )


def check_chat_template(tokenizer: Any, files: Repository) -> None:
    """vLLM would find out at each chat, or fall back on another template."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):  # Mistral's has no template
        return
    templates = {}
    if stated := tokenizer.chat_template:
        default = stated.get("default") if isinstance(stated, dict) else stated
        templates[f"{files}/tokenizer_config.json"] = default
    if file := files.find("chat_template.jinja"):
        with reading(file):
            templates = {str(file): file.read_text(encoding="utf-8")}
    if file := files.find("chat_template.json"):  # a processor's
        templates[str(file)] = read_json(file, JsonObject).get("chat_template")
    for name, template in templates.items():
        if template is not None and (fault := _template_fault(template)):
            raise ConfigError(
                f"The chat template in {name} is cut short or damaged ({fault}). Download or copy "
                "it again, or give another with --chat-template."
            )


def _template_fault(template: object) -> str | None:
    if not isinstance(template, str) or not template.strip():
        return "it holds no text"
    try:
        render_jinja_template([], chat_template=template)  # with no chats, this only compiles it
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    return None
