"""Refuses those of vLLM's servers and settings that would skip the plugin's checks."""

import os
import sys
from argparse import Namespace

from vllm_spyre.errors import ConfigError
from vllm_spyre.settings import read_settings


def refuse_the_rust_front_end() -> None:
    if os.getenv("VLLM_USE_RUST_FRONTEND", "0").strip() != "0":
        raise ConfigError(
            "VLLM_USE_RUST_FRONTEND is not supported: that server would skip the plugin's checks "
            "of requests and keys, and its metrics. Unset it."
        )


def refuse_grpc_with_a_key(command_line: Namespace) -> None:
    # Only one of the gRPC launchers has a --grpc flag, but all have imported the servicer by now.
    if "smg_grpc_servicer" in sys.modules:
        refuse_a_key(getattr(command_line, "api_key", None))


def refuse_a_key(keys: list[str] | None) -> None:
    if _has_api_key(keys) or read_settings().tenants_file:
        raise ConfigError(
            "vLLM's gRPC server (--grpc) checks no API key, so it would serve anyone. Serve HTTP, "
            "or remove --api-key, VLLM_API_KEY and VLLM_SPYRE_TENANTS_FILE, and guard the port in "
            "another way."
        )


def refuse_what_undoes_tenants(command_line: Namespace) -> None:
    if not (hasattr(command_line, "api_key") and read_settings().tenants_file):  # only a server's
        return
    if _has_api_key(command_line.api_key):
        raise ConfigError(
            "--api-key and VLLM_API_KEY cannot be combined with VLLM_SPYRE_TENANTS_FILE, since "
            "each key must belong to a tenant. Move the key to a tenant in that file."
        )
    if os.getenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0").strip() != "0":
        raise ConfigError(
            "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION would let one tenant take the id of another's "
            "request. Unset it, or VLLM_SPYRE_TENANTS_FILE."
        )


def _has_api_key(keys: list[str] | None) -> bool:
    return any(keys or [os.getenv("VLLM_API_KEY")])
