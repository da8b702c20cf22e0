"""From the arguments of `fit` to a checked `Task`."""

from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._api.checks import Checks, as_count, check_graph, check_offsets
from dalcrf._data.arrays import (
    as_array,
    as_concrete,
    as_floats,
    float_type,
    namespace,
    possibly,
    surely,
)
from dalcrf._data.graph import Graph, check_rows, edge_weight
from dalcrf._data.missing import as_codes, missing
from dalcrf._data.shapes import Labels
from dalcrf._kernels.scores import max_normalised_rows
from dalcrf._method.regulariser import Regulariser
from dalcrf._method.task import Task
from dalcrf._method.ties import as_ties

# So many unused labels below the largest one suggest that it is a void marker or an id.
_SUSPICIOUS_JUMP = 64


def learning_task(
    checks: Checks,
    graph: Graph,
    labels: Any,
    *,
    num_labels: int | None,
    regularization: Any,
    entropy: Any,
    pairwise: Any,
    sample_weight: Any,
    margin: Any,
    l1: Any = 0.0,
) -> Task:
    """Check what defines the objective, and fold the masks into weights and the margin into offsets."""
    check_graph(graph)
    labels, count = training_labels(checks, graph, labels, num_labels)
    dtype = float_type(graph.node_features, graph.edge_features, *jax.tree.leaves(graph.node_offsets))
    weight = checks.weight(sample_weight, labels >= 0, dtype)
    graph = checks.graph(graph, weight > 0, dtype)
    checks.even_weights(entropy, weight, graph.edges)
    if graph.node_offsets is not None:
        checks.refuse(
            (graph.node_offsets == -np.inf) & (labels[:, None] == np.arange(count)),
            lambda node: f"node_offsets forbids the true label of node {node}, so the problem is infeasible.",
        )
    regulariser = as_regulariser(checks, regularization, l1, dtype)
    return Task(
        graph=with_margin(checks, graph, labels, margin, count, dtype),
        labels=labels,
        weight=weight,
        entropy=checks.entropy(entropy, dtype),
        regularization=regulariser.strength,
        l1=regulariser.l1,
        num_labels=count,
        ties=as_ties(pairwise, graph.edge_features.shape[1]),
    )


def as_regulariser(checks: Checks, regularization: Any, l1: Any, dtype: DTypeLike) -> Regulariser:
    """Check λ and λ₁."""
    if surely((as_floats(regularization, "regularization") == 0).all()):
        raise ValueError(
            "regularization must be positive, since the certificate divides by it. For next to no squared "
            "penalty, as with l1 alone, use a small one such as regularization=0.01."
        )
    l1 = checks.number(l1, "l1", dtype, zero=True)
    strength = checks.number(regularization, "regularization", dtype)
    return Regulariser(strength, None if surely(l1 == 0) else l1)


def training_labels(checks: Checks, graph: Graph, given: Any, num_labels: int | None) -> tuple[Labels, int]:
    """Return the labels, with -1 for those that are missing or masked, and K."""
    labels, mask = as_codes(given, "labels"), as_array(graph.node_mask)
    check_rows(labels, graph.num_nodes, "labels", "nodes")
    count = _count_labels(graph, labels) if num_labels is None else as_count(num_labels, "num_labels", 1)
    check_offsets(graph, count)
    labels = checks.codes(labels, mask, count)
    if count == 2 and not surely((labels == 0).any()):
        raw = as_array(given)
        minus = (
            mask & (labels < 0) & (np.where(missing(raw), 0, raw) == -1 if raw.dtype == object else raw == -1)
        )
        checks.refuse(
            minus.any() & (labels == 1).any() & (~mask | minus | (labels == 1)).all(),
            lambda _: (
                "Every label is -1 or 1. If those are two classes, pass labels > 0. If -1 marks nodes with "
                "no label, mark them with None or -100, or leave them out by node_mask."
            ),
        )
    return labels, count


def _count_labels(graph: Graph, labels: Labels) -> int:
    """Infer K from the offsets, or else from the largest label."""
    if graph.node_offsets is not None:
        return graph.node_offsets.shape[1]
    labels = as_concrete(labels, ValueError("num_labels is required when the labels are traced."))
    present = np.unique(labels[(labels >= 0) & possibly(as_array(graph.node_mask))])
    if not present.size:
        raise ValueError("No node has a label, so num_labels cannot be inferred.")
    if (unused := present[-1] - (present[-2] if len(present) > 1 else -1) - 1) > _SUSPICIOUS_JUMP:
        raise ValueError(
            f"The largest label is {present[-1]}, but the {unused} below it never occur. If it marks void "
            f"nodes, make it negative. If labels are ids, number them from 0 or use CRFClassifier. If there "
            f"really are {present[-1] + 1} labels, pass num_labels."
        )
    return int(present[-1]) + 1


def refuse_lost_edges(task: Task) -> None:
    """Refuse unlabelled nodes that would take nearly all the edges with them."""
    xp = namespace(task.graph.edges, task.graph.node_mask, task.labels)
    present, kept = (
        xp.count_nonzero(edge_weight(task.graph.edges, nodes.astype(np.float32)))
        for nodes in (task.graph.node_mask, task.labels >= 0)
    )
    if surely((present >= 20) & (kept < present / 10)):
        raise ValueError(
            f"fit drops the unlabelled nodes, which leaves {kept:,} of {present:,} edges to learn from. Use "
            "dalcrf.fit_latent, which sums over their labels. To drop them all the same, leave them out by "
            "the graph's node_mask."
        )


def with_margin(
    checks: Checks, graph: Graph, labels: Labels, margin: Any, count: int, dtype: DTypeLike
) -> Graph:
    """Add each labelled node's margin to its offsets, and take out their constant, which changes nothing."""
    margin = as_floats(margin, "margin").astype(dtype)
    if margin.shape not in ((), (count, count)):
        raise ValueError(
            f"margin must be a number or [{count}, {count}], but has shape {list(margin.shape)}."
        )
    xp, offsets = namespace(margin, labels), graph.node_offsets
    checks.refuse(~xp.isfinite(margin), lambda _: "margin must be finite.")
    offsets = None if offsets is None else max_normalised_rows(offsets)
    if not surely(~margin.any()):
        table = max_normalised_rows(margin if margin.ndim else margin * (1 - np.eye(count, dtype=dtype)))
        costs = xp.where(labels[:, None] < 0, 0, xp.asarray(table)[labels.clip(0, count - 1)])
        offsets = costs if offsets is None else costs + offsets
    return graph.replace(node_offsets=offsets)
