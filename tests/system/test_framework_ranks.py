"""On two ranks of Accelerate, Lightning and Fabric, a loader gives what a DataLoader gives."""

import os

from tests.support.frameworks import write_tables
from tests.support.processes import TORCHRUN, command


def test_two_ranks_have_the_losses_metrics_and_resumes_of_a_dataloader(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = command(*TORCHRUN, "--nproc-per-node=2", "-m", "tests.support.two_ranks", write_tables(tmp_path), env=env)
    assert output.count("passed 23 checks") == 2, output
