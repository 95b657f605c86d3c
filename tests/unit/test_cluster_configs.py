"""The cluster YAMLs, against Ray's own schema and our own rules."""

import re
import tomllib

import kubernetes_validate
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from headrace.config.compose import load_settings
from tests.support.tables import ROOT


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "cluster").glob("*.yaml")])
def test_ray_accepts_the_yaml_and_its_dashboard_stays_on_loopback(name):
    config = prepare_config(load(name))
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "0.0.0.0" not in str(config)
    for command in config["head_setup_commands"] + config["worker_setup_commands"]:
        assert not command.startswith("~/headrace/") or (ROOT / command.removeprefix("~/headrace/")).stat().st_mode & 1


def test_on_aws_ray_makes_no_security_group_and_no_node_needs_a_key_for_s3():
    for kind in load("aws.yaml")["available_node_types"].values():
        assert {"SecurityGroupIds", "IamInstanceProfile"} <= kind["node_config"].keys()


@pytest.mark.parametrize("name", ["aws.yaml", "own-machines.yaml"])
def test_the_mounts_and_the_image_hold_all_that_an_install_needs_and_no_environment(name):
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*packages["packages"], "README.md", "constraints.txt", "hatch_build.py", "pyproject.toml"}
    assert set(load(name)["file_mounts"].values()) == needed | {"Makefile", "cluster"}
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster/kuberay/Dockerfile").read_text(), re.MULTILINE)
    assert set(" ".join(copied).split()) == needed


def test_the_ray_jobs_pods_are_valid_and_its_command_composes():
    job = load("kuberay/rayjob.yaml")["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["rayVersion"] == ray.__version__
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
    trainers = cluster["workerGroupSpecs"][-1]
    gpus = int(trainers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    settings = load_settings(job["entrypoint"].split()[2:])
    assert (settings.scale.workers, settings.shuffle.lanes) == (trainers["replicas"] * gpus, trainers["replicas"])
