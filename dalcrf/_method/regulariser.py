"""What confines the weights: their ties, and the regulariser r(w) = λ/2 ‖w‖² + λ₁ ‖w‖₁.

The regulariser's methods take one array or a tuple, from NumPy or JAX. `errors` is always Ψ(μ - y), the slope
of the loss in the weights. Each map acts on one weight at a time, and is odd, so it keeps weights tied.
"""

from typing import Any, TypeVar

import jax
import numpy as np

from dalcrf._data.arrays import Scalar, Tensor, Weights, namespace
from dalcrf._data.pytree import Pytree
from dalcrf._method.roundoff import per_feature, table_axes, widened

TIES = ("full", "symmetric", "antisymmetric", "potts")

Tree = TypeVar("Tree")


def tie(weights: Tensor, ties: tuple[str, ...]) -> Tensor:
    """Project edge weights onto the subspace that their ties allow."""
    tied = weights
    for name in sorted(set(ties) - {"full"}):
        if name == "potts":
            labels = weights.shape[-1]
            mean = weights.trace(axis1=2, axis2=3)[..., None, None] / labels
            projected = mean * np.eye(labels, dtype=weights.dtype)
        else:
            projected = (weights + (1 if name == "symmetric" else -1) * weights.swapaxes(2, 3)) / 2
        tied = namespace(weights).where((np.array(ties) == name)[:, None, None], projected, tied)
    return tied


def movable(change: Tensor, ties: tuple[str, ...] = ("full",)) -> Tensor:
    """Project onto the changes that optimal weights can make: inside the ties, with no constant in a table.

    Only λ resists a constant. In a derivative's solve one would dwarf the rest, and drown it in rounding.
    """
    tied = tie(change, ties)
    table = table_axes(change)
    holds_constants = (np.array(ties) != "potts").reshape(-1, *[1] * len(table))
    return tied - holds_constants * tied.mean(table, keepdims=True)


def as_ties(pairwise: Any, width: int) -> tuple[str, ...]:
    """Return one tie for all edge features, or one for each."""
    ties = (pairwise,) if isinstance(pairwise, str) or not np.iterable(pairwise) else tuple(pairwise)
    if unknown := [tie for tie in ties if tie not in TIES]:
        raise ValueError(f"pairwise must be one of {', '.join(map(repr, TIES))}, not {unknown[0]!r}.")
    if not isinstance(pairwise, str) and len(ties) != width:
        raise ValueError(f"pairwise has {len(ties)} entries, but there are {width} edge features.")
    return tuple(map(str, ties if len(set(ties)) > 1 else ties[:1])) or ("full",)


class Regulariser(Pytree):
    """The elastic net.

    Attributes:
        strength: λ, its modulus of strong convexity.
        l1: λ₁, or None for 0, which then costs nothing.
    """

    strength: Scalar
    l1: Scalar | None = None

    def value(self, weights: Tree) -> Scalar:
        """Return r(w)."""
        value = self.strength / 2 * _squared_norm(weights)
        return (
            value
            if self.l1 is None
            else value + self.l1 * sum(abs(w).sum() for w in jax.tree.leaves(weights))
        )

    def conjugate(self, errors: Weights, noise: Weights | None = None) -> Scalar:
        """Return r*(-errors), the most that -⟨w, errors⟩ - r(w) can be. `noise` is as in `gap`."""
        return _squared_norm(self.shrink(errors), noise) / (2 * self.strength)

    def maximiser(self, errors: Tree) -> Tree:
        """Return w(μ), the weights that attain the conjugate."""
        return jax.tree.map(lambda e: e * (-1 / self.strength), self.shrink(errors))

    def imbalance(self, weights: Tree, errors: Tree) -> Tree:
        """Return λ (w - w(μ)), which is 0 at the optimum."""
        return jax.tree.map(lambda w, e: self.strength * w + e, weights, self.shrink(errors))

    def gap(self, weights: Weights, errors: Weights, noise: Weights | None = None) -> Scalar:
        """Return r(w) + r*(-errors) + ⟨w, errors⟩, from terms that are not negative.

        With `noise`, the size of the error in each feature's table of `errors`, it is the most that can be.
        """
        gap = _squared_norm(self.imbalance(weights, errors), noise) / (2 * self.strength)
        if (l1 := self.l1) is None:
            return gap
        slack = jax.tree.map(lambda w, e: abs(l1 * abs(w) + w * e.clip(-l1, l1)).sum(), weights, errors)
        return gap + sum(jax.tree.leaves(slack))

    def metric(self, proximal: Scalar, gram: Tree) -> Tree:
        """Return H = 1 / (λ + σM), the most that w moves per unit of errors. M is diagonal."""
        return jax.tree.map(lambda m: 1 / (self.strength + proximal * m), gram)

    def smooth_prox(self, centre: Tree, errors: Tree, metric: Tree) -> Tree:
        """Minimise r(w) + ⟨w, errors⟩ + σ/2 ‖w - centre‖² in the norm of M, but for a last `shrink`.

        The result moves by exactly -H times a change of the errors, so solvers keep it as a running sum.
        """
        return jax.tree.map(lambda w, e, h: w - h * (self.strength * w + e), centre, errors, metric)

    def force(self, weights: Tree, errors: Tree, metric: Tree) -> Tree:
        """Return minus the next proximal step of w, over H. Without λ₁ that is the `imbalance`."""
        if self.l1 is None:
            return self.imbalance(weights, errors)
        moved = self.shrink(self.smooth_prox(weights, errors, metric), metric)
        return jax.tree.map(lambda w, new, h: (w - new) / h, weights, moved, metric)

    def shrink(self, values: Tree, metric: Tree | None = None) -> Tree:
        """Soft-threshold by λ₁, or by λ₁H: what lies within that of 0 becomes exactly 0."""
        if (l1 := self.l1) is None:
            return values
        if metric is None:
            return jax.tree.map(lambda v: v - v.clip(-l1, l1), values)
        return jax.tree.map(lambda v, h: h * self.shrink(v / h), values, metric)


def _squared_norm(tree: Tree, noise: Weights | None = None) -> Scalar:
    """Return ‖·‖², or the most that it can be with an error of size `noise` in each feature's table."""
    squares = [leaf * leaf for leaf in jax.tree.leaves(tree)]
    if noise is not None:
        squares = [widened(per_feature(square), n * n) for square, n in zip(squares, noise, strict=True)]
    return sum(square.sum() for square in squares)
