import pytest

from tests.vision.models import save_granite_vision, save_mistral_3


@pytest.fixture(scope="session")
def granite_vision(tmp_path_factory):
    return save_granite_vision(tmp_path_factory.mktemp("granite_vision"))


@pytest.fixture(scope="session")
def mistral_3(tmp_path_factory):
    return save_mistral_3(tmp_path_factory.mktemp("mistral_3"))
