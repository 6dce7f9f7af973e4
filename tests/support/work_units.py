"""Which tests run on the same worker, and in what order."""

from xdist.scheduler import LoadFileScheduling

# The files of each of these folders share their engines.
TOGETHER = ("tests/e2e/robustness", "tests/e2e/engine", "tests/backend/emulator")
# These go first, so that both workers end on short files, and at about the same time.
LONGEST = (
    "tests/e2e/robustness",
    "tests/e2e/test_recipes.py",
    "tests/e2e/test_server.py",
    "tests/e2e/test_checkpoints.py",
    "tests/e2e/engine",
    "tests/e2e/test_adapters.py",
    "tests/worker/test_parallel.py",
    "tests/worker/test_lifecycle.py",
    "tests/e2e/test_launches.py",
    "tests/worker/test_card_software.py",
    "tests/models/test_families.py",
    "tests/graphs/test_graphs.py",
    "tests/frontend/test_server.py",
    "tests/worker/test_processes.py",
    "tests/tools/test_check.py",
)


def unit_of(test_id):
    file = test_id.partition("::")[0]
    return next((folder for folder in TOGETHER if file.startswith(f"{folder}/")), file)


def rank_of(test_id):
    unit = unit_of(test_id)
    return LONGEST.index(unit) if unit in LONGEST else len(LONGEST)


class ByWorkUnit(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return unit_of(nodeid)
