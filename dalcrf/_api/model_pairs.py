"""A model's pair scores on a graph, without a table for each edge."""

from typing import Any

import numpy as np

from dalcrf._data.graph import Graph
from dalcrf._data.shapes import PerClique, Tensor, namespace, surely
from dalcrf._data.sparse import SparseRows
from dalcrf._method.pair_kinds import Agreement, Combination
from dalcrf._method.pair_scores import PairScores

_MOST_TERMS = 8  # Adding up more tables than this takes longer than reading their sum.
_FEW_SCORES = 1 << 20  # Tables this small share their compiled programs with all other models.


def structured_pairs(weights: Tensor, graph: Graph, *, alike: bool) -> PairScores | None:
    """Score the edges under weights [types, f, K, K], or return None where tables do as well.

    Args:
        alike: Whether all edges have the same features and type, so that one table would serve.
    """
    xp = namespace(weights, graph)
    labels = weights.shape[-1]
    features = graph.edge_features
    if isinstance(features, SparseRows) or not features.size or not weights.size or labels == 1:
        return None
    equal = weights[..., 0, 0]
    if surely((weights == equal[..., None, None] * np.eye(labels)).all()):
        return Agreement(potts_weight(equal, graph), np.zeros(1, equal.dtype), labels)
    if alike or equal.size > _MOST_TERMS or graph.num_edges * labels**2 < _FEW_SCORES:
        return None
    own = graph.edge_types == np.arange(len(weights))[:, None, None]
    terms = weights.reshape(-1, labels, labels, 1)
    none = np.zeros((labels, labels, 1), weights.dtype)
    return Combination(xp.where(own, features.T, 0).reshape(len(terms), -1), terms, none, none[0, 0])


def potts_weight(weights: Tensor, graph: Graph) -> PerClique:
    """Give each edge its score for equal labels, under weights [types, f]."""
    xp = namespace(weights, graph)
    return (xp.asarray(weights)[graph.edge_types] * graph.edge_features).sum(1)


def forbid_pairs(pairs: Any, allowed: np.ndarray) -> Any:
    """Give -inf to the pairs of labels that [K, K] booleans do not allow, in tables or `structured_pairs`."""
    if isinstance(pairs, np.ndarray):
        return np.where(allowed, pairs, -np.inf)
    if isinstance(pairs, Agreement):
        identity = np.eye(len(allowed), dtype=pairs.equal.dtype)[..., None]
        pairs = Combination(pairs.equal[None], identity[None], 0 * identity, pairs.unequal)
    return pairs.replace(barred=np.where(allowed[..., None], pairs.barred, -np.inf))
