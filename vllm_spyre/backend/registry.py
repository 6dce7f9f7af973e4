"""The table of back ends, and the choice among them."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vllm_spyre.backend.cpu import CPU
from vllm_spyre.backend.eager import EAGER
from vllm_spyre.backend.emulator import EMULATOR
from vllm_spyre.backend.entry import BackendEntry
from vllm_spyre.backend.sendnn import COMPILE_ONLY, SENDNN
from vllm_spyre.deployment import Deployment
from vllm_spyre.errors import ConfigError
from vllm_spyre.log import get_logger

if TYPE_CHECKING:
    from torch import nn

    from vllm_spyre.backend.base import Backend

logger = get_logger(__name__)

BACKENDS = {
    entry.capabilities.name: entry for entry in (SENDNN, COMPILE_ONLY, EMULATOR, CPU, EAGER)
}
ALIASES = {"sendnn_decoder": "sendnn", "inductor": "cpu"}
VARIABLE = "VLLM_SPYRE_DYNAMO_BACKEND"


def choose_backend(
    asked: str | None, has_sendnn: bool, unmet_need: Callable[[BackendEntry], str | None]
) -> tuple[BackendEntry, str]:
    """The back end, and why it is that one."""
    entry, source = (_named(asked, has_sendnn), VARIABLE) if asked else _default(has_sendnn)
    if need := unmet_need(entry):
        reason = f"the {entry.capabilities.name} back end needs {need}"
        logger.warning("Using plain PyTorch, the `eager` back end: %s.", reason)
        return EAGER, reason
    return entry, source


def create_backend(deployment: Deployment) -> "Backend":
    entry = BACKENDS[deployment.backend.name]
    attention = next(each for each in entry.attention if each.name == deployment.attention)
    backend: Backend = resolve_name(entry.implementation)(deployment, attention)
    return backend


def speed_up_tower(deployment: Deployment, tower: "nn.Module") -> None:
    """Beside a card too, a vision tower runs on the `cpu` back end's kernels."""
    if deployment.backend.name == EAGER.capabilities.name:
        return
    if need := CPU.unmet_need():
        logger.warning("The vision tower runs in plain PyTorch: faster kernels need %s.", need)
        return
    from vllm_spyre.backend.cpu.lowering.tower import put_on_kernels

    put_on_kernels(tower, is_exact=deployment.dtype == "float32")


def _default(has_sendnn: bool) -> tuple[BackendEntry, str]:
    if has_sendnn:
        return SENDNN, "torch_sendnn is installed"
    logger.warning(
        "*** NO SPYRE CARD IN USE: torch_sendnn is not installed, so the model runs on the "
        "`cpu` back end. ***"
    )
    return CPU, "torch_sendnn is not installed"


def _named(asked: str, has_sendnn: bool) -> BackendEntry:
    name = ALIASES.get(asked, asked)
    if name not in BACKENDS:
        names = ", ".join([*BACKENDS, *ALIASES])
        raise ConfigError(f"{VARIABLE}={asked!r} is not valid: use one of {names}.")
    if name != asked:
        logger.warning("%s=%s is deprecated: using %s.", VARIABLE, asked, name)
    if BACKENDS[name].capabilities.needs_sendnn and not has_sendnn:
        raise ConfigError(
            f"{VARIABLE}={asked} needs torch_sendnn, which is not installed. It comes with IBM's "
            "Spyre images. Without a card, use `emulator` or `cpu`."
        )
    return BACKENDS[name]
