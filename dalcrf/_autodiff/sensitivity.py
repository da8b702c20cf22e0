"""Implicit derivatives of a solution. They use the optimality conditions, and none of the solver's steps.

With z = θ(w) - Aᵀξ and p = the maximiser of ⟨z, p⟩ + h(p) in each clique, the optimum solves

    λw + Ψ(p - y) = 0        Ap = 0.

Its Jacobian in (w, ξ) is λ + B J Bᵀ, where B = (Ψ, -A) and J is the entropy's response: symmetric and
positive semi-definite, so conjugate gradients solve it. ξ is not unique, but w and p are. In inference w is
empty, and for Gini this projects dθ/2γ onto {Ad = 0, each table sums to 0, d = 0 off the support}.

All arguments are a `Task` and its solved `State`, with the clique axis first.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from dalcrf._autodiff.unsupported import first_order_only
from dalcrf._kernels.tables import divide, largest, total
from dalcrf._method.consistency import add_at_ends, at_ends, edge_marginals, spread
from dalcrf._method.problem import Problem, State, Weights
from dalcrf._method.task import Layout, Task

_MAX_ITERATIONS = 2000


@jax.custom_jvp
def optimum(task: Task, state: State) -> tuple[Array, Array, Weights]:
    """Return the state's node tables, edge tables and weights, as differentiable functions of the task."""
    return state.nodes, state.edges, state.weights


@optimum.defjvp
def _optimum_jvp(primals: Any, tangents: Any) -> Any:
    return optimum(*primals), _optimum_tangent(first_order_only(primals[0]), primals[1], tangents[0])


@jax.custom_jvp
def optimal_value(task: Task, state: State, bound: Array) -> Array:
    """Return `bound`, with the derivative that Danskin's theorem gives the optimal value."""
    return bound


@optimal_value.defjvp
def _optimal_value_jvp(primals: Any, tangents: Any) -> Any:
    task, state, bound = primals
    slope = _value_tangent(task, *optimum(task, state), tangents[0])
    return optimal_value(*primals), jnp.broadcast_to(slope, bound.shape)


@jax.jit
def _value_tangent(task: Task, nodes: Array, edges: Array, weights: Weights, tangent: Task) -> Array:
    solved = _layout(task).deal(State(nodes, edges, None, weights))

    def lagrangian(task: Task) -> Array:
        problem = task.problem(_layout(task))
        value = problem.regularization / 2 * optax.tree.norm(weights, squared=True)
        for cliques, tables, own in zip(
            _sides(problem), (solved.nodes[0], solved.edges[0]), weights, strict=True
        ):
            value += (cliques.weight * cliques.value(problem.entropy, tables)).sum()
            value += (own * cliques.errors(tables)).sum()
        return value

    return jax.jvp(lagrangian, (task,), (tangent,))[1]


@jax.jit
def _optimum_tangent(task: Task, state: State, tangent: Task) -> tuple[Array, Array, Weights]:
    layout = _layout(task)
    problem, state = task.problem(layout), layout.deal(state)
    entropy, (nodes, edges), point = problem.entropy, _sides(problem), (state.weights, state.multipliers[0])
    degrees = nodes.degrees, edges.degrees

    # The support comes from the maximisers, since the iterate keeps traces of entries that are leaving it.
    # Maximisers in turn have entries as large as the residual where ξ sits at the end of its interval.
    best = tuple(map(entropy._maximiser, _scores(problem, *point), degrees))
    residual = jnp.abs(_consistency(problem, best) * (edges.weight > 0)).max()
    noise = jnp.minimum(3 * residual + 10 * jnp.finfo(residual.dtype).eps, 1e-3)
    support = tuple(jnp.where(tables > noise * largest(tables), tables, 0) for tables in best)

    def respond(scores: Any) -> Any:
        return tuple(map(entropy._response, support, scores, degrees))

    def imbalance(moved: Any) -> Any:
        errors = tuple(
            c.features.weighted_moments(c.weight, m) for c, m in zip((nodes, edges), moved, strict=True)
        )
        return errors, -edges.weight * _consistency(problem, moved)

    def conditions(task: Task) -> Any:
        problem = task.problem(layout)
        pulls = map(jnp.add, _scores(problem, *point), map(problem.entropy.gradient, best, degrees))
        errors = tuple(cliques.errors(tables) for cliques, tables in zip(_sides(problem), best, strict=True))
        return tuple(pulls), optax.tree.add_scale(errors, problem.regularization, state.weights)

    pulls, direct = jax.jvp(conditions, (task,), (tangent,))[1]
    errors, mismatch = _transposable(lambda pulls: imbalance(respond(pulls)), pulls)
    target = optax.tree.add(errors, direct), mismatch

    linear = problem.replace(
        nodes=problem.nodes.replace(offsets=None), edges=problem.edges.replace(offsets=None)
    )
    diagonal = _diagonal(problem, tuple(map(entropy._mobility, support, degrees)))
    epsilon = float(jnp.finfo(residual.dtype).eps)

    def hessian(step: Any) -> Any:
        # The damping keeps rounding errors from growing along the directions in which ξ is free.
        own = optax.tree.scale(problem.regularization, step[0]), 10 * epsilon * diagonal[1] * step[1]
        return optax.tree.add(imbalance(respond(_scores(linear, *step))), own)

    # One vector, since reverse mode wants all of the right-hand side to depend on the tangent.
    scale, _ = ravel_pytree(jax.tree.map(lambda d, like: jnp.broadcast_to(d, like.shape), diagonal, target))
    vector, unravel = ravel_pytree(target)

    def solve(matrix: Any, target: Array) -> Array:
        return cg(matrix, target, tol=epsilon**0.7, maxiter=_MAX_ITERATIONS, M=lambda x: x / scale)[0]

    step = unravel(
        lax.custom_linear_solve(lambda x: ravel_pytree(hessian(unravel(x)))[0], vector, solve, symmetric=True)
    )
    moved = _transposable(
        lambda pulls, step: respond(optax.tree.sub(pulls, _scores(linear, *step))), pulls, step
    )
    moved = [
        jnp.where(c.weight > 0, tables, 0)[None] for c, tables in zip((nodes, edges), moved, strict=True)
    ]
    return layout.nodes.collect(moved[0]), layout.edges.collect(moved[1]), optax.tree.scale(-1, step[0])


def _transposable(linear: Any, *tangents: Any) -> Any:
    """Apply a linear function as its own derivative, a form that reverse mode can transpose."""
    zeros = jax.tree.map(lambda tangent: jnp.zeros(tangent.shape, tangent.dtype), tangents)
    return jax.jvp(linear, zeros, tangents)[1]


def _layout(task: Task) -> Layout:
    return Layout.whole(task.graph.num_nodes, task.graph.num_edges)


def _sides(problem: Problem) -> Any:
    return problem.nodes.block(0), problem.edges.block(0)


def _scores(problem: Problem, weights: Weights, multipliers: Array) -> tuple[Array, Array]:
    """Return z per unit of clique weight."""
    nodes, edges = _sides(problem)
    empty = jnp.zeros((len(nodes.weight), multipliers.shape[1]), multipliers.dtype)
    pull = add_at_ends(empty, problem.ends[0], multipliers * edges.weight).T
    return (
        nodes.scores(weights[0]) + pull * divide(1.0, nodes.weight),
        edges.scores(edges.features.tie(weights[1])) - spread(multipliers),
    )


def _consistency(problem: Problem, tables: Any) -> Array:
    return edge_marginals(tables[1]) - at_ends(tables[0].T, problem.ends[0])


def _diagonal(problem: Problem, mobility: Any) -> Any:
    """Estimate the Jacobian's diagonal, to precondition with."""
    nodes, edges = _sides(problem)
    weights = tuple(
        problem.regularization + gram * divide((c.weight * total(m)).sum(), c.weight.sum() * m[..., 0].size)
        for c, m, gram in zip((nodes, edges), mobility, problem.gram, strict=True)
    )
    shared = at_ends(divide(mobility[0], nodes.weight).T, problem.ends[0])
    multipliers = edges.weight * (edge_marginals(mobility[1]) + edges.weight * shared)
    return weights, jnp.where(multipliers > 0, multipliers, 1)
