"""Implicit derivatives of a solution. They use the optimality conditions, and none of the solver's steps.

With z = θ(w) - Aᵀξ and p = the maximiser of ⟨z, p⟩ + h(p) in each clique, the optimum solves

    λw + Ψ(p - y) = 0        Ap = 0.

A change of the task changes z and the first condition directly. `response` finds how p and w then move so
that both hold again. All arguments are a `Task` and its solved `State`, with the clique axis first.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._data.arrays import constant
from dalcrf._data.entry import usual_settings
from dalcrf._data.shapes import Count, Tensor, Weights
from dalcrf._idal.response import Change, Linearisation, Point, one_block, reparametrised_tables, respond
from dalcrf._idal.settling import settled
from dalcrf._kernels.sweeps import take
from dalcrf._method.lagrangian import dual_terms
from dalcrf._method.moments import moment_errors
from dalcrf._method.problem import Problem, State
from dalcrf._method.restriction import confine, on_all_labels
from dalcrf._method.task import Task
from dalcrf._method.ties import movable

Solution = tuple[tuple[Tensor, ...], Weights]


@jax.custom_jvp
def optimum(task: Task, state: State, spare_epochs: Count) -> Solution:
    """Return the state's tables, the nodes' first, and its weights, with derivatives in the task.

    Those are taken where the solve has `settled`, which may take the `spare_epochs`.
    """
    return _tables(state), state.weights


@optimum.defjvp
@usual_settings()
def _optimum_jvp(primals: tuple[Task, State, Count], tangents: tuple[Task, ...]) -> tuple[Solution, Solution]:
    return optimum(*primals), _optimum_tangent(*primals, tangents[0])


@jax.custom_jvp
def optimal_value(task: Task, state: State, spare_epochs: Count, bound: Array) -> Array:
    """Return `bound`, with the derivative that Danskin's theorem gives the optimal value."""
    return bound


@optimal_value.defjvp
@usual_settings()
def _optimal_value_jvp(
    primals: tuple[Task, State, Count, Array], tangents: tuple[Task, ...]
) -> tuple[Array, Array]:
    task, state, spare_epochs, bound = primals
    (nodes, *groups), weights = optimum(task, state, spare_epochs)
    moving = state.replace(nodes=nodes, weights=weights).with_groups(
        (tables, own) for tables, (_, own) in zip(groups, state.groups, strict=True)
    )
    slope = _value_tangent(task, moving, tangents[0])
    return optimal_value(*primals), jnp.broadcast_to(slope, bound.shape)


@jax.jit
def _value_tangent(task: Task, state: State, tangent: Task) -> Array:
    weights = state.weights

    def lagrangian(task: Task) -> Array:
        problem, solved = _in_one_block(task, state)
        value = problem.regulariser.value(weights)
        sides = *take(((problem.nodes, *problem.groups), _tables(solved)), 0), weights
        for cliques, tables, own in zip(*sides, strict=True):
            value += (cliques.weight * dual_terms(problem.entropy, cliques, tables)).sum()
            value += (own * moment_errors(cliques, tables)).sum()
        return value

    return jax.jvp(lagrangian, (task,), (tangent,))[1]


@jax.jit
def _optimum_tangent(inputs: Task, state: State, spare_epochs: Count, tangent: Task) -> Solution:
    task = constant(inputs)
    layout = task.sizes().whole()
    problem, solved = _in_one_block(task, state)
    if problem.has_weights:
        solved = settled(problem, solved, spare_epochs)
    block = one_block(problem)
    point, best = _maximisers(problem, solved)

    def conditions(task: Task) -> Change:
        problem = _in_one_block(task, state)[0]
        block = one_block(problem)
        slopes = map(problem.entropy.gradient, best, (cliques.degrees for cliques in block))
        errors = map(moment_errors, block, best)
        return Change(
            tuple(map(jnp.add, reparametrised_tables(problem, point), slopes)),
            problem.regulariser.imbalance(tuple(point.weights), tuple(errors)),
        )

    def linearise() -> Linearisation:
        # An inference settles only now, so that it costs nothing where only its value is differentiated.
        at_rest = solved if problem.has_weights else settled(problem, solved, spare_epochs)
        return Linearisation.at(problem, _maximisers(problem, at_rest)[1], at_rest.counts)

    direct = jax.jvp(conditions, (task,), (tangent,))[1]
    (nodes, *groups), weights = respond(problem, linearise, direct, inputs)
    weights = tuple(movable(own, cliques.ties) for own, cliques in zip(weights, block, strict=True))
    nodes = layout.nodes.collect(on_all_labels(nodes[None], layout.partition(state).kept, task.num_labels))
    sides = zip((layout.edges, *layout.factors), groups, strict=True)
    return (nodes, *(blocks.collect(own[None]) for blocks, own in sides)), weights


def _maximisers(problem: Problem, state: State) -> tuple[Point, tuple[Tensor, ...]]:
    """Return w and ξ, and each clique's maximiser there. Iterates keep traces of leaving entries."""
    point = Point(state.weights, tuple(multipliers[0] for _, multipliers in state.groups), state.counts)
    degrees = (cliques.degrees for cliques in one_block(problem))
    return point, tuple(map(problem.entropy._maximiser, reparametrised_tables(problem, point), degrees))


def _in_one_block(task: Task, state: State) -> tuple[Problem, State]:
    """With slots, confine both to the kept labels: a small change gives no mass to the others."""
    return confine(task.problem(), task.sizes().whole().partition(state))


def _tables(state: State) -> tuple[Tensor, ...]:
    return state.nodes, *(tables for tables, _ in state.groups)
