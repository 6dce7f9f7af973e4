"""The compiler is given the graphs that it is known to take, and that users' caches hold.

IBM's plugin, sendnn-inference 2.6.3, and this one were run on torch 2.11.0 against one stand-in for
torch_sendnn, which lowers each graph through AOTAutograd and records all that it is given. The
requests were two chunks, a prefix hit, a block edge and three rows at once, or two texts for an
encoder. Compared were the compiler's variables, the ATen graphs' inputs and operators in order,
each weight byte for byte, every call's tensors, and the answers. Only the names of symbols, block
ids and the order of a decode's rows were normalised. digests.json says who recorded each digest.

Vision cases sent text, which enters as embeddings just as images do. Static decoding, which IBM
dropped, was not compared. We fill the RoPE table as transformers does, so its values differ from
IBM's wherever FMS loses a checkpoint's RoPE scaling.
"""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from harness.drafts import drafted_by
from harness.engines import deployment_of, make_config
from tests.graphs.cases import CASES, DIGESTS, digest, flags_of, trace, variables_of
from vllm_spyre.backend.sendnn.manifest import GRAPH_REVISION
from vllm_spyre.config.limits.unlisted import evidence_for
from vllm_spyre.deployment import Evidence
from vllm_spyre.models.registry import FAMILIES

RECORDED = json.loads(DIGESTS.read_text())
ADVICE = """\
The {case} graph has changed: its digest is {digest}, which tests/graphs/digests.json lacks.
Every graph cache will miss, and a server that may not compile will not start.
Compare it with IBM's plugin again. Run `python -m tests.graphs FOLDER` once with this plugin and
once with sendnn-inference, both on the cards' torch, and `diff -r` the two folders.
If the change is meant, record the new digest, and raise GRAPH_REVISION if cards will see it."""


IBMS = [case for case, by in RECORDED["digests"].items() if "sendnn-inference" in str(by)]
# IBM runs this as the same FMS class, though from a format that the comparison cannot use.
COMPILED = [*IBMS, "ministral_3"]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """A case's checkpoint, and its listing."""

    @cache
    def run(case):
        model = CASES[case](tmp_path_factory.mktemp(case))
        return model, trace(case, model)

    return run


def operators(listing):
    return set(re.findall(r"^%\d+ = ([\w.]+)\(", "\n".join(listing), re.MULTILINE))


@pytest.mark.parametrize("case", CASES)
def test_the_graph_is_the_recorded_one(case, traced):
    found = digest(traced(case)[1])
    assert found in RECORDED["digests"][case], ADVICE.format(case=case, digest=found)


def test_a_draft_model_gives_the_card_no_new_graph(traced, monkeypatch):
    monkeypatch.setenv("VLLM_DT_MAX_BATCH_SIZE", "4")  # or so small a batch would grow for drafts
    model, plain = traced("granite")
    assert trace("granite", model, speculative_config=drafted_by(model, 3)) == plain


@pytest.mark.parametrize("case", CASES)
def test_the_evidence_that_is_claimed_holds(case, traced, monkeypatch):
    for name, value in variables_of(case).items():
        monkeypatch.setenv(name, value)
    model, listing = traced(case)
    new = operators(listing).difference(*(operators(traced(known)[1]) for known in COMPILED))
    expected = Evidence.NEW_OPERATORS if new else Evidence.IBM_OPERATORS
    deployment = deployment_of(make_config(model, "emulator", **flags_of(case, model)))
    assert evidence_for(deployment) is (Evidence.IBM_GRAPHS if case in IBMS else expected), new


def test_the_manual_gives_each_familys_evidence():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| (`[^|]+`) \|.*\| ([^|]+) \|$", manual, re.MULTILINE)
    given = {name: evidence for names, evidence in rows for name in names[1:-1].split("`, `")}
    assert {name: given[name].split(":")[0].lower() for name in FAMILIES} == {
        name: family.evidence.lower() for name, family in FAMILIES.items()
    }


def test_the_digests_are_those_of_the_manifests_revision():
    assert RECORDED["graph_revision"] == GRAPH_REVISION
