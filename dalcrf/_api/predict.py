"""Applying a model to a graph: its scores, its marginals and its labels."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dalcrf._api.checks import Checks, with_defaults, zero_unless
from dalcrf._api.decode import Decoding, decode
from dalcrf._api.engines import scopes_of, too_wide
from dalcrf._api.factor_groups import within
from dalcrf._api.infer import infer, infer_nodes
from dalcrf._api.inference_task import as_scores, hold, pose, restrict
from dalcrf._api.learning_task import checked_cliques, require_graph
from dalcrf._api.pair_arguments import structured_pairs
from dalcrf._data.arrays import (
    FORBIDDEN,
    EdgeList,
    Flag,
    Labels,
    Mask,
    NodeRows,
    Scalar,
    Tensor,
    as_array,
    cliques_first,
    cliques_last,
    float_type,
    is_traced,
    max_normalised_rows,
    namespace,
    nan_unless,
    possibly,
)
from dalcrf._data.environment import called_by, entry_point, warn
from dalcrf._data.factors import Fixed, Table
from dalcrf._data.graph import Graph, in_column_order
from dalcrf._data.memory import require_memory
from dalcrf._data.pytree import public
from dalcrf._data.segments import multiply_by
from dalcrf._data.sparse import SparseRows
from dalcrf._elimination.engine import scores_of
from dalcrf._elimination.passes import log_partition
from dalcrf._elimination.pieces import spread_over_components, with_loops
from dalcrf._elimination.plan import plan_elimination
from dalcrf._forests.host_chains import best_on_chains, sum_over_chains
from dalcrf._kernels.features import Features
from dalcrf._learning.host_features import design_matrix
from dalcrf._method.entropies import Exact, Shannon, TreeReweighted
from dalcrf._method.entropy import Entropy
from dalcrf._method.model import Model
from dalcrf._planning.blocks import features_in_blocks
from dalcrf._planning.task import TABLE_COPIES, Group, are_alike
from dalcrf._runtime.driver import Status
from dalcrf._runtime.engine import HOST, TRACE


class ModelScores(NamedTuple):
    """A model's scores on a graph, from which every prediction is made. -inf forbids.

    Attributes:
        pairs: The edges' scores: one [K, K] table for all, a table for each, or `PairScores`.
        lengths: If the graph is chains that lie end to end, with one table and no mask, their lengths. NumPy
            then answers in less time than checking and ordering the edges would take, and JAX is not started.
    """

    nodes: NodeRows
    pairs: Any
    edges: EdgeList
    mask: Mask
    lengths: np.ndarray | None = None
    factors: tuple[Fixed, ...] = ()

    def decoded(self, **options: Any) -> Decoding:
        """Call `decode` with these options."""
        return decode(
            self.nodes, self.pairs, self.edges, factors=self.factors, node_mask=self.mask, **options
        )

    def best(self, **options: Any) -> tuple[Labels, Flag]:
        """Return the best labelling, and whether any may be allowed. The options are `decode`'s."""
        if self.lengths is None:
            best = self.decoded(**options)
            return best.labels, best.status != Status.INFEASIBLE
        labels = best_on_chains(self.nodes, self.pairs, self.lengths)
        score = self.nodes[np.arange(len(labels)), labels].sum() + self.pairs[*labels[self.edges].T].sum()
        return labels, score > -np.inf

    def marginals(self, entropy: Entropy, **options: Any) -> tuple[NodeRows, Scalar]:
        """Return the nodes' marginals, and `infer`'s value. The options are `infer`'s."""
        if self.lengths is not None and is_likelihood(entropy):
            strength = float(entropy.strength)
            sums = sum_over_chains(self.nodes, self.pairs, self.lengths, strength)
            return sums.nodes.astype(self.nodes.dtype), strength * sums.bounds.sum()
        result = infer_nodes(
            self.nodes,
            self.pairs,
            self.edges,
            factors=self.factors,
            entropy=entropy,
            node_mask=self.mask,
            **options,
        )
        return result.nodes, result.value

    def predicted_marginals(self, entropy: Entropy, **options: Any) -> tuple[NodeRows, Scalar]:
        """Return the `marginals`, but relax `Exact` in each component that is too wide for it, and warn."""
        if not isinstance(entropy, Exact) or self.lengths is not None:
            return self.marginals(entropy, **options)
        shares = self._by_entropy()
        if relaxed := [kind.__name__ for kind in shares if kind is not Exact]:
            warn(
                "A graph is too wide for the model's entropy, Exact, or its edges are traced. So its "
                f"marginals are those of {' or '.join(relaxed)}, which are approximate on loops."
            )
        results = [scores.marginals(kind(entropy.strength), **options) for kind, scores in shares.items()]
        return jax.tree.map(lambda first, *others: sum(others, first), *results)

    def log_partition_shares(self, entropy: Exact, candidates: Mask) -> np.ndarray:
        """Eliminate on the host, over all labels and over the [nodes, K] `candidates`. Return [2, nodes].

        Each row's sum over a component is its log Z, less a constant that the two rows share.
        """
        options = with_defaults(
            infer, self.nodes, self.pairs, self.edges, factors=self.factors, node_mask=self.mask
        )
        task = pose(Checks(), as_scores(options), entropy).task
        plan = plan_elimination(task, passes=2)
        nodes, *tables = scores_of(HOST, task)
        held = np.where(candidates, nodes, -np.inf)
        shares = np.array([log_partition(plan, [rows, *tables])[0] for rows in (nodes, held)])
        return np.where(shares > FORBIDDEN / 2, shares, -np.inf)

    def _by_entropy(self) -> dict[type[Entropy], "ModelScores"]:
        """Give each component to `Exact` or to a relaxation. Each entropy gets the others' nodes masked."""
        wide = too_wide(self.edges, self.factors, as_array(self.mask), self.nodes.shape[1])
        if not wide.any():
            return {Exact: self}
        groups = scopes_of(self.edges, self.factors, self.mask)
        if groups is None:
            return {Shannon if self.factors else TreeReweighted: self}
        live = possibly(as_array(self.mask))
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
    scored = model_scores(model, graph, known, allowed, factors)
    return scored.predicted_marginals(model.entropy, tolerance=tolerance, max_epochs=max_epochs, key=key)[0]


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
    checked_method(method)
    scored = model_scores(model, graph, known, allowed, factors)
    if method == "map":
        return scored.best(**options)[0]
    return jax.device_put(most_likely(as_array(scored.predicted_marginals(model.entropy, **options)[0])))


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
        ~(abs(sum(array.sum() for array in weights)) < np.inf),
        lambda _: "The model's weights are not finite.",
    )
    node_weights, edge_weights, *factor_weights = (array.astype(dtype, copy=False) for array in weights)
    graph = graph.replace(num_node_types=len(node_weights), num_edge_types=len(edge_weights))
    mask = as_array(graph.node_mask)
    nodes, edges, *groups = checked_cliques(checks, graph, mask.astype(dtype), model.num_labels)

    node_scores = _learned_scores(nodes, node_weights)
    if nodes.scores is not None:
        offsets = nodes.scores.tables().T
        node_scores = node_scores + (offsets if plain else max_normalised_rows(offsets))
    pairs = None if plain else structured_pairs(edges, edge_weights)
    if pairs is None:
        pairs = _learned_tables(edges, edge_weights, share=not plain)
    if plain:
        node_scores = zero_unless(mask, node_scores)
        pairs = nan_unless(checks.valid, zero_unless(edges.weight > 0, pairs))
    node_scores = restrict(checks, node_scores, allowed, mask)
    if known is not None:
        node_scores = hold(node_scores, checks.labels(known, mask, model.num_labels, "known"))
    learned = tuple(
        Table(group.nodes, _learned_tables(group, weights))
        for group, weights in zip(groups, factor_weights, strict=True)
    )
    factors = within(factors, len(nodes)) + learned
    return ModelScores(nan_unless(checks.valid, node_scores), pairs, edges.nodes, mask, factors=factors)


def _check_shapes(model: Model, graph: Graph) -> None:
    """Raise unless the graph has the groups of factors and the numbers of features that the model has."""
    if not isinstance(model, Model):
        hint = " Pass its .model." if hasattr(model, "model") else ""
        raise TypeError(f"model must be a dalcrf.Model, not a {type(model).__name__}.{hint}")
    require_graph(graph)
    given = [(group.nodes.shape[1], group.features.shape[1]) for group in graph.factors]
    learned = [(weights.ndim - 1, len(weights)) for weights in model.factor_weights]
    if given != learned:
        raise ValueError(
            f"The graph's groups of factors have (nodes, features) {given}, but the model's have {learned}."
        )
    for kind, features, weights in (
        ("node", graph.node_features, model.node_weights),
        ("edge", graph.edge_features, model.edge_weights),
    ):
        rows, width = features.shape
        if rows and width != weights.shape[1]:
            raise ValueError(f"The graph has {width} {kind} features, but the model has {weights.shape[1]}.")


def _learned_tables(group: Group, weights: Tensor, *, share: bool = True) -> Tensor:
    """Score edges or factors. If they may `share` a table, and all are alike, return that one alone."""
    first = np.flatnonzero(possibly(group.weight > 0))[:1]
    if share and len(first) and are_alike(group):
        return _learned_tables(jax.tree.map(lambda array: array[first], group), weights, share=False)[0]
    require_memory(
        TABLE_COPIES * len(group) * math.prod(length + 2 for length in group.table) * weights.dtype.itemsize,
        f"Inference on {len(group):,} edges or factors with {group.table[0]:,} labels",
        "Pass fewer examples at a time, or use fewer labels.",
        on_host=not is_traced(group, weights),
    )
    return _learned_scores(group, weights)


def _learned_scores(group: Group, weights: Tensor) -> Tensor:
    """Apply Ψᵀ, giving a table for each clique. On the host, this compiles nothing."""
    if not len(group):
        return np.zeros((0, *group.table), weights.dtype)
    if is_traced(group.features, group.types, weights):
        return TRACE.call(weigh_features, group, weights)
    flat = weights.reshape(*group.shape[:2], group.entries)
    if isinstance(group.features, SparseRows):
        scores = design_matrix(group) @ flat.reshape(-1, group.entries)
    else:
        scores = multiply_by(group.types, group.features, flat)
    return scores.reshape(-1, *group.table)


def weigh_features(group: Group, weights: Array) -> Array:
    """Apply Ψᵀ in JAX, giving a table for each clique."""
    return cliques_first(features_of(group).times(weights))


def features_of(group: Group) -> Features:
    """Return a group's features as one block."""
    blocks = features_in_blocks(group, lambda rows: cliques_last(rows)[None])
    return jax.tree.map(lambda array: jnp.asarray(array)[0], blocks)
