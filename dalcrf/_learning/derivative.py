"""Implicit derivatives of a fit under an entropy of whole graphs.

The objective P is smooth in w, so the optimum solves ∇P(w) = 0. A change of the task moves w by -(∇²P)⁻¹
times the change of ∇P, and the optimal value by the change of P with w held.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from dalcrf._data.arrays import Scalar, Weights
from dalcrf._learning.blocks import ExampleProblem, Examples, stacked_blocks
from dalcrf._learning.certificate import look
from dalcrf._learning.packing import Packing
from dalcrf._method.regulariser import movable
from dalcrf._method.roundoff import epsilon
from dalcrf._planning.task import Task
from dalcrf._runtime.derivatives import conjugate_residuals, first_order_only, self_adjoint, with_derivative

_VARIANCE = 0.05  # The preconditioner's guess at μ(1 - μ).
_MOST_STEPS = 5000


def at_optimum(
    task: Task, packing: Packing, weights: Weights, memories: Any, bounds: Array
) -> tuple[Array, Weights]:
    """Return bounds on the optimal value, and the weights, as functions of the task.

    Args:
        memories: Those of the blocks' oracles.
    """
    change = with_derivative(np.zeros((), bounds.dtype), _value_tangent, task, packing, weights, memories)
    return bounds + change, with_derivative(weights, _weights_tangent, task, packing, weights, memories)


def _objective(packing: Packing, memories: Any, task: Task, weights: Weights) -> tuple[Scalar, Weights]:
    """Return P, and its gradient along the changes that optimal weights can make."""
    problem = ExampleProblem.of(task, stacked_blocks(task, packing))

    def loss_and_errors(block: tuple[Examples, Any]) -> tuple[Scalar, Weights]:
        examples, memory = block
        asked = look(problem, examples, weights, memory, refine=False)
        return asked.loss, asked.dual.moments(examples)

    by_block = lax.map(loss_and_errors, (problem.blocks, memories))
    loss, errors = jax.tree.map(lambda stack: stack.sum(0), by_block)
    gradient = task.regulariser.imbalance(weights, errors)
    return loss + task.regulariser.value(weights), tuple(map(movable, gradient, problem.ties))


@jax.jit
def _value_tangent(task: Task, tangent: Task, packing: Packing, weights: Weights, memories: Any) -> Scalar:
    return jax.jvp(
        lambda task: _objective(packing, memories, task, weights)[0], (first_order_only(task),), (tangent,)
    )[1]


@jax.jit
def _weights_tangent(task: Task, tangent: Task, packing: Packing, weights: Weights, memories: Any) -> Weights:
    def gradient(task: Task, weights: Weights) -> Weights:
        return _objective(packing, memories, task, weights)[1]

    task = first_order_only(task)
    problem = ExampleProblem.of(task, [])
    gram, unravel = ravel_pytree(problem.gram)
    # Scaling both sides by the preconditioner's root keeps the system symmetric.
    root = lax.rsqrt(task.regulariser.strength + _VARIANCE / problem.strength * gram)
    unit = epsilon(gram)

    def hessian(change: Array) -> Array:
        moved = jax.jvp(partial(gradient, task), (weights,), (unravel(root * change),))[1]
        return root * ravel_pytree(moved)[0]

    def respond(slopes: Weights) -> Weights:
        target = root * ravel_pytree(tuple(map(movable, slopes, problem.ties)))[0]
        scaled = conjugate_residuals(
            hessian, target, memory=1, steps=_MOST_STEPS, aim=unit**0.75, limit=unit**0.3
        )
        return tuple(map(movable, unravel(-root * scaled), problem.ties))

    return self_adjoint(respond, jax.jvp(partial(gradient, weights=weights), (task,), (tangent,))[1])
