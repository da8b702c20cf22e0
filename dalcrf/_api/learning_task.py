"""From the arguments of `fit` to a checked `Task`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dalcrf._api.checked_graph import TrainingSet
from dalcrf._api.checks import Checks
from dalcrf._data.graph import Graph
from dalcrf._data.segments import edge_weight
from dalcrf._data.shapes import Labels, as_floats, max_normalised_rows, namespace, surely
from dalcrf._method.regulariser import Regulariser, as_ties
from dalcrf._planning.task import Task, cliques_of


def learning_task(
    checks: Checks,
    data: TrainingSet,
    *,
    entropy: Any,
    regularization: Any = 1.0,
    l1: Any = 0.0,
    pairwise: Any = "full",
    margin: Any = 0.0,
) -> Task:
    """Check the rest of what defines the objective, and fold the margin into the offsets."""
    graph, labels, weight, count = data
    dtype = data.weight.dtype
    checks.even_weights(entropy, weight, *graph.scopes)
    graph = with_margin(checks, graph, labels, margin, count, dtype)
    return Task(
        cliques=cliques_of(graph, weight, count, as_ties(pairwise, graph.edge_features.shape[1])),
        labels=labels,
        entropy=checks.entropy(entropy, dtype, count),
        regulariser=as_regulariser(checks, regularization, l1, dtype),
        columns=graph.columns,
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


def refuse_lost_edges(graph: Graph, labels: Labels) -> None:
    """Refuse unlabelled nodes that would take nearly all the edges with them."""
    xp = namespace(graph.edges, graph.node_mask, labels)
    present, kept = (
        xp.count_nonzero(edge_weight(graph.edges, nodes.astype(np.float32)))
        for nodes in (graph.node_mask, labels >= 0)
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
    xp = namespace(margin, labels)
    offsets = graph.node_offsets
    checks.refuse(~xp.isfinite(margin), lambda _: "margin must be finite.")
    offsets = None if offsets is None else max_normalised_rows(offsets)
    if not surely(~margin.any()):
        table = max_normalised_rows(margin if margin.ndim else margin * (1 - np.eye(count, dtype=dtype)))
        costs = xp.where(labels[:, None] < 0, 0, xp.asarray(table)[labels.clip(0, count - 1)])
        offsets = costs if offsets is None else costs + offsets
    return graph.replace(node_offsets=offsets)
