import gc
import os
import secrets
import uuid

import numpy as np
import pytest
from hypothesis import settings

from tests.support import configs
from tests.support import s3 as s3_support
from tests.support.tables import ROOT, encode, photo_table, pixels, write
from tests.support.texts import save_tokenizer

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # before any test module imports it
if not os.environ.get("HEADRACE_TEST_GPU"):  # the other tests count CPU ranks, and compare weights bit for bit
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or the collector walks all of Torch and Ray again and again, which takes about a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test sees the user's caches or AWS settings, or asks the network for anything."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS", "HEADRACE_CLAIMED"))]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


@pytest.fixture(scope="session", autouse=True)
def configs_merged_once():
    """`tests/unit/test_config.py` undoes this, and holds the two ways equal."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.config.compose.compose", configs.compose)
        yield


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """120 small JPEGs in 4 label partitions and 12 row groups. Shared, so leave it unchanged."""
    return photo_table(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="session")
def cluster():
    import ray

    from headrace.config.compose import load_settings
    from pipelines.cluster.session import join_or_start

    join_or_start(load_settings(["ray.address=null"]).ray)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def s3_server():
    with s3_support.serve() as proxy:
        yield proxy


@pytest.fixture
def s3(s3_server):
    s3_server.reset()
    return s3_server


@pytest.fixture
def upload(s3):
    def put(folder):
        prefix = f"lake/{uuid.uuid4().hex}"
        s3.fs.pipe({f"{prefix}/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()})
        return f"s3://{prefix}"

    return put


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_server" in item.fixturenames:
            item.extra_keyword_matches.add("s3_server")  # `-k s3_server` picks the tests to repeat on MinIO
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ray"))  # one pytest worker runs them all, on one Ray
        if item.get_closest_marker("gpu") and not os.environ.get("HEADRACE_TEST_GPU"):
            item.add_marker(pytest.mark.skip("for `make test-gpu`"))
        if item.path.parent.name == "system":
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or every collection in every test walks all that the test modules have imported


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def jobs_here(monkeypatch):
    """Runs table jobs in this process instead of on Ray, and lists the items that it has done."""
    done = []

    def run_table_job(engine, work, items, **needs):
        return (done.append(item) or work(item, False) for item in items)

    monkeypatch.setattr("headrace.batching.engine.Engine.run_table_job", run_table_job)
    return done


@pytest.fixture
def text_settings(tmp_path, tokenizer):
    """Writes a table of these columns, and gives the overrides of a text task on it."""

    def settings(columns, task="text"):
        path = write(tmp_path / "t.parquet", columns, 7)
        return [f"data.path={path}", f"task={task}", f"text.tokenizer={tokenizer}", "loader.batch_size=8"]

    return settings


@pytest.fixture
def line(tmp_path):
    """50 points on y = 3x + 1. The first has a negative x."""
    x = np.linspace(0, 1, 50)
    return write(
        tmp_path / "t.parquet", {"x": [-1, *x[1:]], "y": 3 * x + 1, "items": [[n] * (n % 3) for n in range(50)]}
    )


@pytest.fixture(scope="session")
def skewed(tmp_path_factory):
    """240 rows in three classes of very different sizes."""
    labels = np.repeat(["common", "rare", "middling"], [200, 8, 32])
    columns = {"image": [encode(pixels(0))] * 240, "label": labels, "w": np.arange(240) % 3, "bad": np.arange(240) - 1}
    return write(tmp_path_factory.mktemp("skewed") / "t.parquet", columns, 8)
