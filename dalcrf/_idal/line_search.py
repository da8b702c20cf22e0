"""How the cliques of a block take long steps together, although they share weights.

The solver adds σ/2 ‖w - w̄‖² to the objective, in the metric M = Σ x xᵀ. A change d of the tables then moves
the weights by -HΨd, with H = 1 / (λ + σM) in the place of 1/λ, and each epoch moves the centre w̄.
"""

from typing import NamedTuple

import jax.numpy as jnp

from dalcrf._data.shapes import PerClique, Scalar, Tensor, divide
from dalcrf._kernels.tables import sums
from dalcrf._method.entropy import Move
from dalcrf._method.linear_maps import moments
from dalcrf._method.problem import Cliques, Problem
from dalcrf._method.regulariser import Regulariser

_MEMORY = 0.7  # The share of its estimate of the curvature that a sweep keeps from one block to the next.


class SharedWeights(NamedTuple):
    """What the block steps of one sweep share.

    Attributes:
        weights: w before it is shrunk, on the nodes or on the edges.
        errors: Ψ(μ - y), as a running sum.
        curvature: The ‖Ψd‖²/‖d‖², in the metric, that recent steps have met.
        metric: H.
    """

    weights: Tensor
    errors: Tensor
    curvature: Scalar
    metric: Tensor

    def shrunk(self, regulariser: Regulariser) -> Tensor:
        """Return w."""
        return regulariser.shrink(self.weights, self.metric)


def recentre(
    regulariser: Regulariser,
    weights: Tensor,
    errors: Tensor,
    curvature: Scalar,
    proximal: Scalar,
    gram: Tensor,
) -> SharedWeights:
    """Start an epoch with w ← w - H(λw + Ψ(μ - y))."""
    metric = regulariser.metric(proximal, gram)
    return SharedWeights(regulariser.smooth_prox(weights, errors, metric), errors, curvature, metric)


def line_search(
    problem: Problem,
    cliques: Cliques,
    move: Move,
    distance: PerClique,
    penalty: PerClique,
    shared: SharedWeights,
) -> tuple[PerClique, SharedWeights]:
    """Shorten each clique's move for its own curvature, then the block's for what it does to the weights.

    `distance` is each move's squared length, and `penalty` its ‖Ad‖²/ρ. Return the share of each to take.
    """
    slope = move.curvature * distance
    curvature = penalty + problem.entropy.curvature(move.change, cliques.degrees)[1] * distance
    length = jnp.minimum(divide(slope, curvature + shared.curvature * distance), 1)
    if shared.weights.size == 0:
        return length, shared
    share = cliques.weight * length
    along = sums((share * slope, share * length * curvature, share * length * distance), 0)
    errors, (slope, curvature, distance) = problem.add_up((moments(cliques, move.change, length), along))
    through_weights = (shared.metric * errors**2).sum()
    scale = jnp.minimum(divide(slope, curvature + through_weights), 1)
    met = divide(through_weights, distance, shared.curvature)
    return scale * length, shared._replace(
        weights=shared.weights - scale * shared.metric * errors,
        errors=shared.errors + scale * errors,
        curvature=_MEMORY * shared.curvature + (1 - _MEMORY) * met,
    )
