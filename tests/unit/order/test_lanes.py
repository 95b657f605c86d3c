"""Lanes give each row once, the same at any world size, and keep a node to its own row groups."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from headrace.batching import lane_advice
from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from headrace.order.lanes import Lanes
from headrace.pipeline.describe import describe
from tests.support.plans import epoch_of, make_plan, rows_of
from tests.support.tables import assert_same, epoch, joined, photos


def groups_of(plan, rows):
    return set((np.searchsorted(plan.group_starts, rows, side="right") - 1).tolist())


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.sampled_from([2, 4, 8]), st.booleans(), st.booleans())
def test_each_row_comes_once_from_a_window_that_was_announced(group_rows, count, drop_last, shuffle):
    assume(sum(group_rows) >= 8)
    plan = Lanes.of(make_plan(group_rows, window_rows=30, drop_last=drop_last, shuffle=shuffle), count)
    for number in range(2):
        rows = np.array(epoch_of(plan, number))
        real = rows[~plan.is_filler(np.arange(len(rows)))]
        assert len(set(real)) == len(real) == plan.num_rows - plan.dropped_rows
        for step, batch in enumerate(rows.reshape(-1, 8)):
            window = plan.window_at(number, 8 * step)
            assert groups_of(plan, batch) <= set(plan.window_groups(number, window))
            assert {plan.next_use(group, number, window) for group in groups_of(plan, batch)} == {(number, window)}
    for world_size in (2, 4, 8):
        assert [row for rank in range(world_size) for row in rows_of(plan, 0, rank, world_size)] == rows_of(plan, 0)


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_a_node_keeps_to_its_own_row_groups_in_every_epoch(nodes):
    plan = Lanes.of(make_plan(np.random.default_rng(0).integers(5, 15, 200), window_rows=100, batch_size=16), 8)
    read = 0
    for node in range(nodes):
        epochs = [rows_of(plan, n * plan.steps_per_epoch, node, nodes, plan.steps_per_epoch) for n in range(2)]
        own = plan.groups_of(range(node, node + 1), nodes)
        assert epochs[0] != epochs[1] and groups_of(plan, np.ravel(epochs)) == set(np.flatnonzero(own))
        read += plan.group_bytes[own].sum()
    assert read < 1.1 * plan.group_bytes.sum()


def test_a_pipeline_with_lanes_marks_its_fillers_and_validates_as_without(table):
    typed = ["data.filter=id < 115", "data.val_filter=id >= 115", "loader.drop_last=false", "data.keep=[id]"]
    pipe = photos(table, *typed, "shuffle.lanes=4")
    rows = epoch(pipe)
    assert sorted(rows["id"][rows["valid"]]) == list(range(115))
    assert_same(joined(pipe.batch(14, rank, 8) for rank in range(8)), pipe.batch(14))
    assert_same(epoch(pipe.validation), epoch(photos(table, *typed).validation))


@pytest.mark.parametrize(("typed", "message"), [("shuffle.lanes=3", "divide"), ("sampling.balance=true", "sampling")])
def test_what_lanes_cannot_do_is_refused(table, typed, message):
    with pytest.raises(HeadraceError, match=message):
        photos(table, "shuffle.lanes=2", typed)


def test_describe_shows_the_lanes(table):
    assert "Lanes: 4 of 30 rows each" in "\n".join(
        describe(load_settings([f"data.path={table}", "shuffle.lanes=4"]), epochs=1)
    )


@pytest.mark.parametrize(("rows", "lanes", "advised"), [(10**6, 1, True), (10**6, 8, False), (100, 1, False)])
def test_a_large_run_is_told_of_lanes(caplog, rows, lanes, advised):
    lane_advice.advise(Lanes.of(make_plan([rows] * 100), lanes), trainer_nodes=4)
    assert ("shuffle.lanes=4 would" in caplog.text) == advised


@pytest.mark.parametrize(("groups", "warned"), [(5, True), (101, False)])
def test_lanes_that_share_many_row_groups_are_warned_of(caplog, groups, warned):
    plan = make_plan([100] * groups)
    lane_advice.warn_of_overlap(plan, Lanes.of(plan, 4))
    assert ("Use fewer lanes" in caplog.text) == warned
