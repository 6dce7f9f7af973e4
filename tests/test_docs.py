import re
import runpy
import shlex
from pathlib import Path

import pytest
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def test_the_generated_tables_are_current():
    generator = runpy.run_path(str(DOCS / "generate_tables.py"))
    pages = [path.read_text() for path in generator["PAGES"]]
    assert set(re.findall(r"<!-- generated: (\w+)", "".join(pages))) == generator["TABLES"].keys()
    for page in pages:
        assert generator["render"](page) == page, "run docs/generate_tables.py"


def test_the_feature_table_names_tests_that_exist():
    rows = re.findall(r"^\|.*\| (`.*`) \|$", (DOCS / "features.md").read_text(), re.MULTILINE)
    named = {name for row in rows for name in re.findall(r"`(.*?)`", row)}
    assert named
    assert [name for name in named if not (ROOT / "tests" / name).exists()] == []


def test_every_serve_command_parses():
    """Those that need a card or an adapter are run by no other test."""
    parser = make_arg_parser(FlexibleArgumentParser())
    text = "".join(page.read_text() for page in [ROOT / "README.md", *DOCS.glob("*.md")])
    blocks = re.findall(r"^```bash\n(.*?)^```", text.replace("\\\n", ""), re.MULTILINE | re.DOTALL)
    commands = re.findall(r"vllm serve ((?:'[^']*'|[^&\n])*)", "".join(blocks))
    assert commands
    for command in commands:
        parser.parse_args(shlex.split(command))


def test_every_page_that_is_named_outside_the_manual_exists():
    folders = ("vllm_spyre", "deploy", "examples", "benchmarks")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.is_file()]
    files += [ROOT / name for name in ("README.md", "CHANGELOG.md", "pyproject.toml")]
    text = "".join(path.read_text() for path in files if "__pycache__" not in path.parts)
    links = set(re.findall(r"docs/([\w-]+\.md)#?([\w-]*)", text))
    assert links
    for page, anchor in links:
        headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ("", *anchors), page
