"""A resume stops for rows that the table has deleted since, and for no other change."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.table.snapshots import Operation

from headrace.errors import HeadraceError
from headrace.lake import changes
from tests.support import lakes
from tests.support.runs import train_here
from tests.support.tables import assert_same, photo_table, raw


def rows(*ids):
    return pa.table({"id": ids, "note": ["old"] * len(ids)})


@pytest.fixture
def delta(tmp_path):
    for ids in ([0, 1, 2], [3, 4, 5]):
        write_deltalake(tmp_path / "t", rows(*ids), mode="append")
    return DeltaTable(tmp_path / "t")


@pytest.fixture
def iceberg(tmp_path):
    table = lakes.iceberg_catalog(tmp_path).create_table("db.t", rows(0).schema)
    table.append(rows(*range(6)))
    return table


def begin(path, *settings):
    """Returns a function that resumes a pipeline on ids 0 to 4, and checks that its batch is the same."""
    settings = ("[id]", "data.filter=id != 5", *settings)
    began = raw(path, *settings)
    state, batch = began.pins() | {"step": 0}, began.batch(0)
    return lambda *more: assert_same(raw(path, *settings, *more).restored(state).batch(0), batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.delete("id = 1"),
        lambda table: table.delete("id < 3"),
        lambda table: table.update(predicate="id = 1", new_values={"id": 10}),
        lambda table: (
            table.optimize.compact(),
            table.delete("id = 1"),
            write_deltalake(table, rows(9), mode="append"),
        ),
    ],
)
def test_a_deleted_row_stops_a_resume_until_the_version_is_given(delta, tmp_path, change):
    resume = begin(tmp_path / "t")
    change(delta)
    with pytest.raises(HeadraceError, match=r"has since deleted.* [13] rows.*set data\.version=1\."):
        resume()
    resume("data.version=1")


@pytest.mark.parametrize(
    "change",
    [
        lambda table: write_deltalake(table, rows(9), mode="append"),
        lambda table: table.delete("id = 5"),
        lambda table: table.update(new_values={"note": "new"}),
        lambda table: write_deltalake(table, rows(4, 3, 2, 1, 0), mode="overwrite"),
    ],
)
def test_changes_to_other_rows_and_columns_do_not(delta, tmp_path, change, caplog):
    resume = begin(tmp_path / "t")
    change(delta)
    resume()
    assert "deleted" not in caplog.text.replace(str(tmp_path), "")


def test_a_compaction_is_told_from_the_log_alone(delta, iceberg, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_MOST_COMPARED_ROWS", 0)
    resume_delta, resume_iceberg = begin(tmp_path / "t"), begin(iceberg.location())
    delta.optimize.compact()
    iceberg.overwrite(rows(*range(6)))
    resume_delta()
    with pytest.raises(HeadraceError, match="deleted, changed or moved 5 rows"):
        resume_iceberg()
    newest = tmp_path / "db/t/metadata" / iceberg.metadata_location.rpartition("/")[2]
    newest.write_text(newest.read_text().replace('"operation":"delete"', f'"operation":"{Operation.REPLACE.value}"'))
    resume_iceberg()


def test_icebergs_overwrites_deletes_and_equality_deletes(iceberg):
    resume, version = begin(iceberg.location()), iceberg.current_snapshot().snapshot_id
    iceberg.overwrite(rows(*range(7)))
    resume()
    iceberg.delete("id = 2")
    with pytest.raises(HeadraceError, match=f"deleted or changed 1 rows.*version={version}"):
        resume()
    lakes.add_delete_file(iceberg, "0-deletes.parquet", b"unread", "EQUALITY_DELETES")
    resume(f"data.version={version}")


def test_epochs_that_were_recorded_under_refresh_keep_their_rows(delta, tmp_path, caplog):
    resume = begin(tmp_path / "t", "data.refresh=true")
    delta.delete("id < 3")
    resume()
    assert "has since deleted 3 rows" in caplog.text


def test_a_run_goes_on_with_deleted_rows_only_if_it_is_given_its_version(tmp_path):
    write_deltalake(table := tmp_path / "t", pq.read_table(photo_table(tmp_path / "photos", rows=24)))
    settings = [f"data.path={table}", "image_size=16", "loader.batch_size=4", "data.val_fraction=0", "engine=local"]
    train_here(tmp_path / "run", *settings, "train.max_steps=1")
    DeltaTable(table).delete("id < 2")
    with pytest.raises(HeadraceError, match=r"deleted or changed 2 rows.*data\.version=0"):
        train_here(tmp_path / "run", *settings, "train.max_steps=2")
    assert train_here(tmp_path / "run", *settings, "train.max_steps=2", "data.version=0")["resumed_from_step"] == 1
