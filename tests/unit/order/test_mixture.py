"""The arithmetic of mixing sources and of packing examples."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.order import bin_packing
from headrace.order.access_order import AccessOrder
from headrace.order.base import Progress, RowGroups
from headrace.order.batcher import Batcher
from headrace.order.combined import Chain
from headrace.order.interleave import Interleave, spread
from headrace.order.mixture import Mixture
from headrace.order.shuffled import Share, Shuffled
from tests.support.orders import groups_of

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


@given(weights, st.integers(1, 30), st.sampled_from([2, 3, 8]), st.integers(0, 10**9))
def test_lanes_together_hold_each_share_to_within_one_sample(weights, part, lanes, step):
    counts = sum(np.array(Interleave([{0: w} for w in weights], part, n, lanes).counts(step)) for n in range(lanes))
    assert np.abs(counts - np.array(weights) / sum(weights) * part * lanes).max() <= 1 + 1e-6


def sources(*groups):
    rows, edges = np.full(sum(groups), 7), np.cumsum([0, *groups])
    shares = (Share.of(RowGroups(rows, rows, 0 * rows), range(*span)) for span in pairwise(edges))
    return [Shuffled(share=share, seed=seed, window_bytes=21, window_rows=None) for seed, share in enumerate(shares)]


def test_a_cache_is_told_exactly_when_each_row_group_is_needed():
    interleave = Interleave([{0: 5}, {0: 2, 30: 0, 50: 9}, {0: 1}], 8)
    mixture = Mixture(sources(20, 9, 1), starts=[Progress()] * 3, interleave=interleave, steps_per_epoch=27)
    batchers = [Batcher(own, 8, drop_last=False) for own in (mixture, Chain(sources(5, 4)))]
    order = AccessOrder(batchers)
    visits = [set(order.groups(visit)) for visit in range(12 * order.visits_per_epoch)]
    for split, own in enumerate(batchers):
        for step in range(3 * own.steps_per_epoch):
            epoch, positions = own.positions(step=step, steps=1, rank=0, world_size=1)
            for position, row_id in zip(positions, own.order.picks(epoch, positions).row_ids, strict=True):
                visit = order.visit(split=split, epoch=epoch, window=own.order.window_at(epoch, position))
                assert (split, *groups_of(own.order, [row_id])) in visits[visit]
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
