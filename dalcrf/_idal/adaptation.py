"""What `IDAL` adapts as it runs: the length of its steps, ρ, σ, and its forecast of the repair.

These are changes 2 and 4 to 6 of docs/method.md. The constants were tuned for the fewest epochs on Potts
grids, OCR, CamVid, Snakes, CoNLL-2000, Cora and inference problems of many scales. They change the speed, and
never the optimum.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.arrays import PerClique, Scalar, Tensor, Weights, divide
from dalcrf._kernels.tables import rough_power, sums
from dalcrf._method.certificate import Audit
from dalcrf._method.entropy import Move
from dalcrf._method.linear_maps import moments
from dalcrf._method.problem import Cliques, Problem
from dalcrf._method.regulariser import Regulariser

_MEMORY = 0.7  # The share of its estimate of the curvature that a sweep keeps from one block to the next.

_PENALTY_RANGE = 1e4  # An edge may raise its 1/ρ by this factor. An entropy may allow less at first.
_BALANCE = 0.67  # An edge holds its 1/ρ when its violation is this share of its squared move.
_FULL_ROWS = 5  # The coupling above which a table's rows count as very full.
_PACE = 0.3  # The share by which 1/ρ may change in one of the first epochs.
_SETTLING = 100  # After so many epochs, that share has halved.
_PROXIMAL = 0.007  # The least first σ, in units of 1 over the entropy's curvature.
_PROXIMAL_OVER_BLOCKS = 0.09  # With few blocks, the first σ is this over their number instead.
_LAG = 0.075  # σ holds while the weights' lag is below this share of the rest of the inner gap.
_GROWN = 1.2  # A gap that grows by this factor in one chunk
_RAISE = 4.0  # raises σ by this one, up to where it starts by default.

_FIRST_LASTING = 0.15  # The share of a drift that is expected to last, with no trend to go by.
_MOST_LASTING = 0.9  # The largest share that is ever expected to last.
_TRUST = 0.55  # Acting on all of the forecast would stir up as much Aμ as it saves.


class SharedWeights(NamedTuple):
    """What the block steps of one sweep share, so that the cliques of a block can take long steps together.

    The solver adds σ/2 ‖w - w̄‖² to the objective, in the metric M = Σ x xᵀ. A change d of the tables then
    moves the weights by -HΨd, with H = 1 / (λ + σM) in the place of 1/λ, and each epoch moves the centre w̄.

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

    def shrunk(self, problem: Problem) -> Tensor:
        """Return w."""
        return problem.regulariser.shrink(self.weights, self.metric)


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


def modulus(problem: Problem, cliques: Cliques) -> Tensor:
    """Return the entropy's least curvature on each clique, in blocks."""
    table = cliques.features.table

    def of_block(weight: PerClique, degrees: Tensor) -> PerClique:
        uniform = jnp.full_like(weight, 1 / math.prod(table), shape=table + weight.shape)
        return jnp.full_like(weight, problem.entropy.curvature(uniform, degrees)[0])

    return jax.vmap(of_block)(cliques.weight, cliques.degrees)


class Limits(NamedTuple):
    """In one epoch 1/ρ may change by the factor `pace`, up to `ceiling` times its least value."""

    pace: Scalar
    ceiling: Scalar


def limits_at(problem: Problem, age: Scalar) -> Limits:
    """Slow down with the epochs: a penalty that never settled could keep the multipliers circling."""
    settled = 1 + (age / _SETTLING) ** 2
    ceiling = jnp.minimum(problem.entropy._penalty_growth * settled, _PENALTY_RANGE)
    return Limits(1 + _PACE / settled, ceiling)


def next_penalty_weight(
    penalty_weight: PerClique,
    least: PerClique,
    violation: PerClique,
    moved: PerClique,
    coupling: PerClique,
    limits: Limits,
) -> PerClique:
    """Raise an edge's 1/ρ while its ‖Aμ‖² outweighs its squared move, and lower it otherwise.

    A table whose rows have many entries has a high `coupling`, which shortens its steps as much as 1/ρ does.
    Its small move is then no sign that 1/ρ is too low. Where rows are very full, a high 1/ρ would also move ξ
    faster than the table can follow.
    """
    moved *= jnp.maximum(coupling / 2, 1) * jnp.maximum(coupling / _FULL_ROWS, 1) ** 2
    lag = (violation + 1e-12) / (_BALANCE * moved * rough_power(penalty_weight / least, 3 / 8) + 1e-12)
    factor = jnp.clip(rough_power(jnp.maximum(lag, 0), 1 / 4), 1 / limits.pace, limits.pace)
    return jnp.clip(penalty_weight * factor, least, limits.ceiling * least)


def first_proximal(problem: Problem, cliques: Cliques) -> Scalar:
    """Return the σ with which the weights of these cliques start."""
    weighted, weight = problem.add_up(
        ((cliques.weight * modulus(problem, cliques)).sum(), cliques.weight.sum())
    )
    return jnp.maximum(_PROXIMAL, _PROXIMAL_OVER_BLOCKS / cliques.blocks) * divide(weight, weighted, 1)


def next_proximal(
    problem: Problem, audit: Audit, errors: Weights, proximal: Weights, last_gap: Scalar
) -> Weights:
    """Lower σ while the weights lag the steps' `errors` by too much, and raise it if the gap has grown.

    Under too low a σ the weights outrun the multipliers, and circle the optimum for ever.
    """
    regulariser = problem.regulariser
    rest = audit.certificate.inner_gap - regulariser.gap(audit.weights, audit.errors)
    rest = rest.clip(0) + 1e-5 * abs(audit.certificate.primal)
    has_grown = audit.certificate.gap > _GROWN * last_gap

    def reviewed(cliques: Cliques, imbalance: Tensor, proximal: Scalar, gram: Tensor) -> Scalar:
        # Along a huge feature that lag is the noise of single steps, which a lower σ would not cure.
        lag = (imbalance**2 / 2 / (regulariser.strength + 1e-4 * proximal * gram)).sum()
        lowered = proximal * jnp.clip(divide(_LAG * rest, lag, 1) ** 0.25, 0.5, 1)
        raised = first_proximal(problem, cliques).clip(proximal, _RAISE * proximal)
        return jnp.where(has_grown, raised, lowered)

    imbalance = regulariser.imbalance(audit.weights, errors)
    return tuple(map(reviewed, problem.cliques, imbalance, proximal, problem.gram))


class Drift(NamedTuple):
    """A forecast of what the certificate's repair will do to Ψμ.

    The repair moves a little mass on every edge, mostly the same way, so Ψμ drifts by a δ that grows with the
    graph. The dual bound pays ‖δ‖²/2λ for that, which on images is most of the gap. So the steps see
    Ψ(μ - y) plus a forecast of the next δ, and it is the repaired tables that come to match the weights. δ
    vanishes with Aμ, so the optimum stays where it is.

    Attributes:
        last: The last δ of each group's weights.
        share: The share of that δ which the steps allow for.
    """

    last: Weights
    share: Scalar

    def updated(self, audit: Audit) -> "Drift":
        """Expect the new δ to shrink as the last one did."""

        def along_last(drift: Weights) -> Scalar:
            return sum(map(jnp.sum, map(jnp.multiply, drift, self.last)))

        drift = tuple(map(jnp.subtract, audit.repaired, audit.errors))[1:]
        lasting = divide(along_last(drift), along_last(self.last), _FIRST_LASTING)
        return Drift(drift, _TRUST * lasting.clip(0, _MOST_LASTING))

    def added(self, errors: Weights) -> Weights:
        """Add the forecast to Ψ(μ - y)."""
        return errors[0], *jax.tree.map(lambda error, last: error + self.share * last, errors[1:], self.last)
