import numpy as np
from PIL import Image

from app import describe
from headrace.config.compose import load_settings
from tests.support.tables import photo_table, photos, write


def described(capsys, *overrides):
    describe.main(load_settings(overrides))
    return capsys.readouterr().out


def test_it_shows_rows_layout_classes_and_the_window_that_would_mix(tmp_path, capsys):
    photo_table(tmp_path, group_rows=30)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "notes.txt").write_text("hello")
    text = described(
        capsys, f"data.path={tmp_path}", "data.filter=id >= 10", "shuffle.window_rows=30", "loader.batch_size=16"
    )
    for line in [
        "Rows: 110 (120 found, 10 filtered)",
        "Row groups: 4; least, median, most: 20, 30, 30 rows",
        "Partition label (int64), 4 value(s): 0, 1, 2, 3",
        "Ignored, hidden or a writer's marker: 1 (_SUCCESS)",
        "Ignored, not parquet: 1 (notes.txt)",
        "image: binary",
        "0: 20\n  1: 30",
        "6 steps of 16, 14 tail rows dropped",
        "about 1.0 distinct labels a batch",
        "shuffle.window_rows=120",
        "snapshot.spread=true",
    ]:
        assert line in text


def test_a_table_without_the_tasks_columns_is_still_described(tmp_path, capsys):
    text = described(capsys, f"data.path={write(tmp_path / 't.parquet', {'photo': [b''], 'label': ['a']})}")
    assert "photo: binary" in text
    assert "a: 1" in text
    assert "data.columns.image=image is not a column" in text
    numbers = write(tmp_path / "t.parquet", {"image": [1], "label": ["a"]})
    assert "Not ready for task=classify: data.columns.image=image holds int64" in described(
        capsys, f"data.path={numbers}"
    )


def test_the_picture_holds_the_pixels_of_its_step(table, capsys):
    described(capsys, f"data.path={table}", "image_size=96", "loader.batch_size=8", "describe.step=21")
    sheet = np.asarray(Image.open("batch-21.png"))
    np.testing.assert_array_equal(sheet[:96, 100:196], photos(table, "image_size=96").batch(21)["image"][1])


def test_it_lists_planned_changes_and_the_rows_of_a_step_without_images(table, capsys):
    typed = [f"data.path={table}", "task=raw", "data.keep=[id]", "shuffle.enabled=false", "train.epochs=2"]
    text = described(capsys, *typed, "loader.batch_size={0: 4, 7: 8, 99: 2}", "describe.step=7")
    assert "From step 7, in epoch 0: loader.batch_size" in text and "From step 99, after the run's 34 steps" in text
    assert f"  6 of {table}/label=1/0.parquet: 0-5\n  2 of {table}/label=0/0.parquet: 28-29" in text
