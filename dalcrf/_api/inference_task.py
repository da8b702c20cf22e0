"""From raw scores to a checked `Task`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dalcrf._api.checks import Checks
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import as_array, as_floats, namespace
from dalcrf._data.graph import Graph, as_edges, as_mask, edge_weight
from dalcrf._data.memory import require_memory
from dalcrf._data.shapes import Count, EdgeList, Labels, Mask, NodeRows, PerClique, Scalar, Tensor
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.scores import lower
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.rounding import accurate_sum
from dalcrf._method.task import Task
from dalcrf._solvers.status import RUNNING, Status

RawScores = tuple[NodeRows, PairScores, EdgeList, Mask]
"""The node scores, the edge scores, the edges and the node mask."""

TABLE_COPIES = 6
"""How many arrays of the tables' size inference holds, with their scores and working copies."""


class Posed(NamedTuple):
    """An inference problem, ready to solve.

    Attributes:
        task: Each table's best score is 0, since float32 could not hold the differences otherwise.
        shift: What that took from the objective.
        rounding: The most that adding it back can cost.
        verdict: `RUNNING`, or the status that the input decides.
    """

    task: Task
    shift: Scalar
    rounding: Scalar
    verdict: Count


def as_scores(
    node_scores: Any, edge_scores: Any, edges: Any, node_mask: Any, *, tables: bool = True
) -> RawScores:
    """Convert the arguments that `infer`, `loss` and `decode` share, and check their shapes.

    With `tables`, there must be room for one on each edge.
    """
    nodes = as_floats(node_scores, "node_scores")
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        raise ValueError(f"node_scores must have shape [nodes, labels], but has shape {list(nodes.shape)}.")
    edges, labels = as_edges(edges, len(nodes)), nodes.shape[1]
    pairs, dtype = as_pair_scores(edge_scores, len(edges), labels, nodes.dtype)
    if tables:
        require_room(len(edges), labels, dtype)
    return (nodes.astype(dtype, copy=False), pairs, edges, as_mask(node_mask, len(nodes)))


def table_bytes(edges: int, labels: int, dtype: DTypeLike, kept: int | None = None) -> int:
    """Estimate the memory of a table on each edge, with its working copies. With slots, `kept` is R."""
    entries = labels**2 if kept is None else kept**2 + 2 * labels
    return TABLE_COPIES * edges * entries * np.dtype(dtype).itemsize


def require_room(edges: int, labels: int, dtype: DTypeLike, kept: int | None = None) -> None:
    """Refuse inference whose edge tables do not fit in memory."""
    require_memory(
        table_bytes(edges, labels, dtype, kept),
        f"Inference on {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, or use fewer labels or slots.",
    )


def restrict(checks: Checks, nodes: NodeRows, allowed: Any, mask: Mask) -> NodeRows:
    """Forbid the labels that are not `allowed`, if that is given."""
    if allowed is None:
        return nodes
    allowed = as_array(allowed)
    if allowed.dtype != bool:
        raise TypeError(
            f"allowed must hold True or False for each node and label, but has dtype {allowed.dtype}."
        )
    if allowed.shape != nodes.shape:
        raise ValueError(
            f"allowed has shape {list(allowed.shape)}, but the nodes and labels need {list(nodes.shape)}."
        )
    checks.refuse(mask & ~allowed.any(1), lambda node: f"allowed leaves node {node} no label.")
    # NaN stays, so that bad scores are still refused.
    return namespace(nodes, allowed).where(allowed | ~(nodes < np.inf), nodes, -np.inf)


def hold(node_scores: NodeRows, known: Labels) -> NodeRows:
    """Forbid all labels but the known one, at each node whose entry is not negative."""
    allowed = (known[:, None] < 0) | (known[:, None] == np.arange(node_scores.shape[1]))
    return namespace(node_scores, known).where(allowed | ~(node_scores < np.inf), node_scores, -np.inf)


def pose(
    checks: Checks, nodes: NodeRows, pairs: PairScores, edges: EdgeList, weight: PerClique, entropy: Any
) -> Posed:
    """Check the values of converted scores, and make the task. Call it after all other checks."""
    edges = checks.edges(edges, len(nodes))
    checks.even_weights(entropy, weight, edges)
    pair_weight = edge_weight(edges, weight)
    nodes, node_best = lower(checks.scores(nodes, weight > 0, "node_scores", "node").T)
    pairs = pairs.only(pair_weight > 0)
    checks.refuse(
        pairs.invalid(),
        lambda row: (
            f"edge_scores holds NaN or +inf at edge {row}. Only -inf, which forbids, is allowed, and not as "
            "the weight of Linear or Scaled."
        ),
    )
    pair_scores, pair_best = pairs.lowered()
    if len(pair_best) == 1:
        pair_weight = pair_weight.sum(keepdims=True)

    xp, entropy = namespace(node_best, pair_best, weight, edges), checks.entropy(entropy, nodes.dtype)
    best, weights = xp.concatenate([node_best, pair_best]), xp.concatenate([weight, pair_weight])
    dead, shifts = (best <= FORBIDDEN).any(), weights * xp.where(best > FORBIDDEN, best, 0)
    task = Task(
        graph=_bare_graph(nodes.T, edges),
        labels=np.full(len(weight), -1, np.int32),
        weight=weight,
        entropy=entropy,
        regularization=np.ones((), nodes.dtype),
        num_labels=len(nodes),
        edge_offsets=pair_scores,
    )
    verdict = checks.verdict(xp.where(dead, np.int32(Status.INFEASIBLE), np.int32(RUNNING)))
    return Posed(task, *accurate_sum(shifts), verdict)


def unless_failed(status: Count, value: Tensor, if_infeasible: float) -> Tensor:
    """Return `value`, but NaN for invalid input and `if_infeasible` where nothing is allowed."""
    xp = namespace(status, value)
    value = xp.where(status == int(Status.INFEASIBLE), if_infeasible, value)
    return xp.where(status == int(Status.INVALID), np.nan, value)


def _bare_graph(offsets: NodeRows, edges: EdgeList) -> Graph:
    """Make a graph with no features out of parts that have been checked."""
    empty = Graph(np.zeros((len(offsets), 0), offsets.dtype), [])
    return empty.replace(
        edges=edges,
        edge_features=np.zeros((len(edges), 0), offsets.dtype),
        edge_types=np.zeros(len(edges), np.int32),
        node_offsets=offsets,
    )
