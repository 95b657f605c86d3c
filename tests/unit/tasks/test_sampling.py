import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import HeadraceError
from tests.support.orders import epoch_of, groups_of, make_batcher, rows_of
from tests.support.tables import assert_same, epoch, joined, photos


@given(
    st.lists(st.lists(st.sampled_from([0, 0.1, 1, 50]), min_size=1, max_size=20), min_size=1, max_size=20),
    st.integers(1, 60),
    st.integers(0, 9),
)
def test_an_epoch_is_num_rows_draws_near_each_rows_share_and_within_windows(groups, window_rows, seed):
    weights = np.float32([1, *sum(groups, [])])  # noqa: RUF017
    batcher = make_batcher([1, *map(len, groups)], weights=weights, window_rows=window_rows, seed=seed)
    times = np.bincount(epoch_of(batcher, 1), minlength=len(weights))
    assert times.sum() == batcher.order.num_rows
    assert np.abs(times - weights / weights.sum() * batcher.order.num_rows).max() < 2.01
    assert not times[weights == 0].any()
    assert rows_of(batcher, 5, 0, 2) + rows_of(batcher, 5, 1, 2) == rows_of(batcher, 5)
    order = batcher.order
    for window in range(order.num_windows):
        if positions := order.window_range(1, window):
            assert groups_of(order, order.picks(1, np.array(positions)).row_ids) <= set(order.window_groups(1, window))


def test_balance_draws_classes_equally_and_augments_each_repeat_afresh(skewed):
    pipe = photos(
        skewed, "sampling.balance=true", "shuffle.window_rows=80", f"data.val_path={shutil.copy(skewed, 'v')}"
    )
    rows = epoch(pipe)
    assert np.abs(np.bincount(rows["label"]) - 80).max() <= 12
    assert np.abs(np.bincount(joined(epoch(pipe, n) for n in range(10))["label"]) - 800).max() <= 30
    assert len({image.tobytes() for image in rows["image"][rows["row_id"] == 203]}) >= 9
    assert_same(joined(pipe.batch(33, rank, 4) for rank in range(4)), pipe.batch(33))
    assert epoch(pipe.validation)["row_id"].tolist() == list(range(240))


def test_a_weight_column_sets_each_rows_chance(skewed):
    drawn = epoch(photos(skewed, "sampling.weight=w"))["row_id"]
    assert np.bincount(drawn % 3).tolist() == [0, 80, 160]
    both = epoch(photos(skewed, "sampling.weight=w", "sampling.balance=true"))
    assert (both["row_id"] % 3).min() == 1
    assert np.abs(np.bincount(both["label"]) - 80).max() <= 12


@pytest.mark.parametrize(
    ("column", "message"), [("bad", "0 or more"), ("label", "0 or more"), ("weight", "no column weight")]
)
def test_a_column_that_holds_no_weights_is_refused(skewed, column, message):
    with pytest.raises(HeadraceError, match=f"sampling.weight={column}.*{message}"):
        photos(skewed, f"sampling.weight={column}")
