"""Lanes give each row once, the same at any world size, and keep a node to its own row groups."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace.batching import lane_advice
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.pipeline.describe import describe
from tests.support.orders import arrangement, epoch_of, groups_of, make_batcher, rows_of
from tests.support.tables import assert_same, epoch, joined, photos, raw, write


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.sampled_from([2, 4, 8]), st.booleans(), st.booleans())
def test_each_row_comes_once_from_a_window_that_was_announced(group_rows, count, drop_last, shuffle):
    assume(sum(group_rows) >= 8)
    batcher = make_batcher(group_rows, window_rows=30, drop_last=drop_last, shuffle=shuffle, lanes=count)
    for number in range(2):
        rows = np.array(epoch_of(batcher, number))
        real = rows[~batcher.order.is_filler(np.arange(len(rows)))]
        assert len(set(real)) == len(real) == batcher.order.num_rows - batcher.dropped_rows
        for step, batch in enumerate(rows.reshape(-1, 8)):
            window = batcher.order.window_at(number, 8 * step)
            assert groups_of(batcher.order, batch) <= set(batcher.order.window_groups(number, window))
            uses = {batcher.order.next_use(group, number, 8 * step) for group in groups_of(batcher.order, batch)}
            assert uses == {(number, 8 * step)}
    for world_size in (2, 4, 8):
        assert [row for rank in range(world_size) for row in rows_of(batcher, 0, rank, world_size)] == rows_of(
            batcher, 0
        )


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_a_node_keeps_to_its_own_row_groups_in_every_epoch(nodes):
    batcher = make_batcher(np.random.default_rng(0).integers(5, 15, 200), window_rows=100, batch_size=16, lanes=8)
    read = 0
    for node in range(nodes):
        epochs = [rows_of(batcher, n * batcher.steps_per_epoch, node, nodes, batcher.steps_per_epoch) for n in range(2)]
        own = batcher.order.groups_of(range(node, node + 1), nodes)
        assert epochs[0] != epochs[1] and groups_of(batcher.order, np.ravel(epochs)) == set(np.flatnonzero(own))
        read += batcher.order.group_bytes[own].sum()
    assert read < 1.1 * batcher.order.group_bytes.sum()


def test_a_pipeline_with_lanes_marks_its_fillers_and_validates_as_without(table):
    typed = ["data.filter=id < 115", "data.val_filter=id >= 115", "loader.drop_last=false", "data.keep=[id]"]
    pipe = photos(table, *typed, "shuffle.lanes=4")
    rows = epoch(pipe)
    assert sorted(rows["id"][rows["valid"]]) == list(range(115))
    assert_same(joined(pipe.batch(14, rank, 8) for rank in range(8)), pipe.batch(14))
    assert_same(epoch(pipe.validation), epoch(photos(table, *typed).validation))


def test_lanes_may_share_one_row_group_but_each_needs_a_row(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": range(6)})
    typed = ["shuffle.enabled=true", "loader.batch_size=8"]
    assert sorted(epoch(raw(path, "[id]", *typed, "shuffle.lanes=4"))["id"]) == [*range(6)]
    with pytest.raises(HeadraceError, match=r"lanes=8 is more than the table's 6 sample"):
        raw(path, "[id]", *typed, "shuffle.lanes=8")


def test_lanes_must_divide_the_batch(table):
    with pytest.raises(HeadraceError, match="divide"):
        photos(table, "shuffle.lanes=3")


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2, 50]), min_size=1, max_size=9), min_size=1, max_size=9), st.booleans()
)
def test_lanes_draw_each_row_as_often_as_its_weight_says_however_heavy(groups, shuffle):
    weights = np.concatenate(groups).astype(np.float32)
    assume(weights.any() and len(weights) % 4 == 0)
    expected = np.zeros(len(weights))
    for lane in arrangement(list(map(len, groups)), weights=weights, lanes=4, shuffle=shuffle).rows():
        for member in range(len(lane.groups)):
            expected[lane.shuffled.share.row_ids(np.array([member]))] += lane.expected_draws(member)
    np.testing.assert_allclose(expected, weights / weights.sum() * len(weights), rtol=1e-5, atol=1e-9)


def test_describe_shows_the_lanes(table):
    assert "Lanes: 4 of 30 rows each" in "\n".join(describe(load_settings([f"data.path={table}", "shuffle.lanes=4"])))


@pytest.mark.parametrize(("rows", "lanes", "advised"), [(10**6, 1, True), (10**6, 8, False), (100, 1, False)])
def test_a_large_run_is_told_of_lanes(caplog, rows, lanes, advised):
    lane_advice.advise(make_batcher([rows] * 100, lanes=lanes), trainer_nodes=4)
    assert ("shuffle.lanes=4 would" in caplog.text) == advised


@pytest.mark.parametrize(("groups", "warned"), [(5, True), (101, False)])
def test_lanes_that_share_many_row_groups_are_warned_of(caplog, groups, warned):
    lane_advice.warn_of_overlap(make_batcher([100] * groups, lanes=4).order)
    assert ("Use fewer lanes" in caplog.text) == warned
