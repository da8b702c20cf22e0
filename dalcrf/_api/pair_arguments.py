"""Pair scores from what users pass as `edge_scores`, or from a model's weights."""

import math
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from dalcrf._data.arrays import (
    PerClique,
    Tensor,
    as_floats,
    as_signed,
    cliques_last,
    float_type,
    namespace,
    surely,
)
from dalcrf._data.pytree import Pytree, public
from dalcrf._data.sparse import SparseRows
from dalcrf._method.pair_kinds import Agreement, Combination, Distance
from dalcrf._method.pair_scores import PairScores, Tabled
from dalcrf._planning.task import Group, are_alike

_MOST_TERMS = 8  # Adding up more tables than this takes longer than reading their sum.
_FEW_SCORES = 1 << 20  # Tables this small share their compiled programs with all other models.


class Pairs(Pytree):
    """Pair scores that do not yet know how many edges and labels there are."""

    weight: Any

    def _scores(self, edges: int, labels: int) -> PairScores:
        raise NotImplementedError

    def _per_edge(self, edges: int) -> PerClique:
        weight = as_signed(self.weight, "weight")
        if weight.shape not in ((), (edges,)):
            raise ValueError(
                f"The weight of {type(self).__name__} has shape {list(weight.shape)}, but must be one "
                f"number, or [{edges}] with one for each edge."
            )
        return weight.reshape(-1)


@public("dalcrf.pairs")
class Potts(Pairs):
    """A score of `weight` where an edge's two labels are equal, and otherwise 0.

    Args:
        weight: A number, or [edges], of either sign. -inf forbids equal labels.

    Example:
        >>> import dalcrf
        >>> dalcrf.decode([[2.0, 0.0], [0.0, 1.0]], Potts(3.0), [[0, 1]]).labels.tolist()
        [0, 0]
    """

    def __init__(self, weight: Any) -> None:
        vars(self).update(weight=as_signed(weight, "weight"))

    def _scores(self, edges: int, labels: int) -> PairScores:
        weight = self._per_edge(edges)
        unequal = weight if labels == 1 else np.zeros(1, weight.dtype)
        return Agreement(weight, unequal, labels, attractive=surely((weight >= 0).all()))


@public("dalcrf.pairs")
class Linear(Pairs):
    """A score of −weight · min(|k − l|, limit), for labels that are ordered, such as depths or grey levels.

    Args:
        weight: A finite number, or [edges], of either sign.
        limit: A number, 0 or more, beyond which a jump costs no more. The default is no limit.

    Example:
        >>> import dalcrf
        >>> nodes = [[9.0, 0.0, 0.0], [0.0, 0.0, 3.0]]
        >>> float(dalcrf.decode(nodes, Linear(2.0, limit=1), [[0, 1]]).score)
        10.0
    """

    limit: Any

    def __init__(self, weight: Any, limit: Any = None) -> None:
        limit = None if limit is None else as_floats(limit, "limit")
        vars(self).update(weight=as_signed(weight, "weight"), limit=limit)

    def _scores(self, edges: int, labels: int) -> PairScores:
        weight = self._per_edge(edges)
        limit = np.array(np.inf, weight.dtype) if self.limit is None else as_floats(self.limit, "limit")
        if limit.shape != () or surely(~(limit >= 0)):
            raise ValueError(f"The limit of Linear must be one number, 0 or more, not {limit}.")
        limit = namespace(limit).where(limit >= labels - 1, labels - 1, limit).astype(limit.dtype)
        reach = math.ceil(limit) if surely(limit >= 0) else labels - 1
        attractive = surely(~(weight < 0).any())
        return Distance(
            weight=weight,
            limit=limit[None],
            base=np.zeros(1, weight.dtype),
            labels=labels,
            reach=reach if attractive else None,
        )


@public("dalcrf.pairs")
class Scaled(Pairs):
    """A score of weight · table[k, l], where k is the label of an edge's first node.

    Args:
        weight: A finite number, or [edges], of either sign.
        table: [K, K]. An entry of -inf forbids its pair on every edge, whatever the weight.

    Example:
        >>> import dalcrf
        >>> pairs = Scaled([1.0, -1.0], [[0.0, 2.0], [-1.0, 0.0]])
        >>> dalcrf.decode(np.zeros((3, 2)), pairs, [[0, 1], [1, 2]]).labels.tolist()
        [0, 1, 0]
    """

    table: Any

    def __init__(self, weight: Any, table: Any) -> None:
        vars(self).update(weight=as_signed(weight, "weight"), table=as_signed(table, "table"))

    def _scores(self, edges: int, labels: int) -> PairScores:
        weight = self._per_edge(edges)
        table = as_signed(self.table, "table")
        if table.shape != (labels, labels):
            raise ValueError(
                f"The table of Scaled has shape {list(table.shape)}, but {labels} labels need "
                f"[{labels}, {labels}]."
            )
        xp = namespace(table)
        barred = table[..., None] == -np.inf
        terms = xp.where(barred, 0, table[..., None])[None]
        barred = xp.where(barred, -np.inf, 0).astype(table.dtype)
        return Combination(weight[None], terms, barred, np.zeros(1, weight.dtype))


def as_pair_scores(given: Any, edges: int, labels: int, dtype: DTypeLike) -> tuple[PairScores, np.dtype]:
    """Convert `edge_scores` and check its shape. Also return its float type, which is `dtype` at least."""
    if isinstance(given, Pairs):
        pairs = given._scores(edges, labels)
    elif isinstance(given, PairScores):
        pairs = given
    else:
        tables = as_signed(given, "edge_scores")
        if tables.size == 0 and edges == 0:
            tables = np.zeros((0, labels, labels))
        if tables.shape not in ((labels, labels), (edges, labels, labels)):
            raise ValueError(
                f"edge_scores has shape {list(tables.shape)}, but {edges} edges and {labels} labels need "
                f"[{edges}, {labels}, {labels}], or [{labels}, {labels}] for all edges."
            )
        pairs = Tabled(cliques_last(tables.reshape(-1, labels, labels)))
    common = float_type(np.zeros((), dtype), *(array for array in jax.tree.leaves(pairs) if array.size))
    return jax.tree.map(lambda array: array.astype(common, copy=False), pairs), common


def structured_pairs(edges: Group, weights: Tensor) -> PairScores | None:
    """Score edges under a model's weights [types, f, K, K], or return None where tables do as well."""
    xp = namespace(weights, edges)
    labels = weights.shape[-1]
    features = edges.features
    if isinstance(features, SparseRows) or not features.size or not weights.size or labels == 1:
        return None
    equal = weights[..., 0, 0]
    if surely((weights == equal[..., None, None] * np.eye(labels)).all()):
        agreement = (xp.asarray(equal)[edges.types] * features).sum(1)
        return Agreement(agreement, np.zeros(1, equal.dtype), labels)
    if equal.size > _MOST_TERMS or len(edges) * labels**2 < _FEW_SCORES or are_alike(edges):
        return None
    of_type = edges.types == np.arange(len(weights))[:, None, None]
    terms = weights.reshape(-1, labels, labels, 1)
    zeros = np.zeros((labels, labels, 1), weights.dtype)
    return Combination(xp.where(of_type, features.T, 0).reshape(len(terms), -1), terms, zeros, zeros[0, 0])


def forbid_pairs(pairs: Any, allowed: np.ndarray) -> Any:
    """Give -inf to the pairs of labels that [K, K] booleans do not allow, in tables or `structured_pairs`."""
    if isinstance(pairs, np.ndarray):
        return np.where(allowed, pairs, -np.inf)
    if isinstance(pairs, Agreement):
        identity = np.eye(len(allowed), dtype=pairs.equal.dtype)[..., None]
        pairs = Combination(pairs.equal[None], identity[None], 0 * identity, pairs.unequal)
    return pairs.replace(barred=np.where(allowed[..., None], pairs.barred, -np.inf))
