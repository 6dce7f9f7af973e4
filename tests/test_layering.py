"""Who may import whom. docs/architecture.md draws the same picture."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib import metadata
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.work_units import LONGEST, TOGETHER
from vllm_spyre.backend.registry import BACKENDS

pytestmark = pytest.mark.quick

PACKAGE = Path(__file__).parents[1] / "vllm_spyre"
FILES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}
TESTS = Path(__file__).parent

# From the top down. Each imports only from later rows, inside functions and for types too.
LAYERS = [
    {"__init__", "tools"},
    {"platform"},
    {"patches"},
    {"frontend", "worker"},
    {"metrics"},
    {"runner"},
    {"speculation"},
    {"scheduler", "sampling", "execute", "config"},
    {"backend", "grammars"},
    {"models"},
    {"deployment"},
    {"settings", "shapes", "host"},
    {"errors", "log"},
]
DEPTH = {layer: depth for depth, row in enumerate(LAYERS) for layer in row}

# The files that a new release of vLLM can break.
IMPORT_VLLM = {
    "": "platform",
    "config": "engine_args vllm_config",
    "config/checkpoint": "checks download embedder repository",
    "frontend": """admission api_key drain generation_defaults http_screen image_keys media
        mistral_renderer params prompts registries renderer request_budget scoring tool_parsers""",
    "grammars": "native offline pool",
    "patches": "engine event_loop flags grammars inputs quotas streams",
    "runner": "poolers pooling vllm_io",
    "sampling": "custom reasoning sampler",
    "scheduler": "base",
    "scheduler/resources": "blocks images",
    "tools/cli": "engine_args engines server_flags",
    "tools/planner": "replica standalone",
    "worker": "loader ranks worker",
}


def layer_of(name):
    return name.split("/")[0].removesuffix(".py")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", sorted(set(map(layer_of, FILES))))
def test_a_layer_imports_only_what_lies_below_it(layer):
    upward = [
        f"{name} imports {'.'.join(imported)}"
        for name, path in FILES.items()
        for imported in (imports_of(path) if layer_of(name) == layer else ())
        if imported[0] == "vllm_spyre" and imported[1] != layer
        if DEPTH[imported[1]] <= DEPTH[layer]
    ]
    assert upward == []


def test_only_the_listed_files_import_vllm():
    found = {name for name, path in FILES.items() if any(i[0] == "vllm" for i in imports_of(path))}
    listed = {
        f"{folder}/{stem}.py".removeprefix("/")
        for folder, stems in IMPORT_VLLM.items()
        for stem in stems.split()
    }
    assert found == listed
    assert len(found) < 50


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {canonicalize_name(Requirement(each).name) for each in listed}
    imported = {name[0] for path in FILES.values() for name in imports_of(path)}
    providers = metadata.packages_distributions()
    assert [
        name
        for name in imported - sys.stdlib_module_names - {"vllm_spyre"}
        if not declared & set(map(canonicalize_name, providers[name]))
    ] == []


def test_few_files_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_no_name_of_a_back_end_is_compared_outside_their_package():
    def mentions_a_name(node):
        parts = ast.walk(node)
        is_named = any(isinstance(part, ast.Constant) and part.value in BACKENDS for part in parts)
        return is_named or re.search(r"backend\.name\b", ast.unparse(node))

    compared = [
        f"{name}: {ast.unparse(node)}"
        for name, path in FILES.items()
        if layer_of(name) != "backend"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.Match) and mentions_a_name(node)
    ]
    assert compared == []


def test_the_geometry_needs_only_the_standard_library():
    assert {name[0] for name in imports_of(PACKAGE / "shapes.py")} <= sys.stdlib_module_names


def test_importing_the_package_has_no_side_effect():
    script = (
        "import os, sys; before = dict(os.environ), set(sys.modules); import vllm_spyre; "
        "assert dict(os.environ) == before[0]; print(*set(sys.modules) - before[1])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "vllm_spyre\n"


def test_tests_import_only_their_support():
    """Never another test or a conftest. `graphs` keeps its cases, for other plugins to run."""
    strays = [
        f"{path.relative_to(TESTS)} imports {'.'.join(imported)}"
        for path in sorted(TESTS.rglob("*.py"))
        for imported in imports_of(path)
        if imported[0] == "tests" and imported[1] != "support"
        if (path.parent.name, *imported[1:3]) != ("graphs", "graphs", "cases")
    ]
    assert strays == []
    assert list(TESTS.glob("support/**/test_*.py")) == []


def test_the_benchmarks_and_the_harness_import_no_test():
    files = [*TESTS.parent.glob("benchmarks/*.py"), *TESTS.parent.glob("harness/*.py")]
    assert [path.name for path in files for name in imports_of(path) if name[0] == "tests"] == []


def test_the_folders_form_no_circle():
    """Within a package too. A folder is the package of a file, or its subfolder."""
    needs = defaultdict(set)
    for name, path in FILES.items():
        folder = Path(name).parent
        for _, *parts in (i for i in imports_of(path) if i[0] == "vllm_spyre"):
            nested = [Path(*parts[:depth]) for depth in (2, 1)]
            other = next((each for each in nested if (PACKAGE / each).is_dir()), folder)
            if not (other.is_relative_to(folder) or folder.is_relative_to(other)):
                needs[folder].add(other)
    assert len(list(TopologicalSorter(needs).static_order())) > 20


def test_the_tests_mirror_the_packages():
    def packages(root):
        return {path.parent.name for path in root.glob("*/__init__.py")}

    assert packages(TESTS) == packages(PACKAGE) | {"e2e", "graphs", "released", "support"}


def test_the_units_of_work_exist():
    assert [unit for unit in (*TOGETHER, *LONGEST) if not (TESTS.parent / unit).exists()] == []
