"""The cluster YAMLs, against Ray's own schema and our own rules."""

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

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
