import numpy as np

from pipelines.store.owners import NOBODY, assign_owners

SIZES = np.random.default_rng(0).integers(1, 1000, 600)


def imbalance(owners):
    loads = np.bincount(owners, SIZES)
    return loads.max() / loads.mean()


def test_stores_get_equal_bytes():
    assert imbalance(assign_owners(SIZES, 7)) < 1.01


def test_a_new_store_takes_its_share_from_all_over_the_table_and_little_else_moves():
    before = assign_owners(SIZES, 3)
    after = assign_owners(SIZES, 4, before)
    assert imbalance(after) < 1.05
    assert SIZES[after != before].sum() < 0.28 * SIZES.sum()
    assert all(15 < (part == 3).sum() < 35 for part in after.reshape(6, 100))


def test_only_the_groups_of_a_lost_store_move():
    before = assign_owners(SIZES, 4)
    after = assign_owners(SIZES, 3, np.where(before == 3, NOBODY, before))
    assert (after == before)[before < 3].all()
    assert imbalance(after) < 1.01
