"""Sums over pieces whose tables are small, such as thousands of unlike molecules, in NumPy.

A step on a small table costs only its calls. So here all tables and messages lie in one vector, and the
buckets of all pieces whose messages have arrived are eliminated at once, by looking their entries up.
"""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import FORBIDDEN
from dalcrf._elimination.contraction import Scope, log_softmax
from dalcrf._elimination.order import BucketTree

_READS_PER_FACTOR = 2000  # So many look-ups take about as long as the calls of a step for one factor.
_BYTES_PER_READ = 32  # With the working copies.


class SmallPieces(NamedTuple):
    """Pieces that have one graph. `nodes` and `positions` are those of a `PieceBatch`."""

    nodes: np.ndarray
    positions: np.ndarray
    tree: BucketTree


class Wave(NamedTuple):
    """Buckets that do not wait for each other, and have as many tables and labels.

    Attributes:
        reads: [tables, labels, entries], the places of the terms of each entry of their messages.
        writes: [entries], the places of those entries.
    """

    reads: np.ndarray
    writes: np.ndarray


class Waves(NamedTuple):
    """The waves of some pieces. Their vector holds the scores at `positions`, and then the messages.

    Attributes:
        nodes: The first node of each piece.
        roots: The place of each piece's log Z.
        length: That of the vector.
        steps: About how many these pieces would take in batches.
    """

    waves: list[Wave]
    positions: np.ndarray
    nodes: np.ndarray
    roots: np.ndarray
    length: int
    steps: int


class WaveSums(NamedTuple):
    """Each piece's log Z, and each wave's log probabilities of its nodes given their separators."""

    values: np.ndarray
    conditionals: list[np.ndarray]
    layout: Waves

    def marginals(self) -> np.ndarray:
        """Return the marginals at the layout's `positions`."""
        layout = self.layout
        marginals = np.zeros(layout.length)
        marginals[layout.roots] = 1
        for wave, conditional in zip(layout.waves[::-1], self.conditionals[::-1], strict=True):
            of_buckets = np.exp(conditional) * marginals[wave.writes]
            for reads in wave.reads:
                np.add.at(marginals, reads.ravel(), of_buckets.ravel())
        return marginals[: len(layout.positions)]


def sum_in_waves(layout: Waves, scores: np.ndarray) -> WaveSums:
    """Pass up, given the vector of all scores."""
    vector = np.zeros(layout.length)
    vector[: len(layout.positions)] = scores[layout.positions]
    conditionals = []
    for wave in layout.waves:
        conditional, (messages,) = log_softmax(vector[wave.reads].sum(0), (0,))
        vector[wave.writes] = messages
        conditionals.append(conditional)
    return WaveSums(values=vector[layout.roots].clip(FORBIDDEN), conditionals=conditionals, layout=layout)


def bytes_if_quicker(tree: BucketTree, members: int) -> float:
    """Return the memory that waves would take, or inf if a step for each factor is quicker."""
    parents = [clique[1] for clique in tree.cliques if len(clique) > 1]
    entries = [math.prod(tree.sizes[node] for node in clique) for clique in tree.cliques]
    reads = members * sum(entries[node] for node in (*tree.homes, *parents))
    return _BYTES_PER_READ * reads if reads <= _READS_PER_FACTOR * len(tree.factors) else math.inf


def lay_out_waves(pieces: Sequence[SmallPieces]) -> Waves:
    """Give each message its place, and each bucket the wave after the last of its children's."""
    starts = [*itertools.accumulate((piece.positions.size for piece in pieces), initial=0)]
    free = starts[-1]
    entries_read = functools.cache(_entries_read)
    alike = collections.defaultdict(list)
    roots = []
    for (nodes, _, tree), start in zip(pieces, starts, strict=False):
        members = nodes.shape[1]
        tables = _factors_by_bucket(tree, start, members)
        heights = [0] * len(tables)
        for node in tree.order:
            clique = tree.cliques[node]
            shape = (*[tree.sizes[other] for other in clique], members)
            reads = []
            for scope, first in tables[node]:
                axes = tuple(map(clique.index, scope))
                reads.append(first + entries_read(shape, axes))
            writes = np.arange(free, free + math.prod(shape[1:]))
            alike[heights[node], len(reads), shape[0]].append(Wave(reads=np.array(reads), writes=writes))
            if separator := clique[1:]:
                parent = separator[0]
                tables[parent].append((separator, free))
                heights[parent] = max(heights[parent], heights[node] + 1)
            free += len(writes)
        roots.append(writes)  # The last bucket has no separator.
    return Waves(
        waves=[_joined(alike.pop(kind)) for kind in sorted(alike)],
        positions=np.concatenate([piece.positions for piece in pieces], None),
        nodes=np.concatenate([piece.nodes[0] for piece in pieces]),
        roots=np.concatenate(roots),
        length=free,
        steps=sum(len(piece.tree.factors) for piece in pieces),
    )


def _factors_by_bucket(tree: BucketTree, start: int, members: int) -> list[list[tuple[Scope, int]]]:
    """List the scope and the first place of each factor in each node's bucket."""
    tables: list[list[tuple[Scope, int]]] = [[] for _ in tree.sizes]
    for scope, home in zip(tree.factors, tree.homes, strict=True):
        tables[home].append((scope, start))
        start += members * math.prod(tree.sizes[node] for node in scope)
    return tables


def _entries_read(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Find what each entry of a bucket reads in a table over some of its axes, and then the members."""
    axes = (*axes, -1)
    labels = np.indices(shape).reshape(len(shape), shape[0], -1)
    return np.ravel_multi_index([labels[axis] for axis in axes], [shape[axis] for axis in axes])


def _joined(waves: list[Wave]) -> Wave:
    reads, writes = zip(*waves, strict=True)
    return Wave(reads=np.concatenate(reads, -1), writes=np.concatenate(writes))
