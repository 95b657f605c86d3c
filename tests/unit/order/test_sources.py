"""The arithmetic of mixing sources and of packing examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.order import bin_packing
from headrace.order.access_order import AccessOrder
from headrace.order.interleave import Interleave, spread
from headrace.order.plan import Plan
from headrace.order.sources import Chain, Mixture

weights = st.lists(st.floats(1e-4, 100), min_size=1, max_size=7)


@given(weights, st.integers(1, 300), st.integers(0, 10**12))
def test_every_batch_holds_each_share_to_within_one_sample(weights, batch_size, first):
    interleave, shares = Interleave([{0: weight} for weight in weights], batch_size), np.array(weights) / sum(weights)
    counts = np.array([interleave.counts(step) for step in range(first, first + 200)])
    assert (counts.sum(axis=1) == batch_size).all()
    assert np.abs(counts - shares * batch_size).max() <= 1
    assert (np.subtract(*map(interleave.counts_before, (first + 200, first))) == counts.sum(axis=0)).all()
    assert np.abs(counts.sum(axis=0) - 200 * shares * batch_size).max() < 5


def test_a_rare_source_comes_at_even_gaps_and_weights_change_at_their_steps():
    interleave = Interleave([{0: 999, 5000: 1}, {0: 1, 6000: 0}], 10)
    rare = np.array([interleave.counts(step)[1] for step in range(7000)])
    assert set(np.diff(np.flatnonzero(rare[:5000]))) <= {55, 89, 144}
    assert (set(rare[5000:6000]), set(rare[6000:])) == ({5}, {0})
    assert interleave.counts_before(7000)[1] == rare.sum() == 5050


def test_each_rank_gets_its_part_of_each_source():
    sources = np.empty(40, int)
    sources[spread([28, 12])] = np.repeat([0, 1], [28, 12])
    assert sources.reshape(4, 10).sum(axis=1).tolist() == [3, 3, 3, 3]


def plan(groups, seed):
    rows = np.full(groups, 7)
    order = {
        "seed": seed,
        "shuffle": True,
        "window_bytes": 21,
        "window_rows": None,
        "batch_size": 8,
        "drop_last": False,
    }
    return Plan(group_rows=rows, group_bytes=rows, group_strata=0 * rows, **order)


def test_a_cache_is_told_exactly_when_each_row_group_is_needed():
    interleave = Interleave([{0: 5}, {0: 2, 30: 0, 50: 9}, {0: 1}], 8)
    plans = [
        Mixture.of([plan(20, 0), plan(9, 1), plan(1, 2)], interleave=interleave),
        Chain.of([plan(5, 3), plan(4, 4)]),
    ]
    order = AccessOrder(plans)
    visits = [set(order.groups(visit)) for visit in range(12 * order.visits_per_epoch)]
    for split, own in enumerate(plans):
        for step in range(3 * own.steps_per_epoch):
            epoch, positions = own.positions(step=step, steps=1, rank=0, world_size=1)
            for pick in own.picks(epoch, positions):
                groups = np.searchsorted(own.group_starts, pick.row_ids, side="right") - 1
                visit = order.visit(split=split, epoch=epoch, window=pick.window)
                assert {(split, group) for group in groups.tolist()} <= visits[visit]
    for now in range(3 * order.visits_per_epoch):
        for key in set().union(*visits):
            assert order.next_visit(key, now) == next(n for n in range(now, len(visits)) if key in visits[n])


@given(st.lists(st.integers(0, 70), min_size=1, max_size=300), st.integers(2, 64))
def test_packed_examples_never_overlap_and_their_count_is_known_beforehand(lengths, capacity):
    lengths = np.array(lengths)
    sequences, offsets = bin_packing.assign(lengths, capacity)
    assert ((sequences >= 0) == ((lengths > 0) & (lengths <= capacity))).all()
    assert sequences.max() + 1 == bin_packing.count_sequences(bin_packing.histogram(lengths, capacity))
    for sequence in range(sequences.max() + 1):
        own = sorted(zip(offsets[sequences == sequence], lengths[sequences == sequence], strict=True))
        ends = np.cumsum([length for _, length in own])
        assert [offset for offset, _ in own] == [0, *ends[:-1]] and ends[-1] <= capacity


@pytest.mark.parametrize(("least", "most", "capacity"), [(20, 40, 128), (5, 60, 128), (100, 600, 2048), (30, 34, 512)])
def test_short_examples_leave_under_five_percent_of_padding(least, most, capacity):
    lengths = np.random.default_rng(0).integers(least, most + 1, 3000)
    assert lengths.sum() / capacity / bin_packing.count_sequences(np.bincount(lengths, minlength=capacity + 1)) > 0.95
