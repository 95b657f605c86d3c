"""Snapshots and scans on Ray and on S3."""

import numpy as np
import pytest

from headrace.pipeline.row_check import find_bad_rows
from tests.support.tables import assert_same, epoch, photo_table, photos, snapshot


def test_a_snapshot_can_live_on_s3(table, s3, upload, jobs_here):
    url = upload(table)
    assert_same(epoch(snapshot(url, *s3.overrides, f"snapshot.dir={url}-snapshots")), epoch(snapshot(table)))


@pytest.mark.usefixtures("cluster")
def test_spreading_on_ray_mends_a_table_sorted_by_many_classes(tmp_path):
    lake = photo_table(tmp_path, rows=200, classes=20)
    before, after = (
        epoch(
            snapshot(
                lake, "shuffle.window_rows=20", f"snapshot.enabled={on}", "snapshot.spread=true", "loader.actors=1"
            )
        )
        for on in (False, True)
    )
    assert sorted(after["id"]) == list(range(200))
    np.testing.assert_array_equal(after["label"], after["id"] // 10)
    distinct = [np.mean([len(set(batch)) for batch in rows["label"].reshape(-1, 8)]) for rows in (before, after)]
    assert distinct[0] < 3
    assert distinct[1] > 6.3  # a full shuffle gives 6.8


@pytest.mark.usefixtures("cluster")
@pytest.mark.slow
def test_a_scan_on_ray_finds_every_bad_row(tmp_path):
    lake = photo_table(tmp_path, broken={0: b"", 61: b"\xff\xd8\xff", 119: None})
    bad_rows = find_bad_rows(
        photos(lake, "data.filter=label < 3", "data.val_filter=label = 3", "data.classes=[0,1,2,3]")
    )
    assert [(bad_row.split, bad_row.file[-11], bad_row.row) for bad_row in bad_rows] == [
        ("training", "0", 0),
        ("training", "2", 1),
        ("validation", "3", 29),
    ]
