"""No cluster runs here, so this holds the manifests to what the server accepts."""

from pathlib import Path

import pytest
import yaml
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.envs import environment_variables
from vllm.utils.argparse_utils import FlexibleArgumentParser

DEPLOY = Path(__file__).parents[2] / "deploy"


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


@pytest.mark.parametrize("read", [kubernetes, kserve])
def test_a_manifest_agrees_with_its_command(read):
    pod, container = read()
    assert container["args"][:2] == ["vllm", "serve"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(container["args"][2:])
    assert container["resources"]["limits"]["ibm.com/spyre_pf"] == args.tensor_parallel_size
    assert container["ports"][0]["containerPort"] == args.port
    assert pod["terminationGracePeriodSeconds"] > args.shutdown_timeout > 0
    assert {variable["name"] for variable in container["env"]} <= environment_variables.keys()
