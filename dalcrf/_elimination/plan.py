"""The plan of an elimination, which needs only the factors' nodes and the labels that each node allows.

A node with one allowed label is held. A factor with at most one other node is folded into that node's scores.
What remains falls into connected pieces, and pieces with the same graph are the members of one batch.

Positions refer to one vector of all scores: those of the nodes, and then each group's, flattened. Budgets
count work as `order` does, in entries of a clique.
"""

import functools
import math

import numpy as np

from dalcrf._data.arrays import FORBIDDEN, Mask, Tensor, possibly
from dalcrf._data.memory import memory_limit
from dalcrf._data.pytree import Pytree, static
from dalcrf._elimination.contraction import Scope, Tree, contraction_tree
from dalcrf._elimination.order import HOPELESS, BucketTree, EliminationOrder, bucket_tree, find_order
from dalcrf._elimination.pieces import Pieces, all_pairs, connected_pieces, live_edges
from dalcrf._elimination.waves import SmallPieces, Waves, bytes_if_quicker, lay_out_waves
from dalcrf._planning.task import Group, Task

_PLAN_FACTOR = 15_000  # The work of planning for one factor.
_PASS_FACTOR = 5000  # The work of a pass for one factor, beside that for the entries.
_BRIEF_SEARCH = 1.25e7
_WAVES_SHARE = 0.25  # Of the memory. Pieces beyond it go in batches, which take far less.
_REMEMBERED = 2000  # The most factors in a tree that is kept, as its order is. Each takes about a kilobyte.

_remembered_tree = functools.lru_cache(32)(contraction_tree)


class PieceBatch(Pytree):
    """Pieces that are eliminated together. A node's labels are ranked, the allowed ones first.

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
        allowed: [nodes, K], the labels that each node may take.
        ranked: [nodes, K], each node's labels, the allowed ones first.
        folded: [2, entries]: the positions of the scores that are folded, and of the nodes' that they join.
        solved: Marks the nodes that are eliminated. Given the held nodes, the others do not affect them.
        waves: The pieces that are summed `in_waves`, which are in no batch.
    """

    batches: list[PieceBatch]
    allowed: Mask
    ranked: Tensor
    folded: Tensor
    solved: Mask
    waves: Waves | None

    def work(self) -> list[int]:
        """Count the entries of each step of a pass. Those that waves stand in for count 0."""
        work = [step.entries * batch.nodes.shape[1] for batch in self.batches for step in batch.tree.steps]
        return work if self.waves is None else work + [0] * self.waves.steps


def plan_elimination(
    task: Task, *, passes: float = 1, budget: float = math.inf, whole: bool = False, in_waves: bool = False
) -> EliminationPlan:
    """Plan for the labels that may be allowed, and the cliques that may be live, whose nodes are concrete.

    Args:
        passes: The use that the plan will get, in passes for the best labelling.
        budget: The work of planning and of those passes. Small pieces get it first, and those that exceed
            it, or the memory, are left out. With no budget, a piece that is too wide raises `MemoryError`.
        whole: Whether to search for orders only briefly, and to leave out all pieces unless all fit.
        in_waves: Whether to take the pieces with small tables together. Such a plan only sums, in NumPy.
    """
    live = possibly(task.weight > 0)
    allowed = np.where(live[:, None], possibly(task.node_scores > FORBIDDEN), np.arange(task.num_labels) == 0)
    groups = [group.replace(nodes=live_edges(group.nodes, live)) for group in task.groups]
    for group in groups:
        for nodes, length in zip(group.nodes.T, group.table, strict=True):
            if length < task.num_labels:  # The labels past a table's end are forbidden.
                allowed[nodes[nodes >= 0], length:] = False
    sizes = allowed.sum(1).clip(1)

    search = min(budget / 10, _BRIEF_SEARCH) if whole else budget
    room = _WAVES_SHARE * memory_limit(on_host=True) if in_waves else 0
    trees = []
    for pieces in connected_pieces(sizes > 1, [group.nodes for group in groups]):
        tree: Tree | BucketTree | None = None
        cost = (_PLAN_FACTOR + passes * _PASS_FACTOR) * sum(map(len, pieces.scopes))
        if cost <= budget:
            labels = sizes[pieces.rows[0]].max(0)
            uses = passes * len(pieces.rows[0])
            order = find_order(all_pairs(pieces.scopes), labels, uses, min(budget, search))
            cost += uses * order.entries
            budget -= order.effort
            if room and order.bits <= HOPELESS:
                buckets = bucket_tree(_factors(pieces), tuple(labels.tolist()), tuple(order.nodes))
                if (size := bytes_if_quicker(buckets, len(pieces.rows[0]))) <= room:
                    tree = buckets
                    room -= size
            if tree is None and cost <= budget:
                tree = _tree(pieces, labels, order, refuse=budget == math.inf)
        if tree is not None:
            budget -= cost
            trees.append((pieces, tree))
        elif whole:
            trees = []
            break

    solved = np.zeros(task.num_nodes, bool)
    for pieces, _ in trees:
        solved[pieces.rows[0]] = True
    ranked = np.zeros(allowed.shape, np.int32)
    ranked[solved] = np.argsort(~allowed[solved], stable=True)
    starts = np.cumsum([0, *(len(group) * group.entries for group in task.cliques)])
    folds = [
        _folded(group, start, allowed, sizes > 1) for group, start in zip(groups, starts[1:], strict=False)
    ]
    batches = []
    small = []
    for pieces, tree in trees:
        members = pieces.rows[0].T
        positions = _entry_positions(pieces, tree.sizes, [task.cliques[0], *groups], starts, ranked)
        if isinstance(tree, BucketTree):
            small.append(SmallPieces(nodes=members, positions=positions, tree=tree))
        else:
            batches.append(PieceBatch(nodes=members, positions=positions, tree=tree))
    return EliminationPlan(
        batches=batches,
        waves=lay_out_waves(small) if small else None,
        allowed=allowed,
        ranked=ranked,
        folded=np.hstack(folds),
        solved=solved,
    )


def _factors(pieces: Pieces) -> tuple[Scope, ...]:
    """List the free nodes of each factor."""
    return tuple(tuple(node for node in row if node >= 0) for rows in pieces.scopes for row in rows.tolist())


def _tree(pieces: Pieces, labels: np.ndarray, order: EliminationOrder, *, refuse: bool) -> Tree | None:
    """Return the tree of an order if its tables fit in memory. Otherwise `refuse`, or return None."""
    limit = memory_limit(on_host=True)
    need = f"2^{order.bits + 3:.0f} bytes"
    if order.bits <= HOPELESS:
        factors = _factors(pieces)
        build = _remembered_tree if len(factors) <= _REMEMBERED else contraction_tree
        tree = build(factors, tuple(labels.tolist()), tuple(order.nodes), len(pieces.rows[0]))
        size = 8 * tree.stored
        if size <= limit:
            return tree
        need = f"{size / 1e9:,.2f} GB"
    if not refuse:
        return None
    extent = f"{len(order.nodes):,} of its" if len(order.nodes) < len(labels) else "its"
    raise MemoryError(
        f"The component of node {pieces.rows[0][0, 0]} is too wide to solve exactly. The best elimination "
        f"order found for {extent} {len(labels):,} nodes has a width of {order.width}, and with up to "
        f"{labels.max():,} labels its tables need about {need}. The limit is {limit / 1e9:,.2f} GB, which "
        "the environment variable DALCRF_MEMORY_LIMIT_GB sets. Use dalcrf.Bethe() for approximate "
        "marginals, log_partition_bounds for log Z, sample with sweeps= for labellings at random, decode for "
        "the best one, and dalcrf.TreeReweighted() or dalcrf.Shearer() to learn."
    )


def _positions(group: Group, rows: np.ndarray, labels: list[np.ndarray]) -> np.ndarray:
    """Find entries in a group's flattened tables. A label past the end is forbidden whatever it reads."""
    return np.ravel_multi_index((rows, *labels), (len(group), *group.table), mode="clip")


def _entry_positions(
    pieces: Pieces, labels_of_nodes: Scope, cliques: list[Group], starts: np.ndarray, ranked: np.ndarray
) -> np.ndarray:
    """Find the positions of the entries of each member's factors. A held node has only its first rank."""
    sizes = np.array([*labels_of_nodes, 1])
    positions = []
    for group, start, rows, scopes in zip(cliques, starts, *pieces, strict=False):
        if len(scopes):
            lengths = sizes[scopes]
            factor, *ranks = np.indices((len(scopes), *lengths.max(0)), sparse=True)
            inside = (rank < lengths[factor, end] for end, rank in enumerate(ranks))
            factor, *ranks = np.nonzero(functools.reduce(np.logical_and, inside))
            rows = rows.T[factor]
            labels = [
                ranked[nodes[rows], rank[:, None]] for nodes, rank in zip(group.nodes.T, ranks, strict=True)
            ]
            positions.append(start + _positions(group, rows, labels))
    return np.concatenate(positions)


def _folded(group: Group, start: int, allowed: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Pair the entries of the factors that have at most one free node with the entries of that node."""
    rows = np.flatnonzero((group.nodes[:, 0] >= 0) & (free[group.nodes].sum(1) <= 1))
    owners = group.nodes[rows, free[group.nodes[rows]].argmax(1)].astype(int)
    at, label = np.nonzero(allowed[owners])
    only_label = allowed.argmax(1)
    labels = [np.where(nodes == owners[at], label, only_label[nodes]) for nodes in group.nodes[rows[at]].T]
    return np.stack([start + _positions(group, rows[at], labels), owners[at] * allowed.shape[1] + label])
