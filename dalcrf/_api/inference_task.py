"""From raw scores to a checked `Task`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from dalcrf._api.checks import Checks
from dalcrf._api.pair_arguments import as_pair_scores
from dalcrf._data.arrays import as_array, as_signed, namespace, nan_unless, surely
from dalcrf._data.graph import as_edges, checked_mask, edge_weight
from dalcrf._data.memory import require_memory
from dalcrf._data.segments import sum_by
from dalcrf._data.shapes import Count, EdgeList, Labels, Mask, NodeRows, PerClique, Scalar, Tensor
from dalcrf._kernels.pair_scores import PairScores
from dalcrf._kernels.scores import max_normalise
from dalcrf._kernels.tables import FORBIDDEN
from dalcrf._method.roundoff import accurate_sum
from dalcrf._method.task import Task, inference_task
from dalcrf._runtime.status import RUNNING, Status

RawScores = tuple[NodeRows, PairScores, EdgeList, Mask]
"""The node scores, the edge scores, the edges and the node mask."""

_SCORE_COPIES = 3  # That checking and normalising the scores holds at once.


class Posed(NamedTuple):
    """An inference problem, ready to solve.

    Attributes:
        task: Each table's best score is 0, since float32 could not hold the differences otherwise.
        shift: What that took from the objective.
        rounding: The most that adding it back can cost.
        verdict: `RUNNING`, or `INVALID` for bad traced input.
        dead: The nodes that allow no label, or begin an edge that allows no pair. Those tables are now 0.
    """

    task: Task
    shift: Scalar
    rounding: Scalar
    verdict: Count
    dead: Mask

    def infeasible(self, components: Labels, found: Mask) -> Mask:
        """Mark the whole of each component that has a `dead` node, or one that a solve `found` so."""
        marked = (self.dead | found) & (self.task.weight > 0)
        if surely(~marked.any()):
            return marked
        return (sum_by(components, marked.astype(np.int32), len(marked)) > 0)[components]

    def status(self, solved: Count, infeasible: Mask) -> Count:
        """Return a solve's status, unless the input was invalid or a node is `infeasible`."""
        xp = namespace(self.verdict, solved, infeasible)
        status = xp.where(infeasible.any(), np.int32(Status.INFEASIBLE), solved)
        return xp.where(self.verdict == RUNNING, status, self.verdict)


def as_scores(node_scores: Any, edge_scores: Any, edges: Any, node_mask: Any) -> RawScores:
    """Convert the arguments that `infer`, `loss` and `decode` share, and check their shapes."""
    nodes = as_signed(node_scores, "node_scores")
    if nodes.ndim != 2 or nodes.shape[1] == 0:
        raise ValueError(f"node_scores must have shape [nodes, labels], but has shape {list(nodes.shape)}.")
    edges, labels = as_edges(edges, len(nodes)), nodes.shape[1]
    pairs, dtype = as_pair_scores(edge_scores, len(edges), labels, nodes.dtype)
    require_memory(
        _SCORE_COPIES * dtype.itemsize * sum(array.size for array in jax.tree.leaves((nodes, pairs))),
        f"Preparing the scores of {len(nodes):,} nodes and {len(edges):,} edges with {labels:,} labels",
        "Pass fewer examples at a time, use fewer labels, or pass one of dalcrf.pairs in place of tables.",
    )
    nodes, (mask, valid) = nodes.astype(dtype, copy=False), checked_mask(node_mask, len(nodes))
    return nan_unless(valid, nodes), pairs, edges, mask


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
    nodes, node_best = max_normalise(checks.scores(nodes, weight > 0, "node_scores", "node").T)
    pairs = pairs.only(pair_weight > 0)
    checks.refuse(
        pairs.invalid(),
        lambda row: (
            f"edge_scores holds NaN or +inf at edge {row}. Only -inf, which forbids, is allowed, and not as "
            "the weight of Linear or Scaled."
        ),
    )
    pair_scores, pair_best = pairs.max_normalised()
    barred = (pair_best <= FORBIDDEN) & (pair_weight > 0)
    dead = (node_best <= FORBIDDEN) | (sum_by(edges[:, 0].clip(0), barred.astype(np.int32), len(weight)) > 0)
    if len(pair_best) == 1:
        pair_weight = pair_weight.sum(keepdims=True)

    xp, entropy = (
        namespace(node_best, pair_best, weight, edges),
        checks.entropy(entropy, nodes.dtype, len(nodes)),
    )
    best, weights = xp.concatenate([node_best, pair_best]), xp.concatenate([weight, pair_weight])
    shifts = weights * xp.where(best > FORBIDDEN, best, 0)
    task = inference_task(nodes.T, pair_scores, edges, weight, entropy)
    return Posed(task, *accurate_sum(shifts), checks.verdict(), dead)


def unless_failed(status: Count, value: Tensor, if_infeasible: float) -> Tensor:
    """Return `value`, but NaN for invalid input and `if_infeasible` where nothing is allowed."""
    xp = namespace(status, value)
    value = xp.where(status == int(Status.INFEASIBLE), if_infeasible, value)
    return nan_unless(status != int(Status.INVALID), value)
