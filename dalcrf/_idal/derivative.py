"""Implicit derivatives of a solution. They use the optimality conditions, and none of the solver's steps.

With z = θ(w) - Aᵀξ and p = the maximiser of ⟨z, p⟩ + h(p) in each clique, the optimum solves

    λw + Ψ(p - y) = 0        Ap = 0.

A change of the task changes z and the first condition directly. `response` finds how p and w then move so
that both hold again. All arguments are a `Task` and its solved `State`, with the clique axis first.
"""

import jax
import jax.numpy as jnp
from jax import Array

from dalcrf._data.shapes import EdgeRows, NodeRows, Weights
from dalcrf._idal.response import Change, Linearisation, reparametrised_tables, respond
from dalcrf._kernels.sweeps import take
from dalcrf._method.lagrangian import dual_terms
from dalcrf._method.layout import Layout
from dalcrf._method.moments import moment_errors
from dalcrf._method.problem import Problem, State
from dalcrf._method.restriction import confine, on_all_labels
from dalcrf._method.task import Task
from dalcrf._runtime.derivatives import first_order_only

Solution = tuple[NodeRows, EdgeRows, Weights]


@jax.custom_jvp
def optimum(task: Task, state: State) -> Solution:
    """Return the state's node tables, edge tables and weights, as differentiable functions of the task."""
    return state.nodes, state.edges, state.weights


@optimum.defjvp
def _optimum_jvp(primals: tuple[Task, State], tangents: tuple[Task, State]) -> tuple[Solution, Solution]:
    return optimum(*primals), _optimum_tangent(first_order_only(primals[0]), primals[1], tangents[0])


@jax.custom_jvp
def optimal_value(task: Task, state: State, bound: Array) -> Array:
    """Return `bound`, with the derivative that Danskin's theorem gives the optimal value."""
    return bound


@optimal_value.defjvp
def _optimal_value_jvp(
    primals: tuple[Task, State, Array], tangents: tuple[Task, State, Array]
) -> tuple[Array, Array]:
    task, state, bound = primals
    nodes, edges, weights = optimum(task, state)
    slope = _value_tangent(task, state.replace(nodes=nodes, edges=edges, weights=weights), tangents[0])
    return optimal_value(*primals), jnp.broadcast_to(slope, bound.shape)


@jax.jit
def _value_tangent(task: Task, state: State, tangent: Task) -> Array:
    weights = state.weights

    def lagrangian(task: Task) -> Array:
        problem, solved = _in_one_block(task, state)
        value = problem.regulariser.value(weights)
        sides = take((problem.nodes, problem.edges), 0), (solved.nodes[0], solved.edges[0]), weights
        for cliques, tables, own in zip(*sides, strict=True):
            value += (cliques.weight * dual_terms(problem.entropy, cliques, tables)).sum()
            value += (own * moment_errors(cliques, tables)).sum()
        return value

    return jax.jvp(lagrangian, (task,), (tangent,))[1]


@jax.jit
def _optimum_tangent(task: Task, state: State, tangent: Task) -> Solution:
    layout, (problem, solved) = _layout(task), _in_one_block(task, state)
    block, weights, multipliers = (
        take((problem.nodes, problem.edges), 0),
        state.weights,
        solved.multipliers[0],
    )
    # The maximisers stand for the solution, since the iterate keeps traces of entries that are leaving it.
    best = tuple(
        map(
            problem.entropy._maximiser,
            reparametrised_tables(block, weights, multipliers),
            (c.degrees for c in block),
        )
    )

    def conditions(task: Task) -> Change:
        problem = _in_one_block(task, state)[0]
        block = take((problem.nodes, problem.edges), 0)
        slopes = map(problem.entropy.gradient, best, (cliques.degrees for cliques in block))
        errors = map(moment_errors, block, best)
        return Change(
            tuple(map(jnp.add, reparametrised_tables(block, weights, multipliers), slopes)),
            problem.regulariser.imbalance(tuple(weights), tuple(errors)),
        )

    moved = respond(Linearisation.at(problem, best), jax.jvp(conditions, (task,), (tangent,))[1])
    nodes = on_all_labels(moved.tables[0][None], layout.partition(state).kept, task.num_labels)
    return layout.nodes.collect(nodes), layout.edges.collect(moved.tables[1][None]), moved.weights


def _in_one_block(task: Task, state: State) -> tuple[Problem, State]:
    """With slots, confine both to the kept labels: a small change gives no mass to the others."""
    return confine(task.problem(), _layout(task).partition(state))


def _layout(task: Task) -> Layout:
    return Layout.whole(task.graph.num_nodes, task.graph.num_edges)
