"""Decides which node's row store holds each row group."""

import heapq

import numpy as np

NOBODY = -1  # the owner of a row group that no store holds


def assign_owners(sizes: np.ndarray, stores: int, before: np.ndarray | None = None) -> np.ndarray:
    """Returns a store number for each row group, such that all stores hold about the same bytes.

    `before` gives the owners from before a node came or went. Then only two kinds of group move: those that have no
    owner, and those that take a store past its fair share.
    """
    sizes = np.maximum(sizes, 1)
    owners = np.full(len(sizes), NOBODY) if before is None else before.copy()
    for store in range(stores):
        groups = np.flatnonzero(owners == store)
        excess_share = 1 - sizes.sum() / stores / max(1, sizes[groups].sum())
        if excess_share > 0:
            # Every n-th group goes, so that the store keeps a part of every stretch of the table, and of every window.
            is_given_up = np.diff(np.floor(np.arange(len(groups) + 1) * excess_share)) > 0
            owners[groups[is_given_up]] = NOBODY
    # Each group without an owner, largest first, goes to the store that holds the fewest bytes.
    loads = [(int(sizes[owners == store].sum()), store) for store in range(stores)]
    heapq.heapify(loads)
    unowned = np.flatnonzero(owners == NOBODY)
    for group in unowned[np.argsort(-sizes[unowned], kind="stable")].tolist():
        load, store = loads[0]
        owners[group] = store
        heapq.heapreplace(loads, (load + int(sizes[group]), store))
    return owners


def owners_in_order(sizes: np.ndarray, stores: int, order: np.ndarray) -> np.ndarray:
    """As `assign_owners`, but each store gets consecutive groups of `order`, such as those of neighbouring lanes."""
    sizes, owners = np.maximum(sizes, 1)[order], np.empty(len(order), np.int64)
    owners[order] = (np.cumsum(sizes) - sizes / 2) * stores / sizes.sum()
    return owners
