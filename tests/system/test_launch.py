"""`ray up` to `ray down`, on hosts that are namespaces of this machine."""

import os
import shutil
import subprocess

import pytest

from tests.support.s3 import MINIO
from tests.support.tables import ROOT


@pytest.mark.release
@pytest.mark.skipif(
    not (MINIO and os.geteuid() == 0 and all(map(shutil.which, ["ip", "rsync", "/usr/sbin/sshd"]))),
    reason="needs root, MinIO, ip, rsync and sshd",
)
def test_a_cluster_of_own_machines_is_launched_trains_resumes_and_is_taken_down():
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "XDG_"))}
    done = subprocess.run(ROOT / "scripts/launch-on-test-hosts", env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
