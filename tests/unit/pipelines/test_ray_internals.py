"""Setting a private name that Ray has dropped does nothing, and says nothing. These tests say it."""

import inspect
import logging
import re

import pytest
import ray
import ray.data
from ray._private import node, ray_constants, services, worker
from ray.autoscaler.v2.utils import is_autoscaler_v2

from pipelines.cluster import ray_internals


@pytest.mark.parametrize(
    ("reader", "use"),
    [
        (services, r"ray_constants\.ENABLE_RAY_CLUSTER"),
        (worker, r"if not _worker_logs_enabled"),
        (node, r"services\.start_api_server\("),
        (worker, r"job_config\._py_driver_sys_path\.extend\("),
    ],
)
def test_ray_still_reads_each_name_that_is_replaced(reader, use):
    assert re.search(use, inspect.getsource(reader)), f"Ray {ray.__version__} needs another way in ray_internals.py"


def test_each_name_is_where_it_is_looked_for():
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert isinstance(worker._worker_logs_enabled, bool)
    assert ray.job_config.JobConfig()._py_driver_sys_path == []
    assert "fetch_from_server" in inspect.signature(is_autoscaler_v2).parameters
    assert min(ray_internals.detected_limits()) >= 1
    assert any(map(ray_internals.is_console_handler, logging.getLogger("ray.data").handlers))
    with ray_internals.without_dashboard():
        assert services.start_api_server() == (None, None)
