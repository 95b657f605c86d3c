"""The cluster YAMLs, against Ray's own schema and our own rules."""

import re
import tomllib

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from headrace.config.compose import load_settings
from tests.support.kuberay import RayJob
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


def test_the_ray_job_is_valid_and_its_command_composes():
    job = RayJob.model_validate(load("kuberay/rayjob.yaml")).spec
    assert job.ray_cluster_spec.ray_version == ray.__version__
    assert job.ray_cluster_spec.auth_options.mode == "token"
    trainers = job.ray_cluster_spec.worker_group_specs[-1]
    gpus = int(trainers.template["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    settings = load_settings(job.entrypoint.split()[2:])
    assert (settings.scale.workers, settings.shuffle.lanes) == (trainers.replicas * gpus, trainers.replicas)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("backoffLimit:", "backOffLimit:", "backOffLimit"),
        ('num-cpus: "0"', "num-cpus: 0", "num-cpus"),
        ("groupName: gpu", "name: gpu", "groupName"),
        ("shutdownAfterJobFinishes: true", "shutdownAfterJobFinishes: false", "needs shutdownAfterJobFinishes"),
        ("tolerations:", "toleration:", "toleration"),
    ],
)
def test_a_mistake_in_the_ray_job_would_be_found(right, wrong, cause):
    text = (ROOT / "cluster/kuberay/rayjob.yaml").read_text().replace(right, wrong)
    with pytest.raises(ValueError, match=cause):
        RayJob.model_validate(yaml.safe_load(text))
