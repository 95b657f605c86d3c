"""Trains under Ray's own autoscaler, whose nodes are processes. They end with the PID namespace that this is run in."""

import json
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from pipelines.cluster.session import private_head
from tests.support.clusters import Run
from tests.support.processes import wait_until

PORT, STORE_BYTES = 6379, 200 * 2**20  # the fake provider knows no other port


def kind(role, least, most):
    resources, counts = {"CPU": 1, "object_store_memory": STORE_BYTES}, {"min_workers": least, "max_workers": most}
    return {"resources": resources, "labels": {"headrace/role": role}, "node_config": {}, **counts}


def cluster_config():
    # Named as an external provider, since Ray's wheel lacks the defaults of the type `fake_multinode`.
    provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    provider |= {"disable_launch_config_check": True, "launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID}
    kinds = {"cpu": kind("data", 1, 5), "trainer": kind("train", 1, 3)}
    kinds["ray.head.default"] = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    config = {"cluster_name": "fake", "max_workers": 8, "provider": provider, "available_node_types": kinds}
    defaults = yaml.safe_load((files("ray.autoscaler") / "local/defaults.yaml").read_text())
    return defaults | config | {"head_node_type": "ray.head.default", "upscaling_speed": 10}


def start_head(path):
    path.write_text(json.dumps(cluster_config()))
    env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    env |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    options = [f"--port={PORT}", "--num-cpus=0", "--include-dashboard=false", f"--object-store-memory={STORE_BYTES}"]
    ray = Path(sys.executable).with_name("ray")
    subprocess.run([ray, "start", "--head", f"--autoscaling-config={path}", *options], env=os.environ | env, check=True)


if __name__ == "__main__":
    assert os.getpid() == 1
    folder = Path(sys.argv[1])
    with private_head():
        start_head(folder / "cluster.json")
        wait_until(lambda: [p.info["name"] for p in psutil.process_iter(["name"])].count("raylet") == 3, seconds=60)
        run = Run(folder, sys.argv[2], "loader.actors=2", "scale.workers=2", "scale.cpus_per_worker=1")
        run.hold_at(20).start(SimpleNamespace(address=f"127.0.0.1:{PORT}")).run_to(20)
        run.wait_for(lambda: "2 actor(s) on 2 node(s)" in run.output)
        print(run.finish().output)
