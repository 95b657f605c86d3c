"""Each command's output is as private as what it was made from."""

import os
from pathlib import Path

import pytest

from headrace.config.compose import load_settings
from headrace.convert.pack import pack
from tests.support.runs import launch_here, train_here
from tests.support.tables import photo_table, photos
from train.state.run_dir import RunDir
from train.workflows.evaluate import evaluate
from train.workflows.predict import predict

pytestmark = pytest.mark.usefixtures("jobs_here")


@pytest.fixture(autouse=True)
def tables():
    before = os.umask(0o022)
    photo_table(Path("public"), rows=8, classes=2)
    photo_table(Path("private"), rows=8, classes=2).chmod(0o700)
    yield
    os.umask(before)


def is_closed(folder):
    """Whether the folder and each of its files keep the group and others out."""
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return bool(files) and not any(path.stat().st_mode & 0o077 for path in [Path(folder), *files])


def test_a_snapshot_follows_its_table_even_once_it_is_built():
    photos("public", "snapshot.enabled=true", "snapshot.dir=of_public")
    photos("private", "snapshot.enabled=true", "snapshot.dir=of_private")
    (of_public,), (of_private,) = Path("of_public").iterdir(), Path("of_private").iterdir()
    assert is_closed(of_private)
    assert of_public.stat().st_mode & 0o777 == 0o755
    Path("public").chmod(0o700)
    photos("public", "snapshot.enabled=true", "snapshot.dir=of_public")
    assert of_public.stat().st_mode & 0o777 == 0o700


def test_a_run_is_private_and_so_is_what_its_model_makes_of_a_public_table():
    model = ["model._target_=tests.support.user_code.linear_model", "image_size=16", "loader.batch_size=8"]
    train_here("run", "data.path=private", "train.epochs=1", *model)
    scoring = ["data.path=public", "model.init_from=run/model.pt", *model]
    predict(load_settings([*scoring, "predict.out=predictions"]), print, launch_here)
    settings = load_settings([*scoring, "run.dir=scores"])
    evaluate(settings, RunDir(settings), launch_here)
    assert [is_closed(folder) for folder in ("run", "predictions", "scores")] == [True] * 3


def test_a_packed_table_is_as_private_as_its_source():
    Path("private/rows.csv").write_text("a,b\n1,2\n")
    settings = load_settings(["pack.source=private/rows.csv", "pack.out=packed"])
    pack(settings.pack, RunDir(settings).storage, image_column="image")
    assert is_closed("packed")
