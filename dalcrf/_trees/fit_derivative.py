"""Implicit derivatives of a fit under `TreeReweighted`.

The objective P is smooth in w, so the optimum solves ∇P(w) = 0. A change of the task moves w by -(∇²P)⁻¹
times the change of ∇P, and the optimal value by the change of P with w held.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from dalcrf._data.arrays import constant
from dalcrf._data.entry import usual_settings
from dalcrf._data.shapes import Scalar, Tables, Weights
from dalcrf._kernels.pair_scores import Tabled, scale
from dalcrf._messages.certificate import examine
from dalcrf._messages.derivative import optimal_value
from dalcrf._messages.potentials import Network
from dalcrf._method.roundoff import epsilon
from dalcrf._method.task import Task
from dalcrf._method.ties import movable
from dalcrf._runtime import krylov
from dalcrf._runtime.derivatives import first_order_only
from dalcrf._trees.expectation import block_scores
from dalcrf._trees.inference_derivative import log_partition
from dalcrf._trees.loops import Loops
from dalcrf._trees.packing import Packing
from dalcrf._trees.problem import Examples, TreeProblem, tree_problem
from dalcrf._trees.sdca import Iterate
from dalcrf._trees.sum_product import Field, sum_product

Sum = TypeVar("Sum")

_VARIANCE = 0.05  # The preconditioner's guess at μ(1 - μ).
_MOST_STEPS = 5000


class _Solved(NamedTuple):
    """A solution. With loops, `messages` are each block's."""

    packing: Packing
    weights: Weights
    messages: Tables | None


def at_optimum(task: Task, packing: Packing, state: Iterate, values: Array) -> tuple[Array, Weights]:
    """Return bounds on the optimal value, and the state's weights, as functions of the task."""
    search = state.blocks[1]
    solved = _Solved(packing, state.weights, search and search.values)
    return _value(task, solved, values), _weights(task, solved)


@jax.custom_jvp
def _weights(task: Task, solved: _Solved) -> Weights:
    return solved.weights


@_weights.defjvp
@usual_settings()
def _weights_jvp(primals: tuple[Task, _Solved], tangents: tuple[Task, _Solved]) -> tuple[Weights, Weights]:
    task, solved = primals
    return _weights(task, solved), _weights_tangent(first_order_only(task), solved, tangents[0])


@jax.custom_jvp
def _value(task: Task, solved: _Solved, values: Array) -> Array:
    return values


@_value.defjvp
@usual_settings()
def _value_jvp(primals: tuple[Task, _Solved, Array], tangents: tuple) -> tuple[Array, Array]:
    task, solved, values = primals
    slope = _value_tangent(first_order_only(task), solved, tangents[0])
    return _value(*primals), jnp.broadcast_to(slope, values.shape)


@jax.jit
def _value_tangent(task: Task, solved: _Solved, tangent: Task) -> Scalar:
    def objective(task: Task) -> Scalar:
        problem = tree_problem(task, solved.packing)
        weights = solved.weights
        losses = _over_blocks(_loss, problem, weights, solved.messages)
        return losses + problem.regulariser.value(weights)

    return jax.jvp(objective, (task,), (tangent,))[1]


@jax.jit
def _weights_tangent(task: Task, solved: _Solved, tangent: Task) -> Weights:
    def gradient(problem: TreeProblem, weights: Weights) -> Weights:
        slopes = _over_blocks(jax.grad(_loss), problem, weights, solved.messages)
        return _movable(problem.regulariser.imbalance(weights, slopes), problem)

    problem = tree_problem(task, solved.packing)
    direct = jax.jvp(
        lambda task: gradient(tree_problem(task, solved.packing), solved.weights), (task,), (tangent,)
    )
    gram, unravel = ravel_pytree(problem.gram)
    # Scaling both sides by the preconditioner's root keeps the system symmetric.
    root = lax.rsqrt(problem.regulariser.strength + _VARIANCE / problem.strength * gram)
    unit = epsilon(gram)

    def hessian(change: Array) -> Array:
        moved = jax.jvp(functools.partial(gradient, problem), (solved.weights,), (unravel(root * change),))[1]
        return root * ravel_pytree(moved)[0]

    def respond(slopes: Weights) -> Weights:
        target = root * ravel_pytree(_movable(slopes, problem))[0]
        found = krylov.solve(hessian, target, memory=1, steps=_MOST_STEPS, aim=unit**0.75, limit=unit**0.3)
        return _movable(unravel(-root * found), problem)

    return krylov.self_adjoint(respond, direct[1])


def _over_blocks(
    term: Callable[..., Sum], problem: TreeProblem, weights: Weights, messages: Tables | None
) -> Sum:
    terms = lax.map(lambda block: term(weights, problem.strength, *block), (problem.blocks, messages))
    return jax.tree.map(lambda stack: stack.sum(0), terms)


def _loss(weights: Weights, strength: Scalar, examples: Examples, messages: Tables | None) -> Scalar:
    graph = examples.graph
    _, scores, tables = block_scores(examples, weights)
    scores = scale(scores, 1 / strength)
    tables = tables / strength
    if isinstance(graph, Loops):
        potentials = graph.potentials(scores, tables, examples.weight, examples.edge_weight)
        value = examine(
            Network.of(constant(potentials), graph.timetable), messages, with_gap=False
        ).values.sum()
        value = optimal_value(potentials, graph.timetable, messages, value)
    else:
        field = Field(graph, scores, Tabled(tables))
        value = log_partition(field, examples.weight, sum_product(constant(field)))
    return strength * (value - (examples.edge_weight * Tabled(tables).at(examples.pairs)).sum())


def _movable(weights: Weights, problem: TreeProblem) -> Weights:
    return movable(weights[0]), movable(weights[1], problem.ties)
