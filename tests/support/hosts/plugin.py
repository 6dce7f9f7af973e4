"""pytest -p tests.support.hosts.plugin --on HOST --roots FOLDER: every kernel runs under qemu.

`.ci/hosts` makes the folder, which has a Debian for each kind of machine.
"""

import harness.environment  # noqa: F401  # isort: skip

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support.hosts.remote import Guest
from tests.support.hosts.table import HOSTS
from vllm_spyre.backend.cpu.kernels import formats, integers
from vllm_spyre.backend.cpu.lang import compiler
from vllm_spyre.backend.cpu.lang.launch import Launch
from vllm_spyre.backend.cpu.processor import choose
from vllm_spyre.backend.cpu.processors import AT_HWCAP, AT_HWCAP2, detect, z
from vllm_spyre.backend.cpu.processors.generic import Capabilities


def pytest_addoption(parser):
    parser.addoption("--on", choices=HOSTS, required=True)
    parser.addoption("--roots", required=True)


@pytest.fixture(scope="session", autouse=True)
def guest(request):
    host = HOSTS[request.config.option.on]
    guest = Guest(host, f"{request.config.option.roots}/{host.machine}")
    found = Capabilities(*(guest.ask("auxiliary", entry) for entry in (AT_HWCAP, AT_HWCAP2)))
    if host.machine == "s390x":  # qemu runs z15's instructions, and does not say so
        found = found._replace(hwcap=found.hwcap | host.capabilities.hwcap & z.VXRS_EXT2)
    assert detect(host.machine, host.processor.triple, found) == host.processor
    choose(replace(host.processor, spins=100))  # the guest's threads may share a core

    def run(launch, team=None):
        guest.run(launch, team.threads if team else torch.get_num_threads())

    def as_its_bytes(panels, dims=1, as_bytes=formats.as_bytes):
        """Packed weights are plain bytes from here on, so they take the guest's order now."""
        packed = as_bytes(panels, dims).unflatten(-1, (-1, panels.itemsize))
        return (packed.flip(-1) if guest.is_big_endian else packed).flatten(-2)

    with (
        mock.patch.object(compiler, "load", guest.load),
        mock.patch.object(Launch, "run", run),
        mock.patch.object(formats, "as_bytes", as_its_bytes),
        mock.patch.object(integers, "as_bytes", as_its_bytes),
    ):
        yield guest
    guest.close()
