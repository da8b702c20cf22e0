"""From raw scores to a checked `Task`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._api.checks import Checks
from dalcrf._data.arrays import as_floats, float_type, is_traced, namespace
from dalcrf._data.graph import Graph, as_edges, as_mask
from dalcrf._data.memory import require_memory
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.task import Task, edge_weight
from dalcrf._solvers.status import RUNNING, Status


class Posed(NamedTuple):
    """An inference problem, ready to solve.

    Attributes:
        task: Each table's best score is 0, since float32 could not hold the differences otherwise.
        shift: What that took from the objective.
        floor: A value below that of any feasible point of the task.
        verdict: `RUNNING`, or the status that the input decides.
    """

    task: Task
    shift: Any
    floor: Any
    verdict: Any


def as_scores(node_scores: Any, edge_scores: Any, edges: Any, node_mask: Any) -> tuple[Any, Any, Any, Any]:
    """Convert the arguments that `infer`, `loss` and `decode` share, and check their shapes and size."""
    nodes, pairs = as_floats(node_scores, "node_scores"), as_floats(edge_scores, "edge_scores")
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        raise ValueError(f"node_scores must have shape [nodes, labels], but has shape {list(nodes.shape)}.")
    edges, labels, dtype = as_edges(edges, len(nodes)), nodes.shape[1], float_type(nodes, pairs)
    if pairs.size == 0 and len(edges) == 0:
        pairs, dtype = np.zeros((0, labels, labels)), nodes.dtype
    if pairs.shape not in ((labels, labels), (len(edges), labels, labels)):
        raise ValueError(
            f"edge_scores has shape {list(pairs.shape)}, but {len(edges)} edges and {labels} labels need "
            f"[{len(edges)}, {labels}, {labels}], or [{labels}, {labels}] for all edges."
        )
    require_room(len(edges), labels, dtype)
    return (
        nodes.astype(dtype, copy=False),
        pairs.astype(dtype, copy=False),
        edges,
        as_mask(node_mask, len(nodes)),
    )


def require_room(edges: int, labels: int, dtype: Any) -> None:
    """Refuse inference whose edge tables, with their scores and working copies, do not fit in memory."""
    require_memory(
        6 * edges * labels**2 * np.dtype(dtype).itemsize,
        f"Inference on {edges:,} edges with {labels:,} labels",
        "Pass fewer examples at a time, or use fewer labels.",
    )


def pose(checks: Checks, nodes: Any, pairs: Any, edges: Any, weight: Any, entropy: Any) -> Posed:
    """Check the values of converted scores, and make the task."""
    edges = checks.edges(edges, len(nodes))
    pair_weight = edge_weight(edges, weight)
    if shared := pairs.ndim == 2:
        pairs, pair_weight = pairs[None], pair_weight.sum(keepdims=True)
    nodes, node_summary = _lower(checks.scores(nodes, weight > 0, "node_scores", "node"), weight)
    pairs, pair_summary = _lower(checks.scores(pairs, pair_weight > 0, "edge_scores", "edge"), pair_weight)
    shift, floor, dead = (a + b for a, b in zip(node_summary, pair_summary, strict=True))

    no_features = [np.zeros((rows, 0), nodes.dtype) for rows in (len(nodes), len(edges))]
    task = Task(
        graph=Graph(no_features[0], edges, no_features[1], node_offsets=nodes),
        labels=np.full(len(nodes), -1, np.int32),
        weight=weight,
        entropy=checks.entropy(entropy, nodes.dtype),
        regularization=np.ones((), nodes.dtype),
        edge_offsets=pairs[0] if shared else pairs,
        num_labels=nodes.shape[1],
    )
    verdict = checks.verdict(namespace(dead).where(dead, np.int32(Status.INFEASIBLE), np.int32(RUNNING)))
    return Posed(task, shift, (1.01 * floor - 1).astype(nodes.dtype), verdict)


def unless_failed(status: Any, value: Any, if_infeasible: float) -> Any:
    """Return `value`, but NaN for invalid input and `if_infeasible` where nothing is allowed."""
    xp = namespace(status, value)
    value = xp.where(status == int(Status.INFEASIBLE), if_infeasible, value)
    return xp.where(status == int(Status.INVALID), np.nan, value)


def _lower(tables: Any, weight: Any) -> tuple[Any, Any]:
    """Subtract each table's best score. Also return the weighted sums of the best and the worst allowed
    scores, and whether some table allows nothing; such a table becomes all 0."""
    xp, axes = namespace(tables, weight), tuple(range(1, tables.ndim))
    best = (jax.lax.stop_gradient(tables) if is_traced(tables) else tables).max(axes, keepdims=True)
    dead = best <= FORBIDDEN
    best = xp.where(dead, 0, best)
    tables = tables - best
    if is_traced(dead) or dead.any():
        tables = xp.where(dead, 0, tables)
    worst = tables.min(axes, where=tables > FORBIDDEN, initial=0)
    return tables, ((weight * best.ravel()).sum(), (weight * worst).sum(), dead.any())
