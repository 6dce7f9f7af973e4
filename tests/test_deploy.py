"""No cluster runs here, so this holds the manifests to what the server accepts.

Outside the tests, the Containerfile was checked with hadolint, the Kubernetes objects with `kubectl
kustomize` and `kubernetes-validate --strict`, the quadlet with Podman's generator, KServe's field
names against its Python SDK, and the dashboard's queries with promql-parser.
"""

import re
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_api_server_args
from vllm.envs import environment_variables
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_spyre.backend.sendnn.cards import named_cards
from vllm_spyre.shapes import BLOCK_SIZE

pytestmark = pytest.mark.quick

DEPLOY = Path(__file__).parents[1] / "deploy"
EXIT_SECONDS = 30  # after the shutdown timeout, as the manual advises


def parsed(command):
    assert command[:2] == ["vllm", "serve"]
    return make_arg_parser(FlexibleArgumentParser()).parse_args(command[2:])


def specs(platform):
    objects = yaml.safe_load_all((DEPLOY / platform / "vllm-spyre.yaml").read_text())
    return {item["kind"]: item["spec"] for item in objects}


def kubernetes():
    pod = specs("kubernetes")["Deployment"]["template"]["spec"]
    return pod, pod["containers"][0]


def kserve():
    (container,) = specs("kserve")["ServingRuntime"]["containers"]
    pod = specs("kserve")["InferenceService"]["predictor"]
    return pod, container | pod["model"] | {"args": container["args"] + pod["model"]["args"]}


def llm_d():
    pod = specs("llm-d")["LLMInferenceService"]["template"]
    (container,) = pod["containers"]
    (tls_flags,) = re.findall(r"EnableTLS }}(.*){{ end }}", container["command"][2])
    return pod, container | {"args": container["args"] + tls_flags.split()}


@pytest.mark.parametrize("read", [kubernetes, kserve, llm_d])
def test_a_manifest_agrees_with_its_command(read):
    pod, container = read()
    args = parsed(container["args"])
    assert container["resources"]["limits"]["ibm.com/spyre_pf"] == args.tensor_parallel_size
    assert container["ports"][0]["containerPort"] == args.port
    program, wait = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep" and int(wait) > 0 and args.shutdown_timeout > 0
    assert pod["terminationGracePeriodSeconds"] >= int(wait) + args.shutdown_timeout + EXIT_SECONDS
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    assert [probe["httpGet"]["path"] for probe in probes] == ["/health", "/ready", "/health"]
    assert {variable["name"] for variable in container["env"]} <= environment_variables.keys()


def strict(schema):
    """As `kubectl apply` does, it refuses a field that the schema does not name."""
    if "items" in schema:
        return schema | {"items": strict(schema["items"])}
    if "properties" in schema:
        fields = {name: strict(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema


def validate_llm_d(text):
    schema = yaml.safe_load(Path(__file__).with_name("llm_inference_service.yaml").read_text())
    _, service = yaml.safe_load_all(text)
    jsonschema.validate(service, strict(schema))


def test_the_llm_d_manifest_fits_its_schema():
    validate_llm_d((DEPLOY / "llm-d" / "vllm-spyre.yaml").read_text())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("replicas: 2", "replica: 2"),
        ("inline:", "inlined:"),
        ("secretKeyRef:", "secretKeyref:"),
        ('value: "60"', "value: 60"),
    ],
)
def test_the_schema_refuses_a_mistake(right, wrong):
    with pytest.raises(jsonschema.ValidationError):
        validate_llm_d((DEPLOY / "llm-d" / "vllm-spyre.yaml").read_text().replace(right, wrong))


def test_llm_d_routes_by_prefixes_of_our_block_size():
    """KServe's schema leaves the router's own config open."""
    config = specs("llm-d")["LLMInferenceService"]["router"]["scheduler"]["config"]["inline"]
    plugins = {plugin["type"]: plugin.get("parameters") for plugin in config["plugins"]}
    (profile,) = config["schedulingProfiles"]
    used = {plugin["pluginRef"] for plugin in profile["plugins"]}
    assert "prefix-cache-scorer" in used and used <= plugins.keys()
    assert plugins["approx-prefix-cache-producer"] == {"blockSizeTokens": BLOCK_SIZE}


def overlaid(name):
    """What an overlay changes in the server's container."""
    overlay = yaml.safe_load((DEPLOY / "overlays" / name / "kustomization.yaml").read_text())
    patch = yaml.safe_load(overlay["patches"][0]["patch"])
    return patch["spec"]["template"]["spec"]["containers"][0]


def test_each_overlay_asks_for_a_card_for_each_rank():
    one, four = (parsed(container["args"]) for container in (kubernetes()[1], overlaid("tier0")))
    assert (four.port, four.shutdown_timeout) == (one.port, one.shutdown_timeout)
    assert overlaid("vf")["resources"]["limits"]["ibm.com/spyre_vf"] == one.tensor_parallel_size
    claim = yaml.safe_load((DEPLOY / "overlays" / "dra" / "claim.yaml").read_text())
    assert (
        overlaid("tier0")["resources"]["limits"]["ibm.com/spyre_pf_tier0"]
        == claim["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"]
        == four.tensor_parallel_size
    )


@pytest.mark.parametrize("name", ["chat", "embedder", "reranker"])
def test_a_retrieval_manifest_agrees_with_its_command(name):
    overlay = yaml.safe_load((DEPLOY / "retrieval" / name / "kustomization.yaml").read_text())
    changes = yaml.safe_load(overlay["patches"][0]["patch"])
    changed = {change["path"].rpartition("/")[2]: change["value"] for change in changes}
    args = parsed(changed["args"])
    validate_api_server_args(args)
    assert (args.served_model_name, args.port) == ([name], parsed(kubernetes()[1]["args"]).port)
    assert changed["resources"]["limits"]["ibm.com/spyre_pf"] == args.tensor_parallel_size


def test_the_quadlet_agrees_with_its_command():
    text = (DEPLOY / "podman" / "granite.container").read_text().replace("\\\n", "")
    lines = re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE)
    unit = dict(lines)
    environ = dict(value.strip('"').split("=") for key, value in lines if key == "Environment")
    args = parsed(shlex.split(unit["Exec"]))
    assert len(named_cards(environ)) == int(environ["AIU_WORLD_SIZE"]) == args.tensor_parallel_size
    assert unit["PublishPort"].endswith(f":{args.port}") and f":{args.port}/" in unit["HealthCmd"]
    assert int(unit["TimeoutStopSec"]) > int(unit["StopTimeout"])
    assert int(unit["StopTimeout"]) - EXIT_SECONDS >= args.shutdown_timeout > 0
    assert {name for name in environ if name.startswith("VLLM_")} <= environment_variables.keys()


def test_the_install_for_cards_follows_the_projects_pins():
    cards = tomllib.loads((DEPLOY / "uv.toml").read_text())
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["tool"]["uv"]
    for key in ("exclude-newer", "dependency-metadata"):
        assert cards[key] == project[key]
    differing = set(cards["constraint-dependencies"]) ^ set(project["constraint-dependencies"])
    assert {pin.partition("==")[0] for pin in differing} <= {"meteorjson", "transformers"}
