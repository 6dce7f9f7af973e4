"""Says which deployments a graph cache was compiled for, and why another would miss it.

Each deployment has a file of its own, renamed into place. So writers need no lock, and none can
harm an earlier entry.
"""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from vllm_spyre.backend.sendnn.variables import LIMIT_VARIABLES, compiler_variables
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger
from vllm_spyre.models.loading.lora import Stamp

logger = get_logger(__name__)

PACKAGES = ("vllm-spyre", "vllm", "torch", "ibm-fms", "transformers", "torch_sendnn")
FILE_VERSION = 3
# Raise it with any change to what the compiler is given. tests/graphs notices such a change.
GRAPH_REVISION = 2
FILE_PATTERN = "vllm_spyre_manifest_*.json"
IBM_CATALOGS = ("pre_compiled_cache_catalog.json", "model_compile.log.json")
# The names that stored manifests hold. First those of ModelSpec.
MODEL_FIELDS = (
    *("architecture", "layers", "hidden_size", "intermediate_size", "heads", "kv_heads"),
    *("head_size", "vocab_size", "parameters", "sliding_window", "fp8_weights", "takes_images"),
    *("tower_parameters", "longest_input"),
)
# Then the entries of config.json that become constants, tables or operators of a graph.
CONFIG_FIELDS = (
    *("rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings", "n_positions"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "hidden_act", "activation_function"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    *("attention_bias", "mlp_bias", "scale_attn_weights", "tie_word_embeddings"),
    *("layer_types", "layer_rope_theta", "local_attention"),
    *("per_layer_config", "final_logit_softcapping", "num_kv_shared_layers", "top_k_experts"),
    *("hidden_activation", "norm_eps", "norm_bias"),
    *("type_vocab_size", "quantization_config", "compression_config"),
)

Fields = dict[str, str | int | float | bool | None]


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    programs: Fields  # all that shapes them
    built_with: Fields  # what may count too: the key of torch_sendnn's cache is unpublished
    graph_revision: int = 1  # version 1 had no such field

    def save(self, folder: Path) -> Path:
        contents = msgspec.json.format(msgspec.json.encode(self, order="deterministic")) + b"\n"
        path = folder / FILE_PATTERN.replace("*", hashlib.sha256(contents).hexdigest()[:12])
        draft = folder / f".{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            return draft.replace(path)
        except OSError as error:
            raise unwritable(folder, error) from None
        finally:
            if draft.exists():
                draft.unlink()

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        try:
            contents = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
            if (version := contents.get("version")) not in range(1, FILE_VERSION + 1):
                raise ValueError(
                    f'its "version" is {version!r}, and only 1 to {FILE_VERSION} are known'
                )
            return msgspec.convert(contents, cls)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ConfigError(f"{path} cannot be read as a manifest: {error}") from None


def unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"The cache folder {folder} cannot be written: {error.strerror}. Free some space, or "
        "choose a folder that this user may write."
    )


def manifest_of(
    deployment: Deployment, model_config: Mapping[str, Any], environ: Mapping[str, str]
) -> Manifest:
    limits, is_paged = deployment.limits, deployment.mode.is_paged
    variables = compiler_variables(deployment, environ)
    programs = {
        "model": {name: getattr(deployment.model, name) for name in MODEL_FIELDS},
        "config": {name: model_config[name] for name in CONFIG_FIELDS if name in model_config},
        "mode": deployment.mode.value,
        "tensor_parallel": deployment.tensor_parallel,
        "attention": deployment.attention,
        "dtype": deployment.dtype,
        "kv_dtype": deployment.kv_dtype,
        "head_size": deployment.head_size,
        "num_blocks": limits.num_blocks if is_paged else 0,
        "static_shapes": "" if is_paged else ", ".join(sorted(map(str, limits.static_shapes))),
        **{name: variables[name] for name in LIMIT_VARIABLES if name in variables},
    }
    if deployment.model.experts:
        programs["experts"] = asdict(deployment.model.experts)
    if deployment.model.deepstack_layers:
        programs["deepstack_layers"] = deployment.model.deepstack_layers
    if deployment.adapters:  # they are weights of the programs
        stamps = map(Stamp.parse, deployment.adapters.named.values())
        programs["adapters"] = ", ".join(stamp.digest for stamp in stamps)
    if deployment.merged_adapter:
        programs["merged_adapter"] = deployment.merged_adapter
    built_with: Fields = {**installed_versions()}
    return Manifest(FILE_VERSION, dict(_flatten(programs)), built_with, GRAPH_REVISION)


def check_cache(
    deployment: Deployment, model_config: Mapping[str, Any], environ: Mapping[str, str]
) -> None:
    """Refuse a sure miss where compiling is forbidden, and explain it where it is not."""
    folder = environ.get("TORCH_SENDNN_CACHE_DIR")
    if not folder or environ.get("TORCH_SENDNN_CACHE_ENABLE") != "1":
        return
    entries, is_complete = _read_entries(Path(folder))
    if not entries:
        return
    wanted = manifest_of(deployment, model_config, environ)
    current = [entry for entry in entries if entry.graph_revision == wanted.graph_revision]
    programs, software = min(
        (_compare(entry, wanted) for entry in current or entries),
        key=lambda differences: tuple(map(len, differences)),
    )
    if current and not programs:
        if software:
            logger.warning("The graph cache %s may miss. %s.", folder, "; ".join(software))
        else:
            logger.info("The graph cache %s was precompiled for this deployment.", folder)
        return

    findings = [f"The graph cache {folder} was not precompiled for this deployment."]
    if others := {entry.graph_revision for entry in entries} - {wanted.graph_revision}:
        age = "earlier" if min(others) < wanted.graph_revision else "later"
        findings.append(
            f"It holds a manifest that describes {age} graphs (revision {min(others)}; this "
            f"release builds revision {wanted.graph_revision}), so `vllm-spyre precompile` must be "
            "run again for that deployment. Nothing in the cache was removed."
        )
    if current:
        findings.append("\n  ".join(["Its nearest entry differs in:", *programs, *software]))
    if (
        deployment.settings.require_precompiled_decoders
        and deployment.mode.generates
        and is_complete
    ):
        other_fix = "serve with the settings that it was compiled for, " if current else ""
        raise ConfigError(
            f"{' '.join(findings)}\nRun `vllm-spyre precompile` with these settings, {other_fix}"
            "or unset VLLM_SPYRE_REQUIRE_PRECOMPILED_DECODERS."
        )
    logger.warning("%s\nIt will be tried, but may miss.", " ".join(findings))


def _read_entries(folder: Path) -> tuple[list[Manifest], bool]:
    """The entries, and whether they tell of all that the cache is known to hold."""
    entries, is_complete = [], not any((folder / name).exists() for name in IBM_CATALOGS)
    for path in sorted(folder.glob(FILE_PATTERN)):
        try:
            entries.append(Manifest.load(path))
        except ConfigError as error:
            logger.warning("%s. Run `vllm-spyre precompile` again to replace it.", error)
            is_complete = False
    return entries, is_complete


def _compare(entry: Manifest, wanted: Manifest) -> tuple[list[str], list[str]]:
    """The differences in the programs, and in what they were built with."""
    programs, built_with = dict(wanted.programs), dict(wanted.built_with)
    if entry.version < 3:  # it has a merged adapter's path, which proves no match and no miss
        built_with["lora_adapter"] = programs.pop("merged_adapter", None)
    return _differences(entry.programs, programs), _differences(entry.built_with, built_with)


def _differences(compiled: Fields, wanted: Fields) -> list[str]:
    return [
        f"{name}: {_show(compiled.get(name))} in the cache, {_show(wanted.get(name))} here"
        for name in sorted(compiled.keys() | wanted.keys())
        if compiled.get(name) != wanted.get(name)
    ]


def _show(value: object) -> str:
    return "none" if value in (None, "") else str(value)


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", str(value) if isinstance(value, list | tuple) else value


def installed_versions() -> dict[str, str | None]:
    """Read from metadata: importing torch_sendnn would capture the compiler's variables."""
    return {package: _version(package) for package in PACKAGES}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
