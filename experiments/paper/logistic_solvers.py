"""Eight first-order methods for multinomial logistic regression, the CRF with no edges.

They minimise P(w) = mean_i [logsumexp(x_i w) − ⟨x_i w, y_i⟩] + λ/2 ‖w‖². Each method is one round: a pure
function of the problem, the state, a step size and the n examples drawn for that round.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int

Weights = Float[Array, "features labels"]
Draws = Int[Array, " examples"]


class Problem(NamedTuple):
    """Features, one-hot labels and λ."""

    features: Float[Array, "examples features"]
    targets: Float[Array, "examples labels"]
    regularization: float


class State(NamedTuple):
    """The iterate, and the memory of those methods that have one."""

    weights: Weights
    memory: Weights  # The mean stored gradient, or the point that momentum leads to.
    tables: Float[Array, "examples labels"]  # Each example's stored probabilities: SDCA's dual variables.
    rounds: int


class Method(NamedTuple):
    """A round, the passes over the data that it costs, and whether it reads its step size."""

    round: Callable[[Problem, State, float, Draws], State]
    passes: int = 1
    has_step: bool = True


def start(problem: Problem) -> State:
    """Return zero weights, and the tables that give them."""
    zeros = jnp.zeros((problem.features.shape[1], problem.targets.shape[1]))
    return State(zeros, zeros, jnp.asarray(problem.targets), 0)


def objective(problem: Problem, weights: Weights) -> Array:
    """Return P(w)."""
    losses = -(jax.nn.log_softmax(problem.features @ weights) * problem.targets).sum(axis=1)
    return losses.mean() + problem.regularization / 2 * (weights**2).sum()


gradient = jax.grad(objective, argnums=1)


def gradient_descent(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Take one full gradient step."""
    return state._replace(weights=state.weights - step * gradient(problem, state.weights))


def accelerated_gradient(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Take one step of Nesterov's method for a λ-strongly convex function."""
    weights = state.memory - step * gradient(problem, state.memory)
    ahead = _extrapolate(state.weights, weights, step * problem.regularization)
    return state._replace(weights=weights, memory=ahead)


def sgd(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Take stochastic gradient steps whose size falls from `step` as 1/λt."""
    x, y, regularization = problem

    def update(t: Array, weights: Weights) -> Weights:
        i = draws[t]
        size = step / (1 + step * regularization * (state.rounds * len(x) + t))
        slope = jnp.outer(x[i], jax.nn.softmax(x[i] @ weights) - y[i])
        return weights - size * (slope + regularization * weights)

    weights = lax.fori_loop(0, len(draws), update, state.weights)
    return state._replace(weights=weights, rounds=state.rounds + 1)


def svrg(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Take a snapshot of every example's probabilities, then stochastic steps corrected by it."""
    x, y, regularization = problem
    snapshot = jax.nn.softmax(x @ state.weights)
    mean = x.T @ (snapshot - y) / len(x)

    def update(t: Array, weights: Weights) -> Weights:
        i = draws[t]
        change = jnp.outer(x[i], jax.nn.softmax(x[i] @ weights) - snapshot[i])
        return weights - step * (change + mean + regularization * weights)

    return state._replace(weights=lax.fori_loop(0, len(draws), update, state.weights))


def sag(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Step along the mean of each example's last gradient."""
    return _stored_gradients(problem, state, step, draws, trust=1 / len(problem.features))


def saga(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Step as SAG does, but weigh the new gradient so that the direction is unbiased."""
    return _stored_gradients(problem, state, step, draws, trust=1.0)


def sdca(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Raise the dual one example at a time. A line search takes the place of the step size."""
    return _dual_ascent(problem.features, problem.regularization, state, draws)


def accelerated_sdca(problem: Problem, state: State, step: float, draws: Draws) -> State:
    """Run a pass of SDCA on P + ‖w − centre‖²/(2n·step), then move the centre with momentum."""
    x, y, regularization = problem
    proximal = 1 / (len(x) * step)
    total = regularization + proximal
    begin = (proximal * state.memory - x.T @ (state.tables - y) / len(x)) / total
    end = _dual_ascent(x, total, state._replace(weights=begin), draws)
    return end._replace(memory=_extrapolate(state.weights, end.weights, regularization / total))


METHODS = {
    "SGD": Method(sgd),
    "Gradient descent": Method(gradient_descent),
    "Accelerated gradient": Method(accelerated_gradient),
    "SVRG": Method(svrg, passes=2),
    "SAG": Method(sag),
    "SAGA": Method(saga),
    "SDCA": Method(sdca, has_step=False),
    "Accelerated SDCA": Method(accelerated_sdca),
}


def _extrapolate(old: Weights, new: Weights, inverse_condition: Array) -> Weights:
    root = jnp.sqrt(inverse_condition)
    return new + (1 - root) / (1 + root) * (new - old)


def _stored_gradients(problem: Problem, state: State, step: float, draws: Draws, trust: float) -> State:
    x, _, regularization = problem

    def update(carry: tuple[Weights, Weights], i: Array, old: Array) -> tuple[tuple[Weights, Weights], Array]:
        weights, mean = carry
        new = jax.nn.softmax(x[i] @ weights)
        change = jnp.outer(x[i], new - old)
        mean += change / len(x)
        return (weights - step * ((trust - 1 / len(x)) * change + mean + regularization * weights), mean), new

    (weights, mean), tables = _sweep(update, (state.weights, state.memory), state.tables, draws)
    return state._replace(weights=weights, memory=mean, tables=tables)


def _dual_ascent(x: Array, regularization: float, state: State, draws: Draws) -> State:
    scale = 1 / (regularization * len(x))
    curvatures = scale * (x**2).sum(axis=1)
    # Twelve trial steps per example, from 1 down to the step that the proof of SDCA's rate takes.
    trials = (1 + curvatures[:, None] / 2) ** -jnp.linspace(0, 1, 12)

    def update(weights: Weights, i: Array, old: Array) -> tuple[Weights, Array]:
        scores = x[i] @ weights
        moves = jnp.outer(trials[i], jax.nn.softmax(scores) - old)
        gains = (entr(old + moves) + moves * (scores - curvatures[i] / 2 * moves)).sum(axis=1)
        move = moves[gains.argmax()]
        return weights - scale * jnp.outer(x[i], move), old + move

    weights, tables = _sweep(update, state.weights, state.tables, draws)
    return state._replace(weights=weights, tables=tables)


def _sweep(update: Callable, carry: object, tables: Array, draws: Draws) -> tuple:
    """Run `carry, tables[i] = update(carry, i, tables[i])` for each i drawn.

    Each row is written at the start of the next step. Otherwise XLA copies the whole table at every step.
    """

    def body(t: Array, loop: tuple) -> tuple:
        carry, tables, last, row = loop
        tables = tables.at[last].set(row)
        carry, row = update(carry, draws[t], tables[draws[t]])
        return carry, tables, draws[t], row

    carry, tables, last, row = lax.fori_loop(0, len(draws), body, (carry, tables, draws[0], tables[draws[0]]))
    return carry, tables.at[last].set(row)
