"""A patch either takes effect or stops the start."""

import sys
from types import ModuleType

import pytest

from vllm_spyre.errors import ConfigError
from vllm_spyre.patches import apply
from vllm_spyre.patches.table import Patch, Stage

pytestmark = pytest.mark.quick

RELEASE = """
def work(x): return x
async def wait(x): return x
def grown(x, y): return x
class Base:
    def kept(self): return 1
    def lost(self): return 1
class Child(Base):
    def kept(self): return super().kept()
    def lost(self): return 2
"""


@pytest.fixture
def release(monkeypatch):
    module, importer = ModuleType("vllm.release"), ModuleType("vllm.importer")
    exec(RELEASE, vars(module))
    importer.work = module.work
    for each in (module, importer):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    return module


def doubled(original, x):
    return 2 * original(x)


def test_a_patch_reaches_importers_and_subclasses(release):
    apply.wrap("vllm.release:work", doubled)
    apply.wrap("vllm.release:Base.kept", doubled)
    assert (release.work(3), sys.modules["vllm.importer"].work(3)) == (6, 6)
    assert release.Child().kept() == 2


@pytest.mark.parametrize("name", ["gone", "Gone.kept", "wait", "grown", "Base.lost"])
def test_a_target_that_changed_stops_the_start(release, monkeypatch, name):
    patch = Patch("p", Stage.SERVER, "", {f"vllm.release:{name}": "apply:doubled"})
    monkeypatch.setattr(apply, "PATCHES", [patch])
    monkeypatch.setattr(apply, "doubled", doubled, raising=False)
    with pytest.raises(ConfigError, match=f"cannot patch vllm.release:{name} "):
        apply.apply_patches.__wrapped__(Stage.SERVER)
