"""Each job's page prints what it says, on real models."""

import re
import runpy
import sys
from unittest import mock

import pytest

from harness.commands import ROOT
from tests.support.recipes import Shell, steps_of

# The pages of one row share a shell, and so a server.
SESSIONS = [
    ("chat.md", "retrieval.md"),
    ("vision.md",),
    ("speculation.md",),
    ("guard.md",),
    ("batch.md",),
    ("tenants.md",),
    ("fleet.md",),
    ("sizing.md",),
    ("migrating.md",),
]
# What may differ between runs or processors: times, counts and a small model's wording.
VARIES = [
    r"(?<=^First token after )\d+",
    r"(?:(?<=^Chat: )|(?<=^Responses: )|(?<=^Anthropic: )).*\b41\b.*",
    r"(?<=<loc_)\d+",
    r"(?<=^Answer:).*|(?<=^Guard:).*|\d+(?= tokens from the cache)",
    r'(?<=360M-Instruct"} )[\d.]+',  # the engine drafts only while that saves time
]


def lines_of(text):
    for pattern in VARIES:
        text = re.sub(pattern, "~", text, flags=re.MULTILINE)
    return [line.rstrip() for line in text.splitlines() if line.strip() not in ("", "...")]


def case_of(pages):
    """Reading a page with a real tower takes too long for CI."""
    marks = [pytest.mark.large] if "vision.md" in pages else []
    return pytest.param(pages, id="+".join(pages), marks=marks)


@pytest.mark.parametrize("pages", [case_of(pages) for pages in SESSIONS])
def test_a_recipe_prints_what_its_page_says(pages, tmp_path):
    missing = []
    with Shell(tmp_path) as shell:
        for block, promised in (step for page in pages for step in steps_of(page)):
            print(block, printed := shell.paste(block), sep="")
            in_order = iter(lines_of(printed))
            missing += [line for line in lines_of(promised) if line not in in_order]
    assert missing == []


@pytest.mark.quick
def test_every_recipe_is_run_and_promises_something():
    pages = {path.name: steps_of(path.name) for path in (ROOT / "docs").glob("*.md")}
    recipes = {page for page, steps in pages.items() if steps}
    assert recipes == {page for session in SESSIONS for page in session}
    assert all(any(lines_of(promised) for _, promised in pages[page]) for page in recipes)


def test_the_retrieval_example_counts_the_queue_in_its_wait(monkeypatch, capsys):
    clients = mock.MagicMock()
    openai = clients.OpenAI.return_value
    openai.embeddings.create = lambda model, input: mock.Mock(
        data=[mock.Mock(embedding=[1.0]) for _ in input]
    )
    reply = openai.chat.completions.create.return_value
    reply.choices[0].message.tool_calls = None
    reply.metrics = {"queue_time_ms": 24_000.0, "time_to_first_token_ms": 276.0}
    clients.ClientV2().rerank().results[0].index = 0
    for name in ("openai", "anthropic", "cohere"):
        monkeypatch.setitem(sys.modules, name, clients)
    monkeypatch.setattr(sys, "argv", ["retrieval_agent.py"])
    runpy.run_path(str(ROOT / "examples/retrieval_agent.py"))
    assert "First token after 24276 ms" in capsys.readouterr().out
