"""The one pass that checks a graph, with the labels and weights of its nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._api.checks import Checks, as_count, zero_unless
from dalcrf._data.graph import Graph, check_rows
from dalcrf._data.missing import SIGNS, are_signs, as_codes
from dalcrf._data.segments import at_nodes, edge_weight
from dalcrf._data.shapes import (
    Labels,
    Mask,
    PerClique,
    Tensor,
    as_array,
    as_concrete,
    float_type,
    namespace,
    possibly,
    surely,
)
from dalcrf._data.sparse import Rows, SparseRows

# So many unused labels below the largest one suggest that it is a void marker or an id.
_SUSPICIOUS_JUMP = 64


class TrainingSet(NamedTuple):
    """What there is to learn from. Missing and masked labels are -1, and masked nodes weigh 0."""

    graph: Graph
    labels: Labels
    weight: PerClique
    num_labels: int


def training_set(
    checks: Checks, graph: Any, labels: Any, num_labels: Any, sample_weight: Any, *, latent: bool = False
) -> TrainingSet:
    """Check a graph and its labels. A node with no label is masked, unless it is to be `latent`."""
    require_graph(graph)
    codes = as_codes(labels, "labels")
    mask = as_array(graph.node_mask)
    check_rows(codes, graph.num_nodes, "labels", "nodes")
    count = _count_labels(graph, codes) if num_labels is None else as_count(num_labels, "num_labels", 1)
    codes = checks.codes(codes, mask, count)
    if count == 2 and not surely((codes == 0).any()):
        checks.refuse(are_signs(labels, mask), lambda _: SIGNS)
    dtype = float_type(graph.node_features, graph.edge_features, *jax.tree.leaves(graph.node_offsets))
    weight = checks.weight(sample_weight, mask if latent else codes >= 0, dtype)
    graph = checked_graph(checks, graph, weight > 0, dtype, count)
    if graph.node_offsets is not None:
        checks.refuse(
            (graph.node_offsets == -np.inf) & (codes[:, None] == np.arange(count)),
            lambda node: f"node_offsets forbids the true label of node {node}, so the problem is infeasible.",
        )
    return TrainingSet(graph, codes, weight, count)


def require_graph(graph: Any) -> None:
    """Raise unless this is one Graph."""
    if not isinstance(graph, Graph):
        hint = " Join a list of graphs with dalcrf.batch." if isinstance(graph, list | tuple) else ""
        raise TypeError(f"graph must be a dalcrf.Graph, not a {type(graph).__name__}.{hint}")


def checked_graph(checks: Checks, graph: Graph, live: Mask, dtype: DTypeLike, num_labels: int) -> Graph:
    """Return a plain graph of the given float type, with zeros in all that is not live."""
    graph = Graph._assemble(**{name: getattr(graph, name) for name in Graph.__dataclass_fields__})
    graph = jax.tree.map(as_array, graph)
    edges = checks.edges(graph.edges, graph.num_nodes)
    changes: dict[str, Any] = {"edges": edges, "factors": ()}
    for kind, alive in (("node", live), ("edge", edge_weight(edges, live.astype(dtype)) > 0)):
        changes[f"{kind}_features"] = _finite(checks, getattr(graph, f"{kind}_features"), alive, kind, dtype)
        types = getattr(graph, f"{kind}_types")
        count = getattr(graph, f"num_{kind}_types")
        if not surely(((types >= 0) & (types < count)).all()):
            checks.refuse(
                alive & ((types < 0) | (types >= count)), lambda row: f"Row {row} has an unknown type."
            )
            changes[f"{kind}_types"] = types.clip(0, count - 1)
    for place, group in enumerate(graph.factors):
        nodes = checks.scopes(group.nodes, graph.num_nodes, f"factors[{place}]")
        features = _finite(
            checks, group.features, edge_weight(nodes, live.astype(dtype)) > 0, "factor", dtype
        )
        changes["factors"] += (group.replace(nodes=nodes, features=features),)
    if (offsets := graph.node_offsets) is not None:
        if offsets.shape[1] != num_labels:
            raise ValueError(
                f"node_offsets has {offsets.shape[1]} columns, but there are {num_labels} labels."
            )
        changes["node_offsets"] = checks.scores(offsets.astype(dtype), live, "node_offsets", "node")
    return graph.replace(**changes)


def _finite(checks: Checks, features: Rows, live: Mask, kind: str, dtype: DTypeLike) -> Rows:
    def checked(values: Tensor, live: Mask, owner: Callable[[int], object] = int) -> Tensor:
        values = values.astype(dtype, copy=False)
        if not surely(namespace(values).isfinite(values).all()):
            values = zero_unless(live, values)
            checks.refuse(
                ~namespace(values).isfinite(values),
                lambda row: (
                    f"{kind}_features must be finite, but {kind} {owner(row)} has NaN or an infinity."
                ),
            )
        return values

    if not isinstance(features, SparseRows):
        return checked(features, live)
    if (more := features.overflow) is not None:
        values = checked(more.values, at_nodes(live, more.owners), more.owners.__getitem__)
        features = features.replace(overflow=more.replace(values=values))
    return features.replace(values=checked(features.values, live))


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
