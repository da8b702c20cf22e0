"""From a graph and the arguments of `fit` to a checked `Task`. Predictions check their graphs here too."""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from dalcrf._api.checks import Checks, Options, as_count, zero_unless
from dalcrf._data.arrays import (
    Labels,
    Mask,
    PerClique,
    Tensor,
    as_array,
    as_concrete,
    as_floats,
    float_type,
    max_normalised_rows,
    namespace,
    possibly,
    surely,
)
from dalcrf._data.graph import Graph
from dalcrf._data.missing import SIGNS, are_signs
from dalcrf._data.segments import at_nodes
from dalcrf._data.sparse import SparseRows
from dalcrf._method.regulariser import Regulariser, as_ties
from dalcrf._planning.task import Group, Task, cliques_of

# So many unused labels below the largest one suggest that it is a void marker or an id.
_SUSPICIOUS_JUMP = 64


def training_set(checks: Checks, options: Options, *, latent: bool = False) -> Task:
    """Check the examples of a fit, and return a task that still lacks its entropy and its regulariser.

    Missing and masked labels become -1. A node with no label gets the weight 0, unless it is to be `latent`.
    """
    graph = options.graph
    require_graph(graph)
    mask = as_array(graph.node_mask)
    if options.num_labels is None:
        count = _count_labels(graph, checks.labels(options.labels, possibly(mask), np.inf))  # type: ignore[arg-type]
    else:
        count = as_count(options.num_labels, "num_labels", 1)
    labels = checks.labels(options.labels, mask, count)
    if count == 2 and not surely((labels == 0).any()):
        checks.refuse(are_signs(options.labels, mask), lambda _: SIGNS)
    dtype = float_type(graph.node_features, graph.edge_features, *jax.tree.leaves(graph.node_offsets))
    weight = checks.weight(options.sample_weight, mask if latent else labels >= 0, dtype)
    cliques = checked_cliques(checks, graph, weight, count, options.pairwise)
    task = Task(cliques, labels, entropy=None, regulariser=None, columns=graph.columns)  # type: ignore[arg-type]
    if task.node_scores is not None:
        checks.refuse(
            (task.node_scores == -np.inf) & (labels[:, None] == np.arange(count)),
            lambda node: f"node_offsets forbids the true label of node {node}, so the problem is infeasible.",
        )
    return task


def checked_cliques(
    checks: Checks, graph: Graph, weight: PerClique, num_labels: int, pairwise: Any = "full"
) -> tuple[Group, ...]:
    """Check a graph's values, and return its nodes, its edges and each group of its factors.

    Their floats have the type of the nodes' `weight`, and are finite in the cliques that are masked too.
    """
    graph = jax.tree.map(as_array, graph)
    offsets = graph.node_offsets
    if offsets is not None:
        if offsets.shape[1] != num_labels:
            raise ValueError(
                f"node_offsets has {offsets.shape[1]} columns, but there are {num_labels} labels."
            )
        offsets = checks.scores(offsets.astype(weight.dtype), weight > 0, "node_offsets", "node")
    factors = [
        group.replace(nodes=checks.scopes(group.nodes, len(weight), f"factors[{place}]"))
        for place, group in enumerate(graph.factors)
    ]
    graph = graph.replace(edges=checks.edges(graph.edges, len(weight)), factors=factors, node_offsets=offsets)
    cliques = cliques_of(graph, weight, num_labels, as_ties(pairwise, graph.edge_features.shape[1]))
    return tuple(
        map(partial(_checked_features, checks), cliques, ["node", "edge", *["factor"] * len(factors)])
    )


def _checked_features(checks: Checks, group: Group, kind: str) -> Group:
    """Refuse unknown types, and features that are not finite, in the cliques that are live."""

    def finite(values: Tensor, live: Mask, owner: Callable[[int], object] = int) -> Tensor:
        values = values.astype(group.weight.dtype, copy=False)
        if not surely(namespace(values).isfinite(values).all()):
            values = zero_unless(live, values)
            checks.refuse(
                ~(abs(values) < np.inf),
                lambda row: (
                    f"{kind}_features must be finite, but {kind} {owner(row)} has NaN or an infinity."
                ),
            )
        return values

    live = group.weight > 0
    types = group.types.clip(0, group.shape[0] - 1)
    if not surely((types == group.types).all()):
        checks.refuse(
            live & (types != group.types),
            lambda row: (
                f"{kind.capitalize()} {row} has type {group.types[row]}, but the model has {group.shape[0]} "
                f"{kind} types, 0 to {group.shape[0] - 1}."
            ),
        )
    features = group.features
    if not isinstance(features, SparseRows):
        return group.replace(features=finite(features, live), types=types)
    if (overflow := features.overflow) is not None:
        values = finite(overflow.values, at_nodes(live, overflow.owners), overflow.owners.__getitem__)
        features = features.replace(overflow=overflow.replace(values=values))
    return group.replace(features=features.replace(values=finite(features.values, live)), types=types)


def require_graph(graph: Any) -> None:
    """Raise unless this is one Graph."""
    if not isinstance(graph, Graph):
        hint = " Join a list of graphs with dalcrf.batch." if isinstance(graph, list | tuple) else ""
        raise TypeError(f"graph must be a dalcrf.Graph, not a {type(graph).__name__}.{hint}")


def _count_labels(graph: Graph, labels: Labels) -> int:
    """Infer K from the offsets, or else from the largest label."""
    if graph.node_offsets is not None:
        return graph.node_offsets.shape[1]
    labels = as_concrete(labels, ValueError("num_labels is required when the labels are traced."))
    present = np.unique(labels[labels >= 0])
    if not present.size:
        raise ValueError("No node has a label, so num_labels cannot be inferred.")
    unused = np.diff(present, prepend=-1)[-1] - 1
    if unused > _SUSPICIOUS_JUMP:
        raise ValueError(
            f"The largest label is {present[-1]}, but the {unused} below it never occur. If it marks void "
            f"nodes, make it negative. If labels are ids, number them from 0 or use CRFClassifier. If there "
            f"really are {present[-1] + 1} labels, pass num_labels."
        )
    return int(present[-1]) + 1


def learning_task(checks: Checks, task: Task, options: Options) -> Task:
    """Give a `training_set` the rest of what defines the objective: entropy, regulariser and margin."""
    dtype = task.dtype
    checks.even_weights(options.entropy, task.weight, *task.scopes)
    if surely((as_floats(options.regularization, "regularization") == 0).all()):
        raise ValueError(
            "regularization must be positive, since the certificate divides by it. For next to no squared "
            "penalty, as with l1 alone, use a small one such as regularization=0.01."
        )
    l1 = checks.number(options.l1, "l1", dtype, zero=True)
    strength = checks.number(options.regularization, "regularization", dtype)
    return _with_margin(checks, task, as_floats(options.margin, "margin").astype(dtype)).replace(
        entropy=checks.entropy(options.entropy, dtype, task.num_labels),
        regulariser=Regulariser(strength, None if surely(l1 == 0) else l1),
    )


def _with_margin(checks: Checks, task: Task, margin: Tensor) -> Task:
    """Add each labelled node's margin to its offsets, and take out their constant, which changes nothing."""
    count = task.num_labels
    if margin.shape not in ((), (count, count)):
        raise ValueError(
            f"margin must be a number or [{count}, {count}], but has shape {list(margin.shape)}."
        )
    checks.refuse(~(abs(margin) < np.inf), lambda _: "margin must be finite.")
    offsets = [] if task.node_scores is None else [max_normalised_rows(task.node_scores)]
    if not surely(~margin.any()):
        costs = max_normalised_rows(margin if margin.ndim else margin * (1 - np.eye(count, dtype=task.dtype)))
        offsets.append(zero_unless(task.labels >= 0, at_nodes(costs, task.labels.clip(0, count - 1))))
    return task.with_node_scores(functools.reduce(operator.add, offsets)) if offsets else task
