"""A resume leaves out the rows that the table has deleted since, and no others. It stops where it cannot tell."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.table.snapshots import Operation

from headrace.errors import HeadraceError
from headrace.lake import deletions
from tests.support import lakes
from tests.support.runs import train_here
from tests.support.tables import assert_same, epoch, photo_table, raw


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


def resumed_ids(path, state, *settings):
    return epoch(raw(path, "[id]", *settings).restored(state))["id"].tolist()


def start_of(path, *settings):
    return raw(path, "[id]", *settings).pins() | {"step": 0}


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
def test_a_deleted_row_is_left_out_unless_the_version_is_given(delta, tmp_path, change):
    resume, state = begin(tmp_path / "t"), start_of(tmp_path / "t")
    change(delta)
    live = set(lakes.delta_rows(tmp_path / "t")["id"].to_pylist())
    assert sorted(resumed_ids(tmp_path / "t", state)) == sorted(live & set(range(6))) != list(range(6))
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
    monkeypatch.setattr(deletions, "_MOST_COMPARED_ROWS", 0)
    resume_delta, resume_iceberg = begin(tmp_path / "t"), begin(iceberg.location())
    delta.optimize.compact()
    iceberg.overwrite(rows(*range(6)))
    resume_delta()
    with pytest.raises(HeadraceError, match=r"deleted, changed or moved 5 rows.*too large to compare.*data\.version="):
        resume_iceberg()
    newest = tmp_path / "db/t/metadata" / iceberg.metadata_location.rpartition("/")[2]
    newest.write_text(newest.read_text().replace('"operation":"delete"', f'"operation":"{Operation.REPLACE.value}"'))
    resume_iceberg()


def test_icebergs_overwrites_deletes_and_equality_deletes(iceberg):
    resume, version = begin(iceberg.location()), iceberg.current_snapshot().snapshot_id
    pipe, state = raw(iceberg.location(), "[id]"), start_of(iceberg.location())
    iceberg.overwrite(rows(*range(7)))
    resume()
    iceberg.delete("id = 2")
    assert resumed_ids(iceberg.location(), state) == [0, 1, 3, 4, 5]
    lakes.add_delete_file(iceberg, "0-deletes.parquet", b"unread", "EQUALITY_DELETES")
    with pytest.raises(HeadraceError, match=f"has equality deletes.*version={version}"):
        pipe.restored(state)
    resume(f"data.version={version}")


def test_under_refresh_they_are_left_out_of_the_epoch_under_way_too(delta, tmp_path):
    state = start_of(tmp_path / "t", "data.refresh=true")
    delta.delete("id < 3")
    assert resumed_ids(tmp_path / "t", state, "data.refresh=true") == [3, 4, 5]


def vacuum(delta):
    delta.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)


@pytest.mark.slow
def test_a_loader_goes_on_without_them_and_earlier_steps_keep_them(delta, tmp_path):
    pipe = raw(tmp_path / "t", "[id]", "loader.batch_size=1")
    first, *_, last = order = epoch(pipe)["id"].tolist()
    delta.delete(f"id in ({first}, {last})")
    (loader := pipe.loader(workers=1)).load_state_dict(pipe.pins() | {"step": 2})
    assert [[int(batch["id"]) for batch in loader] for _ in range(2)] == [order[2:-1], order[1:-1]]
    delta.delete(f"id = {order[2]}")
    replayed = pipe.restored(loader.state_dict())
    assert [int(replayed.batch(step)["id"][0]) for step in range(12)] == [
        *order[:-1],
        *order[1:-1],
        order[1],
        *order[3:5],
    ]


@pytest.mark.slow
def test_a_file_that_was_deleted_whole_may_be_vacuumed(delta, tmp_path):
    pipe = raw(tmp_path / "t", "[id]", "loader.batch_size=1")
    order = epoch(pipe)["id"].tolist()
    delta.delete("id < 3" if order[0] < 3 else "id >= 3")
    write_deltalake(delta, rows(8), mode="append")
    vacuum(delta)
    (loader := pipe.loader(workers=1)).load_state_dict(pipe.pins() | {"step": 1})
    assert [int(batch["id"]) for _ in range(2) for batch in loader] == order[3:] * 2
    write_deltalake(delta, rows(9), mode="append")
    assert pipe.restored(loader.state_dict()).batch(7)["id"] == order[3]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda table: table.delete("id = 1"), [], "cannot be told, since .* is missing, as after a vacuum"),
        (lambda table: table.optimize.compact(), [], "is missing, but was there when the run began"),
        (lambda table: table.delete("id < 3"), ["sampling.weight=id"], "order depends on their weights"),
    ],
)
@pytest.mark.slow
def test_any_other_vacuum_stops_a_resume(delta, tmp_path, change, settings, message):
    pipe = raw(tmp_path / "t", "[id]", "loader.batch_size=1", *settings)
    change(delta)
    vacuum(delta)
    with pytest.raises(HeadraceError, match=message):
        pipe.restored(pipe.pins() | {"step": 1})


def test_a_run_goes_on_with_deleted_rows_only_if_it_is_given_its_version(tmp_path, caplog):
    caplog.set_level("INFO", "headrace")
    write_deltalake(table := tmp_path / "t", pq.read_table(photo_table(tmp_path / "photos", rows=24)))
    settings = [f"data.path={table}", "image_size=16", "loader.batch_size=4", "data.val_fraction=0", "engine=local"]
    train_here(tmp_path / "run", *settings, "train.max_steps=1")
    DeltaTable(table).delete("id < 2")
    pinned = train_here(tmp_path / "run", *settings, "train.max_steps=2", "data.version=0")
    assert pinned["resumed_from_step"] == 1 and "are left out" not in caplog.text
    train_here(tmp_path / "run", *settings, "train.max_steps=3")
    assert "From step 2: 2 rows that data.path has since deleted or changed are left out" in caplog.text


@pytest.mark.parametrize("partition_by", [None, "note"])
@pytest.mark.parametrize(
    "condition", ["data.filter=note != 'withdrawn'", "data.val_filter=note = 'withdrawn' OR id = 5"]
)
def test_a_row_that_no_longer_passes_the_filter_is_left_out(tmp_path, partition_by, condition):
    write_deltalake(path := tmp_path / "t", rows(*range(6)), partition_by=partition_by)
    state = start_of(path, condition)
    DeltaTable(path).update(predicate="id < 3", new_values={"note": "new"})
    DeltaTable(path).update(predicate="id % 4 = 1", new_values={"note": "withdrawn"})
    assert sorted(resumed_ids(path, state, condition)) == [0, 2, 3, 4]


def test_a_row_that_has_moved_and_is_refused_by_a_new_filter_is_not_deleted(delta, tmp_path):
    state = start_of(tmp_path / "t")
    delta.delete("id = 1")
    narrow = raw(tmp_path / "t", "[id]", "data.filter=id != 2").restored(state, accept_changes=True)
    assert sorted(epoch(narrow)["id"].tolist()) == [0, 3, 4, 5]
    assert sorted(resumed_ids(tmp_path / "t", narrow.pins() | {"step": 0})) == [0, 2, 3, 4, 5]
