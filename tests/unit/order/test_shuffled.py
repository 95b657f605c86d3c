import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import HeadraceError
from headrace.order import mixing
from headrace.order.draws import derive, uniform
from headrace.order.group_counts import GroupCounts
from headrace.order.tickets import StepRange
from tests.support.orders import arrangement, epoch_of, groups_of, make_batcher, rows_of


@st.composite
def batchers(draw):
    groups = draw(st.lists(st.tuples(st.sampled_from([1, 2, 7, 30, 130]), st.integers(0, 2)), min_size=1, max_size=30))
    rows, strata = zip(*groups, strict=True)
    batch_size = 4 * draw(st.integers(1, 8))
    return make_batcher(
        rows,
        strata,
        seed=draw(st.integers(0, 2**63 - 1)),
        shuffle=draw(st.booleans()),
        window_rows=draw(st.integers(1, 400)),
        batch_size=batch_size,
        drop_last=draw(st.booleans()) and sum(rows) >= batch_size,
    )


@given(batchers(), st.integers(0, 3))
def test_every_row_is_delivered_once_or_dropped_at_the_tail(batcher, epoch):
    rows = epoch_of(batcher, epoch)
    assert len(set(rows)) == len(rows) == batcher.order.num_rows - batcher.dropped_rows
    assert set(rows) <= set(range(batcher.order.num_rows))
    assert batcher.dropped_rows < batcher.batch_size


@given(batchers(), st.integers(0, 500), st.sampled_from([2, 4]))
def test_ranks_join_into_the_global_batch(batcher, step, world_size):
    assert [row for rank in range(world_size) for row in rows_of(batcher, step, rank, world_size)] == rows_of(
        batcher, step
    )


@given(batchers(), st.integers(0, 60), st.integers(1, 9), st.sampled_from([1, 2, 4]))
def test_tickets_from_any_step_give_the_same_tail(batcher, start, ticket_steps, world_size):
    step_range = StepRange(start_step=start, stop_step=start + 12, steps_per_epoch=batcher.steps_per_epoch)
    tickets = list(step_range.tickets(ticket_steps=ticket_steps, world_size=world_size))
    for rank in range(world_size):
        got = [row for t in tickets[rank::world_size] for row in rows_of(batcher, t.step, t.rank, world_size, t.steps)]
        assert got == [row for step in range(start, start + 12) for row in rows_of(batcher, step, rank, world_size)]


@given(batchers())
def test_a_window_reads_only_its_own_row_groups(batcher):
    order = batcher.order
    for window in range(order.num_windows):
        rows = order.picks(1, np.array(order.window_range(1, window))).row_ids
        assert groups_of(order, rows) == set(order.window_groups(1, window))


@given(batchers())
def test_windows_are_near_equal(batcher):
    if batcher.order.is_shuffled:
        sizes = np.diff(batcher.order.layout(0).starts)
        assert sizes.min() > 0
        assert sizes.max() - sizes.min() <= 2 * batcher.order.table.rows.max()


def test_a_pinned_seed_keeps_its_order_and_its_draws():
    batcher = make_batcher([5] * 8, seed=7, window_rows=20)
    assert rows_of(batcher, 0) == [18, 17, 15, 0, 19, 24, 2, 37]
    assert rows_of(batcher, 8) == [23, 5, 24, 17, 33, 32, 18, 6]
    assert uniform(derive(7, "sample", 0, 3), 2).tolist() == [[0.9541273333752154, 0.34494106114511736]]


def test_epochs_and_neighbouring_seeds_share_no_order():
    orders = {
        tuple(epoch_of(make_batcher([10] * 12, seed=seed, window_rows=40), e)) for seed in range(3) for e in range(3)
    }
    assert len(orders) == 9


def test_row_groups_meet_other_neighbours_each_epoch():
    batcher = make_batcher(np.arange(90, 130), window_rows=550)
    assert len({frozenset(map(tuple, batcher.order.layout(epoch).members)) for epoch in range(5)}) == 5


def test_a_table_that_fits_one_window_is_shuffled_uniformly():
    firsts = np.bincount([rows_of(make_batcher([5, 5], seed=seed), 0)[0] for seed in range(2000)])
    assert firsts.min() > 160
    assert firsts.max() < 240


def test_without_shuffling_rows_come_in_order():
    assert epoch_of(make_batcher([3, 50, 1, 9], shuffle=False, window_rows=10), 2) == list(range(63))


def test_the_smaller_window_wins():
    assert make_batcher([10] * 40, window_rows=100, window_bytes=4000).order.num_windows == 10
    assert make_batcher([10] * 40, window_rows=20, window_bytes=4000).order.num_windows == 20


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("window", [{"window_rows": 500}, {"window_bytes": 49_990}])
def test_a_twentieth_of_a_sorted_table_mixes_like_a_full_shuffle(seed, window):
    def distinct_labels(batcher):
        return np.array(
            [len({row // 1000 for row in rows_of(batcher, step)}) for step in range(batcher.steps_per_epoch)]
        )

    shape = {
        "group_rows": [50] * 200,
        "strata": np.arange(200) // 20,
        "seed": seed,
        "batch_size": 64,
        "drop_last": True,
    }
    windowed, full = distinct_labels(make_batcher(**shape, **window)), distinct_labels(make_batcher(**shape))
    assert windowed.mean() >= 0.95 * full.mean()
    assert windowed[-8:].mean() >= 0.95 * full.mean()


def test_uneven_partitions_still_reach_every_window():
    strata = np.repeat(np.arange(6), [23, 10, 37, 11, 10, 19])
    batcher = make_batcher([20] * len(strata), strata, window_rows=220)
    assert all(len(set(strata[groups])) == 6 for groups in batcher.order.layout(0).members)


def test_the_mixing_estimate_matches_the_batches():
    table, batcher = (
        make([200] * 10, np.arange(10), window_rows=400, batch_size=50) for make in (arrangement, make_batcher)
    )
    counts = GroupCounts.of([1] * 10, np.arange(10), np.full(10, 200))
    real = np.mean([len({row // 200 for row in rows_of(batcher, step)}) for step in range(batcher.steps_per_epoch)])
    assert mixing.measure(table, counts).mean == pytest.approx(real, abs=0.05)
    assert mixing.window_that_mixes(table, counts).shuffled.num_windows == 1


def test_validation_follows_each_epoch_and_the_last_step():
    step_range = StepRange(start_step=3, stop_step=12, steps_per_epoch=5, val_steps=2)
    assert list(step_range.phases()) == [
        (0, range(3, 5)), (1, range(2)), (0, range(5, 10)), (1, range(2, 4)), (0, range(10, 12)), (1, range(4, 6)),
    ]  # fmt: skip


def test_a_batch_that_does_not_divide_names_sizes_that_do():
    with pytest.raises(HeadraceError, match=r"loader.batch_size=100 does not divide among 8 ranks; try 96 or 104"):
        make_batcher([500], batch_size=100).rank_batch_size(8)


def test_the_round_of_a_step_is_the_one_whose_tickets_hold_it():
    step_range = StepRange(start_step=5, stop_step=23, steps_per_epoch=5, val_steps=3, validates_first=True)
    rounds = list(step_range.tickets(ticket_steps=2, world_size=1))
    assert rounds[0] == (1, 0, 2, 0)
    for step in range(5, 23):
        ticket = rounds[step_range.round_of(step, ticket_steps=2)]
        assert (ticket.split, ticket.step <= step < ticket.step + ticket.steps) == (0, True)
