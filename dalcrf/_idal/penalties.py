"""How `IDAL` adapts ρ on each edge, and σ.

The constants were tuned for the fewest epochs on Potts grids, OCR, CamVid, Snakes, CoNLL-2000, Cora and
inference problems of many scales. They change the speed, and never the optimum.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dalcrf._data.shapes import PerClique, Scalar, Tensor, Weights, divide
from dalcrf._kernels.tables import rough_power
from dalcrf._method.certificate import Audit
from dalcrf._method.problem import Cliques, Problem

_PENALTY_WEIGHT = 0.8  # The least 1/ρ, in units of the entropy's curvature.
_PENALTY_RANGE = 1e4  # How far an edge may raise its 1/ρ above that. An entropy may allow less at first.
_BALANCE = 0.67  # An edge holds its 1/ρ when its violation is this share of its squared move.
_FULL_ROWS = 5  # The coupling above which a table's rows count as very full.
_PACE, _SETTLING = 0.3, 100  # 1/ρ changes by this share an epoch at first, and half of it after so many.
_PROXIMAL, _PROXIMAL_OVER_BLOCKS = 0.007, 0.09  # The first σ is the larger, over the entropy's curvature.
_LAG = 0.075  # σ holds while the weights' lag is below this share of the rest of the inner gap.


class Limits(NamedTuple):
    """The factor by which 1/ρ may change in this epoch, and that by which it may exceed its least."""

    pace: Scalar
    ceiling: Scalar

    @classmethod
    def at(cls, problem: Problem, age: Scalar) -> "Limits":
        """Slow down with the epochs: a penalty that never settled could keep the multipliers circling."""
        settled = 1 + (age / _SETTLING) ** 2
        return cls(
            1 + _PACE / settled, jnp.minimum(problem.entropy._penalty_growth * settled, _PENALTY_RANGE)
        )


def least_penalty_weight(problem: Problem, group: Cliques, penalty: Scalar | None) -> Tensor:
    """Return the lowest 1/ρ of each of a group's cliques, in blocks."""
    modulus = _modulus(problem, group)
    return _PENALTY_WEIGHT * modulus if penalty is None else jnp.full_like(modulus, 1 / penalty)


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
        ((cliques.weight * _modulus(problem, cliques)).sum(), cliques.weight.sum())
    )
    return jnp.maximum(_PROXIMAL, _PROXIMAL_OVER_BLOCKS / cliques.blocks) * divide(weight, weighted, 1)


def next_proximal(problem: Problem, audit: Audit, errors: Weights, proximal: Weights) -> Weights:
    """Lower σ while the weights lag the steps' `errors` by too much."""
    regularization = problem.regulariser.strength
    certificate = audit.certificate
    squares = tuple(part**2 / 2 for part in problem.regulariser.imbalance(audit.weights, errors))
    rest = certificate.inner_gap - problem.regulariser.gap(audit.weights, audit.errors)
    rest = jnp.maximum(rest, 0) + 1e-5 * jnp.abs(certificate.primal)

    def lowered(squares: Tensor, sigma: Scalar, gram: Tensor) -> Scalar:
        # Along a huge feature that lag is the noise of single steps, which a lower σ would not cure.
        lag = (squares / (regularization + 1e-4 * sigma * gram)).sum()
        return sigma * jnp.clip(divide(_LAG * rest, lag, 1) ** 0.25, 0.5, 1)

    return jax.tree.map(lowered, squares, proximal, problem.gram)


def _modulus(problem: Problem, cliques: Cliques) -> Tensor:
    """Return the entropy's least curvature on each clique, in blocks."""
    table = cliques.features.table
    size = cliques.weight.shape[1]
    uniform = jnp.full((*table, size), 1 / math.prod(table), cliques.weight.dtype)
    return jax.vmap(lambda degrees: jnp.broadcast_to(problem.entropy.curvature(uniform, degrees)[0], size))(
        cliques.degrees
    )
