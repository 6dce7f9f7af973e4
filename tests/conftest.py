import logging
import os

# Before torch and vLLM load. One thread, since spinning pools are ten times slower on a busy host.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import pytest
from hypothesis import settings
from vllm.config import LoggingConfig
from vllm.logger import configure_logging_if_needed

from tests.support.tiny_models import save_decoder

# pytest listens to every logger that does not propagate. Once heard, this one slows tracing.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture
def log(caplog, monkeypatch):
    """What the plugin logs."""
    configure_logging_if_needed(LoggingConfig())  # or the first engine would reset the handlers
    logger = logging.getLogger("vllm.vllm_spyre")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog
