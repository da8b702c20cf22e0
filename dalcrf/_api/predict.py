"""Applying a model to a graph."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array

from dalcrf._api.checked_factors import within
from dalcrf._api.checked_graph import checked_graph, require_graph
from dalcrf._api.checks import Checks
from dalcrf._api.decode import decode
from dalcrf._api.infer import infer_nodes
from dalcrf._api.inference_task import hold, restrict
from dalcrf._api.linear_maps import moments_adjoint
from dalcrf._api.model_pairs import structured_pairs
from dalcrf._api.widths import scopes_of, too_wide
from dalcrf._data.environment import called_by, entry_point, require_memory, warn
from dalcrf._data.factors import Fixed, Learned, Table
from dalcrf._data.graph import Graph, in_column_order
from dalcrf._data.segments import edge_weight, multiply_by
from dalcrf._data.shapes import (
    EdgeList,
    Flag,
    Labels,
    Mask,
    NodeRows,
    Scalar,
    Tensor,
    as_array,
    float_type,
    is_traced,
    max_normalised_rows,
    namespace,
    nan_unless,
    possibly,
    public,
    surely,
)
from dalcrf._data.sparse import Rows, SparseRows
from dalcrf._elimination.pieces import spread_over_components, with_loops
from dalcrf._forests.host_chains import best_on_chains, sum_over_chains
from dalcrf._method.entropies import Exact, Shannon, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._planning.task import TABLE_COPIES, are_alike, cliques_of, require_tables
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import TRACE


class ModelScores(NamedTuple):
    """A model's scores on a graph, from which every prediction is made. -inf forbids.

    Attributes:
        pairs: One [K, K] table for all edges, one for each, or `PairScores`.
        lengths: If the graph is chains that lie end to end, with one table and no mask, their lengths. NumPy
            then answers in less time than checking and ordering the edges would take, and JAX is not started.
    """

    nodes: NodeRows
    pairs: Any
    edges: EdgeList
    mask: Mask
    lengths: np.ndarray | None = None
    factors: tuple[Fixed, ...] = ()

    def best(self, **options: Any) -> tuple[Labels, Flag]:
        """Return the best labelling, and whether any may be allowed. The options are `decode`'s."""
        if self.lengths is None:
            best = decode(
                self.nodes, self.pairs, self.edges, factors=self.factors, node_mask=self.mask, **options
            )
            return best.labels, best.status != Status.INFEASIBLE
        labels = best_on_chains(self.nodes, self.pairs, self.lengths)
        score = self.nodes[np.arange(len(labels)), labels].sum() + self.pairs[*labels[self.edges].T].sum()
        return labels, score > -np.inf

    def marginals(self, entropy: Entropy, **options: Any) -> tuple[NodeRows, Scalar]:
        """Return the nodes' marginals, and `infer`'s value. The options are `infer`'s."""
        if self.lengths is not None and is_likelihood(entropy):
            nodes, value = sum_over_chains(self.nodes, self.pairs, self.lengths, float(entropy.strength))
            return nodes.astype(self.nodes.dtype), value
        found = infer_nodes(
            self.nodes,
            self.pairs,
            self.edges,
            factors=self.factors,
            entropy=entropy,
            node_mask=self.mask,
            **options,
        )
        return found.nodes, found.value

    def predicted_marginals(self, entropy: Entropy, **options: Any) -> tuple[NodeRows, Scalar]:
        """Return the `marginals`, but relax `Exact` in each component that is too wide for it, and warn."""
        if not isinstance(entropy, Exact) or self.lengths is not None:
            return self.marginals(entropy, **options)
        parts = self._by_entropy()
        if relaxed := [kind.__name__ for kind in parts if kind is not Exact]:
            warn(
                "A graph is too wide for the model's entropy, Exact, or its edges are traced. So its "
                f"marginals are those of {' or '.join(relaxed)}, which are approximate on loops."
            )
        found = [part.marginals(kind(entropy.strength), **options) for kind, part in parts.items()]
        return functools.reduce(lambda first, second: jax.tree.map(operator.add, first, second), found)

    def _by_entropy(self) -> dict[type[Entropy], "ModelScores"]:
        """Deal the components to `Exact` and its relaxations, each with the others masked."""
        groups = scopes_of(self.edges, self.factors, self.mask)
        if groups is None:
            return {Shannon if self.factors else TreeReweighted: self}
        live = possibly(as_array(self.mask))
        wide = too_wide(groups, self.mask, self.nodes.shape[1])
        if not wide.any():
            return {Exact: self}
        in_factors = np.isin(np.arange(len(live)), np.concatenate([[-1], *groups[1:]], axis=None))
        factored = spread_over_components(in_factors, groups)
        looped = with_loops(groups, len(live))
        # Trees go with the wide components, since `TreeReweighted` is exact on them.
        masks = {
            Exact: ~wide & (factored | looped),
            Shannon: wide & factored,
            TreeReweighted: ~factored & (wide | ~looped),
        }
        return {
            kind: self._replace(mask=self.mask & mask, factors=() if kind is TreeReweighted else self.factors)
            for kind, mask in masks.items()
            if (mask & live).any()
        }


def is_likelihood(entropy: Entropy) -> bool:
    """Say whether, on a forest, this entropy gives the CRF's own probabilities."""
    return isinstance(entropy, Exact | TreeReweighted)


def most_likely(marginals: NodeRows) -> Labels:
    """Return each node's label of greatest marginal, or -1 if it is masked or its marginals are NaN."""
    return namespace(marginals).where(marginals.sum(1) > 0, marginals.argmax(1), -1).astype(np.int32)


@public()
@entry_point
def scores(model: Model, graph: Graph) -> tuple[Array, Array]:
    """Return the node scores [nodes, K], offsets included, and the edge scores [edges, K, K].

    A group of `Learned` factors has the tables `tensordot(features, factor_weights[group], 1)`.
    Masked cliques score 0. Under a trace, input that would otherwise raise gives NaN.

    Example:
        >>> model = Model([[[1.0, -1.0]]], [[[[1.0, 0.0], [0.0, 1.0]]]])
        >>> scores(model, Graph([[2.0], [0.5]], [[0, 1]]))[0].tolist()
        [[2.0, -2.0], [0.5, -0.5]]
    """
    return jax.device_put(tuple(model_scores(model, graph, plain=True)[:2]))


@public()
@entry_point
def marginals(
    model: Model,
    graph: Graph,
    *,
    factors: Any = None,
    known: Any = None,
    allowed: Any = None,
    tolerance: Any = 1e-5,
    max_epochs: int = 1000,
    key: Any = None,
) -> Array:
    """Return each node's marginals [nodes, K] under the model's entropy, with zeros for masked nodes.

    If that is `Exact`, a connected component that is too wide for it gets those of `TreeReweighted`, or with
    factors of `Shannon`, with a warning.

    Args:
        factors: Fixed tables and constraints, as in `infer`, which are added to the model's.
        known: [nodes] integers. A node whose entry is not negative is held at that label.
        allowed: [nodes, K] booleans, the labels that each node may take.

    The other options are those of `infer`, and so are the derivatives.
    """
    found = model_scores(model, graph, known, allowed, factors)
    options = {"tolerance": tolerance, "max_epochs": max_epochs, "key": key}
    return found.predicted_marginals(model.entropy, **options)[0]


@public()
@entry_point
@called_by("predict")
def predict(
    model: Model,
    graph: Graph,
    *,
    method: str = "map",
    factors: Any = None,
    known: Any = None,
    allowed: Any = None,
    tolerance: Any = None,
    max_epochs: int | None = None,
    key: Any = None,
) -> Array:
    """Return a label per node, with -1 for masked nodes.

    Args:
        method: "map" is `decode`'s best labelling, which is exact on forests. "marginal" is each node's
            most likely label.
        factors: Fixed tables and constraints, as in `infer`, which are added to the model's.
        known: [nodes] integers. A node whose entry is not negative is held at that label.
        allowed: [nodes, K] booleans, the labels that each node may take.
        tolerance: That of `decode` or `infer`, with their defaults.
        max_epochs: Likewise.
        key: Likewise.

    Example:
        >>> model = Model([[[1.0, -1.0]]], [[[[3.0, 0.0], [0.0, 3.0]]]])
        >>> predict(model, Graph([[2.0], [-0.5]], [[0, 1]])).tolist()
        [0, 0]
    """
    given = {"tolerance": tolerance, "max_epochs": max_epochs, "key": key}
    options = {name: value for name, value in given.items() if value is not None}
    if checked_method(method) == "map":
        return model_scores(model, graph, known, allowed, factors).best(**options)[0]
    tables = marginals(model, graph, factors=factors, known=known, allowed=allowed, **options)
    return jax.device_put(most_likely(as_array(tables)))


def checked_method(method: Any) -> str:
    """Return the name of a way to predict."""
    if method not in ("map", "marginal"):
        raise ValueError(f"method must be 'map' or 'marginal', not {method!r}.")
    return method


def model_scores(
    model: Model,
    graph: Graph,
    known: Any = None,
    allowed: Any = None,
    factors: Any = None,
    *,
    plain: bool = False,
) -> ModelScores:
    """Check a graph against a model, and score it.

    Args:
        plain: Whether the scores are to be shown, with a table for each edge. Otherwise they are for a
            solver: edges keep no table that they do not need, and offsets lose their constants, beside which
            the learned scores could round away.
    """
    checks = Checks()
    _check_shapes(model, graph)
    graph = in_column_order(graph, model.columns, "the model")
    weights = model._weights()
    dtype = float_type(graph.node_features, graph.edge_features, *weights)
    checks.refuse(
        ~namespace(weights).isfinite(sum(own.sum() for own in weights)),
        lambda _: "The model's weights are not finite.",
    )
    counts = {"num_node_types": len(weights[0]), "num_edge_types": len(weights[1])}
    graph = checked_graph(checks, graph.replace(**counts), as_array(graph.node_mask), dtype, model.num_labels)
    live = edge_weight(graph.edges, graph.node_mask.astype(dtype)) > 0
    shared = (
        not plain and surely(live.any()) and are_alike(cliques_of(graph, graph.node_mask.astype(dtype), 1)[1])
    )
    pairs = None if plain else structured_pairs(weights[1].astype(dtype), graph, alike=shared)
    shared = shared or pairs is not None
    require_tables(1 if shared else graph.num_edges, model.num_labels, dtype)

    # Edges matter to the scores through their features and types alone.
    rows = np.flatnonzero(possibly(live))[: int(pairs is None)] if shared else slice(None)
    learned = tuple(map(_learned_table, graph.factors, weights[2:]))
    bare = graph.replace(
        node_offsets=None,
        factors=(),
        **{
            name: jax.tree.map(lambda array: array[rows], getattr(graph, name))
            for name in ("edges", "edge_features", "edge_types")
        },
    )
    weights = weights[0].astype(dtype, copy=False), weights[1].astype(dtype, copy=False)
    if namespace(bare, weights) is np:
        nodes = _times(bare.node_features, bare.node_types, weights[0]) * graph.node_mask[:, None]
        edges = _times(bare.edge_features, bare.edge_types, weights[1])
    else:
        nodes, edges = TRACE.call(moments_adjoint, bare, weights)
    xp = namespace(nodes, graph, known, allowed)
    if graph.node_offsets is not None:
        nodes = nodes + (graph.node_offsets if plain else max_normalised_rows(graph.node_offsets))
    edges = edges[0] if shared and pairs is None else edges
    if plain:
        nodes = xp.where(graph.node_mask[:, None], nodes, 0)
        edges = xp.where(live[:, None, None], edges, 0)
        edges = nan_unless(checks.valid, edges)
    nodes = restrict(checks, nodes, allowed, graph.node_mask)
    if known is not None:
        nodes = hold(nodes, checks.labels(known, graph.node_mask, model.num_labels, "known"))
    pairs = edges if pairs is None else pairs
    factors = within(factors, graph.num_nodes)
    return ModelScores(
        nan_unless(checks.valid, nodes), pairs, graph.edges, graph.node_mask, None, factors + learned
    )


def _learned_table(group: Learned, weights: Tensor) -> Table:
    """Score a group under weights [1, f, K, …, K]. Factors with the same features share one table."""
    features = group.features[:1] if surely((group.features == group.features[:1]).all()) else group.features
    size = len(features) * math.prod(weights.shape[2:]) * weights.dtype.itemsize
    require_memory(
        TABLE_COPIES * size,
        f"Scoring {len(features):,} factors",
        "Pass fewer examples at a time.",
        on_host=not is_traced(features, weights),
    )
    tables = multiply_by(
        np.zeros(len(features), np.int32), features, weights.reshape(1, weights.shape[1], -1)
    )
    tables = tables.reshape(len(features), *weights.shape[2:])
    return Table(group.nodes, tables[0] if len(tables) == 1 else tables)


def _check_shapes(model: Model, graph: Graph) -> None:
    if not isinstance(model, Model):
        hint = " Pass its .model." if hasattr(model, "model") else ""
        raise TypeError(f"model must be a dalcrf.Model, not a {type(model).__name__}.{hint}")
    require_graph(graph)
    given = [(own.nodes.shape[1], own.features.shape[1]) for own in graph.factors]
    if given != (learned := [(own.ndim - 1, len(own)) for own in model.factor_weights]):
        raise ValueError(
            f"The graph's groups of factors have (nodes, features) {given}, but the model's have {learned}."
        )
    for kind, (types, width, *_) in (("node", model.node_weights.shape), ("edge", model.edge_weights.shape)):
        rows, found = getattr(graph, f"{kind}_features").shape
        if rows and found != width:
            raise ValueError(f"The graph has {found} {kind} features, but the model has {width}.")
        used = as_array(getattr(graph, f"{kind}_types"))
        if surely(used.max(initial=0) >= types):
            raise ValueError(
                f"{kind.capitalize()} {used.argmax()} has type {used.max()}, but the model has {types} "
                f"{kind} types, 0 to {types - 1}."
            )


def _times(features: Rows, types: Tensor, weights: np.ndarray) -> Tensor:
    """Apply Ψᵀ on the host, which compiles nothing."""
    count, width, *table = weights.shape
    rows = len(types)
    if rows == 0:
        return np.zeros((0, *table), weights.dtype)
    flat = weights.reshape(count, width, math.prod(table))
    types = types.clip(0, count - 1)
    if isinstance(features, SparseRows):
        own = features.tocsr().tocoo()
        typed = scipy.sparse.csr_array(
            (own.data, (own.row, types[own.row] * width + own.col)), (rows, count * width)
        )
        return (typed @ flat.reshape(count * width, -1)).reshape(rows, *table)
    return multiply_by(types, features, flat).reshape(rows, *table)
