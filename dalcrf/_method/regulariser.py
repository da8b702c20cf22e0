"""The regulariser r(w) = λ/2 ‖w‖². Its methods take one array or a tuple of them, from NumPy or JAX.

`errors` is always Ψ(μ - y), the slope of the loss in the weights.
"""

from typing import TypeVar

import jax

from dalcrf._data.pytree import Pytree
from dalcrf._data.shapes import Scalar

Tree = TypeVar("Tree")


class Regulariser(Pytree):
    """A sum of one convex function over all weights.

    Attributes:
        strength: λ, its modulus of strong convexity.
    """

    strength: Scalar

    def value(self, weights: Tree) -> Scalar:
        """Return r(w)."""
        return self.strength / 2 * _squared_norm(weights)

    def conjugate(self, errors: Tree) -> Scalar:
        """Return r*(-errors), the most that -⟨w, errors⟩ - r(w) can be."""
        return _squared_norm(errors) / (2 * self.strength)

    def maximiser(self, errors: Tree) -> Tree:
        """Return w(μ), the weights that attain the conjugate."""
        return jax.tree.map(lambda part: part * (-1 / self.strength), errors)

    def imbalance(self, weights: Tree, errors: Tree) -> Tree:
        """Return λ (w - w(μ)), which is 0 at the optimum."""
        return jax.tree.map(lambda w, e: self.strength * w + e, weights, errors)

    def gap(self, weights: Tree, errors: Tree) -> Scalar:
        """Return r(w) + r*(-errors) + ⟨w, errors⟩, from terms that are not negative."""
        return _squared_norm(self.imbalance(weights, errors)) / (2 * self.strength)

    def metric(self, proximal: Scalar, gram: Tree) -> Tree:
        """Return H = 1 / (λ + σM), the most that `prox` moves per unit of errors. M is diagonal."""
        return jax.tree.map(lambda part: 1 / (self.strength + proximal * part), gram)

    def prox(self, centre: Tree, errors: Tree, metric: Tree) -> Tree:
        """Minimise r(w) + ⟨w, errors⟩ + σ/2 ‖w - centre‖² in the norm of M, given their `metric`."""
        return jax.tree.map(lambda w, e, h: w - h * (self.strength * w + e), centre, errors, metric)


def _squared_norm(tree: Tree) -> Scalar:
    return sum((part * part).sum() for part in jax.tree.leaves(tree))
