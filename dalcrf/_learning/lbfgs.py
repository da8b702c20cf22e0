"""L-BFGS on a `Likelihood`, orthant-wise under λ₁ (Andrew and Gao, 2007).

Unlike a library's, it takes one step at a time under the driver, starts each from a new estimate of the
curvature, and goes by slopes where values differ by no more than their error.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy
from scipy.optimize import lsq_linear

from dalcrf._data.arrays import Seed
from dalcrf._learning.likelihood import Likelihood, Point
from dalcrf._method.certificate import Audit, Certificate
from dalcrf._runtime.driver import Solver

_MEMORY = 8, 100  # The fewest and the most pairs to keep.
_STORED = 1e6  # Within those limits, the pairs hold about so many numbers.
_DECREASE = 1e-4  # Wolfe's first constant.
_CURVATURE = 0.9  # Wolfe's second constant.
_TRIALS = 20  # The longest line search.
_FEW_WEIGHTS = 1000  # Up to so many weights, the certificate mixes the marginals of recent points.
_PLANES = 200  # It keeps so many of them.
# Inference may leave a gap of this much for each clique, and later of this many times a step's predicted
# decrease. Its value and marginals are far better than that gap says.
_FIRST_ACCURACY = 1e-4
_ACCURACY = 10.0


class Plane(NamedTuple):
    """A bound on A, from its marginals at some weights: A(θ(w)) ≥ level + ⟨w, moments⟩."""

    level: float
    moments: np.ndarray


class LBFGSState(NamedTuple):
    """Where the solver stands.

    Attributes:
        pairs: Each recent step, the change of the gradient over it, and their inner product.
        accuracy: The gap that inference is asked for.
        failures: The line searches in a row that found nothing.
        planes: What recent points say of A, if the weights are few.
    """

    point: Point
    pairs: tuple[tuple[np.ndarray, np.ndarray, float], ...]
    accuracy: float
    failures: int = 0
    planes: tuple[Plane, ...] = ()


def pairs_to_keep(weights: int) -> int:
    """Return the number of pairs to keep."""
    return int(np.clip(_STORED / max(weights, 1), *_MEMORY))


def start_lbfgs(problem: Likelihood, weights: np.ndarray) -> LBFGSState:
    """Start with no memory."""
    accuracy = _FIRST_ACCURACY * problem.mass * problem.strength
    return LBFGSState(problem.at(weights, accuracy), (), accuracy)


class LBFGS(Solver[Likelihood, LBFGSState]):
    """Works in float64, and certifies the weights as they are rounded for the model.

    Attributes:
        tolerance: The fit's. Steps end well within it, since each costs more than the last.
    """

    tolerance: float

    def step(self, problem: Likelihood, state: LBFGSState, seed: Seed) -> LBFGSState:
        """Search along one direction. If that fails, forget all, and ask more of inference."""
        point, pairs, accuracy, failures, planes = state
        if failures > 2 or _gap(problem, point) < self.tolerance / 2 * point.value:
            return state
        gradient = _gradient(problem, point)
        direction = _direction(problem, point, pairs, gradient)
        accuracy = min(accuracy, -_ACCURACY * float(gradient @ direction))
        if not accuracy > 0 or (new := _search(problem, point, gradient, direction, accuracy)) is None:
            accuracy = state.accuracy / 10
            return state._replace(
                point=problem.at(point.weights, accuracy), pairs=(), accuracy=accuracy, failures=failures + 1
            )
        move = new.weights - point.weights
        change = daxpy(move, new.errors - point.errors, a=problem.regulariser.strength)
        if problem.regulariser.l1 is not None:  # Learn the Hessian of the weights that are free to move.
            change *= move != 0
        if (product := float(move @ change)) > 0:
            pairs = (*pairs, (move, change, product))[-pairs_to_keep(len(move)) :]
        if len(move) <= _FEW_WEIGHTS and point.gap < np.inf:
            planes = (*planes, _plane(problem, point, _held_plane(problem, point)))[-_PLANES:]
        return LBFGSState(point=new, pairs=pairs, accuracy=accuracy, planes=planes)

    def certify(self, problem: Likelihood, state: LBFGSState) -> Audit:
        """The lower bound is the dual at μ_free, which is P less the regulariser's gap, or at a mixture."""
        point = state.point
        weights = model_weights(problem, state)
        model = point if np.array_equal(weights, point.weights) else problem.at(weights, state.accuracy)
        gap = _gap(problem, point)
        gap = min(gap, _mixed_gap(problem, point, state.planes)) if state.planes and gap < np.inf else gap
        # No loss is negative.
        gap = min(max(gap + model.value - point.value, model.gap), max(model.value, 0))
        rounding = point.rounding + model.rounding
        primal, dual = np.array([model.value + rounding, model.value - gap - rounding], problem.dtype)
        primal = np.nextafter(primal, np.inf)
        dual = np.maximum(np.nextafter(dual, -np.inf), 0)
        gap = problem.dtype.type(gap)
        return Audit(Certificate(primal=primal, dual=dual, gap=gap, inner_gap=gap))


def model_weights(problem: Likelihood, state: LBFGSState) -> np.ndarray:
    """Return the nearest weights that a model can hold."""
    return problem.join(problem.split(state.point.weights)).astype(problem.dtype).astype(np.float64)


def _gap(problem: Likelihood, point: Point) -> float:
    return point.gap + float(problem.regulariser.gap(point.weights, point.errors))


def _plane(problem: Likelihood, point: Point, held: Plane) -> Plane:
    loss = point.value - point.gap - point.rounding - problem.regulariser.value(point.weights)
    return Plane(level=loss - point.weights @ point.errors + held.level, moments=point.errors + held.moments)


def _held_plane(problem: Likelihood, point: Point) -> Plane:
    """Return what the convex problem takes from A: the worth of μ_held, as w moves."""
    moments = problem.moments(point.held)
    return Plane(level=point.held_value - point.weights @ moments, moments=moments)


def _mixed_gap(problem: Likelihood, point: Point, planes: tuple[Plane, ...]) -> float:
    """Return the gap at a mixture of recent marginals, in which the errors along large features cancel.

    Those errors say little about P, yet each point's own gap is their square over 2λ.
    """
    regulariser = problem.regulariser
    weights = point.weights
    held = _held_plane(problem, point)
    levels, moments = map(np.array, zip(_plane(problem, point, held), *planes, strict=True))
    levels = levels - held.level
    errors = moments - held.moments
    below = np.maximum(point.value - regulariser.value(weights) - levels - errors @ weights, 0)
    # Any shares give a true gap. These nearly minimise it, and the last row asks that they sum to 1.
    scale = 1e-2 * abs(point.value) ** 0.5 + 1e-30
    imbalances = regulariser.imbalance(weights, errors).T / (2 * regulariser.strength) ** 0.5
    matrix = np.vstack([imbalances, below / scale, np.full(len(below), scale)])
    norms = np.linalg.norm(matrix, axis=0)
    shares = lsq_linear(
        matrix / norms, np.append(np.zeros(len(matrix) - 1), scale), (0, np.inf), "bvls", 1e-15
    ).x
    shares = shares.clip(0) / norms + 1e-300
    shares /= shares.sum()
    return float(shares @ below + regulariser.gap(weights, shares @ errors))


def _gradient(problem: Likelihood, point: Point) -> np.ndarray:
    """Return ∇P, or under λ₁ its shortest subgradient."""
    regulariser = problem.regulariser
    weights = point.weights
    smooth = point.errors + regulariser.strength * weights
    if regulariser.l1 is None:
        return smooth
    return np.where(weights == 0, regulariser.shrink(smooth), smooth + regulariser.l1 * np.sign(weights))


def _direction(problem: Likelihood, point: Point, pairs: tuple, gradient: np.ndarray) -> np.ndarray:
    """Apply the inverse Hessian to -`gradient`, by the two-loop recursion."""
    precondition = problem.preconditioner(point)
    direction = -gradient
    shares = []
    for move, change, product in reversed(pairs):
        shares.append(move @ direction / product)
        direction = daxpy(change, direction, a=-shares[-1])
    direction = precondition(direction)
    if pairs:
        _, change, product = pairs[-1]
        direction *= product / (change @ precondition(change))
    for move, change, product in pairs:
        direction = daxpy(move, direction, a=shares.pop() - change @ direction / product)
    if problem.regulariser.l1 is not None:  # A weight leaves 0 only downhill.
        direction *= (point.weights != 0) | (direction * gradient < 0)
    return direction


def _search(
    problem: Likelihood, point: Point, gradient: np.ndarray, direction: np.ndarray, accuracy: float
) -> Point | None:
    """Find a point that meets Wolfe's conditions, or failing that the first of them."""
    best = None
    shortened = False
    length = 1.0
    for _ in range(_TRIALS):
        weights = point.weights + length * direction
        if problem.regulariser.l1 is not None:  # A weight that would change its sign stops at 0.
            weights[weights * point.weights < 0] = 0
        new = problem.at(weights, accuracy)
        move = weights - point.weights
        slope = gradient @ move
        rise = new.value - point.value
        later = slope + move @ (new.errors - point.errors) + problem.regulariser.strength * (move @ move)
        noise = new.gap + point.gap + new.rounding + point.rounding
        if slope < 0 and (rise <= _DECREASE * slope or (rise <= noise and later <= -_CURVATURE * slope)):
            if later >= _CURVATURE * slope or shortened:
                return new
            best = new
            length *= 4
        elif best is not None:
            break
        else:  # Go to the lowest point of a parabola, within limits.
            shrink = -slope / (2 * (rise - slope)) if slope < 0 < rise - slope else 0.1
            shortened = True
            length *= min(max(shrink, 0.05), 0.5)
    return best
