import pytest

from tests.card.rig import Rig
from tests.support.tiny_models import save_decoder


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """The quickest to trace. A Granite, because FMS's takes embeddings as well as ids."""
    return save_decoder(tmp_path_factory.mktemp("one_layer"), "granite", num_hidden_layers=1)


@pytest.fixture(scope="session")
def paged(tiny_llama):
    return Rig(tiny_llama).warm_up()
