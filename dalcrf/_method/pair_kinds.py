"""Pair scores with structure, which keep a few numbers for each edge in the place of a table."""

from collections.abc import Callable
from operator import itemgetter, mul
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from dalcrf._data.arrays import (
    FORBIDDEN,
    AtEnds,
    EdgeTables,
    Ends,
    Mask,
    PerClique,
    Scalar,
    Tables,
    Tensor,
    constant,
    finite,
    is_traced,
    max_normalise,
    namespace,
    scale,
    top_two_margins,
)
from dalcrf._data.pytree import static
from dalcrf._kernels.fusion import materialised
from dalcrf._kernels.maxima import (
    best_at_a_distance,
    best_nearby,
    max_product_apart,
    potts_max_message,
    potts_product,
    top,
    unless_forbidden,
)
from dalcrf._kernels.sweeps import CACHED_ENTRIES, in_pieces
from dalcrf._method.pair_scores import PairScores


class _Symmetric(PairScores):
    """Scores that follow from the two labels by a rule, `_between`, in which their order does not matter."""

    def _between(self, first: Tensor, second: Tensor) -> Tensor:
        """Score labels that broadcast against the edge axis."""
        raise NotImplementedError

    def tables(self) -> EdgeTables:
        return self._between(self._labels()[:, None], self._labels())

    def at(self, labels: Ends) -> PerClique:
        return self._between(labels[0], labels[1])

    def given(self, labels: Ends) -> AtEnds:
        return self._between(labels[::-1, None], self._labels())

    def with_axis_last(self, axis: int) -> Self:
        return self

    def _labels(self) -> np.ndarray:
        """Return all labels as a column."""
        return np.arange(self.table[0], dtype=np.int32)[:, None]


class Agreement(_Symmetric):
    """One score for equal labels and one for all other pairs. A message costs K.

    Attributes:
        attractive: Whether `equal` is known to be at least `unequal` on every edge. False is always safe.
    """

    equal: PerClique
    unequal: PerClique
    labels: int = static()
    attractive: bool = static(default=False)

    def message(self, sent: Tables, backward: bool | Mask, *, soft: bool = False) -> Tables:
        return potts_product(sent, self.equal, self.unequal, soft=soft)

    def cooled_message(self, sent: Tables, temperature: PerClique | float) -> Tables:
        return potts_product(
            sent, materialised(self.equal / temperature), materialised(self.unequal / temperature), soft=True
        )

    def max_message(self, sent: Tables, backward: bool | Mask) -> tuple[Tables, PerClique]:
        if not self.attractive:
            return potts_max_message(sent, self.equal, self.unequal)
        peaks = top(sent)
        best = jnp.maximum(sent + self.equal, peaks + self.unequal)
        return finite(best - unless_forbidden(peaks)), peaks

    def scaled(self, factor: Scalar) -> Self:
        return self.replace(equal=scale(self.equal, factor), unequal=scale(self.unequal, factor))

    def max_normalised(self) -> tuple[Self, PerClique]:
        (equal, unequal), best = self._of_tables(max_normalise)
        return self.replace(equal=equal, unequal=unequal), best

    def invalid(self) -> Mask:
        return ~(self.equal < np.inf)

    def _between(self, first: Tensor, second: Tensor) -> Tensor:
        return namespace(self, first, second).where(first == second, self.equal, self.unequal)

    def _of_tables(self, function: Callable[[Tables], Tensor]) -> Tensor:
        xp = namespace(self)
        return function(xp.stack(xp.broadcast_arrays(self.equal, self.unequal)))


class Distance(_Symmetric):
    """base - weight · min(|k - l|, limit), with a limit from 0 to K - 1. A best message costs K log K.

    Attributes:
        reach: If no weight is negative, a distance that `limit` does not exceed. None is always safe.
    """

    weight: PerClique
    limit: PerClique
    base: PerClique
    labels: int = static()
    reach: int | None = static()

    def message(self, sent: Tables, backward: bool | Mask, *, soft: bool = False) -> Tables:
        if soft:
            return super().message(sent, False, soft=True)
        if self.reach is None:
            return finite(self.base + best_at_a_distance(sent, self.weight, self.limit))
        return finite(self.base + best_nearby(sent, self.weight, self.limit, self.reach))

    def scaled(self, factor: Scalar) -> Self:
        return self.replace(weight=self.weight * factor, base=self.base * factor)

    def max_normalised(self) -> tuple[Self, PerClique]:
        best = constant(self.base + namespace(self).maximum(-self.weight, 0) * self.limit)
        return self.replace(base=self.base - best), best

    def worst(self) -> PerClique:
        return -abs(self.weight) * self.limit

    def top_two_margins(self) -> PerClique:
        xp = namespace(self)
        step = xp.where(self.weight > 0, xp.minimum(self.limit, 1), self.limit + 1 - xp.ceil(self.limit))
        return xp.where(self.weight * self.limit != 0, abs(self.weight) * step, np.inf)

    def invalid(self) -> Mask:
        return ~(abs(self.weight) < np.inf) | ~(self.limit >= 0)

    def _between(self, first: Tensor, second: Tensor) -> Tensor:
        distance = abs(first - second).astype(self.weight.dtype)
        # Where a distance equals the limit, the derivative is that of raising the limit.
        return self.base - self.weight * namespace(self, distance).where(
            distance > self.limit, self.limit, distance
        )


class Combination(PairScores):
    """base + Σ weights[f] · terms[f] + barred, with tables that all edges share.

    Attributes:
        weights: [terms, edges].
        terms: [terms, K, K, 1], all finite.
        barred: [K, K, 1]. It is -inf for the pairs that no edge may have, and otherwise 0.
    """

    weights: Tensor
    terms: Tensor
    barred: EdgeTables
    base: PerClique

    @property
    def labels(self) -> int:
        return len(self.barred)

    def tables(self) -> EdgeTables:
        if len(self.terms) == 1:
            return self._combined(lambda table: table[..., None])
        # One matrix product is several times as fast as a sum of products.
        factors = self.terms.reshape(len(self.terms), -1).T, self.weights
        flat = np.matmul(*factors) if namespace(self) is np else jnp.matmul(*factors, precision="highest")
        return flat.reshape(*self.barred.shape[:2], flat.shape[1]) + self.barred + self.base

    def at(self, labels: Ends) -> PerClique:
        return self._combined(lambda table: namespace(table, labels).asarray(table)[labels[0], labels[1]])

    def given(self, labels: Ends) -> AtEnds:
        xp = namespace(self, labels)
        return self._combined(
            lambda table: xp.stack([xp.asarray(table).T[labels[1]].T, xp.asarray(table)[labels[0]].T])
        )

    def message(self, sent: Tables, backward: bool | Mask, *, soft: bool = False) -> Tables:
        if soft or not isinstance(backward, bool) or self.labels > 32:
            return super().message(sent, backward, soft=soft)
        oriented = jax.tree.map(materialised, self.with_axis_last(0) if backward else self)
        return max_product_apart(sent, oriented.cooled(1.0))

    def cooled(self, temperature: PerClique | float) -> EdgeTables:
        # This shares its loop with what uses it, which a matrix product would not.
        weights = materialised(self.weights / temperature)
        base = materialised(self.base / temperature)
        return sum(map(mul, weights, self.terms), self.barred + base)

    def with_axis_last(self, axis: int) -> Self:
        return self.replace(
            terms=jnp.moveaxis(self.terms, axis + 1, -2), barred=jnp.moveaxis(self.barred, axis, -2)
        )

    def scaled(self, factor: Scalar) -> Self:
        return self.replace(weights=self.weights * factor, base=self.base * factor).finite()

    def max_normalised(self) -> tuple[Self, PerClique]:
        # A constant in a term would cancel against the base each time, and take the differences with it.
        xp = namespace(self)
        flat = constant(self.terms).reshape(len(self.terms), -1)
        sizes = xp.where(self.barred.ravel() > FORBIDDEN, abs(flat), np.inf)
        levels = xp.take_along_axis(flat, sizes.argmin(1)[:, None], 1)
        centred = self.replace(terms=self.terms - levels[..., None, None], base=0 * self.base)
        taken = (self.weights * levels).sum(0) + self.base
        best = constant(centred)._of_tables(lambda tables: tables.max((0, 1)))
        barred = xp.where((self.barred <= FORBIDDEN).all(), 0, self.barred)
        base = (taken - constant(taken)) - xp.where(best > FORBIDDEN, best, 0)
        return centred.replace(barred=barred, base=base), best + constant(taken)

    def top_two_margins(self) -> PerClique:
        return self._of_tables(lambda tables: top_two_margins(tables - tables.max((0, 1))))

    def invalid(self) -> Mask:
        return ~(abs(self.weights) < np.inf).all(0) | ~(abs(self.terms) < np.inf).all()

    def _combined(self, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """Add up what `pick` takes from each [K, K] table."""
        products = map(mul, self.weights, map(pick, self.terms[..., 0]))
        return sum(products, pick(self.barred[..., 0])) + self.base

    def _of_tables(self, function: Callable[[EdgeTables], PerClique]) -> PerClique:
        if is_traced(self):
            return in_pieces(lambda piece: function(piece.tables()), self.barred.size, self)
        size = max(CACHED_ENTRIES // self.barred.size, 16)
        pieces = (slice(first, first + size) for first in range(0, max(self.weights.shape[1], 1), size))
        return np.concatenate([function(self.map_edges(itemgetter((..., cut))).tables()) for cut in pieces])
