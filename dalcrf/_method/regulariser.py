"""The regulariser r(w) = λ/2 ‖w‖² + λ₁ ‖w‖₁. Its methods take one array or a tuple, from NumPy or JAX.

`errors` is always Ψ(μ - y), the slope of the loss in the weights. Each map acts on one weight at a time, and
is odd, so it keeps weights inside their ties.
"""

from typing import TypeVar

import jax

from dalcrf._data.arrays import namespace
from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Scalar, Tensor

Tree = TypeVar("Tree")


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
        return value if self.l1 is None else value + self.l1 * _sum(jax.tree.map(abs, weights))

    def conjugate(self, errors: Tree) -> Scalar:
        """Return r*(-errors), the most that -⟨w, errors⟩ - r(w) can be."""
        return _squared_norm(self.shrink(errors)) / (2 * self.strength)

    def maximiser(self, errors: Tree) -> Tree:
        """Return w(μ), the weights that attain the conjugate."""
        return jax.tree.map(lambda part: part * (-1 / self.strength), self.shrink(errors))

    def imbalance(self, weights: Tree, errors: Tree) -> Tree:
        """Return λ (w - w(μ)), which is 0 at the optimum."""
        return jax.tree.map(lambda w, e: self.strength * w + e, weights, self.shrink(errors))

    def slack(self, weights: Tree, errors: Tree) -> Scalar | float:
        """Return what λ₁ adds to the `gap`: λ₁ ‖w‖₁ + ⟨w, errors clipped to ±λ₁⟩."""
        if (l1 := self.l1) is None:
            return 0.0
        return _sum(jax.tree.map(lambda w, e: abs(l1 * abs(w) + w * _clip(e, l1)), weights, errors))

    def gap(self, weights: Tree, errors: Tree) -> Scalar:
        """Return r(w) + r*(-errors) + ⟨w, errors⟩, from terms that are not negative.

        An error of size n in `errors` adds no more than growing the `imbalance` by n would.
        """
        imbalance = self.imbalance(weights, errors)
        return _squared_norm(imbalance) / (2 * self.strength) + self.slack(weights, errors)

    def metric(self, proximal: Scalar, gram: Tree) -> Tree:
        """Return H = 1 / (λ + σM), the most that `prox` moves per unit of errors. M is diagonal."""
        return jax.tree.map(lambda part: 1 / (self.strength + proximal * part), gram)

    def prox(self, centre: Tree, errors: Tree, metric: Tree) -> Tree:
        """Minimise r(w) + ⟨w, errors⟩ + σ/2 ‖w - centre‖² in the norm of M, given their `metric`."""
        return self.shrink(self.smooth_prox(centre, errors, metric), metric)

    def smooth_prox(self, centre: Tree, errors: Tree, metric: Tree) -> Tree:
        """Return `prox` before it is shrunk. This moves by exactly -H times a change of the errors."""
        return jax.tree.map(lambda w, e, h: w - h * (self.strength * w + e), centre, errors, metric)

    def shrink(self, values: Tree, metric: Tree | None = None) -> Tree:
        """Soft-threshold by λ₁, or by λ₁H: what lies within that of 0 becomes exactly 0."""
        if (l1 := self.l1) is None:
            return values

        def soft(part: Tensor, scale: Tensor = 1) -> Tensor:
            return part - _clip(part, l1 * scale)

        return jax.tree.map(soft, values, *([] if metric is None else [metric]))


def _clip(values: Tensor, limit: Tensor) -> Tensor:
    return namespace(values, limit).clip(values, -limit, limit)


def _sum(tree: Tree) -> Scalar:
    return sum(part.sum() for part in jax.tree.leaves(tree))


def _squared_norm(tree: Tree) -> Scalar:
    return sum((part * part).sum() for part in jax.tree.leaves(tree))
