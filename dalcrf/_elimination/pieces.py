"""The connected pieces of a graph: which are alike, which have loops, and which are narrow.

`groups` are the nodes of the edges and of each group of factors. A row of -1 is padding.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dalcrf._data.arrays import Labels, Mask, Scopes
from dalcrf._data.segments import components, edge_weight, links, sum_by
from dalcrf._elimination.order import HOPELESS, adjacency_of, fixed_orders

LARGEST_TABLE = 4096
"""A component is narrow if eliminating it needs no table with more entries, or none beyond its own."""


class Pieces(NamedTuple):
    """Connected pieces that have one graph. Each list starts with the nodes, as factors of one node.

    Attributes:
        rows: For each group, [pieces, factors]: the rows that belong to each piece.
        scopes: For each group, [factors, ends]: their nodes, numbered within a piece, or -1 if not free.
    """

    rows: list[np.ndarray]
    scopes: list[np.ndarray]


def connected_pieces(free: np.ndarray, groups: Sequence[Scopes]) -> Iterator[Pieces]:
    """Yield the pieces that the `free` nodes form, fewest nodes first. Any other node is a piece alone."""
    count = len(free)
    if not count:
        return
    rows = [np.arange(count)]
    scopes = [rows[0][:, None]]
    for nodes in groups:
        free_nodes = np.where(np.append(free, False)[nodes], nodes, -1)
        rows.append(np.flatnonzero(sum(free_nodes.T >= 0) > 1))
        scopes.append(free_nodes[rows[-1]])
    pairs = all_pairs(scopes)
    piece = components(pairs, np.ones(len(pairs), bool), count)
    owners = [piece[functools.reduce(np.maximum, nodes.T)] for nodes in scopes]
    counts = np.stack([np.bincount(owner, minlength=piece.max() + 1) for owner in owners], 1)
    firsts = counts.cumsum(0) - counts
    by_piece = [owner.argsort(stable=True) for owner in owners]
    within_piece = np.full(count + 1, -1)
    within_piece[by_piece[0]] = rows[0] - firsts[piece[by_piece[0]], 0]
    for same_size in _equal_rows(counts):
        places = [
            order[first[:, None] + np.arange(length)]
            for order, first, length in zip(by_piece, firsts[same_size].T, counts[same_size[0]], strict=True)
        ]
        graphs = [within_piece[nodes[at]] for nodes, at in zip(scopes, places, strict=True)]
        for members in _equal_rows(np.hstack([graph.reshape(len(graph), -1) for graph in graphs])):
            yield Pieces(
                rows=[row[at[members]] for row, at in zip(rows, places, strict=True)],
                scopes=[graph[members[0]] for graph in graphs],
            )


def _equal_rows(matrix: np.ndarray) -> list[np.ndarray]:
    """Group the indices of equal rows, in the order of their first column."""
    if (matrix == matrix[0]).all():
        return [np.arange(len(matrix))]
    keys = np.ascontiguousarray(matrix, ">i4").view(f"V{4 * matrix.shape[1]}").ravel()
    kinds = np.unique(keys, return_inverse=True)[1]
    return np.split(kinds.argsort(stable=True), np.bincount(kinds).cumsum()[:-1])


def all_pairs(groups: Sequence[Scopes]) -> np.ndarray:
    """List every two nodes that share a factor. An end of -1 may stand anywhere in a row."""
    columns = [
        nodes[:, ends] for nodes in groups for ends in itertools.combinations(range(nodes.shape[1]), 2)
    ]
    pairs = np.concatenate([np.zeros((0, 2), np.int32), *columns])
    return pairs[np.minimum(*pairs.T) >= 0]


def wide_nodes(
    groups: Sequence[Scopes], count: int, labels: int | np.ndarray, *, entries_in_all: int = 0
) -> Mask:
    """Mark the nodes of the components that are not narrow. Only a component's own shape decides.

    Args:
        count: The number of nodes.
        labels: The number of labels of all nodes, or of each.
        entries_in_all: A component is narrow too if all its tables together have no more.
    """
    component, looped = find_loops(groups, count)
    wide = np.zeros(count, bool)
    for nodes in groups:
        if nodes.shape[1] > HOPELESS:
            wide |= np.isin(component, component[nodes[nodes >= 0]])
    for pieces in connected_pieces(looped & ~wide, [nodes for nodes in groups if nodes.shape[1] <= HOPELESS]):
        size = len(pieces.scopes[0])
        if size > 1:
            sizes = np.broadcast_to(labels, count)[pieces.rows[0]].max(0)
            largest = max(sizes[nodes].prod(1, float).max(initial=LARGEST_TABLE) for nodes in pieces.scopes)
            adjacency = adjacency_of(all_pairs(pieces.scopes), size)
            wide[pieces.rows[0]] = not any(
                order.fits(largest) or order.bits <= math.log2(max(entries_in_all, 1))
                for order in fixed_orders(adjacency, sizes, max(largest, entries_in_all))
            )
    return wide


def with_loops(groups: Sequence[Scopes], count: int) -> Mask:
    """Mark the nodes of the components that are no trees of edges and factors."""
    return find_loops(groups, count)[1]


def spread_over_components(marks: Mask, groups: Sequence[Scopes]) -> Mask:
    """Mark the whole of each component that has a marked node."""
    component, _ = find_loops(groups, len(marks))
    return np.isin(component, component[marks])


def find_loops(groups: Sequence[Scopes], count: int) -> tuple[Labels, Mask]:
    """Return each node's component, and whether that has as many links as nodes. They may be traced."""
    pairs = links(*groups)
    live = pairs[:, 0] >= 0
    component = components(pairs, live, count)
    surplus = sum_by(pairs[:, 0].clip(0), live.astype(np.int32), count) - 1
    return component, (sum_by(component, surplus, count) >= 0)[component]


def live_edges(edges: Scopes, live: Mask) -> Scopes:
    """Turn the edges or factors of masked nodes into padding."""
    return np.where(edge_weight(edges, live.astype(np.float32))[:, None] > 0, edges, -1)
