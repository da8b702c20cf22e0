"""The plan of an elimination, which needs only the factors' nodes and the labels that each node allows.

A node with one allowed label is held. A factor with at most one other node is folded into that node's scores.
What remains falls into connected pieces, and pieces with the same graph are the members of one batch.

Positions refer to one vector of all scores: those of the nodes, and then each group's, flattened.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dalcrf._data.environment import memory_limit
from dalcrf._data.segments import components
from dalcrf._data.shapes import Mask, Pytree, Tensor, static
from dalcrf._elimination.order import HOPELESS, EliminationOrder, find_order
from dalcrf._elimination.tree import Scope, Tree, contraction_tree

# Seconds: to plan for a factor, and in a pass for the best labelling, for a factor and an entry of a clique.
_PLAN_FACTOR, _PASS_FACTOR, _PASS_ENTRY = 6e-5, 2e-5, 4e-9
_BRIEF_SEARCH = 0.05  # Seconds.

MARGINALS = 4
"""The passes for the best labelling that take as long as finding all marginals."""


class Factors(NamedTuple):
    """Factors with tables of one shape.

    Attributes:
        nodes: [factors, n], all different in a row. A row of -1 is no factor.
        shape: That of the scores, [factors, k1, …, kn], or [1, k1, …, kn] if all have the same. Labels past
            a table's end are forbidden.
    """

    nodes: np.ndarray
    shape: tuple[int, ...]


class Batch(Pytree):
    """Pieces that have one graph. A node's labels are ranked, the allowed ones first.

    Attributes:
        nodes: [nodes of a piece, members].
        positions: [entries of all leaves, members].
    """

    nodes: Tensor
    positions: Tensor
    tree: Tree = static()


class EliminationPlan(Pytree):
    """What to eliminate, and how.

    Attributes:
        allowed: [nodes, K].
        ranked: [nodes, K], each node's labels, the allowed ones first.
        folded: [2, entries]: the positions of scores that are folded, and of the nodes' that they join.
        solved: [nodes], those that are in a batch. Given the held nodes, the others do not affect them.
    """

    batches: list[Batch]
    allowed: Mask
    ranked: Tensor
    folded: Tensor
    solved: Mask

    @property
    def seconds(self) -> float:
        """Estimate the time of one pass for the best labelling, in NumPy."""
        return sum(
            _PASS_FACTOR + _PASS_ENTRY * step.entries * batch.nodes.shape[1]
            for batch in self.batches
            for step in batch.tree.steps
        )


class _Alike(NamedTuple):
    """Pieces with one graph. For each group: [members, factors] rows, and their scopes with -1 where held."""

    rows: list[np.ndarray]
    scopes: list[np.ndarray]


def make_plan(
    allowed: np.ndarray, groups: Sequence[Factors], *, passes: float = 1, seconds: float = math.inf
) -> EliminationPlan:
    """Plan for concrete factors.

    Args:
        allowed: [nodes, K]. The labels that are not allowed are removed first.
        passes: The use that the plan will get, in passes for the best labelling.
        seconds: A budget for planning and for those passes. Small pieces get it first, and those that
            exceed it, or the memory, are left out. With no budget, a piece too wide raises `MemoryError`.
    """
    allowed, groups = _with_nodes(allowed, groups)
    trees = _trees(allowed.sum(1).clip(1), groups, passes, seconds, seconds)
    return _plan(allowed, groups, [(alike, tree) for alike, tree in trees if tree])


def whole_plan(allowed: np.ndarray, groups: Sequence[Factors], seconds: float) -> EliminationPlan | None:
    """Plan one pass if, after a brief search, every piece fits within a budget as in `make_plan`."""
    allowed, groups = _with_nodes(allowed, groups)
    trees = []
    for alike, tree in _trees(allowed.sum(1).clip(1), groups, 1, seconds, min(seconds / 10, _BRIEF_SEARCH)):
        if tree is None:
            return None
        trees.append((alike, tree))
    whole = sum(alike.rows[0].size for alike, _ in trees) == len(allowed)
    return _plan(allowed, groups, trees) if whole else None


def _plan(allowed: np.ndarray, groups: list[Factors], trees: list[tuple[_Alike, Tree]]) -> EliminationPlan:
    sizes = allowed.sum(1).clip(1)
    solved = np.zeros(len(allowed), bool)
    for alike, _ in trees:
        solved[alike.rows[0]] = True

    ranked = np.zeros(allowed.shape, np.int32)
    ranked[solved] = np.argsort(~allowed[solved], axis=1, kind="stable")
    starts = np.cumsum([0, *(math.prod(group.shape) for group in groups)])
    batches = [_batch(alike, tree, groups, starts, ranked) for alike, tree in trees]
    folds = (
        _folded(group, start, allowed, sizes > 1)
        for group, start in zip(groups[1:], starts[1:], strict=False)
    )
    return EliminationPlan(batches, allowed, ranked, np.hstack([np.zeros((2, 0), int), *folds]), solved)


def _with_nodes(allowed: np.ndarray, groups: Sequence[Factors]) -> tuple[np.ndarray, list[Factors]]:
    """Forbid the labels past a table's end, and make the nodes the first group."""
    allowed = allowed.copy()
    for nodes, shape in groups:
        for column, length in zip(nodes.T, shape[1:], strict=True):
            if length < allowed.shape[1]:
                allowed[column[column >= 0], length:] = False
    return allowed, [Factors(np.arange(len(allowed))[:, None], allowed.shape), *groups]


def _trees(
    sizes: np.ndarray, groups: list[Factors], passes: float, seconds: float, search: float
) -> Iterator[tuple[_Alike, Tree | None]]:
    """Yield the pieces with their trees, or None past the budget. Finding an order may take `search`."""
    strict = seconds == math.inf
    per_factor = _PLAN_FACTOR + passes * _PASS_FACTOR
    for alike in pieces(sizes > 1, groups, seconds / per_factor):
        overhead = per_factor * sum(map(len, alike.scopes))
        tree = None
        if overhead <= seconds:
            labels = sizes[alike.rows[0]].max(0)
            per_entry = passes * len(alike.rows[0]) * _PASS_ENTRY
            order = find_order(adjacency_of(alike.scopes), labels, per_entry, min(seconds, search))
            cost = overhead + per_entry * 2 ** min(order.bits, HOPELESS)
            seconds = seconds - order.effort
            if cost <= seconds and (tree := _tree(alike, labels, order, strict)):
                seconds -= cost
        yield alike, tree


def pieces(free: np.ndarray, groups: list[Factors], most: float) -> Iterator[_Alike]:
    """Find the connected pieces of at most so many factors, fewest nodes first."""
    count = len(free)
    rows = [np.arange(count)]
    scopes = [groups[0].nodes]
    for nodes, _ in groups[1:]:
        own = np.where((nodes >= 0) & np.append(free, False)[nodes], nodes, -1)
        rows.append(np.flatnonzero(sum(column >= 0 for column in own.T) > 1))
        scopes.append(own[rows[-1]])
    links = links_of(scopes)
    piece = components(links, np.ones(len(links), bool), count)
    owners = [piece[np.maximum.reduce(list(own.T))] for own in scopes]
    counts = np.stack([np.bincount(own, minlength=piece.max(initial=-1) + 1) for own in owners], 1)
    if not (small := np.flatnonzero(counts.sum(1) <= most)).size:
        return
    firsts = np.cumsum(counts, 0) - counts
    by_piece = [np.argsort(own, kind="stable") for own in owners]
    local = np.full(count + 1, -1)
    local[by_piece[0]] = np.arange(count) - firsts[piece[by_piece[0]], 0]
    for same in _equal_rows(counts[small]):
        chosen = small[same]
        places = [
            order[first[:, None] + np.arange(length)]
            for order, first, length in zip(by_piece, firsts[chosen].T, counts[chosen[0]], strict=True)
        ]
        graphs = [local[scope[at]] for scope, at in zip(scopes, places, strict=True)]
        for members in _equal_rows(np.hstack([graph.reshape(len(chosen), -1) for graph in graphs])):
            found = [row[at[members]] for row, at in zip(rows, places, strict=True)]
            yield _Alike(found, [graph[members[0]] for graph in graphs])


def _equal_rows(matrix: np.ndarray) -> list[np.ndarray]:
    """Factors the indices of equal rows, in the order of their first column."""
    if (matrix == matrix[0]).all():
        return [np.arange(len(matrix))]
    keys = np.ascontiguousarray(matrix, ">i4").view(f"V{4 * matrix.shape[1]}").ravel()
    kinds = np.unique(keys, return_inverse=True)[1]
    return np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])


def links_of(scopes: Sequence[np.ndarray]) -> np.ndarray:
    """List the pairs of nodes that share a factor."""
    pairs = [own[:, pair] for own in scopes for pair in itertools.combinations(range(own.shape[1]), 2)]
    links = np.concatenate([np.zeros((0, 2), np.int32), *pairs])
    return links[(links[:, 0] >= 0) & (links[:, 1] >= 0)]


def adjacency_of(scopes: list[np.ndarray]) -> scipy.sparse.csr_array:
    """Join the nodes that share a factor. The first of the `scopes` lists the nodes."""
    links = links_of(scopes)
    count = len(scopes[0])
    ends = tuple(np.concatenate([links, links[:, ::-1]]).T.astype(np.int32))
    return scipy.sparse.csr_array((np.ones(2 * len(links)), ends), (count, count))


def _tree(alike: _Alike, labels: np.ndarray, order: EliminationOrder, strict: bool) -> Tree | None:
    """Return the tree of an order if its tables fit in memory. Otherwise refuse, if `strict`."""
    tree = None
    size = math.inf
    if order.bits <= HOPELESS:
        factors: list[Scope] = [
            tuple(v for v in row if v >= 0) for own in alike.scopes for row in own.tolist()
        ]
        tree = contraction_tree(factors, labels.tolist(), order.nodes, len(alike.rows[0]))
        size = 8 * tree.stored()
    if size <= (limit := memory_limit(on_host=True)):
        return tree
    if not strict:
        return None
    part = f"{len(order.nodes):,} of its" if len(order.nodes) < len(labels) else "its"
    need = f"{size / 1e9:,.2f} GB" if tree else f"2^{order.bits + 3:.0f} bytes"
    raise MemoryError(
        f"The component of node {alike.rows[0][0, 0]} is too wide to solve exactly. The best elimination "
        f"order found for {part} {len(labels):,} nodes has a width of {order.width}, and with up to "
        f"{labels.max():,} labels its tables need about {need}. The limit is {limit / 1e9:,.2f} GB, which "
        "the environment variable DALCRF_MEMORY_LIMIT_GB sets. Use dalcrf.Bethe() for approximate "
        "marginals, log_partition_bounds for log Z, sample with sweeps= for labellings at random, decode for "
        "the best one, and dalcrf.TreeReweighted() or dalcrf.Shearer() to learn."
    )


def _positions(group: Factors, start: int, rows: np.ndarray, labels: Sequence[np.ndarray]) -> np.ndarray:
    # A shared table has one row, and a label past a table's end is forbidden whatever it reads.
    return start + np.ravel_multi_index((rows, *labels), group.shape, mode="clip")


def _batch(alike: _Alike, tree: Tree, groups: list[Factors], starts: np.ndarray, ranked: np.ndarray) -> Batch:
    sizes = np.array([*tree.sizes[:-1], 1])
    positions = []
    for group, start, rows, scopes in zip(groups, starts, *alike, strict=False):
        if len(scopes):
            lengths = sizes[scopes]
            grid = np.indices((len(scopes), *lengths.max(0)), sparse=True)
            inside = functools.reduce(
                np.logical_and, (rank < lengths[grid[0], j] for j, rank in enumerate(grid[1:]))
            )
            factor, *ranks = np.nonzero(inside)
            own = rows.T[factor]
            labels = [
                ranked[nodes[own], rank[:, None]] for nodes, rank in zip(group.nodes.T, ranks, strict=True)
            ]
            positions.append(_positions(group, start, own, labels))
    return Batch(alike.rows[0].T, np.concatenate(positions), tree)


def _folded(group: Factors, start: int, allowed: np.ndarray, free: np.ndarray) -> np.ndarray:
    if free.all() and group.nodes.shape[1] > 1:
        return np.zeros((2, 0), int)
    rows = np.flatnonzero((group.nodes[:, 0] >= 0) & (free[group.nodes].sum(1) <= 1))
    nodes = group.nodes[rows]
    owners = nodes[np.arange(len(rows)), free[nodes].argmax(1)].astype(int)
    at, label = np.nonzero(allowed[owners])
    held = allowed.argmax(1)
    labels = [np.where(column == owners[at], label, held[column]) for column in nodes[at].T]
    return np.stack([_positions(group, start, rows[at], labels), owners[at] * allowed.shape[1] + label])
