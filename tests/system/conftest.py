from contextlib import closing

import pytest

from tests.support.clusters import Nodes, Run
from tests.support.tables import photo_table


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return photo_table(tmp_path_factory.mktemp("rows"), rows=260)


@pytest.fixture(scope="module")
def running_nodes():
    with closing(Nodes()) as nodes:
        yield nodes


@pytest.fixture
def nodes(running_nodes):
    """Two CPU nodes and two trainers' nodes; those that an earlier test killed are replaced."""
    running_nodes.resize(cpu=2, trainers=2)
    return running_nodes


@pytest.fixture
def run(rows, tmp_path):
    run = Run(tmp_path, rows, "scale.workers=2")
    yield run
    if run.process:
        run.process.kill()


@pytest.fixture(scope="module")
def unbroken(running_nodes, rows, tmp_path_factory):
    running_nodes.resize(cpu=2, trainers=2)
    run = Run(tmp_path_factory.mktemp("unbroken"), rows, "scale.workers=2").start(running_nodes).finish()
    assert len(run.global_batches()) == 8 * Run.STEPS
    return run


@pytest.fixture(scope="session")
def unbroken_alone(rows, tmp_path_factory):
    """One rank, and no Ray at all."""
    return Run(tmp_path_factory.mktemp("alone"), rows).in_process()
