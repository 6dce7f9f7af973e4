"""pytest's main process reads this too, and runs no test. So fixtures import torch and vLLM."""

import logging
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness", "tests.support")

from harness import commands, shortcuts
from harness.environment import FOR_COMMANDS
from harness.fork_servers import shared_fork_server
from harness.server import Server, free_port
from tests.support import DOUBLES
from tests.support.work_units import ByWorkUnit, rank_of

shortcuts.collect_seldom()
FOR_COMMANDS.update(shared_fork_server())
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_xdist_make_scheduler(config, log):
    return ByWorkUnit(config, log)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: rank_of(item.nodeid))


def pytest_collection_finish():
    shortcuts.inspect_architectures_in_process()
    shortcuts.keep_heap_frozen()
    # pytest listens to every logger that does not propagate. Once heard, this one slows tracing.
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from harness.tiny_models import save_decoder

    return save_decoder(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """The quickest to trace. A Granite, because FMS's takes embeddings as well as ids."""
    from harness.tiny_models import save_decoder

    return save_decoder(tmp_path_factory.mktemp("one_layer"), "granite", num_hidden_layers=1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A decoder in which one token makes NaN."""
    from tests.support.stressed_engines import save_poisonable_decoder

    return save_poisonable_decoder(tmp_path_factory.mktemp("poisonable"))


@pytest.fixture(scope="session")
def granite_vision(tmp_path_factory):
    from harness.vision import save_granite_vision

    return save_granite_vision(tmp_path_factory.mktemp("granite_vision"))


@pytest.fixture(scope="session")
def granite_vision_4(tmp_path_factory):
    from harness.vision import save_granite_vision_4

    return save_granite_vision_4(tmp_path_factory.mktemp("granite_vision_4"))


@pytest.fixture(scope="session")
def mistral_3(tmp_path_factory):
    from harness.vision import save_mistral_3

    return save_mistral_3(tmp_path_factory.mktemp("mistral_3"))


@pytest.fixture(scope="session")
def docling(tmp_path_factory):
    from harness.vision import save_docling

    return save_docling(tmp_path_factory.mktemp("docling"))


@pytest.fixture
def log(caplog, monkeypatch):
    """What the plugin logs."""
    from vllm.config import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())  # or the first engine would reset the handlers
    logger = logging.getLogger("vllm.vllm_spyre")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog


@pytest.fixture
def sendnn_installed(monkeypatch):
    monkeypatch.syspath_prepend(DOUBLES)
    yield
    sys.modules.pop("torch_sendnn", None)


@pytest.fixture
def launch():
    """Starts a command, on the eager back end."""

    def start(*argv, env=None, fault=""):
        env = {"VLLM_SPYRE_DYNAMO_BACKEND": "eager", **(env or {})}
        return started.enter_context(commands.launch(*argv, env=env, fault=fault))

    with ExitStack() as started:
        yield start


@pytest.fixture
def serve(launch, tiny_llama):
    """Starts a server of the test's own, which it may break or stop."""

    def start(*flags, wait=True, **options):
        port = free_port()
        flags = (*commands.SMALL_FLAGS, "--host", "127.0.0.1", "--port", port, *flags)
        command = launch("vllm", "serve", tiny_llama, *flags, **options)
        server = Server(tiny_llama, port, command, command.folder / "log")
        if wait:
            server.wait_until_ready()
        return server

    return start
