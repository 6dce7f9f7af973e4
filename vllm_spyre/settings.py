"""Every setting that we read from the environment."""

import difflib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from math import inf
from typing import Any

from vllm_spyre.errors import ConfigError

PREFIX = "VLLM_SPYRE_"
ALIAS_PREFIX = "SENDNN_INFERENCE_"
TRACE_KEY = "_VLLM_SPYRE_TRACE_KEY"  # made at start-up, so that all engines give a block one id


def _boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("use 1 or 0 (or true or false)")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("use a whole number, 0 or more")
    return int(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError("use a whole number, 1 or more")
    return int(text)


def positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < inf:
            return float(text)
    raise ValueError("use a number above 0, as in 2 or 0.15")


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(positive_int(part.strip()) for part in text.split(","))
    except ValueError:
        raise ValueError("use positive whole numbers with commas between, as in 64,128") from None


def _int8(text: str) -> str:
    if text.lower() != "int8":
        raise ValueError("use int8, or unset it")
    return "int8"


def _draft_weights(text: str) -> str:
    if text.lower() not in ("int8", "checkpoint"):
        raise ValueError("use int8 or checkpoint")
    return text.lower()


def _setting(default: Any, parse: Callable[[str], Any], doc: str) -> Any:
    return field(default=default, metadata={"parse": parse, "doc": doc})


@dataclass(frozen=True)
class Settings:
    """Each field is the variable VLLM_SPYRE_<FIELD>. None leaves the choice to start-up."""

    dynamo_backend: str | None = _setting(
        None,
        str.lower,
        "The [back end](install.md#back-ends). `sendnn_compile_only` is for `precompile`. "
        "`sendnn_decoder` means `sendnn`, and `inductor` means `cpu`.",
    )
    use_cb: bool | None = _setting(
        None,
        _boolean,
        "1 for continuous batching, 0 for static. Unset, it is static only if a warm-up shape "
        "variable is set.",
    )
    warmup_prompt_lens: tuple[int, ...] | None = _setting(
        None, _sizes, "The prompt length of each static or pooling shape: multiples of 64."
    )
    warmup_new_tokens: tuple[int, ...] | None = _setting(
        None, _sizes, "The most new tokens of each static shape: at least 2."
    )
    warmup_batch_sizes: tuple[int, ...] | None = _setting(
        None, _sizes, "The batch size of each static or pooling shape."
    )
    cp_interleave_steps: bool = _setting(
        True, _boolean, "Run decode steps between prefill chunks. With 0, prefills go first."
    )
    token_gap_seconds: float | None = _setting(
        None,
        positive_float,
        "A [target](batching.md#holding-a-gap-between-tokens) for the gap between a request's "
        "tokens.",
    )
    costs: str | None = _setting(
        None,
        str,
        "The preset or [costs file](traces.md#costs-files) that the scheduler plans with. Unset, "
        "it is `kernel-timings` if there is a target for the gap, and `roofline` otherwise.",
    )
    emulator_costs: str | None = _setting(
        None,
        str,
        "The preset or costs file that sets the speed of [the emulator](spyre.md#the-emulator).",
    )
    trace_file: str | None = _setting(
        None,
        str,
        "A file that gets [a row for each finished request](traces.md#a-trace-from-your-server), "
        "with no text.",
    )
    tenants_file: str | None = _setting(
        None, str, "A YAML file of [tenants](tenants.md), with their keys, weights and limits."
    )
    attention: str | None = _setting(
        None,
        str,
        "An implementation of attention to use in place of the first that fits. The error for an "
        "unknown name lists them all.",
    )
    widen_heads: bool | None = _setting(
        None,
        _boolean,
        "On the card's path, [widen a decoder's heads](models.md#heads-of-64) from 64 to 128 with "
        "zeros. Unset, that is done wherever it can be. With 0, only for Granite Vision 3.",
    )
    masked_experts: bool = _setting(
        False,
        _boolean,
        "1 serves [a model with experts](models.md#experts) on the card's path, where each token "
        "passes through all of them. That is unproven on a card.",
    )
    cpu_weights: str | None = _setting(
        None,
        _int8,
        "`int8` has the `cpu` back end round weights to 8 bits at load, the output head's too. "
        "Those that a checkpoint has quantised stay as they are.",
    )
    draft_weights: str = _setting(
        "int8",
        _draft_weights,
        "`int8` rounds the weights of a [draft model](speculation.md) at load. `checkpoint` keeps "
        "them as they are stored.",
    )
    draft_threads: int = _setting(
        0, _count, "The threads of a draft model. 0 means its engine's cores, up to 16."
    )
    lora_adapter: str | None = _setting(
        None, str, "A PEFT LoRA adapter (folder or hub name) to merge into the weights at load."
    )
    model_config_file: str | None = _setting(
        None, str, "A YAML file of profiles, tried before the built-in ones."
    )
    require_known_config: bool = _setting(
        False, _boolean, "On the card's path, refuse limits that no profile lists."
    )
    require_precompiled_decoders: bool = _setting(
        False, _boolean, "Never compile: start only from torch_sendnn's graph cache."
    )
    card_memory_gb: int = _setting(128, positive_int, "The memory of one card, in GB.")
    num_cpus: int = _setting(
        0, _count, "The CPUs to share among workers. 0 reads the container's quota and the cores."
    )
    update_thread_config: bool = _setting(
        True, _boolean, "Size the thread pools from the CPU count. With 0, they are left alone."
    )
    max_load_processes: int = _setting(
        0, _count, "How many ranks may load or compile at once. 0 means all."
    )
    stall_seconds: float = _setting(
        60.0,
        positive_float,
        "How long an engine with requests may make no progress before "
        "[`/health` fails](deployment.md#probes-and-stopping).",
    )
    gloo_timeout_minutes: int = _setting(60, positive_int, "How long ranks wait for each other.")
    override_signals_handler: bool = _setting(
        True, _boolean, "Take SIGTERM and SIGINT back from the card's runtime after warm-up."
    )
    worker_log_redirect_dir: str | None = _setting(
        None, str, "A folder in which each worker's output goes to `rank-<n>.log`."
    )


_BY_FLAGS = "--max-num-seqs and --max-model-len replaced it"
_BOUNDED_WAIT = "the scheduler bounds every request's wait without it"
_ON_METRICS = "timings are always logged at start-up and served on /metrics"
_HOST_TOWER = "the vision tower runs on the CPU, in its own thread, once for each image"

# Variables of vllm-spyre 1.x and sendnn-inference that are accepted, and why each does nothing.
WITHOUT_EFFECT = {
    "USE_CHUNKED_PREFILL": "continuous batching always prefills in chunks",
    "ENABLE_PROMPT_LOGPROBS": "prompt logprobs are always available",
    "SIMPLE_COMPILE_BACKEND": "the sampler uses no torch.compile",
    "PERF_METRIC_LOGGING_ENABLED": _ON_METRICS,
    "PERF_METRIC_LOGGING_DIR": _ON_METRICS,
    "BENCH_METRICS_ENABLED": _ON_METRICS,
    "MAX_BATCH_SIZE": _BY_FLAGS,
    "MAX_CONTEXT_LENGTH": _BY_FLAGS,
    "N_BLOCKS": "--num-gpu-blocks-override replaced it",
    "RM_PADDED_BLOCKS": "each call is always padded only to its longest context",
    "MAX_WAITING_TIME_SECONDS": _BOUNDED_WAIT,
    "ENABLE_PREFILL_OPTIMIZATION": _BOUNDED_WAIT,
    "N_TOKENS_PREFILL_PRIO": _BOUNDED_WAIT,
    "PAUSING_ENABLED": _BOUNDED_WAIT,
    "LONG_OUT_PRIO": _BOUNDED_WAIT,
    "CPU_MM_DTYPE": _HOST_TOWER,
    "MM_DEVICE": _HOST_TOWER,
    "ASYNC_MM_ENCODER": _HOST_TOWER,
    "TP_MM_SHARING": _HOST_TOWER,
}

_PARSERS = {setting.name.upper(): setting.metadata["parse"] for setting in fields(Settings)}


def ours(environ: Mapping[str, str]) -> dict[str, str]:
    """Map each variable that is set under either prefix to its name without the prefix."""
    return {
        variable: variable.removeprefix(prefix)
        for variable in sorted(environ)
        for prefix in (PREFIX, ALIAS_PREFIX)
        if variable.startswith(prefix) and environ[variable].strip()
    }


def _parse(variable: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise ConfigError(f"{variable}={text!r} is not valid: {error}.") from None


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    values: dict[str, Any] = {}
    for variable, name in ours(environ).items():
        if name not in _PARSERS:
            continue
        value = _parse(variable, environ[variable], _PARSERS[name])
        if values.setdefault(name.lower(), value) != value:
            raise ConfigError(
                f"{PREFIX}{name}={environ[PREFIX + name]!r} and {ALIAS_PREFIX}{name}="
                f"{environ[ALIAS_PREFIX + name]!r} are one setting, but disagree. Unset one."
            )
    return Settings(**values)


# The compiler's own variables that set a limit, on every back end.
COMPILER_LIMITS = {
    "VLLM_DT_CHUNK_LEN": "The prefill chunk size, as `--max-num-batched-tokens` sets it.",
    "VLLM_DT_MAX_BATCH_SIZE": "The most rows in one decode call. `--max-num-seqs` may exceed it: "
    "a step then makes several calls.",
    "VLLM_DT_MAX_BATCH_TKV_LIMIT": "The volume limit: rows x padded context in one decode call.",
}


def read_compiler_limit(variable: str, environ: Mapping[str, str] = os.environ) -> int | None:
    text = environ.get(variable, "")
    return _parse(variable, text, positive_int) if text.strip() else None


def unused_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Each variable of ours that is set and does nothing, with the reason."""
    reasons = {}
    for variable, name in ours(environ).items():
        if name in WITHOUT_EFFECT:
            reasons[variable] = WITHOUT_EFFECT[name]
        elif name not in _PARSERS:
            # Not an error: Kubernetes sets VLLM_SPYRE_PORT and more for a service of this name.
            close = difflib.get_close_matches(name, [*_PARSERS, *WITHOUT_EFFECT], n=1)
            hint = f" (did you mean {PREFIX}{close[0]}?)" if close else ""
            reasons[variable] = f"there is no such setting{hint}"
    return reasons
