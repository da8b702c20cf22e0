"""Sums over all labellings of many small, dense pieces that differ only in their nodes' scores, in NumPy.

Such are the rows of a multi-label problem. Elimination would take an exponential for each labelling of each
piece. Here the nodes are cut into two halves, and the factors make one matrix for all pieces, with a row for
each labelling of the first half and a column for each of the second. The rest is matrix products.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Mask
from dalcrf._elimination.contraction import Scope, Tree

_FEWEST_MEMBERS = 8
_WASTE = 8  # There may be so many labellings for each entry that elimination would visit.
_MOST_MARKS = 1 << 20  # In the two `Halves`.
_TINY = 1e-200  # Underflow takes nothing that matters from a sum above this.


class Halves(NamedTuple):
    """For each entry of the factors, marks of 1 on the labellings of each half that agree with it.

    Attributes:
        in_first: Marks the entries that read the first half alone.
        alike: The other entries, grouped by what they ask of the first half.
    """

    first: np.ndarray
    second: np.ndarray
    in_first: Mask
    alike: list[np.ndarray]


class Summed(NamedTuple):
    """A labelling's probability is the product of its entries in `first`, in `shared` and in `second`.

    Attributes:
        values: Each member's log Z.
        first: [members, labellings of the first half]. `second` is its like.
    """

    values: np.ndarray
    first: np.ndarray
    shared: np.ndarray
    second: np.ndarray
    halves: Halves

    def marginals(self) -> np.ndarray:
        """Return the marginals of all factors, [entries, members]."""
        halves = self.halves
        marginals = halves.first @ (self.first * (self.second @ self.shared.T)).T
        for entries in halves.alike:
            agrees = halves.first[entries[0]] > 0
            joint = (self.first[:, agrees] @ self.shared[agrees]) * self.second
            marginals[entries] = halves.second[entries] @ joint.T
        return marginals


def sum_by_halves(tree: Tree, entries: np.ndarray) -> Summed | None:
    """Take the factors' [entries, members]. Return None where elimination is the better way."""
    on_nodes = sum(tree.sizes)
    if (
        entries.shape[1] < _FEWEST_MEMBERS
        or math.prod(tree.sizes) > _WASTE * sum(step.entries for step in tree.steps)
        or (halves := _halves(tree.sizes, tree.factors, len(entries))) is None
        or (entries[on_nodes:] != entries[on_nodes:, :1]).any()
    ):
        return None
    nodes = entries[:on_nodes].clip(FORBIDDEN).T
    in_first = halves.in_first[:on_nodes]
    first, first_peaks = _exponentials((nodes * in_first) @ halves.first[:on_nodes], 1)
    second, second_peaks = _exponentials((nodes * ~in_first) @ halves.second[:on_nodes], 1)
    tables = entries[on_nodes:, 0].clip(FORBIDDEN)
    shared, peak = _exponentials((halves.first[on_nodes:].T * tables) @ halves.second[on_nodes:], None)
    totals = ((first @ shared) * second).sum(1, keepdims=True)
    if not totals.min() > _TINY:
        return None
    values = (np.log(totals) + first_peaks + second_peaks + peak)[:, 0].clip(FORBIDDEN)
    return Summed(values=values, first=first / totals, shared=shared, second=second, halves=halves)


def _exponentials(scores: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    peaks = scores.max(axis, keepdims=True)
    return np.exp(scores - peaks), peaks


@functools.lru_cache(4)
def _halves(sizes: Scope, factors: tuple[Scope, ...], count: int) -> Halves | None:
    """Mark the labellings for each of `count` entries, unless that takes too much room."""
    middle = len(sizes) // 2
    if not middle or count * (math.prod(sizes[:middle]) + math.prod(sizes[middle:])) > _MOST_MARKS:
        return None
    asked = np.full((count, len(sizes)), -1)
    rows = iter(asked)
    for scope in factors:
        for labels in itertools.product(*(range(sizes[node]) for node in scope)):
            next(rows)[list(scope)] = labels

    def marks(half: slice) -> np.ndarray:
        labellings = np.indices(sizes[half]).reshape(len(sizes[half]), -1)
        wanted = asked[:, half, None]
        return ((wanted < 0) | (wanted == labellings)).all(1).astype(float)

    in_first = (asked[:, middle:] < 0).all(1)
    others = np.flatnonzero(~in_first)
    _, kinds = np.unique(asked[others, :middle], axis=0, return_inverse=True)
    kinds = kinds.ravel()  # NumPy 2.0.0 gives a column.
    return Halves(
        first=marks(slice(middle)),
        second=marks(slice(middle, None)),
        in_first=in_first,
        alike=[others[kinds == kind] for kind in range(kinds.max() + 1)],
    )
